"""Sums down the columns of a matrix, in float64, and batch norm's statistics, which come from them."""

import math

from numba import types

from trainctl.backend.cpu.jit.pointers import given
from trainctl.backend.cuda.arguments import THREADS, WARP, WARPS, Count, Doubles, Floats, Matrix, Parts
from trainctl.backend.cuda.jit import inline
from trainctl.backend.cuda.kernels.threads import barrier, block, divide, lane, position, shared, thread

_of_threads = shared("of_threads", types.float64, THREADS)


def columns(parts: Parts, into: Floats, x: Matrix, factor: Matrix, rows: Count) -> None:
    """A block sums 32 columns over a part of the rows. If there is one part, it may be added `into` an array."""
    strip, part = divide(block(), parts.number)
    j, each, total, of_threads = strip * WARP + lane(), (rows + parts.number - 1) // parts.number, 0.0, _of_threads()
    if j < parts.width:
        for row in range(part * each + (thread() >> 5), min((part + 1) * each, rows), WARPS):
            value = 1.0 * x.values[row * x.row + j * x.column]
            total += value * factor.values[row * factor.row + j * factor.column] if given(factor.values) else value
    of_threads[thread()] = total
    barrier()
    if thread() < WARP and j < parts.width:
        for other in range(1, WARPS):
            total += of_threads[other * WARP + thread()]
        if given(into):
            into[j] += total
        else:
            parts.sums[part * parts.width + j] = total


@inline
def _total(parts: Parts, j: int) -> float:
    total = 0.0
    for part in range(parts.number):
        total += parts.sums[part * parts.width + j]
    return total


def totals(out: Floats, parts: Parts, adds: int) -> None:
    j = position()
    if j < parts.width:
        out[j] = _total(parts, j) + (out[j] if adds else 0.0)


def collect(
    sums: Doubles,
    adds: int,
    plain: Parts,
    products: Parts,
    rows: Count,
    means: Floats,
    inverses: Floats,
    dw: Floats,
    db: Floats,
) -> None:
    """A lane's part of batch norm's `sums`: two for each column, and then the number of rows.

    Going back, the parts are of Σdy and Σdy·x, and the sums are Σdy and Σdy·x̂: the gradients of bias and weight.
    """
    j, width = position(), plain.width
    if j >= width:
        return
    first, second = _total(plain, j), _total(products, j)
    if given(means):
        second = (second - means[j] * first) * inverses[j]
    if given(dw):
        dw[j] += second
    if given(db):
        db[j] += first
    sums[j] = first + (sums[j] if adds else 0.0)
    sums[width + j] = second + (sums[width + j] if adds else 0.0)
    if j == 0:
        sums[2 * width] = rows + (sums[2 * width] if adds else 0.0)


def moments(
    means: Floats,
    inverses: Floats,
    running_mean: Floats,
    running_var: Floats,
    sums: Doubles,
    width: int,
    momentum: float,
    epsilon: float,
) -> None:
    """Each column's mean and 1/σ. With `sums` of any rows and a `momentum` ≥ 0, the running statistics move."""
    j = position()
    if j >= width:
        return
    mean, variance = 1.0 * running_mean[j], 1.0 * running_var[j]
    if given(sums) and sums[2 * width]:
        mean = sums[j] / sums[2 * width]
        variance = sums[width + j] / sums[2 * width] - mean * mean
        variance = 0.0 if variance < 0 else variance
        if momentum >= 0:
            running_mean[j] = momentum * running_mean[j] + (1 - momentum) * mean
            running_var[j] = momentum * running_var[j] + (1 - momentum) * variance
    means[j], inverses[j] = mean, 1 / math.sqrt(variance + epsilon)


def means(out: Floats, sums: Doubles, count: int) -> None:
    """The number of rows follows the sums."""
    if position() < count:
        out[position()] = sums[position()] / sums[count]
