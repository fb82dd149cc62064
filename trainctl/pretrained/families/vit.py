"""Vision transformers: encoders over an image's patches, after a class token."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.shapes import Shape
from trainctl.nn.layers.attention import Attention
from trainctl.nn.layers.base import Layer
from trainctl.nn.layers.combine import Concat
from trainctl.nn.layers.composite import Block
from trainctl.nn.layers.convolution import Conv2d
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.layer_norm import LayerNorm
from trainctl.nn.layers.learned_rows import ClassToken
from trainctl.nn.layers.pooling import FirstStep, GlobalAvgPool
from trainctl.nn.layers.position import Position
from trainctl.nn.layers.reshape import Transpose
from trainctl.nn.layers.scale import Scale
from trainctl.nn.layers.slice import Slice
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
    gated_halves,
    residual,
)
from trainctl.pretrained.fields import Allowed, Fields, names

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
    usual_processor: ClassVar[str] = "ViT"
    base_class: ClassVar[str] = "ViTModel"
    base_prefix: ClassVar[str] = "vit"
    implemented: ClassVar[Allowed] = {"qkv_bias": (True,), "is_causal": (False,), "hidden_act": tuple(ACTIVATIONS)}
    harmless: ClassVar[frozenset[str]] = names(
        "encoder_stride pooler_act pooler_output_size vocab_size max_position_embeddings"
    )
    drops_branches: ClassVar[bool] = True

    def objection_to(self, shape: Shape) -> str | None:
        sides = pair(self.image_size)
        if not self.reads_any_size and shape.kind == "image" and shape.dims[1:] != sides:
            return f"has positions only for images of {list(sides)}, but gets {shape}. Leave data.shape out."
        return super().objection_to(shape)

    @property
    def _grid(self) -> tuple[int, int]:
        """The patches down and across, for which it has positions."""
        (height, width), patch = pair(self.image_size), pair(self.patch_size)
        return height // patch[0], width // patch[1]

    def _steps(self) -> list[Layer]:
        return [ClassToken(name="class_token"), Position(name="position", max_length=1 + math.prod(self._grid))]

    def _widening(self) -> list[Layer]:
        return [Dense(name="linear1", units=self.intermediate_size, activation=ACTIVATIONS[self.hidden_act])]

    def _after_branch(self, number: int) -> list[Layer]:
        return []

    def trunk(self) -> Sequence[Layer]:
        norm1, norm2, norm = (LayerNorm(name=x, epsilon=self.layer_norm_eps) for x in ("norm1", "norm2", "norm"))
        attention = Attention(
            name="self_attn", heads=self.num_attention_heads, dropout=self.attention_probs_dropout_prob
        )
        feed_forward = *self._widening(), Dense(name="linear2", units=self.hidden_size)
        rate, patch = self.hidden_dropout_prob, pair(self.patch_size)
        branch_rate = rate if self.drops_branches else 0
        each = (
            *residual(1, "input", norm1, attention, *self._after_branch(1), rate=branch_rate),
            *residual(2, "residual1", norm2, *feed_forward, *self._after_branch(2), rate=branch_rate),
        )
        return [
            Conv2d(name="patches", channels=self.hidden_size, kernel=patch, stride=patch),
            *self._steps(),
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


class Dinov2(Vit, frozen=True, kw_only=True, tag="dinov2"):
    """Its positions are resized to the image, and each branch ends in a learned scale."""

    layer_norm_eps: Epsilon = 1e-6
    patch_size: Sides = 14
    mlp_ratio: Annotated[float, msgspec.Meta(ge=1, le=1000)] = 4
    use_swiglu_ffn: bool = False

    reads_any_size: ClassVar[bool] = True
    adds_mean: ClassVar[bool] = True
    usual_processor: ClassVar[str] = "Bit"
    base_class: ClassVar[str] = "Dinov2Model"
    base_prefix: ClassVar[str] = "dinov2"
    implemented: ClassVar[Allowed] = {**Vit.implemented, "drop_path_rate": (0,)}
    # For fresh weights, masked patches, and the class Dinov2Backbone.
    harmless: ClassVar[frozenset[str]] = names("""
        layerscale_value use_mask_token apply_layernorm reshape_hidden_states out_features out_indices stage_names
        _out_features _out_indices
    """)
    exported: ClassVar[Fields] = {"use_mask_token": False}  # a run does not keep that token
    drops_branches: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not 0 < self._grid[0] == self._grid[1]:
            raise ValueError("image_size and patch_size do not give a square of patches")

    def _steps(self) -> list[Layer]:
        return [ClassToken(name="class_token", position_grid=self._grid[0])]

    def _widening(self) -> list[Layer]:
        units = int(self.hidden_size * self.mlp_ratio)
        if self.use_swiglu_ffn:
            return gated_halves(8 * math.ceil(2 * units // 3 / 8), "silu", use_bias=True)
        return [Dense(name="linear1", units=units, activation=ACTIVATIONS[self.hidden_act])]

    def _after_branch(self, number: int) -> list[Layer]:
        return [Scale(name=f"scale{number}", per_feature=True)]

    def trunk_names(self) -> Names:
        each, (first, second) = (
            "encoder.layer.{}.",
            ("weights_in", "weights_out") if self.use_swiglu_ffn else ("fc1", "fc2"),
        )
        return {
            **super().trunk_names(),
            "class_token.positions": Source("embeddings.position_embeddings", leading_axes=1),
            "layers.{}.norm1.": each + "norm1.",
            "layers.{}.norm2.": each + "norm2.",
            "layers.{}.scale{}.weight": each + "layer_scale{}.lambda1",
            "layers.{}.linear1.": f"{each}mlp.{first}.",
            "layers.{}.linear2.": f"{each}mlp.{second}.",
        }

    def head(self) -> Sequence[Layer]:
        """It reads the class token beside the patches' mean."""
        return [
            Transpose(name="head.by_feature", axes=(1, 0)),
            Slice(name="head.patches", start=1),
            Transpose(name="head.by_patch", axes=(1, 0)),
            GlobalAvgPool(name="head.mean"),
            FirstStep(name="head.first_step", inputs=("norm",)),
            Concat(name="head.joined", inputs=("head.first_step", "head.mean")),
            Dense(name="head.output", units=self.num_labels),
        ]

    def plain_head(self) -> Sequence[Layer]:
        return super().head()

    def from_plain_head(self, tensors: dict[str, Array]) -> dict[str, Array]:
        weight = tensors["head.output.weight"]
        return tensors | {"head.output.weight": np.hstack([weight, np.zeros_like(weight)])}
