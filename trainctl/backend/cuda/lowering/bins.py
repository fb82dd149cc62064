"""Numbers as ramps, copies and flags."""

import numpy as np

from trainctl.backend.cuda.arguments import Binning
from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.lowering.rules import lowers
from trainctl.ir.operations.bins import Bins, BinsGradient


def _binning(lane: Lane, operation: Bins | BinsGradient) -> Binning:
    table = operation.table
    numbers = map(lane.constant, (table.lows, table.highs, table.centres, table.gains))
    return Binning(len(table.sources), table.ramps, table.copies, lane.constant(table.sources, np.int64), *numbers)


@lowers(Bins, fields="x table")
def _forward(lane: Lane, operation: Bins) -> None:
    y = lane.result(operation)
    lane.launch("rows.bins", y.most, y.buffer, lane[operation.x], _binning(lane, operation))


@lowers(BinsGradient, fields="x dy table")
def _gradient(lane: Lane, operation: BinsGradient) -> None:
    x, operands = lane[operation.x], (lane.result(operation).buffer, lane[operation.dy].buffer)
    lane.launch("rows.bins_backward", x.rows.most, *operands, x, _binning(lane, operation))
