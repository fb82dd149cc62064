"""What a convolution needs around its matrix products.

An example is lines of `width` pixels of `channels` floats, from pixel `starts[i]` on. Padded, it has `added_lines` more
lines, of `padded_width` pixels.
"""

from trainctl.backend.jit.pointers import Floats, Ints, call, floats_at, inline, ints_at
from trainctl.backend.jit.vectors import add_into, copy, fill
from trainctl.backend.kernels.constants import CONVOLUTION_CHUNK

_NO_FLOOR = float("-inf")


@inline
def _padded_start(starts: Ints, example: int, width: int, added_lines: int, line: int) -> int:
    start: int = (starts[example] // width + example * added_lines) * line
    return start


def clear(
    padded: Floats, starts: Ints, count: int, channels: int, width: int, padded_width: int, added_lines: int
) -> None:
    fill(padded, _padded_start(starts, count, width, added_lines, padded_width * channels), 0.0)


def pad(
    padded: Floats,
    x: Floats,
    starts: Ints,
    count: int,
    channels: int,
    width: int,
    padded_width: int,
    added_lines: int,
    top: int,
    left: int,
) -> None:
    line, real = padded_width * channels, width * channels
    written = 0
    for example in range(count):
        corner = _padded_start(starts, example, width, added_lines, line) + top * line + left * channels
        for down in range((starts[example + 1] - starts[example]) // width):
            fill(padded + written, corner + down * line - written, 0.0)
            copy(padded + (corner + down * line), x + (starts[example] * channels + down * real), real)
            written = corner + down * line + real
    fill(padded + written, _padded_start(starts, count, width, added_lines, line) - written, 0.0)


def unpad(
    x: Floats,
    padded: Floats,
    starts: Ints,
    count: int,
    channels: int,
    width: int,
    padded_width: int,
    added_lines: int,
    top: int,
    left: int,
) -> None:
    line, real = padded_width * channels, width * channels
    for example in range(count):
        corner = _padded_start(starts, example, width, added_lines, line) + top * line + left * channels
        for down in range((starts[example + 1] - starts[example]) // width):
            copy(x + (starts[example] * channels + down * real), padded + (corner + down * line), real)


def locate_patches(
    patches: Ints,
    starts: Ints,
    count: int,
    channels: int,
    width: int,
    padded_width: int,
    added_lines: int,
    out_starts: Ints,
    out_width: int,
    stride_down: int,
    stride_across: int,
) -> None:
    """For each output pixel, the offset of its patch's corner in the padded input."""
    line = padded_width * channels
    for example in range(count):
        corner = _padded_start(starts, example, width, added_lines, line)
        for down in range((out_starts[example + 1] - out_starts[example]) // out_width):
            for across in range(out_width):
                patches[across] = corner + down * stride_down * line + across * stride_across * channels
            patches = patches + out_width


def add_input_gradient(
    padded: Floats,
    dy: Floats,
    dy_row: int,
    filters: int,
    weights: Floats,
    weights_row: int,
    weights_column: int,
    patches: Ints,
    pixels: int,
    runs: Ints,
    run_count: int,
    run_length: int,
    expanded: Floats,
    multiply: int,
    scratch: Floats,
    tables: Ints,
) -> None:
    """Each output pixel's gradient times the weights is its patch's gradient, which is added where the patch lies."""
    taps, no_table = run_count * run_length, ints_at(0)
    for first in range(0, pixels, CONVOLUTION_CHUNK):
        chunk = min(CONVOLUTION_CHUNK, pixels - first)
        left = chunk, taps, filters, dy + first * dy_row, dy_row, 1, no_table, no_table
        right = weights, weights_row, weights_column
        call(multiply, (*left, *right, expanded, taps, floats_at(0), 0, _NO_FLOOR, scratch, tables))
        for pixel in range(chunk):
            patch = padded + patches[first + pixel]
            for run in range(run_count):
                add_into(patch + runs[run], expanded + (pixel * taps + run * run_length), run_length)
