"""With F features, x / √(Σx² + ε) is an RMS norm whose weight is 1/√F and whose epsilon is ε/F."""

import numpy as np

from trainctl.backend.lowering.lane import Lane
from trainctl.backend.lowering.rules import lowers
from trainctl.backend.lowering.team import COUNT, Along
from trainctl.core.arrays import Array
from trainctl.ir.operations.l2_normalize import L2Normalize, L2NormalizeGradient


def _weight(width: int) -> Array:
    return np.full(width, width**-0.5, np.float32)


@lowers(L2Normalize, divided=1)
def _forward(lane: Lane, operation: L2Normalize) -> None:
    x, y = lane[operation.x], lane.result(operation)
    inverses = lane.saved[operation.saved] = Along(lane.buffer(x.rows.most))
    operands = y, x, inverses, _weight(x.width)
    lane.divide(x.rows, "rms_norm.forward", *operands, COUNT, x.width, operation.epsilon / x.width)


@lowers(L2NormalizeGradient, divided=1)
def _gradient(lane: Lane, operation: L2NormalizeGradient) -> None:
    dy, x = lane[operation.dy], lane[operation.x]
    operands = lane.result(operation, dy), dy, x, lane.saved[operation.forward], _weight(x.width)
    lane.divide(x.rows, "rms_norm.backward", *operands, COUNT, x.width, None)
