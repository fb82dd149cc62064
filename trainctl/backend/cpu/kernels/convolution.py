"""What a convolution needs around its matrix products.

An example is lines of `width` pixels of `channels` floats, from pixel `starts[i]` on. Padded, it has `added_lines` more
lines, of `padded_width` pixels.
"""

from trainctl.backend.cpu.kernels.constants import CONVOLUTION_CHUNK
from trainctl.backend.jit.pointers import Floats, Ints, call, floats_at, given, inline, ints_at
from trainctl.backend.jit.vectors import add_into, copy, fill

_NO_FLOOR = float("-inf")


@inline
def _padded_start(starts: Ints, example: int, width: int, added_lines: int, line: int) -> int:
    start: int = (starts[example] // width + example * added_lines) * line
    return start


@inline
def _lines(starts: Ints, example: int, width: int, first: int, last: int) -> tuple[int, int]:
    """Those of an example's lines that lie between two pixels."""
    start, end = starts[example], starts[example + 1]
    return (max(first, start) - start) // width, (min(last, end) - start) // width


@inline
def _padded_line(starts: Ints, count: int, pixel: int, width: int, added_lines: int, line: int, corner: int) -> int:
    """Where the line that starts at `pixel` lies once padded. For the pixel after the last, the end of the padding."""
    example = 0
    while example < count and starts[example + 1] <= pixel:
        example += 1
    return (pixel // width + example * added_lines) * line + (corner if example < count else 0)


def pad(
    padded: Floats,
    x: Floats,
    first: int,
    pixels: int,
    starts: Ints,
    count: int,
    channels: int,
    width: int,
    padded_width: int,
    added_lines: int,
    top: int,
    left: int,
) -> None:
    """Some whole lines, and the zeros after each. If `x` is null, all are zeros."""
    line, real = padded_width * channels, width * channels
    margin = top * line + left * channels
    written = _padded_line(starts, count, first, width, added_lines, line, margin) if first else 0
    for example in range(count if given(x) else 0):
        corner = _padded_start(starts, example, width, added_lines, line) + margin
        for down in range(*_lines(starts, example, width, first, first + pixels)):
            fill(padded + written, corner + down * line - written, 0.0)
            copy(padded + (corner + down * line), x + (starts[example] * channels + down * real), real)
            written = corner + down * line + real
    fill(padded + written, _padded_line(starts, count, first + pixels, width, added_lines, line, margin) - written, 0.0)


def unpad(
    x: Floats,
    padded: Floats,
    first: int,
    pixels: int,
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
        for down in range(*_lines(starts, example, width, first, first + pixels)):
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
