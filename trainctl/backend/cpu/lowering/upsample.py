"""Repeating pixels. Threads divide the examples."""

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import COUNT, Along
from trainctl.ir.graph import Value
from trainctl.ir.operations.upsample import Upsample, UpsampleGradient
from trainctl.ir.sliding_window import Pair


def _call(lane: Lane, kernel: str, large: Value, small: Value, scale: Pair) -> None:
    images = (Along(lane[value].buffer, value.shape.size) for value in (large, small))
    channels, lines, width = small.shape.dims
    lane.divide(lane.count, kernel, *images, COUNT, lines, width, channels, *scale)


@lowers(Upsample)
def _forward(lane: Lane, operation: Upsample) -> None:
    lane.result(operation)
    _call(lane, "upsample.forward", operation.y, operation.x, operation.scale)


@lowers(UpsampleGradient)
def _gradient(lane: Lane, operation: UpsampleGradient) -> None:
    lane.result(operation)
    _call(lane, "upsample.backward", operation.dy, operation.y, operation.scale)
