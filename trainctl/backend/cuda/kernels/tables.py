"""Rows of a table, by id."""

from trainctl.backend.cpu.jit.pointers import given, trailing_zeros
from trainctl.backend.cuda.arguments import WARP, Floats, Ints, Operand
from trainctl.backend.cuda.kernels.threads import divide, lane, lanes_where, position, warp


def look_up(y: Operand, table: Floats, ids: Ints) -> None:
    row, j = divide(position(), y.width)
    if row < y.rows.total:
        y.buffer[position()] = table[ids[row] * y.width + j]


def add_rows(gradient: Floats, touched: Floats, dy: Operand, ids: Ints) -> None:
    """Each row has a warp. That of an id's first row adds all rows with that id, in their order."""
    own = warp()
    if own >= dy.rows.total:
        return
    total = gradient + ids[own] * dy.width
    for first in range(0, dy.rows.total, WARP):
        found = lanes_where(first + lane() < dy.rows.total and ids[first + lane()] == ids[own])
        while found:
            row = first + trailing_zeros(found)
            if row < own:
                return
            for j in range(lane(), dy.width, WARP):
                total[j] += dy.buffer[row * dy.width + j]
            found &= found - 1
    if given(touched) and lane() == 0:
        touched[ids[own]] = 1
