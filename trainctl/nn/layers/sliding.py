"""What convolution and pooling layers share: their settings' types, their shape errors and their plain patches."""

from collections.abc import Iterator

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count, Natural
from trainctl.core.shapes import Shape
from trainctl.ir.sliding_window import Pair, SlidingWindow

Sizes = Count | tuple[Count, Count]
Margins = Natural | tuple[Natural, Natural]


def pair(value: int | Pair, dimensions: int, across: int) -> Pair:
    """(down, across). In one dimension, `across` is the value that leaves the width alone."""
    if isinstance(value, int):
        return value, value if dimensions == 2 else across
    return value


def fitting_shape(window: SlidingWindow, shape: Shape, features: int) -> Shape:
    result = window.output_shape(shape, features)
    if min(result.dims) < 1:
        span = " × ".join(str(window.span(axis)) for axis in range(len(shape.dims) - 1))
        raise ConfigError(
            f"has a sliding window of {span}, too large for a {shape}: it would give a {result}. "
            "Use a smaller kernel or pool size, add padding, or pool less before this layer."
        )
    return result


def output_lengths(window: SlidingWindow, lengths: Array) -> Array:
    return (lengths + window.margin(0)) // window.stride[0] + 1


def seen_through(window: SlidingWindow, x: Array, filler: float) -> Iterator[Array]:
    """For each place in the window, row by row, what every output pixel sees there. Images are (C, H, W)."""
    margins = ((0, 0), *zip(window.before, window.after, strict=True))
    padded, stride = np.pad(x, margins, constant_values=filler), window.stride
    height, width = (window.positions(x.shape[1 + axis], axis) for axis in (0, 1))
    for down, across in np.ndindex(*window.size):
        corner = padded[:, down * window.dilation[0] :: stride[0], across * window.dilation[1] :: stride[1]]
        yield corner[:, :height, :width]


def as_image(x: Array) -> Array:
    return x if x.ndim == 3 else x.T[:, :, None]


def like_input(image: Array, x: Array) -> Array:
    return image if x.ndim == 3 else image[:, :, 0].T
