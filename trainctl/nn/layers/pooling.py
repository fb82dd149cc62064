"""Pooling: over windows, over a whole image or sequence, or by taking one step."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count, Natural
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations import pooling
from trainctl.ir.operations.pooling import Pool, Reduction
from trainctl.ir.sliding_window import Pair, SlidingWindow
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
        return candidates.mean(0)
    return np.take_along_axis(candidates, mode.argmax(candidates)[None], 0)[0]


class _SlidingPool(Layer, frozen=True, kw_only=True):
    size: Sizes
    stride: Sizes | None = None
    padding: Margins = 0
    # Keys that are unset are not written out, so stored configs and the records of sweeps stay as they are.
    ceil_mode: bool | None = None

    reduction: ClassVar[Reduction]
    dimensions: ClassVar[int]

    def __post_init__(self) -> None:
        if any(padding >= size for padding, size in zip(self.window.before, self.window.size, strict=True)):
            raise ConfigError(
                "padding must be less than size, or a pooling window would contain only padding.", ("padding",)
            )

    @property
    def window(self) -> SlidingWindow:
        padding = pair(self.padding, self.dimensions, 0)
        size, stride = (pair(value, self.dimensions, 1) for value in (self.size, self.stride or self.size))
        if not self.ceil_mode:
            return SlidingWindow(size, stride, padding, padding)
        # Room for a last window that hangs over the end, as long as it starts inside.
        down, across = (min(padding[axis] + stride[axis], size[axis]) - 1 for axis in (0, 1))
        return SlidingWindow(size, stride, padding, (down, across))

    @property
    def counted(self) -> Pair | None:
        return None

    @property
    def looks_ahead(self) -> bool:
        return self.window.looks_ahead

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return fitting_shape(self.window, shapes[0], shapes[0].features)

    def output_lengths(self, lengths: Array) -> Array:
        return output_lengths(self.window, lengths)

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(Pool(inputs[0], self.reduction, self.window, self.counted))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        window, x = self.window, as_image(inputs[0])
        patches = seen_through(window, x, 0 if self.reduction == "avg" else -np.inf)
        y = _reduce(self.reduction, np.stack(list(patches)), mode)
        if self.counted:  # divide by the share of each window that counts
            counts = np.pad(np.ones((1, *x.shape[1:])), ((0, 0), *zip(self.counted, self.counted, strict=True)), "edge")
            before, after = (tuple(np.subtract(side, self.counted).tolist()) for side in (window.before, window.after))
            y = y / np.mean(list(seen_through(replace(window, before=before, after=after), counts, 0)), axis=0)
        return like_input(y, inputs[0])


def _counted_padding(pool: _SlidingPool, count_include_pad: bool | None) -> Pair | None:
    """What hangs over the padding, by ceil_mode, never counts."""
    window = pool.window
    counted = (0, 0) if count_include_pad is False else window.before
    return None if counted == window.after else counted


class _Pool2d(_SlidingPool, frozen=True, kw_only=True):
    accepts: ClassVar[tuple[Kind, ...]] = ("image",)
    dimensions: ClassVar[int] = 2

    @classmethod
    def samples(cls) -> list[Sample]:
        overlapping = {"size": [3, 2], "stride": [2, 1], "padding": 1}
        samples = [Sample({"size": 2}, (IMAGE,)), Sample(overlapping, (IMAGE.with_features(9),))]
        return [*samples, Sample({"size": 3, "stride": 2, "padding": [0, 1], "ceil_mode": True}, (IMAGE,))]


class _Pool1d(_SlidingPool, frozen=True, kw_only=True):
    size: Count
    stride: Count | None = None
    padding: Natural = 0

    accepts: ClassVar[tuple[Kind, ...]] = ("sequence",)
    dimensions: ClassVar[int] = 1

    @classmethod
    def samples(cls) -> list[Sample]:
        overlapping = {"size": 3, "stride": 2, "padding": 1}
        samples = [Sample({"size": 2}, (Shape("sequence", (7, 9)),)), Sample(overlapping, (SEQUENCE,))]
        return [*samples, Sample(overlapping | {"ceil_mode": True}, (SEQUENCE,))]


class MaxPool2d(_Pool2d, frozen=True, kw_only=True, tag="max_pool2d"):
    """The maximum of each sliding window over an image. Padding is ignored."""

    reduction: ClassVar[Reduction] = "max"


class AvgPool2d(_Pool2d, frozen=True, kw_only=True, tag="avg_pool2d"):
    """The mean of each sliding window over an image. Padding counts as zeros, unless `count_include_pad` is false."""

    count_include_pad: bool | None = None

    reduction: ClassVar[Reduction] = "avg"

    @classmethod
    def samples(cls) -> list[Sample]:
        return [
            *super().samples(),
            Sample({"size": 3, "stride": 2, "padding": 1, "count_include_pad": False}, (IMAGE,)),
        ]

    @property
    def counted(self) -> Pair | None:
        return _counted_padding(self, self.count_include_pad)


class MaxPool1d(_Pool1d, frozen=True, kw_only=True, tag="max_pool1d"):
    """The maximum of each sliding window along time. Padding is ignored."""

    reduction: ClassVar[Reduction] = "max"


class AvgPool1d(_Pool1d, frozen=True, kw_only=True, tag="avg_pool1d"):
    """The mean of each sliding window along time. Padding counts as zeros, unless `count_include_pad` is false."""

    count_include_pad: bool | None = None

    reduction: ClassVar[Reduction] = "avg"

    @classmethod
    def samples(cls) -> list[Sample]:
        return [*super().samples(), Sample({"size": 4, "padding": 2, "count_include_pad": False}, (SEQUENCE,))]

    @property
    def counted(self) -> Pair | None:
        return _counted_padding(self, self.count_include_pad)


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
    """Each feature's maximum over all pixels, or over all steps except padding."""

    reduction: ClassVar[Reduction] = "max"


class GlobalAvgPool(_GlobalPool, frozen=True, kw_only=True, tag="global_avg_pool"):
    """Each feature's mean over all pixels, or over all steps except padding."""

    reduction: ClassVar[Reduction] = "avg"


class _OneStep(_ToVector, frozen=True, kw_only=True):
    accepts: ClassVar[tuple[Kind, ...]] = ("sequence",)

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (SEQUENCE,))]

    def _forward_features(self, node: Node) -> int:
        """So many come from the last step, and the rest from the first."""
        raise NotImplementedError

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(pooling.LastStep(inputs[0], self._forward_features(node)))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        split = self._forward_features(node)
        return np.concatenate([inputs[0][-1, :split], inputs[0][0, split:]])


class LastStep(_OneStep, frozen=True, kw_only=True, tag="last_step"):
    """The last step that is not padding. After a bidirectional layer, the reverse half comes from the first step."""

    reverse_half: Literal["first", "last"] | None = None

    def _forward_features(self, node: Node) -> int:
        is_split = node.after_bidirectional and self.reverse_half != "last"
        return node.shape.features // 2 if is_split else node.shape.features


class FirstStep(_OneStep, frozen=True, kw_only=True, tag="first_step"):
    """Step 0, as a vector."""

    def _forward_features(self, node: Node) -> int:
        return 0
