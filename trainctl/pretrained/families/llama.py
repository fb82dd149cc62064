"""Llama: a decoder with rotary positions, shared key and value heads, RMS norms and a gated feed-forward network."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

import msgspec

from trainctl.nn.layers.attention import Attention
from trainctl.nn.layers.base import Layer
from trainctl.nn.layers.combine import Multiply
from trainctl.nn.layers.composite import Block
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.embedding import Embedding
from trainctl.nn.layers.rms_norm import RMSNorm
from trainctl.nn.renaming import Source
from trainctl.pretrained.families.architecture import ACTIVATIONS, Depth, Epsilon, Names, Rate, Size, residual
from trainctl.pretrained.families.decoder import Decoder
from trainctl.pretrained.fields import Allowed, Fields, names


class Llama(Decoder, frozen=True, kw_only=True, tag="llama"):
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Depth = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: Epsilon = 1e-6
    rope_theta: Annotated[float, msgspec.Meta(gt=0, le=1e30)] = 10000.0
    attention_bias: bool = False
    attention_dropout: Rate = 0.0
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    base_class: ClassVar[str] = "LlamaModel"
    language_class: ClassVar[str] = "LlamaForCausalLM"
    base_prefix: ClassVar[str] = "model"
    implemented: ClassVar[Allowed] = {
        "rope_type": ("default",),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "is_causal": (True,),
        "hidden_act": tuple(ACTIVATIONS),
    }
    harmless: ClassVar[frozenset[str]] = names("""
        rope_parameters rope_scaling type pretraining_tp is_llama_config is_decoder max_sequence_length
    """)
    usual_tokenizer: ClassVar[str] = "LlamaTokenizer"

    def __post_init__(self) -> None:
        if self.head_dim not in (None, self.hidden_size / self.num_attention_heads):
            raise ValueError("a head_dim other than hidden_size / num_attention_heads is not implemented")
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_key_value_heads does not divide num_attention_heads")

    @classmethod
    def with_aliases(cls, config: Fields) -> Fields:
        """rope_scaling takes the place of the whole of rope_parameters."""
        return config | {"rope_parameters": None} if config.get("rope_scaling") else config

    @classmethod
    def tidied(cls, config: Fields) -> Fields:
        for rope in filter(None, map(config.get, ("rope_parameters", "rope_scaling"))):
            rope = rope if isinstance(rope, dict) else {"type": rope}
            config = config | {"rope_type": rope.get("type")} | rope
        return config

    @property
    def longest(self) -> int:
        return self.max_position_embeddings

    def trunk(self) -> Sequence[Layer]:
        norm1, norm2, norm = (RMSNorm(name=name, epsilon=self.rms_norm_eps) for name in ("norm1", "norm2", "norm"))
        attention = Attention(
            name="self_attn",
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            causal=True,
            rotary=self.rope_theta,
            dropout=self.attention_dropout,
            use_bias=self.attention_bias,
        )
        wide, bias = self.intermediate_size, self.mlp_bias
        feed_forward = (
            Dense(name="gate", units=wide, use_bias=bias, activation=ACTIVATIONS[self.hidden_act]),
            Dense(name="linear1", units=wide, use_bias=bias, inputs=("norm2",)),
            Multiply(name="gated", inputs=("gate", "linear1")),
            Dense(name="linear2", units=self.hidden_size, use_bias=bias),
        )
        each = (*residual(1, "input", norm1, attention), *residual(2, "residual1", norm2, *feed_forward))
        return [
            Embedding(name="embedding", input_dim=self.vocab_size, output_dim=self.hidden_size),
            Block(name="layers", repeat=self.num_hidden_layers, layers=each),
            norm,
        ]

    def trunk_names(self) -> Names:
        shared = self.hidden_size // self.num_attention_heads * (self.num_key_value_heads or self.num_attention_heads)
        stacked = tuple(f"layers.{{}}.self_attn.{x}_proj." for x in "qkv")
        return {
            "embedding.": "embed_tokens.",
            "layers.{}.norm1.": "layers.{}.input_layernorm.",
            "layers.{}.self_attn.in_proj_": Source(stacked, heights=(self.hidden_size, shared, shared)),
            "layers.{}.self_attn.out_proj.": "layers.{}.self_attn.o_proj.",
            "layers.{}.norm2.": "layers.{}.post_attention_layernorm.",
            "layers.{}.gate.": "layers.{}.mlp.gate_proj.",
            "layers.{}.linear1.": "layers.{}.mlp.up_proj.",
            "layers.{}.linear2.": "layers.{}.mlp.down_proj.",
            "norm.": "norm.",
        }
