"""Convolutions, as matrix products that read their patches in place through tables of offsets."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from trainctl.core.errors import ConfigError
from trainctl.core.examples import Array
from trainctl.core.settings.base import Count, Natural
from trainctl.core.shapes import Kind, Shape
from trainctl.kernels import memory
from trainctl.kernels.constants import CONVOLUTION_CHUNK, WINNER_CHUNK, WINNER_VECTORS
from trainctl.kernels.memory import Buffer
from trainctl.kernels.target import host_target
from trainctl.nn.layers.activation import OptionalFunction, activate, fused_floor, reference_activation
from trainctl.nn.layers.base import IMAGE, SEQUENCE, Arrays, Layer, Mode, Node, Sample, Tensors
from trainctl.nn.layers.plan import MULTIPLY, Backward, Matrix, Plan, Value, Winners
from trainctl.nn.layers.tensors import Tensor, TensorSpec
from trainctl.nn.layers.windows import Margins, Sizes, Window, as_image, like_input, line_width, pair

_OVERHANG = 16  # floats: how far the widest vector may reach past the last patch


class _Patches:
    """The padded input, and where each output pixel's patch starts in it and each of the patch's values lies."""

    def __init__(self, plan: Plan, x: Value, y: Value, window: Window, groups: int) -> None:
        channels, width = x.width, line_width(x.shape)
        added_lines, padded_width = window.before[0] + window.after[0], window.before[1] + width + window.after[1]
        line = padded_width * channels
        self.is_padded = added_lines > 0 or padded_width > width
        self.capacity = (x.layout.max_rows // width + plan.max_examples * added_lines) * line
        self.geometry = x.layout.starts, plan.count, channels, width, padded_width, added_lines
        self.corner = window.before
        self.values = plan.keep(self.capacity + _OVERHANG) if self.is_padded else x.buffer
        plan.call_if(self.is_padded, "convolution.pad", self.values, x.buffer, *self.geometry, *self.corner)

        self.starts = plan.keep(y.layout.max_rows, np.int64)
        plan.call(
            "convolution.locate_patches",
            self.starts,
            *self.geometry,
            y.layout.starts,
            line_width(y.shape),
            *window.stride,
        )
        down, across, channel = np.indices((*window.size, channels // groups))
        offsets = down * window.dilation[0] * line + across * window.dilation[1] * channels + channel
        self.taps = memory.table(offsets)
        # Taps that lie side by side are a run, which takes its gradient as whole vectors.
        whole_lines = groups == 1 and window.dilation[1] == 1
        self.runs = memory.table(offsets[:, 0, 0] if whole_lines else offsets[:, :, 0])

    def as_vectors(self) -> tuple[Array, Array]:
        """Each tap's place in whole vectors that cover the runs, and their offsets: the last repeats to end a group."""
        length, width = len(self.taps) // len(self.runs), host_target().width
        offsets = self.runs[:, None] + np.arange(0, length, width)
        places = np.arange(len(self.runs))[:, None] * offsets.shape[1] * width + np.arange(length)
        return memory.table(places), memory.table(np.pad(offsets.ravel(), (0, -offsets.size % WINNER_VECTORS), "edge"))

    def new_gradient(self, back: Backward) -> Buffer:
        """Zeros, for the padded input."""
        padded = back.temporary(self.capacity + _OVERHANG)
        back.call("convolution.clear", padded, *self.geometry)
        return padded

    def give_gradient(self, back: Backward, x: Value, padded: Buffer) -> None:
        dx = back.temporary(x.capacity) if self.is_padded else padded
        back.call_if(self.is_padded, "convolution.unpad", dx, padded, *self.geometry, *self.corner)
        back.give(x, dx)

    def matrix(self, first_channel: int) -> Matrix:
        """(pixels, taps)."""
        return Matrix(self.values + first_channel, 1, 1, self.starts, self.taps)


def _convolve(
    plan: Plan, x: Value, y: Value, window: Window, groups: int, weight: Tensor, bias: Tensor | None, floor: float
) -> Value:
    patches = _Patches(plan, x, y, window, groups)
    taps, filters = len(patches.taps), y.width // groups  # in memory, the weight is (taps, all filters)
    firsts = [(group * x.width // groups, group * filters) for group in range(groups)]  # channel and filter
    depthwise = groups == x.width == y.width > 1
    stencil = patches.starts, y.rows, patches.taps, taps, y.width
    if depthwise:
        biases = None if bias is None else bias.storage
        plan.call("depthwise.forward", y.buffer, patches.values, weight.storage, *stencil, biases, floor)
    else:
        for channel, first in firsts:
            weights, outputs = Matrix(weight.storage[first:], y.width), Matrix(y.buffer + first, y.width)
            biases_row = None if bias is None else Matrix(bias.storage[first:], 0)
            plan.multiply((y.rows, filters, taps), patches.matrix(channel), weights, outputs, biases_row, floor)

    def add_weight_gradient(back: Backward, dy: Buffer, sink: Array) -> None:
        if depthwise:
            back.call("depthwise.add_weight_gradient", sink, patches.values, dy, *stencil)
            return
        for channel, first in firsts:
            total, outputs = Matrix(sink[first:], y.width), Matrix(dy + first, y.width)
            back.multiply((taps, filters, y.rows), patches.matrix(channel).transposed, outputs, total, total)

    def add_input_gradient(back: Backward, dy: Buffer, padded: Buffer) -> None:
        if depthwise:
            back.call("depthwise.add_input_gradient", padded, dy, weight.storage, *stencil)
            return
        expanded = back.temporary(CONVOLUTION_CHUNK * taps)
        runs = patches.runs, len(patches.runs), taps // len(patches.runs)
        for channel, first in firsts:
            weights = back.packed(Matrix(weight.storage[first:], 1, y.width), filters, taps)
            operands = padded + channel, dy + first, y.width, filters, weights, patches.starts, y.rows, *runs
            back.call("convolution.add_input_gradient", *operands, expanded, MULTIPLY, *back.scratch)

    def backward(back: Backward, dy: Buffer) -> None:
        back.add_bias_gradient(bias, dy, y.rows)
        if (sink := back.sink(weight)) is not None:
            add_weight_gradient(back, dy, sink)
        if back.wants(x):
            padded = patches.new_gradient(back)
            add_input_gradient(back, dy, padded)
            patches.give_gradient(back, x, padded)

    def from_winners(back: Backward, dy: Winners) -> None:
        if back.wants(x):
            back.compile_ahead("matmul.pack", "convolution.add_input_gradient")
        back.add_bias_gradient(bias, dy.values, dy.maxima.rows)
        _convolve_back_from_winners(back, x, patches, weight, dy)

    return plan.record(y, [x], [weight, bias], backward, from_winners if groups == 1 else None)


def _convolve_back_from_winners(back: Backward, x: Value, patches: _Patches, weight: Tensor, dy: Winners) -> None:
    (places, offsets), filters, seen = patches.as_vectors(), dy.maxima.width, patches.values
    if not patches.is_padded:  # x itself leaves no room to overhang
        seen = back.temporary(x.capacity + _OVERHANG)
    back.call_if(not patches.is_padded, "elementwise.copy_columns", seen, x.width, x.buffer, x.width, x.rows, x.width)
    padded = patches.new_gradient(back) if back.wants(x) else None
    cover = patches.starts, places, len(places), offsets, len(offsets) // WINNER_VECTORS
    by_filter = back.temporary(2 * filters * len(offsets) * host_target().width)
    entries = filters * WINNER_CHUNK
    lists = back.temporary(filters, np.int64), back.temporary(entries, np.int64), back.temporary(entries)
    operands = back.sink(weight), padded, seen, weight.storage, dy.values, dy.rows, dy.maxima.rows, filters
    back.call("winners.convolve_back", *operands, *cover, by_filter, *lists)
    if padded is not None:
        patches.give_gradient(back, x, padded)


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
    def window(self) -> Window:
        size, stride, dilation = (
            pair(value, self.dimensions, 1) for value in (self.kernel, self.stride, self.dilation)
        )
        if self.padding != "same":
            padding = pair(self.padding, self.dimensions, 0)
            return Window(size, stride, padding, padding, dilation)
        down, across = (dilation[axis] * (size[axis] - 1) for axis in (0, 1))
        return Window(size, stride, (down // 2, across // 2), (down - down // 2, across - across // 2), dilation)

    @property
    def looks_ahead(self) -> bool:
        return self.window.looks_ahead

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        if shapes[0].features % self.groups:
            raise ConfigError(
                f"has {self.groups} groups, which do not divide the {shapes[0].features} channels of a {shapes[0]}.",
                ("groups",),
            )
        return self.window.output_shape(shapes[0], self.channels)

    def output_lengths(self, lengths: Array) -> Array:
        return self.window.output_lengths(lengths)

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        shape = (self.channels, shapes[0].features // self.groups, *self.window.size[: self.dimensions])
        specs = {"weight": TensorSpec(shape, "weight", axes=(*range(2, len(shape)), 1, 0))}
        return specs | ({"bias": TensorSpec((self.channels,), "zeros")} if self.use_bias else {})

    def multiply_adds(self, node: Node) -> int:
        height, width = self.window.size
        return node.shape.size * height * width * node.input_shapes[0].features // self.groups

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        x, window, floor = inputs[0], self.window, fused_floor(self.activation)
        y = plan.new_value(node.shape, window.output_layout(plan, x, node.shape))
        _convolve(plan, x, y, window, self.groups, tensors["weight"], tensors.get("bias"), floor)
        return activate(plan, y, self.activation, after_floor=True)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        patches = np.stack(list(self.window.patches(as_image(inputs[0]), 0)), axis=1)  # (channels, places, H, W)
        filters = tensors["weight"].reshape(self.groups, self.channels // self.groups, -1)
        y = (filters @ patches.reshape(self.groups, filters.shape[2], -1)).reshape(self.channels, *patches.shape[2:])
        if self.use_bias:
            y = y + tensors["bias"][:, None, None]
        return like_input(reference_activation(self.activation, y, 0, mode), inputs[0])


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
