"""The product of one row with a matrix, as in generating text. It waits on memory, so it reads B once and in order."""

from trainctl.backend.jit.pointers import Floats, given, inline, prefetch
from trainctl.backend.jit.vectors import WIDTH, at_least, fma, lane_sum, load, splat, store

_TOGETHER = 4  # rows or columns of B


@inline
def _four(start: Floats, stride: int, first: int, count: int) -> tuple[Floats, ...]:
    """Past `count`, the last one repeats."""
    second, third, fourth = min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)
    return start + first * stride, start + second * stride, start + third * stride, start + fourth * stride


@inline
def _prefetch_next(lines: tuple[Floats, ...], stride: int, at: int) -> None:
    prefetch(lines[0] + (_TOGETHER * stride + at))
    prefetch(lines[1] + (_TOGETHER * stride + at))
    prefetch(lines[2] + (_TOGETHER * stride + at))
    prefetch(lines[3] + (_TOGETHER * stride + at))


@inline
def add_rows(c: Floats, n: int, depth: int, a: Floats, b: Floats, b_row: int) -> None:
    for k in range(0, depth - _TOGETHER + 1, _TOGETHER):
        rows, factors = _four(b, b_row, k, depth), (splat(a[k]), splat(a[k + 1]), splat(a[k + 2]), splat(a[k + 3]))
        for j in range(0, n, WIDTH):
            _prefetch_next(rows, b_row, j)
            total = fma(factors[1], load(rows[1] + j, n - j), factors[0] * load(rows[0] + j, n - j))
            total = fma(factors[3], load(rows[3] + j, n - j), fma(factors[2], load(rows[2] + j, n - j), total))
            store(c + j, load(c + j, n - j) + total, n - j)
    for k in range(depth - depth % _TOGETHER, depth):
        for j in range(0, n, WIDTH):
            store(c + j, fma(a[k], load(b + (k * b_row + j), n - j), load(c + j, n - j)), n - j)


@inline
def add_dot_products(c: Floats, n: int, depth: int, a: Floats, b: Floats, b_column: int) -> None:
    for j in range(0, n, _TOGETHER):
        columns = _four(b, b_column, j, n)
        first = second = third = fourth = splat(0.0)
        for k in range(0, depth, WIDTH):
            _prefetch_next(columns, b_column, k)
            left, x = depth - k, load(a + k, depth - k)
            first, second = fma(x, load(columns[0] + k, left), first), fma(x, load(columns[1] + k, left), second)
            third, fourth = fma(x, load(columns[2] + k, left), third), fma(x, load(columns[3] + k, left), fourth)
        c[j] += lane_sum(first)
        if j + 1 < n:
            c[j + 1] += lane_sum(second)
        if j + 2 < n:
            c[j + 2] += lane_sum(third)
        if j + 3 < n:
            c[j + 3] += lane_sum(fourth)


@inline
def start_from(c: Floats, n: int, bias: Floats) -> None:
    for j in range(0, n, WIDTH):
        store(c + j, load(bias + j, n - j) if given(bias) else splat(0.0), n - j)


@inline
def raise_to(c: Floats, n: int, floor: float) -> None:
    for j in range(0, n, WIDTH):
        store(c + j, at_least(load(c + j, n - j), floor), n - j)


def multiply(
    m: int, n: int, depth: int, c: Floats, a: Floats, b: Floats, b_row: int, b_column: int, bias: Floats, floor: float
) -> None:
    """c (n) = max(floor, bias + a (depth) · B (depth, n)), unless m is 0. One of B's strides is 1."""
    if m == 0:
        return
    start_from(c, n, bias)
    if b_column == 1:
        add_rows(c, n, depth, a, b, b_row)
    else:
        add_dot_products(c, n, depth, a, b, b_column)
    raise_to(c, n, floor)
