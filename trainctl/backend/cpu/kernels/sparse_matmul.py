"""The matrix product for an x that is mostly zeros, such as MNIST's pixels or ReLU outputs.

A tile has three rows, and skips each step at which all three are zero, which is exact. `marks` (words, rows) has a bit
for each nonzero of x (rows, width).
"""

import math

from trainctl.backend.cpu.kernels.constants import MARKS_PER_WORD
from trainctl.backend.cpu.kernels.tiles import skipping_tile
from trainctl.backend.jit.pointers import Floats, Ints, count_ones, given, inline, trailing_zeros
from trainctl.backend.jit.vectors import WIDTH, at_least, bits, fma, load, splat, store

_tile = skipping_tile(4)
Rows = tuple[Floats, Floats, Floats]


@inline
def _three(start: Floats, stride: int, first: int, count: int) -> Rows:
    """Past the end, the last row is repeated."""
    return (
        start + first * stride,
        start + min(first + 1, count - 1) * stride,
        start + min(first + 2, count - 1) * stride,
    )


@inline
def _marks_of_three(marks: Ints, first: int, rows: int) -> int:
    either: int = marks[first] | marks[min(first + 1, rows - 1)] | marks[min(first + 2, rows - 1)]
    return either


def mark_nonzeros(
    marks: Ints, x: Floats, rows: int, width: int, sparse_rows: Ints, dense_rows: Ints, max_density: float
) -> None:
    """Gives all the rows to the sparse product, or all to the dense one if more than that share of steps remains."""
    sparse_rows[0], dense_rows[0] = 0, rows
    allowed = max_density * (max(rows, 4) * width)  # a dense tile has four rows at least
    for first in range(0, rows, 3):
        last = min(first + 3, rows)
        for column in range(0, width, MARKS_PER_WORD):
            either = 0
            for row in range(first, last):
                word, values = 0, x + (row * width + column)
                for i in range(0, MARKS_PER_WORD, WIDTH):
                    word |= bits(load(values + i, width - column - i) != 0.0) << i
                marks[column // MARKS_PER_WORD * rows + row] = word
                either |= word
            allowed -= 3 * count_ones(either)
        if allowed < 0:
            return
    sparse_rows[0], dense_rows[0] = rows, 0


@inline
def _multiply_strip(
    a: Rows, a_step: int, steps: Ints, count: int, b: Floats, n: int, c: Rows, initial: Rows, floor: float
) -> None:
    """Three rows of C = max(floor, initial + A · B), over the listed steps. `initial` may be null."""
    whole = n - n % (4 * WIDTH) if count else 0
    for j in range(0, whole, 4 * WIDTH):
        _tile(*a, a_step, steps, count, b, n, *c, *initial, j, floor)
    for j in range(whole, n, WIDTH):
        first = second = third = splat(0.0)
        for entry in range(count):
            at, values = steps[entry] * a_step, load(b + (steps[entry] * n + j), n - j)
            first, second = fma(a[0][at], values, first), fma(a[1][at], values, second)
            third = fma(a[2][at], values, third)
        if given(initial[0]):
            first, second = first + load(initial[0] + j, n - j), second + load(initial[1] + j, n - j)
            third += load(initial[2] + j, n - j)
        store(c[0] + j, at_least(first, floor), n - j)
        store(c[1] + j, at_least(second, floor), n - j)
        store(c[2] + j, at_least(third, floor), n - j)


def forward(
    y: Floats,
    weights: Floats,
    x: Floats,
    marks: Ints,
    marked_rows: int,
    rows: int,
    width: int,
    units: int,
    steps: Ints,
    bias: Floats,
    floor: float,
) -> None:
    """y (rows, units) = max(floor, bias + x · weights), for some of the `marked_rows`.

    `steps` is room for a list of `width`.
    """
    for first in range(0, rows, 3):
        count = 0
        for column in range(0, width, MARKS_PER_WORD):
            left = _marks_of_three(marks + column // MARKS_PER_WORD * marked_rows, first, rows)
            while left:
                steps[count] = column + trailing_zeros(left)
                count += 1
                left &= left - 1
        inputs, outputs = _three(x, width, first, rows), _three(y, units, first, rows)
        _multiply_strip(inputs, 1, steps, count, weights, units, outputs, (bias, bias, bias), floor)


def add_weight_gradient(
    dw: Floats,
    dy: Floats,
    x: Floats,
    marks: Ints,
    rows: int,
    width: int,
    units: int,
    first_input: int,
    inputs: int,
    steps: Ints,
) -> None:
    """dw (width, units) += xᵀ · dy, for `inputs` of its rows, which start at a word of marks.

    `steps` is room for a list of `rows`.
    """
    for column in range(first_input, first_input + inputs if rows else 0, MARKS_PER_WORD):
        words, in_any_row = marks + column // MARKS_PER_WORD * rows, 0
        for row in range(rows):
            in_any_row |= words[row]
        for shift in range(0, MARKS_PER_WORD, 3):
            if in_any_row & (7 << shift):
                count = 0
                for row in range(rows):
                    steps[count] = row
                    count += words[row] & (7 << shift) != 0
                columns, sums = _three(x, 1, column + shift, width), _three(dw, units, column + shift, width)
                _multiply_strip(columns, width, steps, count, dy, units, sums, sums, -math.inf)
