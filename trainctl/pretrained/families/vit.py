"""The vision transformer: an encoder over an image's patches, after a class token."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

import msgspec

from trainctl.core.shapes import Shape
from trainctl.nn.layers.attention import Attention
from trainctl.nn.layers.base import Layer
from trainctl.nn.layers.composite import Block
from trainctl.nn.layers.convolution import Conv2d
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.layer_norm import LayerNorm
from trainctl.nn.layers.learned_rows import ClassToken
from trainctl.nn.layers.pooling import FirstStep
from trainctl.nn.layers.position import Position
from trainctl.nn.renaming import Source
from trainctl.pretrained.families.architecture import (
    ACTIVATIONS,
    Depth,
    Epsilon,
    ImageArchitecture,
    Names,
    Rate,
    Size,
    dropout,
    residual,
)
from trainctl.pretrained.fields import Allowed, names

# Not tuple[Size, Size]: in a union with a bounded number, that makes msgspec 0.23 crash the garbage collector.
Sides = Size | Annotated[tuple[Size, ...], msgspec.Meta(min_length=2, max_length=2)]


def pair(sides: Sides) -> tuple[int, int]:
    return (sides, sides) if isinstance(sides, int) else (sides[0], sides[1])


class Vit(ImageArchitecture, frozen=True, kw_only=True, tag="vit"):
    hidden_size: Size = 768
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: Rate = 0.0
    attention_probs_dropout_prob: Rate = 0.0
    layer_norm_eps: Epsilon = 1e-12
    image_size: Sides = 224
    patch_size: Sides = 16

    pooling: ClassVar[str] = "first_step"
    reads_any_size: ClassVar[bool] = False
    base_class: ClassVar[str] = "ViTModel"
    base_prefix: ClassVar[str] = "vit"
    implemented: ClassVar[Allowed] = {"qkv_bias": (True,), "is_causal": (False,), "hidden_act": tuple(ACTIVATIONS)}
    harmless: ClassVar[frozenset[str]] = names("encoder_stride pooler_act pooler_output_size vocab_size")

    def objection_to(self, shape: Shape) -> str | None:
        sides = pair(self.image_size)
        if shape.kind == "image" and shape.dims[1:] != sides:
            return f"has positions only for images of {list(sides)}, but gets {shape}. Leave data.shape out."
        return super().objection_to(shape)

    def trunk(self) -> Sequence[Layer]:
        (height, width), patch = pair(self.image_size), pair(self.patch_size)
        norm1, norm2, norm = (LayerNorm(name=x, epsilon=self.layer_norm_eps) for x in ("norm1", "norm2", "norm"))
        attention = Attention(
            name="self_attn", heads=self.num_attention_heads, dropout=self.attention_probs_dropout_prob
        )
        widen = Dense(name="linear1", units=self.intermediate_size, activation=ACTIVATIONS[self.hidden_act])
        rate = self.hidden_dropout_prob
        each = (
            *residual(1, "input", norm1, attention, rate=rate),
            *residual(2, "residual1", norm2, widen, Dense(name="linear2", units=self.hidden_size), rate=rate),
        )
        return [
            Conv2d(name="patches", channels=self.hidden_size, kernel=patch, stride=patch),
            ClassToken(name="class_token"),
            Position(name="position", max_length=1 + (height // patch[0]) * (width // patch[1])),
            *dropout("embedding_dropout", rate),
            Block(name="layers", repeat=self.num_hidden_layers, layers=each),
            norm,
        ]

    def trunk_names(self) -> Names:
        each = "encoder.layer.{}."
        return {
            "patches.": "embeddings.patch_embeddings.projection.",
            "class_token.weight": Source("embeddings.cls_token", leading_axes=1),
            "position.weight": Source("embeddings.position_embeddings", leading_axes=1),
            "layers.{}.norm1.": each + "layernorm_before.",
            "layers.{}.self_attn.in_proj_": tuple(f"{each}attention.attention.{x}." for x in ("query", "key", "value")),
            "layers.{}.self_attn.out_proj.": each + "attention.output.dense.",
            "layers.{}.norm2.": each + "layernorm_after.",
            "layers.{}.linear1.": each + "intermediate.dense.",
            "layers.{}.linear2.": each + "output.dense.",
            "norm.": "layernorm.",
        }

    def head(self) -> Sequence[Layer]:
        return [FirstStep(name="head.first_step"), Dense(name="head.output", units=self.num_labels)]

    def head_names(self) -> Names:
        return {"head.output.": "classifier."}
