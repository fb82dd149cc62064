"""The geometry that convolution and pooling share. A sequence is an image one pixel wide, whose height varies."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainctl.core.errors import ConfigError
from trainctl.core.examples import Array
from trainctl.core.settings.base import Count, Natural
from trainctl.core.shapes import Shape
from trainctl.nn.layers.plan import Layout, Plan, Value

Sizes = Count | tuple[Count, Count]
Margins = Natural | tuple[Natural, Natural]
Pair = tuple[int, int]


def pair(value: int | Pair, dimensions: int, across: int) -> Pair:
    """(down, across). In one dimension, `across` is the value that leaves the width alone."""
    if isinstance(value, int):
        return value, value if dimensions == 2 else across
    return value


def line_width(shape: Shape) -> int:
    return shape.dims[2] if shape.kind == "image" else 1


@dataclass(frozen=True)
class Window:
    size: Pair
    stride: Pair
    before: Pair  # padding
    after: Pair
    dilation: Pair = (1, 1)

    def span(self, axis: int) -> int:
        return self.dilation[axis] * (self.size[axis] - 1) + 1

    def margin(self, axis: int) -> int:
        return self.before[axis] + self.after[axis] - self.span(axis)

    def positions(self, length: int, axis: int) -> int:
        return (length + self.margin(axis)) // self.stride[axis] + 1

    def output_lengths(self, lengths: Array) -> Array:
        return (lengths + self.margin(0)) // self.stride[0] + 1

    @property
    def looks_ahead(self) -> bool:
        return self.span(0) - 1 > self.before[0] or self.stride[0] > 1

    def output_shape(self, shape: Shape, features: int) -> Shape:
        if shape.ragged:  # each example's length is checked when the data is known
            return Shape("sequence", (max(1, self.positions(shape.dims[0], 0)), features), ragged=True)
        lengths = shape.dims[1:] if shape.kind == "image" else shape.dims[:1]
        sizes = tuple(self.positions(length, axis) for axis, length in enumerate(lengths))
        result = Shape(shape.kind, (features, *sizes) if shape.kind == "image" else (*sizes, features))
        if min(sizes) < 1:
            span = " × ".join(str(self.span(axis)) for axis in range(len(lengths)))
            raise ConfigError(
                f"has a window of {span}, too large for a {shape}: it would give a {result}. "
                "Shrink the window, add padding, or pool less before it."
            )
        return result

    def output_layout(self, plan: Plan, x: Value, shape: Shape) -> Layout:
        if not shape.ragged:
            return plan.even_layout(shape)
        margin, stride = self.margin(0), self.stride[0]
        layout = plan.new_layout((x.layout.max_rows + plan.max_examples * max(margin + stride, 0)) // stride)
        plan.call(
            "batches.lay_out_windows", layout.starts, layout.rows.array, x.layout.starts, plan.count, margin, stride
        )
        return layout

    def patches(self, x: Array, filler: float) -> Iterator[Array]:
        """For each place in the window, row by row, what every output pixel sees there. Images are (C, H, W)."""
        margins = ((0, 0), *zip(self.before, self.after, strict=True))
        padded = np.pad(x, margins, constant_values=filler)
        height, width = (self.positions(x.shape[1 + axis], axis) for axis in (0, 1))
        for down, across in np.ndindex(*self.size):
            corner = padded[:, down * self.dilation[0] :: self.stride[0], across * self.dilation[1] :: self.stride[1]]
            yield corner[:, :height, :width]


def as_image(x: Array) -> Array:
    return x if x.ndim == 3 else x.T[:, :, None]


def like_input(image: Array, x: Array) -> Array:
    return image if x.ndim == 3 else image[:, :, 0].T
