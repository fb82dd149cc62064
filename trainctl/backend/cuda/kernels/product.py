"""The matrix product, on the tensor cores. A block computes a tile of the result, and each warp 16 × 32 of that.

A float32 is the sum of two TF32 numbers, so three products of those keep its accuracy. The tensor cores truncate
their sums, so the long sum is made outside them.
"""

from collections.abc import Callable
from typing import Any

from numba import types

from trainctl.backend.cpu.jit.pointers import FLOAT, INT32, given, primitive
from trainctl.backend.cuda.arguments import THREADS, TILE, TILE_DEPTH, Count, Floats, Matrix, Patches, Result, Single
from trainctl.backend.cuda.jit import inline
from trainctl.backend.cuda.kernels.singles import ZERO
from trainctl.backend.cuda.kernels.threads import barrier, block, divide, lane, multiply_add, position, shared, thread

_PITCH = TILE_DEPTH + 4  # of a tile's rows in shared memory, so that a warp's reads meet no bank twice
_NOTHING = ZERO, ZERO, ZERO, ZERO
_tiles = shared("tiles", types.float32, 2 * TILE * _PITCH)


@primitive(types.float32, types.float32)
def _to_tf32(builder: Any, x: Any) -> Any:
    return builder.bitcast(builder.and_(builder.add(builder.bitcast(x, INT32), INT32(0x1000)), INT32(-0x2000)), FLOAT)


@primitive(types.float32, types.float32)
def _to_bfloat16(builder: Any, x: Any) -> Any:
    """Ties go to even, and NaN stays."""
    bits = builder.bitcast(x, INT32)
    half = builder.add(builder.and_(builder.lshr(bits, INT32(16)), INT32(1)), INT32(0x7FFF))
    rounded = builder.bitcast(builder.and_(builder.add(bits, half), INT32(-0x10000)), FLOAT)
    return builder.select(builder.fcmp_unordered("uno", x, x), x, rounded)


@inline
def _in_matrix(a: Matrix, offset: int, i: int, k: int) -> Single:
    return a.values[offset + i * a.row + k * a.column]


@inline
def _in_patches(a: Patches, offset: int, i: int, k: int) -> Single:
    pixel, tap = a.pixels + 4 * (k if a.is_transposed else i), a.taps + 3 * (i if a.is_transposed else k)
    line, column, between = pixel[2] + tap[0], pixel[3] + tap[1], 0
    if line < 0 or column < 0:
        return ZERO
    if a.spacing_down * a.spacing_across > 1:
        (line, below), (column, beside) = divide(line, a.spacing_down), divide(column, a.spacing_across)
        between = below + beside
    if between or line >= pixel[1] or column >= a.width:
        return ZERO
    return a.values[offset + (pixel[0] + line * a.width + column) * a.channels + tap[2]]


@inline
def _share(along_depth: bool, turn: int) -> tuple[int, int]:
    """The row and step of the tile that this thread loads in a turn. Neighbours load what lies side by side."""
    at = turn * THREADS + thread()
    return divide(at, TILE_DEPTH) if along_depth else divide(at, TILE)[::-1]


def _loader(element: Any) -> Any:
    @inline
    def one(a: Any, offset: int, corner: Any, ends: Any, along_depth: bool, turn: int) -> Single:
        i, k = _share(along_depth, turn)
        i, k = corner[0] + i, corner[1] + k
        return element(a, offset, i, k) if i < ends[0] and k < ends[1] else ZERO

    @inline
    def load(a: Any, offset: int, corner: Any, ends: Any, along_depth: bool) -> Any:
        """This thread's four values of the tile from that row and step on. Those beyond the `ends` are zero."""
        return (
            one(a, offset, corner, ends, along_depth, 0),
            one(a, offset, corner, ends, along_depth, 1),
            one(a, offset, corner, ends, along_depth, 2),
            one(a, offset, corner, ends, along_depth, 3),
        )

    return load


_load_matrix, _load_patches = _loader(_in_matrix), _loader(_in_patches)


@inline
def _stage(tile: Floats, values: Any, along_depth: bool, rounds: int) -> None:
    for turn in range(4):
        i, k = _share(along_depth, turn)
        tile[i * _PITCH + k] = _to_bfloat16(values[turn]) if rounds else values[turn]


@inline
def _added(sums: Any, a: Any, right: Floats, rounds: int) -> Any:
    """With the product of 16 × 8 values and 8 × 8."""
    b = right[0], right[4]
    if rounds:
        c = multiply_add(a, b, _NOTHING)
    else:
        high_a, high_b = (
            (_to_tf32(a[0]), _to_tf32(a[1]), _to_tf32(a[2]), _to_tf32(a[3])),
            (_to_tf32(b[0]), _to_tf32(b[1])),
        )
        c = multiply_add((a[0] - high_a[0], a[1] - high_a[1], a[2] - high_a[2], a[3] - high_a[3]), high_b, _NOTHING)
        c = multiply_add(high_a, (b[0] - high_b[0], b[1] - high_b[1]), c)
        c = multiply_add(high_a, high_b, c)
    return sums[0] + c[0], sums[1] + c[1], sums[2] + c[2], sums[3] + c[3]


@inline
def _finish(result: Result, group: int, i: int, j: int, value: Single) -> None:
    c, initial, offset = result.c, result.initial, group * result.tiling.c_group
    if given(initial.values):
        value += _in_matrix(initial, offset, i, j)
    c.values[offset + i * c.row + j * c.column] = result.floor if value < result.floor else value


@inline
def _in_parts(result: Result, part: int, group: int, i: int, j: int) -> Floats:
    return result.partial + (((part * result.tiling.groups + group) * result.rows + i) * result.columns + j)


@inline
def _store(result: Result, part: int, group: int, row: int, column: int, sums: Any) -> None:
    for place in range(4):
        i, j = row + 8 * (place >> 1), column + (place & 1)
        if i < result.rows and j < result.columns:
            if given(result.partial):
                _in_parts(result, part, group, i, j)[0] = sums[place]
            else:
                _finish(result, group, i, j, sums[place])


def multiply(left: str) -> Callable[..., None]:
    """The left operand is a Matrix or Patches. The right one is given transposed, as (columns, depth)."""
    kind, load_a = {"Matrix": (Matrix, _load_matrix), "Patches": (Patches, _load_patches)}[left]
    lies_along_depth = inline((lambda a: a.column == 1) if kind is Matrix else (lambda a: a.is_transposed == 0))

    def kernel(result: Result, a: kind, b: Matrix, depth: Count, rounds: int) -> None:  # type: ignore[valid-type]
        tiling = result.tiling
        rest, across = divide(block(), tiling.across)
        rest, down = divide(rest, tiling.down)
        part, group = divide(rest, tiling.groups)
        top, side, first = down * TILE, across * TILE, part * tiling.depth
        if top >= result.rows:
            return
        end, tile_a, along_a, along_b = min(first + tiling.depth, depth), _tiles(), lies_along_depth(a), b.column == 1
        tile_b = tile_a + TILE * _PITCH
        row, column = 16 * (thread() >> 6) + (lane() >> 2), 32 * (thread() >> 5 & 1)
        own_a, own_b = (
            tile_a + (row * _PITCH + (lane() & 3)),
            tile_b + ((column + (lane() >> 2)) * _PITCH + (lane() & 3)),
        )
        sums, next_a, next_b = (_NOTHING, _NOTHING, _NOTHING, _NOTHING), _NOTHING, _NOTHING
        # Each round asks for a tile's values, and while they travel, multiplies those of the round before.
        for k in range(first, end + TILE_DEPTH, TILE_DEPTH):
            _stage(tile_a, next_a, along_a, rounds)
            _stage(tile_b, next_b, along_b, rounds)
            barrier()
            next_a = load_a(a, group * tiling.a_group, (top, k), (result.rows, end), along_a)
            next_b = _load_matrix(b, group * tiling.b_group, (side, k), (result.columns, end), along_b)
            if k > first:
                for step in range(0, TILE_DEPTH, 8):
                    p, q = own_a + step, own_b + step
                    factors = p[0], p[8 * _PITCH], p[4], p[8 * _PITCH + 4]
                    sums = (
                        _added(sums[0], factors, q, rounds),
                        _added(sums[1], factors, q + 8 * _PITCH, rounds),
                        _added(sums[2], factors, q + 16 * _PITCH, rounds),
                        _added(sums[3], factors, q + 24 * _PITCH, rounds),
                    )
            barrier()
        i, j = top + row, side + column + 2 * (lane() & 3)
        _store(result, part, group, i, j, sums[0])
        _store(result, part, group, i, j + 8, sums[1])
        _store(result, part, group, i, j + 16, sums[2])
        _store(result, part, group, i, j + 24, sums[3])

    return kernel


def add_parts(result: Result) -> None:
    rest, j = divide(position(), result.columns)
    i, group = divide(rest, result.tiling.groups)
    if i < result.rows:
        total = ZERO
        for part in range(result.tiling.parts):
            total += _in_parts(result, part, group, i, j)[0]
        _finish(result, group, i, j, total)
