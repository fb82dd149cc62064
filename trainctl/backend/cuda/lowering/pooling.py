"""Pooling, and taking the last step."""

import numpy as np

from trainctl.backend.cuda.arguments import MAXIMUM, MEAN, Pooling, Slide
from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.lowering.rules import lowers
from trainctl.ir.operations.pooling import AveragePoolGradient, LastStep, LastStepGradient, MaxPoolGradient, Pool
from trainctl.ir.sliding_window import line_width

_ENDLESS = 2**40
_WHOLE_EXAMPLE = Slide(_ENDLESS, _ENDLESS, 0, 0), Slide(1, 1, 0, 0)  # as one column of pixels, under one window


@lowers(Pool, fields="x reduction window counted")
def _pool(lane: Lane, operation: Pool) -> None:
    x, y, window = lane[operation.x], lane.result(operation), operation.window
    widths, (down, across) = (1, 1), _WHOLE_EXAMPLE
    if window:
        widths = line_width(operation.x.shape), line_width(operation.y.shape)
        down, across = map(Slide, window.size, window.stride, window.before, operation.counted or window.size)
    argmax = lane.buffer(y.most, np.int32) if operation.reduction == "max" else None
    pooling = Pooling(MAXIMUM if argmax else MEAN, x.rows, y.rows, *widths, x.width, down, across)
    lane.saved[operation.saved] = argmax, pooling
    lane.launch("windows.pool", y.most, y.buffer, x.buffer, argmax, pooling)


@lowers(MaxPoolGradient, AveragePoolGradient, fields="dy forward")
def _gradient(lane: Lane, operation: MaxPoolGradient | AveragePoolGradient) -> None:
    dx = lane.result(operation)
    lane.launch("windows.spread", dx.most, dx.buffer, lane[operation.dy].buffer, lane.saved[operation.forward])


@lowers(LastStep, fields="x split")
def _last_step(lane: Lane, operation: LastStep) -> None:
    y = lane.result(operation)
    lane.launch("steps.last", y.most, y.buffer, lane[operation.x], operation.split)


@lowers(LastStepGradient, fields="dy split")
def _last_step_gradient(lane: Lane, operation: LastStepGradient) -> None:
    dx = lane.result(operation)
    lane.launch("steps.last_backward", dx.most, dx, lane[operation.dy].buffer, operation.split)
