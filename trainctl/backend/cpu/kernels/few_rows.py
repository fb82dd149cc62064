"""The product of a few rows with weights that come from memory, as when one short text is read.

B is read once and where it lies, a band of rows at a time. While the tiles multiply by one band they fetch the next.
"""

import math
from typing import Any

from trainctl.backend.cpu.kernels.constants import BAND_DEPTH, TILE_ROWS
from trainctl.backend.cpu.kernels.tiles import dense_tile
from trainctl.backend.jit.pointers import Floats, Ints, floats_at, given, inline
from trainctl.backend.jit.target import host_target
from trainctl.backend.jit.vectors import WIDTH, at_least, load_whole, splat, store_whole

_VECTORS = host_target().tile_vectors
_PANEL = _VECTORS * WIDTH
_FETCHED = range(0, _PANEL, 32)  # every other cache line, as more would make LLVM spill the sums; strips take turns
_tall_tile, _short_tile = (dense_tile(rows, _VECTORS, fetched=_FETCHED) for rows in (TILE_ROWS, 4))


@inline
def _sum_tile(left: int, arguments: tuple[Any, ...]) -> int:
    """Returns its height."""
    if left <= 4 or left == 7 or left == 8:
        _short_tile(*arguments)
        return 4
    _tall_tile(*arguments)
    return TILE_ROWS


def multiply(
    m: int,
    n: int,
    depth: int,
    c: Floats,
    c_row: int,
    a: Floats,
    b: Floats,
    b_row: int,
    bias: Floats,
    floor: float,
    sums: Floats,
    tables: Ints,
) -> None:
    """C (m, n) = max(floor, bias + A (m, depth) · B), where n is a multiple of the widest panel.

    `sums` is room for (m + TILE_ROWS, n) floats. It holds them by panel, and the rows that a tile overhangs.
    """
    if m == 0:
        return
    strips, steps, rows, room = (m + TILE_ROWS - 1) // TILE_ROWS, tables, tables + BAND_DEPTH, m + TILE_ROWS
    for k in range(BAND_DEPTH):
        steps[k] = k
    for first in range(0, depth, BAND_DEPTH):
        for j in range(0, n, _PANEL):
            panel, i = b + (first * b_row + j), 0
            for strip in range(strips):
                for r in range(TILE_ROWS):
                    rows[r] = min(i + r, m - 1) * depth
                out = sums + (j * room + i * _PANEL)
                operands = a + first, rows, steps, min(BAND_DEPTH, depth - first), panel, b_row
                coming = panel + (BAND_DEPTH * b_row + strip * _PANEL // (2 * strips))
                added = out if first else floats_at(0)
                i += _sum_tile(m - i, (*operands, out, _PANEL, added, _PANEL, -math.inf, coming))
    for j in range(0, n, WIDTH):
        added, own = load_whole(bias + j) if given(bias) else splat(0.0), sums + ((j & -_PANEL) * room + j % _PANEL)
        for i in range(m):
            store_whole(c + (i * c_row + j), at_least(load_whole(own + i * _PANEL) + added, floor))
