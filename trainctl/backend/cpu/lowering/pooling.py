"""Pooling. Threads divide the examples."""

from typing import NamedTuple

import numpy as np

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import COUNT, Along, LaneArgument
from trainctl.backend.cpu.runtime.buffers import Buffer
from trainctl.backend.jit.loader import Kernel
from trainctl.ir.operations.pooling import AveragePoolGradient, LastStep, LastStepGradient, MaxPoolGradient, Pool
from trainctl.ir.sliding_window import line_width

_ENDLESS = 2**40
_WHOLE_EXAMPLE = 1, 1, _ENDLESS, 1, _ENDLESS, 1, 0, 0, 0, 0  # as one column of pixels, under one window


class Pooled(NamedTuple):
    argmax: Buffer | None  # for each output value, the row of x that it came from
    examples: tuple[LaneArgument, ...]  # their starts in x and in y, their number, and the channels
    geometry: tuple[int, ...]  # the widths of x and y; then size, stride, padding and counted padding, down and across


@lowers(Pool)
def _pool(lane: Lane, operation: Pool) -> None:
    x, y, window = lane[operation.x], lane.result(operation), operation.window
    geometry: tuple[int, ...] = _WHOLE_EXAMPLE
    if window:
        widths = line_width(operation.x.shape), line_width(operation.y.shape)
        geometry = *widths, *window.size, *window.stride, *window.before, *(operation.counted or window.size)
    argmax = lane.buffer(y.buffer.size, np.int32) if operation.reduction == "max" else None
    examples = Along(x.rows.starts), Along(y.rows.starts), COUNT, x.width
    lane.saved[operation.saved] = Pooled(argmax, examples, geometry)
    if argmax is None and window is None:
        lane.divide(lane.count, "pooling.global_average", y, x.buffer, examples[0], COUNT, x.width)
    else:
        kernel = Kernel("pooling.forward", (operation.reduction,))
        lane.divide(lane.count, kernel, y.buffer, argmax, x.buffer, *examples, *geometry)


@lowers(MaxPoolGradient)
def _max_gradient(lane: Lane, operation: MaxPoolGradient) -> None:
    pooled, dy, dx = lane.saved[operation.forward], lane[operation.dy], lane.result(operation)
    lane.divide(lane.count, "pooling.max_backward", dx.buffer, dy.buffer, pooled.argmax, *pooled.examples)


@lowers(AveragePoolGradient)
def _average_gradient(lane: Lane, operation: AveragePoolGradient) -> None:
    pooled, dy, dx = lane.saved[operation.forward], lane[operation.dy], lane.result(operation)
    lane.divide(lane.count, "pooling.average_backward", dx.buffer, dy.buffer, *pooled.examples, *pooled.geometry)


@lowers(LastStep)
def _last_step(lane: Lane, operation: LastStep) -> None:
    x, y = lane[operation.x], lane.result(operation)
    lane.call("pooling.last_step", y, x, x.rows.starts, lane.count, x.width, operation.split)


@lowers(LastStepGradient)
def _last_step_gradient(lane: Lane, operation: LastStepGradient) -> None:
    dy, dx = lane[operation.dy], lane.result(operation)
    lane.call("pooling.last_step_backward", dx, dy, dx.rows.starts, lane.count, dx.width, operation.split)
