"""The dense matrix product, which also serves convolutions and recurrent layers.

A is read through two offsets, a[row offset + step offset]. Strides give a plain or transposed matrix; tables give a
convolution's patches, or a sequence's steps in time order, without copying them.
"""

import math
from collections.abc import Callable
from typing import Any

from trainctl.backend.cpu.kernels.constants import (
    BLOCK_COLUMNS,
    BLOCK_DEPTH,
    COPIED_STRIPS,
    FEW_ROWS,
    PACKED,
    WIDEST_PANEL,
)
from trainctl.backend.cpu.kernels.packing import pack_panels, panel_width
from trainctl.backend.cpu.kernels.tiles import dense_tile
from trainctl.backend.jit.pairs import MULTIPLY_ADDS
from trainctl.backend.jit.pointers import Floats, Ints, floats_at, given, inline, prefetch
from trainctl.backend.jit.target import host_target
from trainctl.backend.jit.vectors import WIDTH, at_least, load, load_whole, store, store_whole

_VECTORS = host_target().tile_vectors
_WIDE = _VECTORS > 2
_STRIP = max(WIDTH, 8)  # floats per step in a packed strip of A


@inline
def _copy_strips(out: Floats, a: Floats, row_table: Ints, first: int, left: int, steps: Ints, span: int) -> int:
    """Where A is transposed, one copy spares every panel a walk down its columns. Returns how many rows it took."""
    corner, rows = row_table[first] if given(row_table) else first, 0
    while rows < min(left, 6 * COPIED_STRIPS) and (not given(row_table) or row_table[first + rows] == corner + rows):
        rows += 1
    for k in range(span):
        coming = a + (corner + steps[min(k + 8, span - 1)])
        for r in range(0, rows, 16):
            prefetch(coming + r)
        for strip in range(rows // 6):
            for r in range(0, _STRIP, WIDTH):
                values = load(a + (corner + steps[k] + 6 * strip + r), rows - 6 * strip - r)
                store_whole(out + ((strip * span + k) * _STRIP + r), values)
    return rows // 6 * 6


@inline
def _finish_edge(
    c: Floats,
    c_row: int,
    sums: Floats,
    width: int,
    initial: Floats,
    initial_row: int,
    rows: int,
    columns: int,
    floor: float,
) -> None:
    for j in range(0, columns, WIDTH):
        for i in range(rows):
            total = load_whole(sums + (i * width + j))
            if given(initial):
                total += load(initial + (i * initial_row + j), columns - j)
            store(c + (i * c_row + j), at_least(total, floor), columns - j)


def _tiles(arithmetic: str) -> Callable[..., None]:
    shapes = (8, 1), (6, 2), (4, 2), (6, 3), (6, 4), (4, 4)
    tile_8x1, tile_6x2, tile_4x2, tile_6x3, tile_6x4, tile_4x4 = (
        dense_tile(*shape, MULTIPLY_ADDS[arithmetic]) for shape in shapes
    )

    @inline
    def sum_tile(height: int, columns: int, arguments: tuple[Any, ...]) -> None:
        """The narrowest that covers the `columns`. One vector wide, it may have more rows than the `height`."""
        if columns <= WIDTH:
            tile_8x1(*arguments)
        elif _WIDE and columns > 3 * WIDTH and height == 6:
            tile_6x4(*arguments)
        elif _WIDE and columns > 2 * WIDTH and height == 6:
            tile_6x3(*arguments)
        elif _WIDE and columns > 2 * WIDTH:
            tile_4x4(*arguments)
        elif height == 6:
            tile_6x2(*arguments)
        else:
            tile_4x2(*arguments)

    return sum_tile


def multiply(arithmetic: str) -> Callable[..., None]:
    """C (m, n) = max(floor, initial + A (m, depth) · B (depth, n)). With no depth, C is left as it is.

    A[i, k] is a[a_row·i + a_step·k], where a table, if given, first maps i or k. `initial` may be null, a bias
    (row stride 0), or C itself, to add to it. A floor of 0 is a fused ReLU.
    """
    sum_tile = _tiles(arithmetic)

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
        if m == 0 or depth == 0:
            return
        strips = scratch + BLOCK_DEPTH * BLOCK_COLUMNS
        sums = strips + BLOCK_DEPTH * 16 * COPIED_STRIPS
        padded_bias = sums + 8 * WIDEST_PANEL
        steps, strip_steps, rows = tables, tables + BLOCK_DEPTH, tables + 2 * BLOCK_DEPTH
        width = panel_width(n)
        in_place = b_column == 1 and m <= FEW_ROWS
        blocks = (depth + BLOCK_DEPTH - 1) // BLOCK_DEPTH
        # Rows narrower than the tile may be stored whole, in order: each overwrites what the one before spilled.
        spills = n < width and c_row == n and blocks == 1 and not (given(initial) and initial_row)
        if spills and given(initial):
            for j in range(0, width, WIDTH):
                store_whole(padded_bias + j, load(initial + j, n - j))
            initial = padded_bias
        for block in range(blocks):
            first_step = depth * block // blocks
            span = depth * (block + 1) // blocks - first_step
            for k in range(span):
                steps[k] = a_step * (step_table[first_step + k] if given(step_table) else first_step + k)
                strip_steps[k] = k * _STRIP
            if block:
                initial, initial_row = c, c_row
            block_floor = floor if block == blocks - 1 else -math.inf
            for first_column in range(0, n, BLOCK_COLUMNS):
                last_column = min(first_column + BLOCK_COLUMNS, n)
                if b_column != PACKED:
                    j = last_column & -width if in_place else first_column
                    source = b + (first_step * b_row + j * b_column)
                    pack_panels(
                        scratch + (j - first_column) * span, width, source, b_row, b_column, span, last_column - j
                    )
                copies_strips = a_row == 1 and last_column - first_column > 2 * width
                i = copied_from = copied_to = 0
                while i < m:
                    left = m - i
                    height = 8 if width == WIDTH else 4 if left <= 4 or left == 7 or left == 8 else 6
                    for r in range(8):  # a tile that overhangs repeats the last row
                        row = min(i + r, m - 1)
                        rows[r] = a_row * (row_table[row] if given(row_table) else row)
                    if copies_strips and height == 6 and i >= copied_to:
                        copied_from, copied_to = i, i + _copy_strips(strips, a, row_table, i, left, steps, span)
                    strip_a, strip_offsets = a, steps
                    if height == 6 and i < copied_to:
                        for r in range(8):
                            rows[r] = r
                        strip_a, strip_offsets = strips + (i - copied_from) // 6 * span * _STRIP, strip_steps
                    j = first_column
                    while j < last_column:
                        panel, panel_row = scratch + (j - first_column) * span, width
                        if b_column == PACKED:
                            panel = b + (j * depth + first_step * width)
                        elif in_place and n - j >= width:
                            panel, panel_row = b + (first_step * b_row + j), b_row
                        corner = c + (i * c_row + j)
                        addend = initial + (i * initial_row + j) if given(initial) else initial
                        whole = left >= height and (n - j >= width or (spills and (left - height + 1) * n >= width))
                        if width > WIDTH:  # the tile's part of C arrives while it sums
                            for r in range(6):
                                for line in range(0, _VECTORS * WIDTH, 16):
                                    prefetch(corner + (r * c_row + line))
                        out, out_row = (corner, c_row) if whole else (sums, width)
                        added, lowest = (addend, block_floor) if whole else (floats_at(0), -math.inf)
                        operands = strip_a, rows, strip_offsets, span, panel, panel_row
                        sum_tile(height, n - j, (*operands, out, out_row, added, initial_row, lowest))
                        if not whole:
                            real_rows, columns = min(left, height), min(n - j, width)
                            _finish_edge(
                                corner, c_row, sums, width, addend, initial_row, real_rows, columns, block_floor
                            )
                        j += width
                    i += height

    return kernel
