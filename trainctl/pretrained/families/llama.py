"""Llama and its kin: decoders with rotary positions, shared key and value heads, RMS norms and gated feed-forwards."""

from collections.abc import Sequence
from typing import ClassVar

from msgspec.structs import replace

from trainctl.nn.layers.attention import Attention, RotaryScaling
from trainctl.nn.layers.base import Layer
from trainctl.nn.layers.combine import Multiply
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.embedding import Embedding
from trainctl.nn.layers.piecewise import Rescale
from trainctl.nn.layers.rms_norm import RMSNorm
from trainctl.nn.renaming import Source
from trainctl.pretrained.families.architecture import (
    ACTIVATIONS,
    Depth,
    Epsilon,
    Factor,
    Names,
    Rate,
    Size,
    residual,
    stack,
)
from trainctl.pretrained.families.decoder import Decoder
from trainctl.pretrained.families.rotary import NESTED, LayerType, by_layer_type, flattened, which_slide
from trainctl.pretrained.fields import Allowed, Fields, names, renamed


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
    attention_bias: bool = False
    attention_dropout: Rate = 0.0
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    # From rope_parameters or rope_scaling.
    rope_theta: Factor = 10000.0
    rope_type: str | None = None
    factor: Factor | None = None
    low_freq_factor: Factor | None = None
    high_freq_factor: Factor | None = None
    original_max_position_embeddings: Size | None = None

    base_class: ClassVar[str] = "LlamaModel"
    language_class: ClassVar[str] = "LlamaForCausalLM"
    base_prefix: ClassVar[str] = "model"
    implemented: ClassVar[Allowed] = {
        "rope_type": ("default", "linear", "llama3"),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "is_causal": (True,),
        "hidden_act": tuple(ACTIVATIONS),
    }
    harmless: ClassVar[frozenset[str]] = names("pretraining_tp is_llama_config is_decoder max_sequence_length") | {
        *NESTED
    }
    usual_tokenizer: ClassVar[str] = "LlamaTokenizer"

    def __post_init__(self) -> None:
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        self._scaling(), self._sliding()

    @classmethod
    def with_aliases(cls, config: Fields) -> Fields:
        """rope_scaling takes the place of the whole of rope_parameters."""
        return config | {"rope_parameters": None} if config.get("rope_scaling") else config

    @classmethod
    def tidied(cls, config: Fields) -> Fields:
        return config | flattened(config.get("rope_parameters")) | flattened(config.get("rope_scaling"))

    @property
    def longest(self) -> int:
        return self.max_position_embeddings

    def _scaling(self) -> RotaryScaling | None:
        if self.rope_type not in ("linear", "llama3"):
            return None
        if self.factor is None:
            raise ValueError(f"the rope_type {self.rope_type} needs a factor")
        if self.rope_type == "linear":
            return RotaryScaling(factor=self.factor)
        low, high = self.low_freq_factor, self.high_freq_factor
        if not (low and high and low < high):
            raise ValueError("the rope_type llama3 needs a low_freq_factor that is below its high_freq_factor")
        length = self.original_max_position_embeddings or self.max_position_embeddings
        return RotaryScaling(factor=self.factor, length=length, turns=(low, high))

    def _sliding(self) -> list[bool]:
        """For each layer, whether it has a window."""
        return [False] * self.num_hidden_layers

    def _attention(self, slides: bool) -> Attention:
        return Attention(
            name="self_attn",
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_size=self.head_dim,
            causal=True,
            rotary=self.rope_theta,
            rotary_scaling=self._scaling(),
            dropout=self.attention_dropout,
            use_bias=self.attention_bias,
        )

    def _norm(self, name: str) -> Layer:
        return RMSNorm(name=name, epsilon=self.rms_norm_eps)

    def _after_branch(self, number: int) -> list[Layer]:
        return []

    def _layer(self, slides: bool) -> Sequence[Layer]:
        wide, bias = self.intermediate_size, self.mlp_bias
        feed_forward = (
            Dense(name="gate", units=wide, use_bias=bias, activation=ACTIVATIONS[self.hidden_act]),
            Dense(name="linear1", units=wide, use_bias=bias, inputs=("norm2",)),
            Multiply(name="gated", inputs=("gate", "linear1")),
            Dense(name="linear2", units=self.hidden_size, use_bias=bias),
        )
        return (
            *residual(1, "input", self._norm("norm1"), self._attention(slides), *self._after_branch(1)),
            *residual(2, "residual1", self._norm("norm2"), *feed_forward, *self._after_branch(2)),
        )

    def trunk(self) -> Sequence[Layer]:
        embedding = Embedding(name="embedding", input_dim=self.vocab_size, output_dim=self.hidden_size)
        return [embedding, stack(map(self._layer, self._sliding())), self._norm("norm")]

    def trunk_names(self) -> Names:
        size = self.head_dim or self.hidden_size // self.num_attention_heads
        own, shared = size * self.num_attention_heads, size * (self.num_key_value_heads or self.num_attention_heads)
        stacked = tuple(f"layers.{{}}.self_attn.{x}_proj." for x in "qkv")
        return {
            "embedding.": "embed_tokens.",
            "layers.{}.norm1.": "layers.{}.input_layernorm.",
            "layers.{}.self_attn.in_proj_": Source(stacked, heights=(own, shared, shared)),
            "layers.{}.self_attn.q_norm.": "layers.{}.self_attn.q_norm.",
            "layers.{}.self_attn.k_norm.": "layers.{}.self_attn.k_norm.",
            "layers.{}.self_attn.out_proj.": "layers.{}.self_attn.o_proj.",
            "layers.{}.norm2.": "layers.{}.post_attention_layernorm.",
            "layers.{}.gate.": "layers.{}.mlp.gate_proj.",
            "layers.{}.linear1.": "layers.{}.mlp.up_proj.",
            "layers.{}.linear2.": "layers.{}.mlp.down_proj.",
            "norm.": "norm.",
        }


class Mistral(Llama, frozen=True, kw_only=True, tag="mistral"):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096

    base_class: ClassVar[str] = "MistralModel"
    language_class: ClassVar[str] = "MistralForCausalLM"
    implemented: ClassVar[Allowed] = {**Llama.implemented, "attention_bias": (False,), "mlp_bias": (False,)}

    def _attention(self, slides: bool) -> Attention:
        return replace(super()._attention(slides), window=self.sliding_window)


class _Qwen(Llama, frozen=True, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28  # the first that has a window
    layer_types: tuple[LayerType, ...] | None = None

    implemented: ClassVar[Allowed] = {**Llama.implemented, "mlp_bias": (False,), "use_mrope": (False,)}
    usual_tokenizer: ClassVar[str] = "Qwen2Tokenizer"

    def _sliding(self) -> list[bool]:
        has_window = self.use_sliding_window and self.sliding_window is not None
        usual = [has_window and at >= self.max_window_layers for at in range(self.num_hidden_layers)]
        if any(sliding := which_slide(self.layer_types, usual)) and not has_window:
            raise ValueError("sliding_attention in layer_types needs use_sliding_window and a sliding_window")
        return sliding

    def _attention(self, slides: bool) -> Attention:
        return replace(super()._attention(slides), window=self.sliding_window if slides else None)


class Qwen2(_Qwen, frozen=True, kw_only=True, tag="qwen2"):
    base_class: ClassVar[str] = "Qwen2Model"
    language_class: ClassVar[str] = "Qwen2ForCausalLM"

    def _attention(self, slides: bool) -> Attention:
        """Whatever attention_bias says, as in `transformers`."""
        return replace(super()._attention(slides), use_bias=True, out_bias=False)


class Qwen3(_Qwen, frozen=True, kw_only=True, tag="qwen3"):
    head_dim: Size | None = 128

    base_class: ClassVar[str] = "Qwen3Model"
    language_class: ClassVar[str] = "Qwen3ForCausalLM"

    def _attention(self, slides: bool) -> Attention:
        return replace(super()._attention(slides), qk_norm=self.rms_norm_eps)


class Gemma3(Llama, frozen=True, kw_only=True, tag="gemma3_text"):
    vocab_size: Size = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Depth = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    query_pre_attn_scalar: Factor = 256.0
    rope_theta: Factor = 1e6
    local_rope_theta: Factor = 1e4
    sliding_window: Size = 4096
    sliding_window_pattern: Size = 6  # the last layer of each group of so many has no window
    layer_types: tuple[LayerType, ...] | None = None
    use_bidirectional_attention: bool | None = False

    base_class: ClassVar[str] = "Gemma3TextModel"
    language_class: ClassVar[str] = "Gemma3ForCausalLM"
    implemented: ClassVar[Allowed] = {**Llama.implemented, "local_rope_type": ("default",), "mlp_bias": (False,)}
    harmless: ClassVar[frozenset[str]] = Llama.harmless | {"_sliding_window_pattern"}
    usual_tokenizer: ClassVar[str] = "GemmaTokenizer"

    @classmethod
    def with_aliases(cls, config: Fields) -> Fields:
        return renamed(config, {"hidden_activation": "hidden_act", "rope_local_base_freq": "local_rope_theta"})

    @classmethod
    def tidied(cls, config: Fields) -> Fields:
        return by_layer_type(config)

    def _sliding(self) -> list[bool]:
        usual = [(at + 1) % self.sliding_window_pattern > 0 for at in range(self.num_hidden_layers)]
        return which_slide(self.layer_types, usual)

    def _attention(self, slides: bool) -> Attention:
        causal, scale = not self.use_bidirectional_attention, self.query_pre_attn_scalar**-0.5
        full = replace(super()._attention(slides), causal=causal, scale=scale, qk_norm=self.rms_norm_eps)
        window = self.sliding_window if causal else self.sliding_window // 2 + 1
        return replace(full, window=window, rotary=self.local_rope_theta, rotary_scaling=None) if slides else full

    def _after_branch(self, number: int) -> list[Layer]:
        return [self._norm(f"post_norm{number}")]

    def trunk(self) -> Sequence[Layer]:
        embedding, *rest = super().trunk()
        return [embedding, Rescale(name="embedding_scale", factor=self.hidden_size**0.5), *rest]

    def trunk_names(self) -> Names:
        """Its norms multiply by 1 + their weight."""
        names = {
            **super().trunk_names(),
            "layers.{}.post_norm1.": "layers.{}.post_attention_layernorm.",
            "layers.{}.norm2.": "layers.{}.pre_feedforward_layernorm.",
            "layers.{}.post_norm2.": "layers.{}.post_feedforward_layernorm.",
        }
        return names | {ours: Source(str(theirs), offset=1) for ours, theirs in names.items() if "norm" in ours}
