"""Repeating a table's first row, and summing its gradient."""

from trainctl.backend.cuda.lowering.elementwise import add_to_gradient, copy
from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.lowering.rules import lowers
from trainctl.ir.operations.broadcast import Broadcast, BroadcastGradient


@lowers(Broadcast, fields="rows_of table")
def _broadcast(lane: Lane, operation: Broadcast) -> None:
    y = lane.result(operation)
    copy(lane, y.matrix, lane.features(operation.table), y.rows, y.width)


@lowers(BroadcastGradient, fields="dy table")
def _gradient(lane: Lane, operation: BroadcastGradient) -> None:
    dy = lane[operation.dy]
    add_to_gradient(lane, operation.table, dy.matrix, dy.rows, dy.width)
