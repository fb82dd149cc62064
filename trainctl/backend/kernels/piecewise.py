"""PReLU, clipping and affine maps. Each may write where it reads. Their numbers are one, or one for each column."""

from trainctl.backend.jit.pointers import Floats, given, inline
from trainctl.backend.jit.vectors import WIDTH, Vector, at_least, at_most, fma, lane_sum, load, splat, store, where
from trainctl.backend.kernels.constants import SUM_ROWS


@inline
def _for_columns(numbers: Floats, count: int, first: int) -> Vector:
    return splat(numbers[0]) if count == 1 else load(numbers + first, count - first)


def prelu(y: Floats, x: Floats, slopes: Floats, slope_count: int, rows: int, width: int) -> None:
    if slope_count == 1:
        rows, width = 1, rows * width
    for row in range(rows):
        for j in range(0, width, WIDTH):
            at, left = row * width + j, width - j
            value = load(x + at, left)
            store(y + at, where(value > 0.0, value, value * _for_columns(slopes, slope_count, j)), left)


def prelu_backward(
    dx: Floats, dy: Floats, x: Floats, slopes: Floats, slope_count: int, rows: int, width: int, sums: Floats
) -> None:
    """Adds the slopes' gradient to `sums`, unless that is null."""
    for first in range(0, rows, SUM_ROWS):
        for j in range(0, width, WIDTH):
            slope, total, left = _for_columns(slopes, slope_count, j), splat(0.0), width - j
            for row in range(first, min(first + SUM_ROWS, rows)):
                at = row * width + j
                value, gradient = load(x + at, left), load(dy + at, left)
                total = fma(gradient, at_most(value, 0.0), total)
                store(dx + at, where(value > 0.0, gradient, gradient * slope), left)
            if given(sums) and slope_count == 1:
                sums[0] += lane_sum(total)
            elif given(sums):
                store(sums + j, load(sums + j, left) + total, left)


def clip(y: Floats, x: Floats, rows: int, width: int, low: float, high: float) -> None:
    count = rows * width
    for i in range(0, count, WIDTH):
        store(y + i, at_most(at_least(load(x + i, count - i), low), high), count - i)


def clip_backward(dx: Floats, dy: Floats, y: Floats, rows: int, width: int, low: float, high: float) -> None:
    count = rows * width
    for i in range(0, count, WIDTH):
        left = count - i
        value = load(y + i, left)
        store(dx + i, where(value > low, where(value < high, load(dy + i, left), 0.0), 0.0), left)


def affine(
    y: Floats, x: Floats, factors: Floats, factor_count: int, offsets: Floats, offset_count: int, rows: int, width: int
) -> None:
    if factor_count == offset_count == 1:
        rows, width = 1, rows * width
    for row in range(rows):
        for j in range(0, width, WIDTH):
            at, left = row * width + j, width - j
            factor, offset = _for_columns(factors, factor_count, j), _for_columns(offsets, offset_count, j)
            store(y + at, fma(load(x + at, left), factor, offset), left)
