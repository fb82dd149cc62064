"""Moving values about."""

import math

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import COUNT, Along, Operand
from trainctl.backend.cpu.runtime.buffers import Buffer
from trainctl.ir.operations.shapes import (
    Columns,
    ColumnsGradient,
    Concat,
    Permutation,
    Rearrangement,
    Reshape,
    Transpose,
    View,
)


def permute(lane: Lane, out: Buffer, source: Buffer, permutation: Permutation) -> None:
    dims, axes = permutation
    ones, size = 3 - len(dims), math.prod(dims)
    sizes = [1] * ones + [dims[axis] for axis in axes]
    strides = [0] * ones + [math.prod(dims[axis + 1 :]) for axis in axes]
    lane.divide(lane.count, "elementwise.permute", Along(out, size), Along(source, size), COUNT, *sizes, *strides)


@lowers(Reshape, Transpose)
def _rearrange(lane: Lane, operation: Rearrangement) -> None:
    buffer = lane[operation.x].buffer
    for permutation in operation.permutations:
        source, buffer = buffer, lane.buffer(buffer.size)
        permute(lane, buffer, source, permutation)
    lane.bind(operation.y, Operand(buffer, operation.y.width, lane.rows(operation.y)))


@lowers(View, divided=1)
def _view(lane: Lane, operation: View) -> None:
    lane.bind(operation.y, Operand(lane[operation.x].buffer, operation.y.width, lane.rows(operation.y)))


@lowers(Concat, divided=1)
def _concat(lane: Lane, operation: Concat) -> None:
    y, first = lane.result(operation), 0
    for part in (lane[value] for value in operation.parts):
        out = Along(y.buffer[first:], y.width)
        lane.divide(y.rows, "elementwise.copy_columns", out, y.width, part, part.width, COUNT, part.width)
        first += part.width


@lowers(Columns, divided=1)
def _columns(lane: Lane, operation: Columns) -> None:
    x, y = lane[operation.x], lane.result(operation)
    source = Along(x.buffer[operation.first :], x.width)
    lane.divide(y.rows, "elementwise.copy_columns", y, y.width, source, x.width, COUNT, y.width)


@lowers(ColumnsGradient, divided=1)
def _columns_gradient(lane: Lane, operation: ColumnsGradient) -> None:
    dy, dx = lane[operation.dy], lane.result(operation)
    lane.divide(dx.rows, "elementwise.among_zeros", dx, dx.width, operation.first, dy, COUNT, dy.width)
