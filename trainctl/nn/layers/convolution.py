"""Convolutions over an image, or along time."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count, Natural
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.convolution import Convolution
from trainctl.ir.sliding_window import SlidingWindow
from trainctl.nn.layers.activation import OptionalFunction, activate, reference_activation
from trainctl.nn.layers.base import IMAGE, SEQUENCE, Arrays, Layer, LayerWeights, Mode, Node, Sample, feature_axis
from trainctl.nn.layers.sliding import (
    Margins,
    Sizes,
    as_image,
    fitting_shape,
    like_input,
    output_lengths,
    pair,
    seen_through,
)
from trainctl.nn.layers.tensors import TensorSpec


class _Convolution(Layer, frozen=True, kw_only=True):
    channels: Count
    kernel: Sizes
    stride: Sizes = 1
    padding: Margins | Literal["same"] = 0
    dilation: Sizes = 1
    groups: Count = 1
    activation: OptionalFunction = None
    use_bias: bool = True

    dimensions: ClassVar[int]

    def __post_init__(self) -> None:
        if self.padding == "same" and self.window.stride != (1, 1):
            raise ConfigError("padding: same needs stride 1. Give the padding as a number.", ("padding",))
        if self.channels % self.groups:
            raise ConfigError(f"groups ({self.groups}) must divide channels ({self.channels}).", ("groups",))

    @property
    def window(self) -> SlidingWindow:
        size, stride, dilation = (
            pair(value, self.dimensions, 1) for value in (self.kernel, self.stride, self.dilation)
        )
        if self.padding != "same":
            padding = pair(self.padding, self.dimensions, 0)
            return SlidingWindow(size, stride, padding, padding, dilation)
        down, across = (dilation[axis] * (size[axis] - 1) for axis in (0, 1))
        return SlidingWindow(size, stride, (down // 2, across // 2), (down - down // 2, across - across // 2), dilation)

    @property
    def looks_ahead(self) -> bool:
        return self.window.looks_ahead

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        if shapes[0].features % self.groups:
            raise ConfigError(
                f"has {self.groups} groups, which do not divide the {shapes[0].features} channels of a {shapes[0]}.",
                ("groups",),
            )
        return fitting_shape(self.window, shapes[0], self.channels)

    def output_lengths(self, lengths: Array) -> Array:
        return output_lengths(self.window, lengths)

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        shape = (self.channels, shapes[0].features // self.groups, *self.window.size[: self.dimensions])
        specs = {"weight": TensorSpec(shape, "weight", axes=(*range(2, len(shape)), 1, 0))}
        return specs | ({"bias": TensorSpec((self.channels,), "zeros")} if self.use_bias else {})

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        y = graph.add(Convolution(inputs[0], weights["weight"], weights.get("bias"), self.window, self.groups))
        return activate(graph, y, self.activation)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        patches = np.stack(list(seen_through(self.window, as_image(inputs[0]), 0)), axis=1)  # (channels, places, H, W)
        filters = tensors["weight"].reshape(self.groups, self.channels // self.groups, -1)
        by_pixel = mode.multiply(patches.reshape(self.groups, filters.shape[2], -1).swapaxes(1, 2), filters)
        y = by_pixel.swapaxes(1, 2).reshape(self.channels, *patches.shape[2:])
        if self.use_bias:
            y = y + tensors["bias"][:, None, None]
        return reference_activation(self.activation, like_input(y, inputs[0]), feature_axis(node.shape), mode)


class Conv2d(_Convolution, frozen=True, kw_only=True, tag="conv2d"):
    """A convolution over an image. Sizes are one number, or [height, width]."""

    accepts: ClassVar[tuple[Kind, ...]] = ("image",)
    dimensions: ClassVar[int] = 2

    @classmethod
    def samples(cls) -> list[Sample]:
        grouped = {"channels": 6, "kernel": [3, 2], "stride": [2, 1], "padding": 1, "groups": 2, "activation": "tanh"}
        return [
            Sample({"channels": 5, "kernel": 3, "activation": "relu"}, (IMAGE,)),
            Sample({"channels": 19, "kernel": 2, "dilation": [3, 2], "padding": "same", "use_bias": False}, (IMAGE,)),
            Sample(grouped, (IMAGE.with_features(4),)),
            Sample({"channels": 9, "kernel": 3, "stride": 2, "padding": 1, "groups": 9}, (IMAGE.with_features(9),)),
        ]


class Conv1d(_Convolution, frozen=True, kw_only=True, tag="conv1d"):
    """A convolution along time."""

    kernel: Count
    stride: Count = 1
    padding: Natural | Literal["same"] = 0
    dilation: Count = 1

    accepts: ClassVar[tuple[Kind, ...]] = ("sequence",)
    dimensions: ClassVar[int] = 1

    @classmethod
    def samples(cls) -> list[Sample]:
        return [
            Sample({"channels": 9, "kernel": 4, "padding": "same", "activation": "relu"}, (SEQUENCE,)),
            Sample({"channels": 4, "kernel": 3, "stride": 2, "padding": 3, "dilation": 2}, (SEQUENCE,)),
            Sample({"channels": 5, "kernel": 3, "groups": 5}, (Shape("sequence", (7, 5)),)),
        ]
