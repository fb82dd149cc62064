"""Repeating a table's first row, and summing its gradient."""

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import COUNT
from trainctl.ir.operations.broadcast import Broadcast, BroadcastGradient


@lowers(Broadcast, divided=1)
def _broadcast(lane: Lane, operation: Broadcast) -> None:
    y = lane.result(operation)
    lane.divide(y.rows, "elementwise.copy_columns", y, y.width, lane.storage(operation.table), 0, COUNT, y.width)


@lowers(BroadcastGradient, divided=1)
def _broadcast_gradient(lane: Lane, operation: BroadcastGradient) -> None:
    dy = lane[operation.dy]
    lane.divide(dy.rows, "elementwise.add_column_sums", lane.own_gradients(operation.table), dy, COUNT, dy.width)
