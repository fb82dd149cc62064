"""Copying a product's right operand into panels as wide as a tile, which the tile then reads in order."""

from trainctl.backend.cpu.kernels.tiles import transpose_square
from trainctl.backend.jit.pointers import Floats, inline, prefetch
from trainctl.backend.jit.target import host_target
from trainctl.backend.jit.vectors import WIDTH, load, single, store_whole

_VECTORS = host_target().tile_vectors
_PACKED_TOGETHER = 8  # rows of B, read from left to right so that they stream


@inline
def panel_width(n: int) -> int:
    return WIDTH if n <= WIDTH else 2 * WIDTH if n <= 2 * WIDTH else _VECTORS * WIDTH


@inline
def pack_panels(out: Floats, width: int, b: Floats, b_row: int, b_column: int, depth: int, columns: int) -> None:
    """out (panels, depth, width) = `columns` columns of B, then zeros. One of B's strides is 1."""
    last, together = 0, _PACKED_TOGETHER if b_column == 1 and columns > min(width, 4 * WIDTH) else depth
    while last < depth:
        first, last = last, min(last + together, depth)
        j = 0
        while j < columns or j & (width - 1):
            place = out + ((j & -width) * depth + (j & (width - 1)))
            if b_column == 1:
                for k in range(first, last):
                    prefetch(b + ((k + _PACKED_TOGETHER) * b_row + j))
                    store_whole(place + k * width, load(b + (k * b_row + j), columns - j))
            else:
                _pack_transposed(place, width, b + j * b_column, b_column, depth, min(columns - j, WIDTH))
            j += WIDTH


@inline
def _pack_transposed(out: Floats, width: int, b: Floats, b_column: int, depth: int, columns: int) -> None:
    """One vector's worth of columns."""
    squares = depth - depth % WIDTH if columns == WIDTH else 0
    for k in range(0, squares, WIDTH):
        transpose_square(out + k * width, width, b + k, b_column)
    for k in range(squares, depth):
        store_whole(out + k * width, 0.0)
        lane = 0
        while lane < columns:
            out[k * width + lane] = single(b + (lane * b_column + k))
            lane += 1


def pack(out: Floats, b: Floats, b_row: int, b_column: int, depth: int, n: int) -> None:
    """B (depth, n) in the panels that `multiply` reads as PACKED: for a B that many products use."""
    pack_panels(out, panel_width(n), b, b_row, b_column, depth, n)
