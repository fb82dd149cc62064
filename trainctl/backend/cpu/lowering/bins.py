"""Numbers as ramps, copies and flags. Threads divide the rows."""

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import COUNT, LaneArgument
from trainctl.ir.graph import Value
from trainctl.ir.operations.bins import Bins, BinsGradient, BinTable


def table_arguments(x: Value, table: BinTable) -> tuple[LaneArgument, ...]:
    sizes = x.width, len(table.sources), table.ramps, table.copies
    return *sizes, table.sources, table.lows, table.highs, table.centres, table.gains


@lowers(Bins, divided=1)
def _forward(lane: Lane, operation: Bins) -> None:
    x = lane[operation.x]
    lane.divide(
        x.rows, "bins.forward", lane.result(operation), x, COUNT, *table_arguments(operation.x, operation.table)
    )


@lowers(BinsGradient, divided=1)
def _gradient(lane: Lane, operation: BinsGradient) -> None:
    x, dy = lane[operation.x], lane[operation.dy]
    lane.divide(
        x.rows, "bins.backward", lane.result(operation), dy, x, COUNT, *table_arguments(operation.x, operation.table)
    )
