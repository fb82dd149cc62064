"""Means of probabilities."""

from trainctl.backend.cuda.loader import Kernel
from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.lowering.rules import lowers
from trainctl.ir.operations.average import MeanProbability, MeanProbabilityGradient


@lowers(MeanProbability, fields="x members function")
def _forward(lane: Lane, operation: MeanProbability) -> None:
    y, kernel = lane.result(operation), Kernel("rows.average", (operation.function,))
    lane.launch(kernel, y.rows.most, y, lane[operation.x].buffer, operation.members)


@lowers(MeanProbabilityGradient, fields="x dy mean members function")
def _gradient(lane: Lane, operation: MeanProbabilityGradient) -> None:
    y, kernel = lane[operation.mean], Kernel("rows.average_backward", (operation.function,))
    operands = lane.result(operation).buffer, lane[operation.dy].buffer, lane[operation.x].buffer
    lane.launch(kernel, y.rows.most, *operands, y, operation.members)
