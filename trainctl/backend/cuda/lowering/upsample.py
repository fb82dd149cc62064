"""Repeating pixels, which is the gradient of summing them."""

from trainctl.backend.cuda.arguments import SUM, Pooling, Slide
from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.lowering.rules import lowers
from trainctl.ir.graph import Value
from trainctl.ir.operations.upsample import Upsample, UpsampleGradient
from trainctl.ir.sliding_window import Pair, line_width


def _summing(lane: Lane, large: Value, small: Value, scale: Pair) -> Pooling:
    widths, (down, across) = (line_width(large.shape), line_width(small.shape)), (Slide(n, n, 0, 0) for n in scale)
    return Pooling(SUM, lane.rows(large), lane.rows(small), *widths, large.width, down, across)


@lowers(Upsample, fields="x scale")
def _forward(lane: Lane, operation: Upsample) -> None:
    y, pooling = lane.result(operation), _summing(lane, operation.y, operation.x, operation.scale)
    lane.launch("windows.spread", y.most, y.buffer, lane[operation.x].buffer, None, pooling)


@lowers(UpsampleGradient, fields="dy scale")
def _gradient(lane: Lane, operation: UpsampleGradient) -> None:
    dx, pooling = lane.result(operation), _summing(lane, operation.dy, operation.y, operation.scale)
    lane.launch("windows.pool", dx.most, dx.buffer, lane[operation.dy].buffer, None, pooling)
