"""Means of probabilities. Threads divide the rows."""

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import COUNT
from trainctl.ir.operations.average import MeanProbability, MeanProbabilityGradient


@lowers(MeanProbability, divided=1)
def _forward(lane: Lane, operation: MeanProbability) -> None:
    x, y = lane[operation.x], lane.result(operation)
    lane.divide(x.rows, f"average.{operation.function}", y, x, COUNT, operation.members, y.width)


@lowers(MeanProbabilityGradient, divided=1)
def _gradient(lane: Lane, operation: MeanProbabilityGradient) -> None:
    x, dy, y = lane[operation.x], lane[operation.dy], lane[operation.mean]
    operands = lane.result(operation), dy, x, y
    lane.divide(x.rows, f"average.{operation.function}_backward", *operands, COUNT, operation.members, y.width)
