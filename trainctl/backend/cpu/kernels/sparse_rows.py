"""The product of a large A that may be half zeros, as a ReLU's output and its gradient are, one row at a time.

A row skips each of its own zeros, where a taller tile could skip only those that all its rows share. It then loads a
vector of B for every multiply-add, so B is packed in pieces that stay in the L1 cache while all the rows go by.
"""

import math

from trainctl.backend.cpu.kernels.constants import SPARSE_DEPTH, SPARSE_PANEL, SPARSE_ROWS, SPARSE_STEPS
from trainctl.backend.cpu.kernels.packing import pack_panels
from trainctl.backend.cpu.kernels.tiles import marked_tile
from trainctl.backend.jit.pointers import (
    Floats,
    Ints,
    call,
    count_ones,
    given,
    inline,
    prefetch,
)
from trainctl.backend.jit.target import host_target
from trainctl.backend.jit.vectors import WIDTH, at_least, bits, fill, load, load_whole, store

_PANEL = WIDTH * (16 if WIDTH == 4 and host_target().tile_vectors > 2 else 8)
_add_marked = marked_tile(_PANEL // WIDTH)
_SAMPLED = 16  # lines of A
_DENSEST = 0.7  # with a larger share of nonzeros, the dense product is quicker


@inline
def _density(a: Floats, lines: int, stride: int, length: int) -> float:
    nonzeros = 0
    for sample in range(_SAMPLED):
        line = a + lines * sample // _SAMPLED * stride
        for i in range(0, length, WIDTH):
            nonzeros += count_ones(bits(load(line + i, length - i) != 0.0))
    return nonzeros / (_SAMPLED * length)


@inline
def _mark(marks: Ints, values: Floats, words: int) -> None:
    for word in range(words):
        marks[word] = 0
        for i in range(0, SPARSE_STEPS, WIDTH):
            marks[word] |= bits(load_whole(values + (word * SPARSE_STEPS + i)) != 0.0) << i


def multiply(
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
    dense_multiply: int,
    values: Floats,
    marks: Ints,
) -> None:
    """As `matmul.multiply`, without tables for A, one of whose strides is 1. It calls that where zeros are too few."""
    if m == 0 or n == 0 or depth == 0:
        return
    density = _density(a, m, a_row, depth) if a_step == 1 else _density(a, depth, a_step, m)
    # A panel takes as long however few columns it has, so the last may be better left to the dense product too.
    first_dense = 0 if density > _DENSEST else n - n % _PANEL if density * _PANEL > _DENSEST * (n % _PANEL) else n
    if first_dense < n:
        left, right = (a, a_row, a_step, row_table, step_table), (b + first_dense * b_column, b_row, b_column)
        result = c + first_dense, c_row, initial + first_dense if given(initial) else initial, initial_row
        call(dense_multiply, (m, n - first_dense, depth, *left, *right, *result, floor, scratch, tables))
    if first_dense == 0:
        return
    n = first_dense
    piece, sums, chunks = scratch, scratch + SPARSE_STEPS * SPARSE_PANEL, (m + SPARSE_ROWS - 1) // SPARSE_ROWS
    for first_step in range(0, depth, SPARSE_DEPTH):
        span = min(SPARSE_DEPTH, depth - first_step)
        words, block_floor = (
            (span + SPARSE_STEPS - 1) // SPARSE_STEPS,
            floor if first_step + span == depth else -math.inf,
        )
        if first_step:
            initial, initial_row = c, c_row
        for chunk in range(chunks):
            top = m * chunk // chunks
            rows = m * (chunk + 1) // chunks - top
            pack_panels(values, SPARSE_STEPS, a + (top * a_row + first_step * a_step), a_row, a_step, rows, span)
            _mark(marks, values, words * rows)
            for j in range(0, n, _PANEL):
                columns = min(_PANEL, n - j)
                fill(sums, rows * _PANEL, 0.0)
                for word in range(words):
                    k = word * SPARSE_STEPS
                    source = b + ((first_step + k) * b_row + j * b_column)
                    pack_panels(piece, _PANEL, source, b_row, b_column, min(SPARSE_STEPS, span - k), columns)
                    for i in range(rows):
                        if marks[word * rows + i]:
                            row = values + (word * rows + i) * SPARSE_STEPS
                            _add_marked(sums + i * _PANEL, row, marks[word * rows + i], piece)
                for i in range(rows):
                    out, added = c + ((top + i) * c_row + j), initial + ((top + i) * initial_row + j)
                    for at in range(0, columns, WIDTH):
                        prefetch(out + (4 * c_row + at))
                        total = load_whole(sums + (i * _PANEL + at))
                        if given(initial):
                            total += load(added + at, columns - at)
                        store(out + at, at_least(total, block_floor), columns - at)
