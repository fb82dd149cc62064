"""The matrix product with its operands rounded to bfloat16, and its sums in float32.

A block of each operand is rounded into pairs: step k of the block with the step half a block later. The ordinary
product then multiplies those, with tiles that take both halves of a pair at once.
"""

import math
from collections.abc import Callable

from trainctl.backend.cpu.kernels import matmul
from trainctl.backend.cpu.kernels.constants import (
    BLOCK_COLUMNS,
    BLOCK_DEPTH,
    MULTIPLY_SCRATCH,
    MULTIPLY_TABLES,
    PAIRS_ROOM,
    ROUNDED_ROWS,
)
from trainctl.backend.jit.pairs import MULTIPLY_ADDS, pair
from trainctl.backend.jit.pointers import Floats, Ints, given, inline, ints_at, prefetch, primitive
from trainctl.backend.jit.vectors import WIDTH, copy, load, load_whole, store_whole, vector

Axis = tuple[int, Ints, int, int]  # of an operand: the stride, any table, and the block's first index and size
_AHEAD = 4  # lines of an operand that are asked for early


@inline
def _offset(axis: Axis, index: int) -> int:
    stride, table, first, size = axis
    index = first + min(index, size - 1)
    return stride * (table[index] if given(table) else index)


@inline
def _list_runs(runs: Ints, axis: Axis) -> int:
    """The index at which each stretch of neighbouring values starts, and then the size. Returns their number."""
    count, runs[0] = 1, 0
    for index in range(1, axis[3] if given(axis[1]) or axis[0] != 1 else 0):
        if _offset(axis, index) != _offset(axis, index - 1) + 1:
            runs[count] = index
            count += 1
    runs[count] = axis[3]
    return count


@inline
def _line(spare: Floats, start: Floats, axis: Axis, runs: Ints, run_count: int) -> Floats:
    """The values along the axis, side by side: where they lie, or else copied."""
    if run_count == 1:
        return start + _offset(axis, 0)
    for run in range(run_count):
        copy(spare + runs[run], start + _offset(axis, runs[run]), runs[run + 1] - runs[run])
    return spare


@inline
def _round_block(out: Floats, values: Floats, rows: Axis, steps: Axis, spare: Floats, runs: Ints) -> tuple[int, int]:
    """Keeps the order in which the values lie. Returns the strides of `out`, for a row and for a pair of steps."""
    half = (steps[3] + 1) // 2
    by_steps = _offset(steps, 1) == _offset(steps, 0) + 1 or _offset(rows, 1) != _offset(rows, 0) + 1
    along, across, lines, size = (steps, rows, rows[3], half) if by_steps else (rows, steps, half, rows[3])
    run_count, stride = _list_runs(runs, along), (size + 15) // 16 * 16 | 16  # an odd number of cache lines
    for line in range(lines):
        low = _line(spare, values + _offset(across, line), along, runs, run_count)
        high, high_size, apart = low + half, steps[3] - half, half
        if not by_steps:
            high = _line(spare + ROUNDED_ROWS, values + _offset(across, line + half), along, runs, run_count)
            high_size = size if line + half < steps[3] else 0
            apart = _offset(across, line + half) - _offset(across, line)
        coming = values + (_offset(across, line + _AHEAD) + _offset(along, 0))
        for i in range(0, size, WIDTH):
            prefetch(coming + i)
            prefetch(coming + (apart + i))
            store_whole(out + (line * stride + i), pair(load(low + i, size - i), load(high + i, high_size - i)))
    return (stride, 1) if by_steps else (1, stride)


def multiply(arithmetic: str) -> Callable[..., None]:
    """As `matmul.multiply`, but B is never PACKED, and `scratch` and `tables` are larger."""
    multiply_pairs = inline(matmul.multiply(arithmetic))

    def kernel(
        m: int,
        n: int,
        depth: int,
        a: Floats,
        a_row: int,
        a_step: int,
        row_table: Ints,
        step_table: Ints,
        b: Floats,
        b_row: int,
        b_column: int,
        c: Floats,
        c_row: int,
        initial: Floats,
        initial_row: int,
        floor: float,
        scratch: Floats,
        tables: Ints,
    ) -> None:
        a_pairs, b_pairs = scratch + MULTIPLY_SCRATCH, scratch + (MULTIPLY_SCRATCH + PAIRS_ROOM)
        spare, runs, none = b_pairs + PAIRS_ROOM, tables + MULTIPLY_TABLES, ints_at(0)
        blocks = (depth + 2 * BLOCK_DEPTH - 1) // (2 * BLOCK_DEPTH)
        b_pair_column = b_pair_row = 0
        for block in range(blocks):
            first_step = depth * block // blocks
            span = depth * (block + 1) // blocks - first_step
            if block:
                initial, initial_row = c, c_row
            block_floor = floor if block == blocks - 1 else -math.inf
            for i in range(0, m, ROUNDED_ROWS):
                rows = a_row, row_table, i, min(ROUNDED_ROWS, m - i)
                a_strides = _round_block(a_pairs, a, rows, (a_step, step_table, first_step, span), spare, runs)
                for j in range(0, n, BLOCK_COLUMNS):
                    columns, steps = (b_column, none, j, min(BLOCK_COLUMNS, n - j)), (b_row, none, first_step, span)
                    if i == 0 or n > BLOCK_COLUMNS:
                        b_pair_column, b_pair_row = _round_block(b_pairs, b, columns, steps, spare, runs)
                    left = rows[3], columns[3], (span + 1) // 2, a_pairs, *a_strides, none, none
                    added = initial + (i * initial_row + j) if given(initial) else initial
                    result = c + (i * c_row + j), c_row, added, initial_row, block_floor
                    multiply_pairs(*(*left, b_pairs, b_pair_row, b_pair_column, *result, scratch, tables))

    return kernel


def try_instruction(arithmetic: str) -> Callable[..., None]:
    """For comparing the CPU's instruction with its emulation. `values` has five rows of `count`, in whole vectors."""
    multiply_add = primitive(vector, vector, vector, vector)(MULTIPLY_ADDS[arithmetic])

    def kernel(out: Floats, values: Floats, count: int) -> None:
        for i in range(0, count, WIDTH):
            left = pair(load_whole(values + i), load_whole(values + (count + i)))
            right = pair(load_whole(values + (2 * count + i)), load_whole(values + (3 * count + i)))
            store_whole(out + i, multiply_add(left, right, load_whole(values + (4 * count + i))))

    return kernel
