"""Pooling: over windows, over a whole image or sequence, or by taking one step."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count, Natural
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations import pooling
from trainctl.ir.operations.pooling import Pool, Reduction
from trainctl.ir.sliding_window import SlidingWindow
from trainctl.nn.layers.base import IMAGE, SEQUENCE, Arrays, Layer, LayerWeights, Mode, Node, Sample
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


def _reduce(reduction: str, candidates: Array, mode: Mode) -> Array:
    """Over the first axis."""
    if reduction == "avg":
        return np.asarray(candidates.mean(0))
    return np.asarray(np.take_along_axis(candidates, mode.argmax(candidates)[None], 0)[0])


class _SlidingPool(Layer, frozen=True, kw_only=True):
    size: Sizes
    stride: Sizes | None = None
    padding: Margins = 0

    reduction: ClassVar[Reduction]
    dimensions: ClassVar[int]

    def __post_init__(self) -> None:
        if any(padding >= size for padding, size in zip(self.window.before, self.window.size, strict=True)):
            raise ConfigError("padding must be less than size, or a window would hold padding alone.", ("padding",))

    @property
    def window(self) -> SlidingWindow:
        padding = pair(self.padding, self.dimensions, 0)
        size, stride = (pair(value, self.dimensions, 1) for value in (self.size, self.stride or self.size))
        return SlidingWindow(size, stride, padding, padding)

    @property
    def looks_ahead(self) -> bool:
        return self.window.looks_ahead

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return fitting_shape(self.window, shapes[0], shapes[0].features)

    def output_lengths(self, lengths: Array) -> Array:
        return output_lengths(self.window, lengths)

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(Pool(inputs[0], self.reduction, self.window))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        patches = seen_through(self.window, as_image(inputs[0]), 0 if self.reduction == "avg" else -np.inf)
        return like_input(_reduce(self.reduction, np.stack(list(patches)), mode), inputs[0])


class _Pool2d(_SlidingPool, frozen=True, kw_only=True):
    accepts: ClassVar[tuple[Kind, ...]] = ("image",)
    dimensions: ClassVar[int] = 2

    @classmethod
    def samples(cls) -> list[Sample]:
        overlapping = {"size": [3, 2], "stride": [2, 1], "padding": 1}
        return [Sample({"size": 2}, (IMAGE,)), Sample(overlapping, (IMAGE.with_features(9),))]


class _Pool1d(_SlidingPool, frozen=True, kw_only=True):
    size: Count
    stride: Count | None = None
    padding: Natural = 0

    accepts: ClassVar[tuple[Kind, ...]] = ("sequence",)
    dimensions: ClassVar[int] = 1

    @classmethod
    def samples(cls) -> list[Sample]:
        overlapping = {"size": 3, "stride": 2, "padding": 1}
        return [Sample({"size": 2}, (Shape("sequence", (7, 9)),)), Sample(overlapping, (SEQUENCE,))]


class MaxPool2d(_Pool2d, frozen=True, kw_only=True, tag="max_pool2d"):
    """The maximum of each window of an image. Padding is ignored."""

    reduction: ClassVar[Reduction] = "max"


class AvgPool2d(_Pool2d, frozen=True, kw_only=True, tag="avg_pool2d"):
    """The mean of each window of an image. Padding counts as zeros."""

    reduction: ClassVar[Reduction] = "avg"


class MaxPool1d(_Pool1d, frozen=True, kw_only=True, tag="max_pool1d"):
    """The maximum of each window along time. Padding is ignored."""

    reduction: ClassVar[Reduction] = "max"


class AvgPool1d(_Pool1d, frozen=True, kw_only=True, tag="avg_pool1d"):
    """The mean of each window along time. Padding counts as zeros."""

    reduction: ClassVar[Reduction] = "avg"


class _ToVector(Layer, frozen=True, kw_only=True):
    @property
    def looks_ahead(self) -> bool:
        return True

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return Shape("vector", (shapes[0].features,))


class _GlobalPool(_ToVector, frozen=True, kw_only=True):
    accepts: ClassVar[tuple[Kind, ...]] = ("image", "sequence")
    reduction: ClassVar[Reduction]

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (IMAGE,)), Sample({}, (SEQUENCE.with_features(19),))]

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(Pool(inputs[0], self.reduction))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return _reduce(self.reduction, as_image(inputs[0]).reshape(node.shape.features, -1).T, mode)


class GlobalMaxPool(_GlobalPool, frozen=True, kw_only=True, tag="global_max_pool"):
    """Each feature's maximum over all pixels, or over the real steps."""

    reduction: ClassVar[Reduction] = "max"


class GlobalAvgPool(_GlobalPool, frozen=True, kw_only=True, tag="global_avg_pool"):
    """Each feature's mean over all pixels, or over the real steps."""

    reduction: ClassVar[Reduction] = "avg"


class LastStep(_ToVector, frozen=True, kw_only=True, tag="last_step"):
    """The last real step. After a bidirectional layer, the reverse half comes from the first step."""

    accepts: ClassVar[tuple[Kind, ...]] = ("sequence",)

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (SEQUENCE,))]

    @staticmethod
    def _forward_features(node: Node) -> int:
        return node.shape.features // 2 if node.after_bidirectional else node.shape.features

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(pooling.LastStep(inputs[0], self._forward_features(node)))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        split = self._forward_features(node)
        return np.concatenate([inputs[0][-1, :split], inputs[0][0, split:]])


class FirstStep(LastStep, frozen=True, kw_only=True, tag="first_step"):
    """Step 0, as a vector."""

    @staticmethod
    def _forward_features(node: Node) -> int:
        return 0
