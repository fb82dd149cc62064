"""PReLU, clipping and affine maps."""

import numpy as np

from trainctl.backend.lowering.lane import Lane
from trainctl.backend.lowering.rules import lowers
from trainctl.backend.lowering.team import COUNT
from trainctl.core.arrays import Array
from trainctl.ir.graph import Weight
from trainctl.ir.operations.piecewise import Affine, Clip, ClipGradient, PReLU, PReLUGradient


def _with_count(lane: Lane, numbers: Weight | float | tuple[float, ...]) -> tuple[Array, int]:
    values = lane.storage(numbers) if isinstance(numbers, Weight) else np.array(numbers, np.float32, ndmin=1)
    return values, len(values)


@lowers(PReLU, divided=1)
def _prelu(lane: Lane, operation: PReLU) -> None:
    x, slopes = lane[operation.x], _with_count(lane, operation.slopes)
    lane.divide(x.rows, "piecewise.prelu", lane.result(operation, x), x, *slopes, COUNT, x.width)


@lowers(PReLUGradient, divided=1)
def _prelu_gradient(lane: Lane, operation: PReLUGradient) -> None:
    dy, x, slopes = lane[operation.dy], lane[operation.x], operation.slopes
    sums = lane.own_gradients(slopes) if isinstance(slopes, Weight) else None
    operands = lane.result(operation, dy), dy, x, *_with_count(lane, slopes)
    lane.divide(x.rows, "piecewise.prelu_backward", *operands, COUNT, x.width, sums)


@lowers(Clip, divided=1)
def _clip(lane: Lane, operation: Clip) -> None:
    x = lane[operation.x]
    lane.divide(x.rows, "piecewise.clip", lane.result(operation, x), x, COUNT, x.width, operation.low, operation.high)


@lowers(ClipGradient, divided=1)
def _clip_gradient(lane: Lane, operation: ClipGradient) -> None:
    dy, y, bounds = lane[operation.dy], lane[operation.clipped], (operation.low, operation.high)
    lane.divide(y.rows, "piecewise.clip_backward", lane.result(operation, dy), dy, y, COUNT, y.width, *bounds)


@lowers(Affine, divided=1)
def _affine(lane: Lane, operation: Affine) -> None:
    x, numbers = lane[operation.x], (*_with_count(lane, operation.factors), *_with_count(lane, operation.offsets))
    lane.divide(x.rows, "piecewise.affine", lane.result(operation, x), x, *numbers, COUNT, x.width)
