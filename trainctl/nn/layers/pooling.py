"""Pooling: over windows, over a whole image or sequence, or by taking the last step."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from trainctl.core.errors import ConfigError
from trainctl.core.examples import Array
from trainctl.core.settings.base import Count, Natural
from trainctl.core.shapes import Kind, Shape
from trainctl.kernels.loader import Kernel
from trainctl.kernels.memory import Buffer
from trainctl.kernels.program import Argument
from trainctl.nn.layers.base import IMAGE, SEQUENCE, Arrays, Layer, Mode, Node, Sample, Tensors
from trainctl.nn.layers.plan import Backward, Plan, Value, Winners
from trainctl.nn.layers.windows import Margins, Sizes, Window, as_image, like_input, line_width, pair

_ENDLESS = 2**40


def _pool(plan: Plan, x: Value, y: Value, reduction: str, geometry: tuple[int, ...]) -> Value:
    """`geometry` is the input's and the output's width, then size, stride and padding, each down and across."""
    common: tuple[Argument, ...] = x.layout.starts, y.layout.starts, plan.count, x.width, *geometry
    winners = plan.keep(y.capacity, np.int32) if reduction == "max" else None
    if winners is None and y.shape.kind == "vector":
        plan.call("pooling.global_average", y.buffer, x.buffer, x.layout.starts, plan.count, x.width)
    else:
        plan.call(Kernel("pooling.forward", (reduction,)), y.buffer, winners, x.buffer, *common)

    def backward(back: Backward, dy: Buffer) -> None:
        if winners is not None:
            back.give_winners(x, Winners(dy, winners, y))
            return
        dx = back.temporary(x.capacity)
        back.call("pooling.average_backward", dx, dy, *common)
        back.give(x, dx)

    return plan.record(y, [x], [], backward)


def _reduce(reduction: str, candidates: Array, mode: Mode) -> Array:
    """Over the first axis."""
    if reduction == "avg":
        return np.asarray(candidates.mean(0))
    return np.asarray(np.take_along_axis(candidates, mode.argmax(candidates)[None], 0)[0])


class _WindowPool(Layer, frozen=True, kw_only=True):
    size: Sizes
    stride: Sizes | None = None
    padding: Margins = 0

    reduction: ClassVar[str]
    dimensions: ClassVar[int]

    def __post_init__(self) -> None:
        if any(padding >= size for padding, size in zip(self.window.before, self.window.size, strict=True)):
            raise ConfigError("padding must be less than size, or a window would hold padding alone.", ("padding",))

    @property
    def window(self) -> Window:
        padding = pair(self.padding, self.dimensions, 0)
        size, stride = (pair(value, self.dimensions, 1) for value in (self.size, self.stride or self.size))
        return Window(size, stride, padding, padding)

    @property
    def looks_ahead(self) -> bool:
        return self.window.looks_ahead

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return self.window.output_shape(shapes[0], shapes[0].features)

    def output_lengths(self, lengths: Array) -> Array:
        return self.window.output_lengths(lengths)

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        x, window = inputs[0], self.window
        y = plan.new_value(node.shape, window.output_layout(plan, x, node.shape))
        geometry = line_width(x.shape), line_width(y.shape), *window.size, *window.stride, *window.before
        return _pool(plan, x, y, self.reduction, geometry)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        patches = self.window.patches(as_image(inputs[0]), 0 if self.reduction == "avg" else -np.inf)
        return like_input(_reduce(self.reduction, np.stack(list(patches)), mode), inputs[0])


class _Pool2d(_WindowPool, frozen=True, kw_only=True):
    accepts: ClassVar[tuple[Kind, ...]] = ("image",)
    dimensions: ClassVar[int] = 2

    @classmethod
    def samples(cls) -> list[Sample]:
        overlapping = {"size": [3, 2], "stride": [2, 1], "padding": 1}
        return [Sample({"size": 2}, (IMAGE,)), Sample(overlapping, (IMAGE.with_features(9),))]


class _Pool1d(_WindowPool, frozen=True, kw_only=True):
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

    reduction: ClassVar[str] = "max"


class AvgPool2d(_Pool2d, frozen=True, kw_only=True, tag="avg_pool2d"):
    """The mean of each window of an image. Padding counts as zeros."""

    reduction: ClassVar[str] = "avg"


class MaxPool1d(_Pool1d, frozen=True, kw_only=True, tag="max_pool1d"):
    """The maximum of each window along time. Padding is ignored."""

    reduction: ClassVar[str] = "max"


class AvgPool1d(_Pool1d, frozen=True, kw_only=True, tag="avg_pool1d"):
    """The mean of each window along time. Padding counts as zeros."""

    reduction: ClassVar[str] = "avg"


class _ToVector(Layer, frozen=True, kw_only=True):
    @property
    def looks_ahead(self) -> bool:
        return True

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return Shape("vector", (shapes[0].features,))


class _GlobalPool(_ToVector, frozen=True, kw_only=True):
    accepts: ClassVar[tuple[Kind, ...]] = ("image", "sequence")
    reduction: ClassVar[str]

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (IMAGE,)), Sample({}, (SEQUENCE.with_features(19),))]

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        y = plan.new_value(node.shape, plan.even_layout(node.shape))
        return _pool(plan, inputs[0], y, self.reduction, (1, 1, _ENDLESS, 1, _ENDLESS, 1, 0, 0))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return _reduce(self.reduction, as_image(inputs[0]).reshape(node.shape.features, -1).T, mode)


class GlobalMaxPool(_GlobalPool, frozen=True, kw_only=True, tag="global_max_pool"):
    """Each feature's maximum over all pixels, or over the real steps."""

    reduction: ClassVar[str] = "max"


class GlobalAvgPool(_GlobalPool, frozen=True, kw_only=True, tag="global_avg_pool"):
    """Each feature's mean over all pixels, or over the real steps."""

    reduction: ClassVar[str] = "avg"


class LastStep(_ToVector, frozen=True, kw_only=True, tag="last_step"):
    """The last real step. After a bidirectional layer, the reverse half comes from the first step."""

    accepts: ClassVar[tuple[Kind, ...]] = ("sequence",)

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (SEQUENCE,))]

    @staticmethod
    def _forward_features(node: Node) -> int:
        return node.shape.features // 2 if node.after_bidirectional else node.shape.features

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        x, y = inputs[0], plan.new_value(node.shape, plan.even_layout(node.shape))
        common = x.layout.starts, plan.count, x.width, self._forward_features(node)
        plan.call("pooling.last_step", y.buffer, x.buffer, *common)

        def backward(back: Backward, dy: Buffer) -> None:
            dx = back.temporary(x.capacity)
            back.call("pooling.last_step_backward", dx, dy, *common)
            back.give(x, dx)

        return plan.record(y, [x], [], backward)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        split = self._forward_features(node)
        return np.concatenate([inputs[0][-1, :split], inputs[0][0, split:]])
