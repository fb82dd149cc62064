"""Looking rows up, and adding to their gradient, dense or sparse."""

import numpy as np

from trainctl.backend.cuda.arguments import SORTED_TOGETHER, WARP, Matrix
from trainctl.backend.cuda.lowering.elementwise import column_totals, copy
from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.lowering.product import added_to, multiply, written_to
from trainctl.backend.cuda.lowering.rules import lowers
from trainctl.backend.cuda.ports import PAST
from trainctl.ir.operations.lookup import (
    Lookup,
    LookupGradient,
    ResizedPositions,
    ResizedPositionsGradient,
    StepNumbers,
)


@lowers(Lookup, fields="ids table")
def _lookup(lane: Lane, operation: Lookup) -> None:
    y = lane.result(operation)
    lane.launch("tables.look_up", y.most, y, lane.storage(operation.table), lane[operation.ids].buffer)


@lowers(LookupGradient, fields="dy ids table")
def _gradient(lane: Lane, operation: LookupGradient) -> None:
    dy, ids = lane[operation.dy], lane[operation.ids].buffer
    most, gradient = dy.rows.most, lane.gradient_of(operation.table)
    order = lane.buffer(most, np.int32), lane.buffer(2 * most, np.int32)
    lane.launch("tables.sort", most * WARP, *order, ids, dy.rows.total)
    for first in range(0, most, SORTED_TOGETHER):
        threads = min(most - first, SORTED_TOGETHER) * -(-dy.width // WARP) * WARP
        lane.launch("tables.add_rows", threads, gradient, dy, ids, *order, first)


@lowers(StepNumbers, fields="x first")
def _step_numbers(lane: Lane, operation: StepNumbers) -> None:
    y = lane.result(operation)
    lane.launch("steps.numbers", y.most, y.buffer, y.rows, operation.first, lane.ports.number(PAST))


@lowers(ResizedPositions, fields="rows_of table sides new_sides")
def _resized_positions(lane: Lane, operation: ResizedPositions) -> None:
    """One product gives the rows, which every example then gets."""
    y, (places, shares), entries = lane.result(operation), operation.blend, operation.table.shape[0]
    steps, size = len(places), len(places) * y.width
    matrix = np.zeros((steps, entries))
    np.add.at(matrix, (np.arange(steps)[:, None], places), shares)
    blend = lane.saved[operation.saved] = Matrix(lane.constant(matrix), entries)
    table, rows = Matrix(lane.storage(operation.table), y.width), Matrix(lane.buffer(size), y.width)
    multiply(lane, (steps, y.width, entries), blend, table, written_to(rows), may_round=False)
    copy(lane, Matrix(y.buffer, size), Matrix(rows.values), lane.example_rows, size)


@lowers(ResizedPositionsGradient, fields="dy table forward")
def _resized_positions_gradient(lane: Lane, operation: ResizedPositionsGradient) -> None:
    dy, blend, steps = lane[operation.dy], lane.saved[operation.forward], operation.dy.rows_per_example
    sums = column_totals(lane, Matrix(dy.buffer, steps * dy.width), lane.example_rows, steps * dy.width)
    total, sizes = Matrix(lane.gradient_of(operation.table)[0], dy.width), (operation.table.shape[0], dy.width, steps)
    multiply(lane, sizes, blend.transposed, Matrix(sums, dy.width), added_to(total), may_round=False)
