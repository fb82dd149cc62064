"""GPT-2: a decoder with learned positions, whose norms come before its branches."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from trainctl.nn.layers.attention import Attention
from trainctl.nn.layers.base import Layer
from trainctl.nn.layers.composite import Block
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.embedding import Embedding
from trainctl.nn.layers.layer_norm import LayerNorm
from trainctl.nn.layers.position import Position
from trainctl.nn.renaming import Source
from trainctl.pretrained.families.architecture import ACTIVATIONS, Depth, Epsilon, Names, Rate, Size, dropout, residual
from trainctl.pretrained.families.decoder import Decoder
from trainctl.pretrained.fields import Allowed, names


class Gpt2(Decoder, frozen=True, kw_only=True, tag="gpt2"):
    vocab_size: Size = 50257
    n_embd: Size = 768
    n_layer: Depth = 12
    n_head: Size = 12
    n_inner: Size | None = None
    n_positions: Size = 1024
    activation_function: str = "gelu_new"
    embd_pdrop: Rate = 0.1
    attn_pdrop: Rate = 0.1
    resid_pdrop: Rate = 0.1
    layer_norm_epsilon: Epsilon = 1e-5

    base_class: ClassVar[str] = "GPT2Model"
    language_class: ClassVar[str] = "GPT2LMHeadModel"
    base_prefix: ClassVar[str] = "transformer"
    implemented: ClassVar[Allowed] = {
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "is_causal": (True,),
        "activation_function": tuple(ACTIVATIONS),
    }
    harmless: ClassVar[frozenset[str]] = names("""
        n_ctx n_special predict_special_tokens reorder_and_upcast_attn is_decoder classifier_dropout hidden_dropout
        summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout
    """)
    aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    usual_tokenizer: ClassVar[str] = "GPT2Tokenizer"

    @property
    def longest(self) -> int:
        return self.n_positions

    def trunk(self) -> Sequence[Layer]:
        norm1, norm2, norm = (LayerNorm(name=x, epsilon=self.layer_norm_epsilon) for x in ("norm1", "norm2", "norm"))
        attention = Attention(name="self_attn", heads=self.n_head, causal=True, dropout=self.attn_pdrop)
        activation = ACTIVATIONS[self.activation_function]
        widen = Dense(name="linear1", units=self.n_inner or 4 * self.n_embd, activation=activation)
        each = (
            *residual(1, "input", norm1, attention, rate=self.resid_pdrop),
            *residual(2, "residual1", norm2, widen, Dense(name="linear2", units=self.n_embd), rate=self.resid_pdrop),
        )
        return [
            Embedding(name="embedding", input_dim=self.vocab_size, output_dim=self.n_embd),
            Position(name="position", max_length=self.n_positions),
            *dropout("embedding_dropout", self.embd_pdrop),
            Block(name="layers", repeat=self.n_layer, layers=each),
            norm,
        ]

    def trunk_names(self) -> Names:
        return {
            "embedding.": "wte.",
            "position.": "wpe.",
            "layers.{}.norm1.": "h.{}.ln_1.",
            "layers.{}.self_attn.in_proj_": Source("h.{}.attn.c_attn.", transposed=True),
            "layers.{}.self_attn.out_proj.": Source("h.{}.attn.c_proj.", transposed=True),
            "layers.{}.norm2.": "h.{}.ln_2.",
            "layers.{}.linear1.": Source("h.{}.mlp.c_fc.", transposed=True),
            "layers.{}.linear2.": Source("h.{}.mlp.c_proj.", transposed=True),
            "norm.": "ln_f.",
        }
