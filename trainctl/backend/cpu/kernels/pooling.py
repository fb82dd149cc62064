"""Pooling, vectorised over the channels. An example is lines of `width` pixels, from pixel `starts[i]` on."""

import math
from collections.abc import Callable
from typing import Any

from numba import types

from trainctl.backend.cpu.kernels.elementwise import add_column_sums
from trainctl.backend.jit.pointers import INT32, Floats, Int32s, Ints, address, floats_at, inline, primitive
from trainctl.backend.jit.vectors import (
    VECTOR,
    WIDTH,
    Vector,
    copy,
    emit_splat,
    fill,
    larger,
    load,
    load_whole,
    splat,
    store,
    store_whole,
    vector,
    where,
)


@inline
def _inside(position: int, size: int, stride: int, padding: int, length: int) -> tuple[int, int]:
    """The part of a window that is not padding."""
    start = position * stride - padding
    return max(start, 0), min(start + size, length)


@inline
def _counted(position: int, size: int, stride: int, padding: int, length: int, counted: int) -> int:
    """How many places of a window a mean counts: those inside, and up to `counted` beyond each end."""
    first, last = _inside(position, size, stride, padding - counted, length + 2 * counted)
    return last - first


@primitive(vector, types.int64)
def _as_lanes(builder: Any, number: Any) -> Any:
    """An int32's bits in every lane."""
    return builder.bitcast(emit_splat(builder, builder.trunc(number, INT32)), VECTOR)


@inline
def _contest(best: Vector, winner: Vector, value: Vector, pixel: int) -> tuple[Vector, Vector]:
    return larger(best, value), where(value > best, _as_lanes(pixel), winner)


@inline
def _max_of_squares(y: Floats, noted: Floats, x: Floats, corner: int, count: int, channels: int, width: int) -> None:
    """A line of 2 × 2 windows, the usual ones, unrolled. It reads and writes up to a vector past its last pixel."""
    for window in range(count):
        pixel = corner + 2 * window
        c = 0
        while c < channels:
            upper, lower = x + (pixel * channels + c), x + ((pixel + width) * channels + c)
            best, winner = _contest(load_whole(upper), _as_lanes(pixel), load_whole(upper + channels), pixel + 1)
            best, winner = _contest(best, winner, load_whole(lower), pixel + width)
            best, winner = _contest(best, winner, load_whole(lower + channels), pixel + width + 1)
            store_whole(y + (window * channels + c), best)
            store_whole(noted + (window * channels + c), winner)
            c += WIDTH


def forward(reduction: str) -> Callable[..., None]:
    """A maximum notes, in `argmax`, the first pixel that has it."""
    takes_max = reduction == "max"

    def kernel(
        y: Floats,
        argmax: Int32s,
        x: Floats,
        starts: Ints,
        out_starts: Ints,
        count: int,
        channels: int,
        width: int,
        out_width: int,
        size_down: int,
        size_across: int,
        stride_down: int,
        stride_across: int,
        pad_down: int,
        pad_across: int,
        counted_down: int,
        counted_across: int,
    ) -> None:
        # Whole vectors are quicker. What one spills past its pixel is ignored when read, and overwritten when stored.
        at, x_end, y_end = out_starts[0] * channels, starts[count] * channels, out_starts[count] * channels
        noted, places, share = floats_at(address(argmax)), 1, splat(1.0)
        squares = takes_max and size_across == stride_across == size_down == stride_down == 2 and pad_across == 0
        squares = squares and 2 * out_width <= width  # no window hangs over the edge
        for example in range(count):
            lines = (starts[example + 1] - starts[example]) // width
            for down in range((out_starts[example + 1] - out_starts[example]) // out_width):
                top, bottom = _inside(down, size_down, stride_down, pad_down, lines)
                if squares and bottom - top == 2 and at + out_width * channels + WIDTH <= y_end:
                    _max_of_squares(y + at, noted + at, x, starts[example] + top * width, out_width, channels, width)
                    at += out_width * channels
                    continue
                tall = _counted(down, size_down, stride_down, pad_down, lines, counted_down)
                for across in range(out_width):
                    first, last = _inside(across, size_across, stride_across, pad_across, width)
                    wide = _counted(across, size_across, stride_across, pad_across, width, counted_across)
                    if not takes_max and tall * wide != places:  # only at the edges
                        places, share = tall * wide, splat(1 / (tall * wide))
                    corner = starts[example] + top * width + first
                    c = 0
                    while c < channels:
                        result, winner = splat(-math.inf if takes_max else 0.0), _as_lanes(corner)
                        pixel, line_end = corner, corner + last - first
                        for _ in range((bottom - top) * (last - first)):
                            value = load(x + (pixel * channels + c), x_end - (pixel * channels + c))
                            if takes_max:
                                result, winner = _contest(result, winner, value, pixel)
                            else:
                                result += value
                            pixel += 1
                            if pixel == line_end:
                                pixel, line_end = pixel + width - (last - first), line_end + width
                        store(y + (at + c), result if takes_max else result * share, y_end - at - c)
                        if takes_max:
                            store(noted + (at + c), winner, y_end - at - c)
                        c += WIDTH
                    at += channels

    return kernel


def average_backward(
    dx: Floats,
    dy: Floats,
    starts: Ints,
    out_starts: Ints,
    count: int,
    channels: int,
    width: int,
    out_width: int,
    size_down: int,
    size_across: int,
    stride_down: int,
    stride_across: int,
    pad_down: int,
    pad_across: int,
    counted_down: int,
    counted_across: int,
) -> None:
    dy = dy + out_starts[0] * channels
    places, share = 1, splat(1.0)
    overlapping = stride_down < size_down or stride_across < size_across
    tiled = stride_down == size_down and stride_across == size_across
    for example in range(count):
        image, lines = dx + starts[example] * channels, (starts[example + 1] - starts[example]) // width
        out_lines = (out_starts[example + 1] - out_starts[example]) // out_width
        covered = out_lines * size_down - pad_down >= lines and out_width * size_across - pad_across >= width
        if not (tiled and covered):
            fill(image, lines * width * channels, 0.0)
        for down in range(out_lines):
            top, bottom = _inside(down, size_down, stride_down, pad_down, lines)
            tall = _counted(down, size_down, stride_down, pad_down, lines, counted_down)
            for across in range(out_width):
                first, last = _inside(across, size_across, stride_across, pad_across, width)
                wide = _counted(across, size_across, stride_across, pad_across, width, counted_across)
                if tall * wide != places:
                    places, share = tall * wide, splat(1 / (tall * wide))
                for line in range(top, bottom):
                    for pixel in range(line * width + first, line * width + last):
                        for c in range(0, channels, WIDTH):
                            out, left = image + (pixel * channels + c), channels - c
                            gradient = load(dy + c, left) * share
                            store(out, gradient + load(out, left) if overlapping else gradient, left)
                dy = dy + channels


def max_backward(
    dx: Floats, dy: Floats, argmax: Int32s, starts: Ints, out_starts: Ints, count: int, channels: int
) -> None:
    fill(dx + starts[0] * channels, (starts[count] - starts[0]) * channels, 0.0)
    for pixel in range(out_starts[0], out_starts[count]):
        for c in range(channels):
            dx[argmax[pixel * channels + c] * channels + c] += dy[pixel * channels + c]


def global_average(y: Floats, x: Floats, starts: Ints, count: int, width: int) -> None:
    fill(y, count * width, 0.0)
    for example in range(count):
        means, rows = y + example * width, starts[example + 1] - starts[example]
        add_column_sums(means, x + starts[example] * width, rows, width)
        for j in range(0, width, WIDTH):
            store(means + j, load(means + j, width - j) / rows, width - j)


def last_step(y: Floats, x: Floats, starts: Ints, count: int, width: int, split: int) -> None:
    """Features from `split` on come from the first step instead."""
    for example in range(count):
        copy(y + example * width, x + (starts[example + 1] - 1) * width, split)
        copy(y + (example * width + split), x + (starts[example] * width + split), width - split)


def last_step_backward(dx: Floats, dy: Floats, starts: Ints, count: int, width: int, split: int) -> None:
    fill(dx, starts[count] * width, 0.0)
    for example in range(count):
        copy(dx + (starts[example + 1] - 1) * width, dy + example * width, split)
        copy(dx + (starts[example] * width + split), dy + (example * width + split), width - split)
