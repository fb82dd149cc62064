"""Sliding windows. An example is lines of `width` pixels, and a sequence is one pixel wide."""

from numba import float32

from trainctl.backend.cuda.arguments import MAXIMUM, MEAN, Floats, Int32s, Ints, Pooling, Rows, Slide
from trainctl.backend.cuda.jit import inline
from trainctl.backend.cuda.kernels.singles import LOWEST, ZERO
from trainctl.backend.cuda.kernels.threads import divide, example_of, position


@inline
def _pixel(rows: Rows, row: int, width: int, other_starts: Ints, other_width: int) -> tuple[int, int, int, int]:
    """Its line and column; and its example's first row and number of lines on the other side of the window."""
    example, origin, _ = example_of(rows, row)
    line, column = divide(row - origin, width)
    first = other_starts[example]
    return line, column, first, divide(other_starts[example + 1] - first, other_width)[0]


def locate_patches(
    pixels: Int32s,
    rows: Rows,
    source_starts: Ints,
    widths: tuple[int, int],
    stride: tuple[int, int],
    corner: tuple[int, int],
    spacing: tuple[int, int],
    far: int,
    channels: int,
) -> None:
    """Writes the `pixels` of Patches. The first patch starts at the `corner`.

    With a `spacing`, the source counts as if its pixels were so far apart, with zeros between. A pixel's phase in that
    grid moves it `far` to the side, and only a tap of the same phase brings it back.
    """
    if position() < rows.total:
        line, column, first, lines = _pixel(rows, position(), widths[0], source_starts, widths[1])
        line, below = divmod(corner[0] + line * stride[0], spacing[0])
        column, beside = divmod(corner[1] + column * stride[1], spacing[1])
        own, phase = pixels + 4 * position(), below * spacing[1] + beside
        own[0] = (first + line * widths[1] + column) * channels
        own[1], own[2], own[3] = line, column + phase * far, lines


@inline
def _inside(slide: Slide, window: int, length: int, margin: int) -> tuple[int, int]:
    """The part of a window that is no further than `margin` outside the example."""
    start = window * slide.stride - slide.padding
    return max(start, -margin), min(start + slide.size, length + margin)


@inline
def _counted(p: Pooling, down: int, across: int, lines: int) -> int:
    top, bottom = _inside(p.down, down, lines, p.down.counted)
    left, right = _inside(p.across, across, p.width, p.across.counted)
    return (bottom - top) * (right - left) if p.reduction == MEAN else 1


@inline
def _covering(slide: Slide, place: int, windows: int) -> tuple[int, int]:
    """The windows that hold this place."""
    first = divide(max(place + slide.padding - slide.size + slide.stride, 0), slide.stride)[0]
    return first, min(divide(place + slide.padding, slide.stride)[0] + 1, windows)


def pool(y: Floats, x: Floats, argmax: Int32s, p: Pooling) -> None:
    """A maximum notes, in `argmax`, the first row that has it."""
    row, channel = divide(position(), p.channels)
    if row >= p.pooled_rows.total:
        return
    down, across, first, lines = _pixel(p.pooled_rows, row, p.pooled_width, p.rows.starts, p.width)
    (top, bottom), (left, right) = _inside(p.down, down, lines, 0), _inside(p.across, across, p.width, 0)
    best, winner, total = LOWEST, first + top * p.width + left, ZERO
    for line in range(top, bottom):
        for pixel in range(first + line * p.width + left, first + line * p.width + right):
            value = x[pixel * p.channels + channel]
            winner = pixel if value > best else winner
            best = value if value > best or value != value else best
            total += value
    if p.reduction == MAXIMUM:
        y[position()], argmax[position()] = best, winner
    else:
        y[position()] = total / float32(_counted(p, down, across, lines))


def spread(dx: Floats, dy: Floats, argmax: Int32s, p: Pooling) -> None:
    """The gradient of `pool`. Each pixel collects from its windows, so that no two threads add to one."""
    row, channel = divide(position(), p.channels)
    if row >= p.rows.total:
        return
    line, column, first, windows = _pixel(p.rows, row, p.width, p.pooled_rows.starts, p.pooled_width)
    lines, total = divide(example_of(p.rows, row)[2], p.width)[0], ZERO
    (top, bottom), (left, right) = _covering(p.down, line, windows), _covering(p.across, column, p.pooled_width)
    for down in range(top, bottom):
        for across in range(left, right):
            at = (first + down * p.pooled_width + across) * p.channels + channel
            if p.reduction != MAXIMUM or argmax[at] == row:
                total += dy[at] / float32(_counted(p, down, across, lines))
    dx[position()] = total
