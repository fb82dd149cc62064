"""BERT and its kin: encoders with learned positions, whose norms follow their residuals."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

import msgspec

from trainctl.nn.layers.attention import Attention
from trainctl.nn.layers.base import Layer
from trainctl.nn.layers.combine import Add
from trainctl.nn.layers.composite import Block
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.embedding import Embedding
from trainctl.nn.layers.layer_norm import LayerNorm
from trainctl.nn.layers.learned_rows import TokenType
from trainctl.nn.layers.pooling import FirstStep
from trainctl.nn.layers.position import Position
from trainctl.nn.layers.wiring import SECOND_INPUT
from trainctl.nn.renaming import Source
from trainctl.pretrained.families.architecture import (
    ACTIVATIONS,
    Depth,
    Epsilon,
    Head,
    Names,
    Rate,
    Size,
    TextArchitecture,
    dropout,
    residual,
)
from trainctl.pretrained.fields import Allowed, Fields, names


class Bert(TextArchitecture, frozen=True, kw_only=True, tag="bert"):
    vocab_size: Size = 30522
    hidden_size: Size = 768
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: Rate = 0.1
    attention_probs_dropout_prob: Rate = 0.1
    classifier_dropout: Rate | None = None
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: Epsilon = 1e-12

    base_class: ClassVar[str] = "BertModel"
    base_prefix: ClassVar[str] = "bert"
    heads: ClassVar[Mapping[str, Head]] = {
        "ForMaskedLM": "language model",
        "ForPreTraining": "language model",
        "ForSequenceClassification": "classes",
        "ForTokenClassification": "tags",
    }
    implemented: ClassVar[Allowed] = {
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "is_causal": (False,),
        "hidden_act": tuple(ACTIVATIONS),
    }
    # Most are left over from the first BERTs, whose code did not read them either.
    harmless: ClassVar[frozenset[str]] = names("""
        directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type
        embedding_size
    """)
    usual_tokenizer: ClassVar[str] = "BertTokenizer"
    output_weight: ClassVar[str] = "cls.predictions.decoder.weight"
    has_token_types: ClassVar[bool] = True
    drops_after_attention: ClassVar[bool] = True
    relative_buckets: ClassVar[int | None] = None

    @property
    def longest(self) -> int:
        return self.max_position_embeddings

    def _norm(self, name: str) -> Layer:
        return LayerNorm(name=name, epsilon=self.layer_norm_eps)

    def trunk(self) -> Sequence[Layer]:
        rate = self.hidden_dropout_prob
        attention = Attention(
            name="self_attn",
            heads=self.num_attention_heads,
            dropout=self.attention_probs_dropout_prob,
            relative_buckets=self.relative_buckets,
        )
        widen = Dense(name="linear1", units=self.intermediate_size, activation=ACTIVATIONS[self.hidden_act])
        each = (
            *residual(1, "input", attention, rate=rate if self.drops_after_attention else 0),
            self._norm("norm1"),
            *residual(2, "norm1", widen, Dense(name="linear2", units=self.hidden_size), rate=rate),
            self._norm("norm2"),
        )
        return [
            Embedding(name="embedding", input_dim=self.vocab_size, output_dim=self.hidden_size),
            *([TokenType(name="token_type", types=self.type_vocab_size)] if self.has_token_types else []),
            Position(name="position", max_length=self.longest),
            self._norm("embedding_norm"),
            *dropout("embedding_dropout", rate),
            Block(name="layers", repeat=self.num_hidden_layers, layers=each),
        ]

    @property
    def has_segments(self) -> bool:
        return self.has_token_types and self.type_vocab_size > 1

    def with_segments(self, layers: Sequence[Layer]) -> Sequence[Layer]:
        words, _, *rest = layers
        types = Embedding(
            name="token_type", inputs=(SECOND_INPUT,), input_dim=self.type_vocab_size, output_dim=self.hidden_size
        )
        return [words, types, Add(name="with_token_type", inputs=("embedding", "token_type")), *rest]

    def trunk_names(self) -> Names:
        each = "encoder.layer.{}."
        return {
            "embedding.": "embeddings.word_embeddings.",
            "token_type.": "embeddings.token_type_embeddings.",
            "position.": Source(
                "embeddings.position_embeddings.", unused_rows=self.max_position_embeddings - self.longest
            ),
            "embedding_norm.": "embeddings.LayerNorm.",
            "layers.{}.self_attn.in_proj_": tuple(f"{each}attention.self.{x}." for x in ("query", "key", "value")),
            "layers.{}.self_attn.out_proj.": each + "attention.output.dense.",
            "layers.{}.norm1.": each + "attention.output.LayerNorm.",
            "layers.{}.linear1.": each + "intermediate.dense.",
            "layers.{}.linear2.": each + "output.dense.",
            "layers.{}.norm2.": each + "output.LayerNorm.",
            "head.pooler.": "pooler.dense.",
        }

    def head(self) -> Sequence[Layer]:
        if self.head_kind == "language model":
            return [
                Dense(name="head.dense", units=self.hidden_size, activation=ACTIVATIONS[self._head_activation]),
                self._norm("head.norm"),
                Dense(name="head.output", units=self.vocab_size, share=self.tied_to),
            ]
        pooling = [FirstStep(name="head.first_step"), *self._pooler()] if self.head_kind == "classes" else []
        return [*pooling, *dropout("head.dropout", self._head_rate), Dense(name="head.output", units=self.num_labels)]

    @property
    def _head_activation(self) -> str:
        return self.hidden_act

    @property
    def _head_rate(self) -> float:
        return self.hidden_dropout_prob if self.classifier_dropout is None else self.classifier_dropout

    def _pooler(self) -> list[Layer]:
        return [Dense(name="head.pooler", units=self.hidden_size, activation="tanh")]

    def head_names(self) -> Names:
        if self.head_kind != "language model":
            return {"head.output.": "classifier."}
        return {
            "head.dense.": "cls.predictions.transform.dense.",
            "head.norm.": "cls.predictions.transform.LayerNorm.",
            "head.output.": "cls.predictions." if self.tie_word_embeddings else "cls.predictions.decoder.",
        }


class Roberta(Bert, frozen=True, kw_only=True, tag="roberta"):
    vocab_size: Size = 50265
    pad_token_id: Annotated[int, msgspec.Meta(ge=0)] = 1

    base_class: ClassVar[str] = "RobertaModel"
    base_prefix: ClassVar[str] = "roberta"
    usual_tokenizer: ClassVar[str] = "RobertaTokenizer"
    output_weight: ClassVar[str] = "lm_head.decoder.weight"

    def __post_init__(self) -> None:
        if self.longest < 1:
            raise ValueError("max_position_embeddings leaves no position after pad_token_id")

    @property
    def longest(self) -> int:
        """Its positions count from the one after the padding's id."""
        return self.max_position_embeddings - self.pad_token_id - 1

    @property
    def _head_activation(self) -> str:
        return "gelu"

    def _pooler(self) -> list[Layer]:
        dense = Dense(name="head.dense", units=self.hidden_size, activation="tanh")
        return [*dropout("head.first_dropout", self._head_rate), dense]

    def head_names(self) -> Names:
        if self.head_kind == "tags":
            return {"head.output.": "classifier."}
        if self.head_kind == "classes":
            return {"head.dense.": "classifier.dense.", "head.output.": "classifier.out_proj."}
        return {
            "head.dense.": "lm_head.dense.",
            "head.norm.": "lm_head.layer_norm.",
            "head.output.": "lm_head." if self.tie_word_embeddings else "lm_head.decoder.",
        }


class XlmRoberta(Roberta, frozen=True, kw_only=True, tag="xlm-roberta"):
    vocab_size: Size = 30522

    base_class: ClassVar[str] = "XLMRobertaModel"
    usual_tokenizer: ClassVar[str] = "XLMRobertaTokenizer"


class MpNet(Roberta, frozen=True, kw_only=True, tag="mpnet"):
    vocab_size: Size = 30527

    base_class: ClassVar[str] = "MPNetModel"
    base_prefix: ClassVar[str] = "mpnet"
    # Its code has these two numbers written in.
    implemented: ClassVar[Allowed] = {**Bert.implemented, "relative_attention_num_buckets": (32,), "pad_token_id": (1,)}
    usual_tokenizer: ClassVar[str] = "MPNetTokenizer"
    has_token_types: ClassVar[bool] = False
    relative_buckets: ClassVar[int | None] = 32

    @property
    def _head_rate(self) -> float:
        return self.hidden_dropout_prob

    def trunk_names(self) -> Names:
        each = "encoder.layer.{}.attention."
        return {
            **super().trunk_names(),
            "layers.0.self_attn.relative_bias": "encoder.relative_attention_bias.weight",
            "layers.{}.self_attn.in_proj_": tuple(f"{each}attn.{x}." for x in "qkv"),
            "layers.{}.self_attn.out_proj.": each + "attn.o.",
            "layers.{}.norm1.": each + "LayerNorm.",
        }


_DISTILBERT_KEYS = {
    "dim": "hidden_size", "n_layers": "num_hidden_layers", "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size", "activation": "hidden_act", "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}  # fmt: skip


class DistilBert(Bert, frozen=True, kw_only=True, tag="distilbert"):
    num_hidden_layers: Depth = 6
    seq_classif_dropout: Rate = 0.2

    base_class: ClassVar[str] = "DistilBertModel"
    base_prefix: ClassVar[str] = "distilbert"
    implemented: ClassVar[Allowed] = {
        **Bert.implemented,
        "sinusoidal_pos_embds": (False,),
        "activation": tuple(ACTIVATIONS),
    }
    harmless: ClassVar[frozenset[str]] = Bert.harmless | {*_DISTILBERT_KEYS, "qa_dropout", "tie_weights_"}
    aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }
    output_weight: ClassVar[str] = "vocab_projector.weight"
    has_token_types: ClassVar[bool] = False
    drops_after_attention: ClassVar[bool] = False

    @classmethod
    def with_aliases(cls, config: Fields) -> Fields:
        """BERT's other names, such as hidden_act, mean nothing to it."""
        return {
            name: value for name, value in super().with_aliases(config).items() if name not in _DISTILBERT_KEYS.values()
        }

    @classmethod
    def tidied(cls, config: Fields) -> Fields:
        renamed = {usual: config[own] for own, usual in _DISTILBERT_KEYS.items() if own in config}
        return config | renamed | {"layer_norm_eps": 1e-12}

    def trunk_names(self) -> Names:
        each = "transformer.layer.{}."
        return {
            "embedding.": "embeddings.word_embeddings.",
            "position.": "embeddings.position_embeddings.",
            "embedding_norm.": "embeddings.LayerNorm.",
            "layers.{}.self_attn.in_proj_": tuple(f"{each}attention.{x}_lin." for x in "qkv"),
            "layers.{}.self_attn.out_proj.": each + "attention.out_lin.",
            "layers.{}.norm1.": each + "sa_layer_norm.",
            "layers.{}.linear1.": each + "ffn.lin1.",
            "layers.{}.linear2.": each + "ffn.lin2.",
            "layers.{}.norm2.": each + "output_layer_norm.",
        }

    @property
    def _head_rate(self) -> float:
        return self.seq_classif_dropout if self.head_kind == "classes" else self.hidden_dropout_prob

    def _pooler(self) -> list[Layer]:
        return [Dense(name="head.dense", units=self.hidden_size, activation="relu")]

    def head_names(self) -> Names:
        if self.head_kind != "language model":
            return {"head.dense.": "pre_classifier.", "head.output.": "classifier."}
        return {
            "head.dense.": "vocab_transform.",
            "head.norm.": "vocab_layer_norm.",
            "head.output.": "vocab_projector.",
        }
