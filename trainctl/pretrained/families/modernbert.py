"""ModernBERT: an encoder with rotary positions and gated feed-forward networks, most of whose layers have a window."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from trainctl.nn.layers.attention import Attention
from trainctl.nn.layers.base import Layer
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.embedding import Embedding
from trainctl.nn.layers.layer_norm import LayerNorm
from trainctl.nn.layers.pooling import FirstStep, GlobalAvgPool
from trainctl.pretrained.families.architecture import (
    ACTIVATIONS,
    Depth,
    Epsilon,
    Factor,
    Head,
    Names,
    Rate,
    Size,
    TextArchitecture,
    dropout,
    gated_halves,
    residual,
    stack,
)
from trainctl.pretrained.families.rotary import NESTED, LayerType, by_layer_type, which_slide
from trainctl.pretrained.fields import Allowed, Fields, names, renamed


class ModernBert(TextArchitecture, frozen=True, kw_only=True, tag="modernbert"):
    vocab_size: Size = 50368
    hidden_size: Size = 768
    intermediate_size: Size = 1152
    num_hidden_layers: Depth = 22
    num_attention_heads: Size = 12
    hidden_activation: str = "gelu"
    max_position_embeddings: Size = 8192
    norm_eps: Epsilon = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    decoder_bias: bool = True
    embedding_dropout: Rate = 0.0
    attention_dropout: Rate = 0.0
    mlp_dropout: Rate = 0.0
    rope_theta: Factor = 160000.0
    local_rope_theta: Factor = 10000.0
    local_attention: Size = 128  # the window's whole width
    global_attn_every_n_layers: Size = 3
    layer_types: tuple[LayerType, ...] | None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: str = "gelu"
    classifier_bias: bool = False
    classifier_dropout: Rate = 0.0

    base_class: ClassVar[str] = "ModernBertModel"
    base_prefix: ClassVar[str] = "model"
    heads: ClassVar[Mapping[str, Head]] = {
        "ForMaskedLM": "language model",
        "ForSequenceClassification": "classes",
        "ForTokenClassification": "tags",
    }
    implemented: ClassVar[Allowed] = {
        "rope_type": ("default",),
        "local_rope_type": ("default",),
        "is_causal": (False,),
        "hidden_activation": tuple(ACTIVATIONS),
        "classifier_activation": tuple(ACTIVATIONS),
    }
    # Its code does not read the first two, which the published models have.
    harmless: ClassVar[frozenset[str]] = names("""
        layer_norm_eps position_embedding_type initializer_cutoff_factor deterministic_flash_attn reference_compile
        sparse_prediction sparse_pred_ignore_index repad_logits_with_grad
    """) | {*NESTED}
    usual_tokenizer: ClassVar[str] = "PreTrainedTokenizerFast"
    output_weight: ClassVar[str] = "decoder.weight"

    def __post_init__(self) -> None:
        self._sliding()

    @classmethod
    def with_aliases(cls, config: Fields) -> Fields:
        return renamed(config, {"global_rope_theta": "rope_theta"})

    @classmethod
    def tidied(cls, config: Fields) -> Fields:
        return by_layer_type(config)

    @property
    def longest(self) -> int:
        return self.max_position_embeddings

    def _sliding(self) -> list[bool]:
        usual = [at % self.global_attn_every_n_layers > 0 for at in range(self.num_hidden_layers)]
        return which_slide(self.layer_types, usual)

    def _norm(self, name: str) -> Layer:
        return LayerNorm(name=name, epsilon=self.norm_eps, use_bias=self.norm_bias)

    def _layer(self, index: int, slides: bool) -> Sequence[Layer]:
        attention = Attention(
            name="self_attn",
            heads=self.num_attention_heads,
            rotary=self.local_rope_theta if slides else self.rope_theta,
            window=self.local_attention // 2 + 1 if slides else None,
            dropout=self.attention_dropout,
            use_bias=self.attention_bias,
        )
        feed_forward = (
            *gated_halves(self.intermediate_size, ACTIVATIONS[self.hidden_activation], self.mlp_bias),
            *dropout("dropout", self.mlp_dropout),
            Dense(name="linear2", units=self.hidden_size, use_bias=self.mlp_bias),
        )
        norm1 = [self._norm("norm1")] if index else []  # the first follows the embedding's
        return (
            *residual(1, "input", *norm1, attention, rate=self.attention_dropout),
            *residual(2, "residual1", self._norm("norm2"), *feed_forward),
        )

    def trunk(self) -> Sequence[Layer]:
        return [
            Embedding(name="embedding", input_dim=self.vocab_size, output_dim=self.hidden_size),
            self._norm("embedding_norm"),
            *dropout("embedding_dropout", self.embedding_dropout),
            stack(self._layer(index, slides) for index, slides in enumerate(self._sliding())),
            self._norm("norm"),
        ]

    def trunk_names(self) -> Names:
        return {
            "embedding.": "embeddings.tok_embeddings.",
            "embedding_norm.": "embeddings.norm.",
            "layers.{}.norm1.": "layers.{}.attn_norm.",
            "layers.{}.self_attn.in_proj_": "layers.{}.attn.Wqkv.",
            "layers.{}.self_attn.out_proj.": "layers.{}.attn.Wo.",
            "layers.{}.norm2.": "layers.{}.mlp_norm.",
            "layers.{}.linear1.": "layers.{}.mlp.Wi.",
            "layers.{}.linear2.": "layers.{}.mlp.Wo.",
            "norm.": "final_norm.",
        }

    def head(self) -> Sequence[Layer]:
        activation = ACTIVATIONS[self.classifier_activation]
        dense = Dense(name="head.dense", units=self.hidden_size, activation=activation, use_bias=self.classifier_bias)
        layers = [dense, self._norm("head.norm")]
        if self.head_kind == "language model":
            output = Dense(name="head.output", units=self.vocab_size, use_bias=self.decoder_bias, share=self.tied_to)
            return [*layers, output]
        if self.head_kind == "classes":
            layers.insert(0, (FirstStep if self.classifier_pooling == "cls" else GlobalAvgPool)(name="head.pooled"))
        output = Dense(name="head.output", units=self.num_labels)
        return [*layers, *dropout("head.dropout", self.classifier_dropout), output]

    def head_names(self) -> Names:
        output = "decoder." if self.head_kind == "language model" else "classifier."
        return {"head.dense.": "head.dense.", "head.norm.": "head.norm.", "head.output.": output}
