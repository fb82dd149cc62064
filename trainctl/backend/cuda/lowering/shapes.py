"""Moving values about."""

import math

from trainctl.backend.cuda.arguments import Matrix
from trainctl.backend.cuda.lowering.elementwise import copy
from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.lowering.rules import lowers
from trainctl.backend.cuda.memory import Buffer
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


def permuted(lane: Lane, source: Buffer, permutation: Permutation, count: Buffer | int = 1, most: int = 1) -> Buffer:
    """A copy of `count` arrays that follow each other."""
    dims, axes = permutation
    ones, out = 3 - len(dims), lane.buffer(size := most * math.prod(dims))
    sizes = [1] * ones + [dims[axis] for axis in axes]
    strides = [0] * ones + [math.prod(dims[axis + 1 :]) for axis in axes]
    lane.launch("batches.permute", size, out, source, count, *sizes, *strides)
    return out


@lowers(Reshape, Transpose, fields="x axes")
def _rearrange(lane: Lane, operation: Rearrangement) -> None:
    buffer = lane[operation.x].buffer
    for permutation in operation.permutations:
        buffer = permuted(lane, buffer, permutation, lane.count, lane.capacity.examples)
    lane.bind(operation.y, buffer)


@lowers(View, fields="x")
def _view(lane: Lane, operation: View) -> None:
    lane.bind(operation.y, lane[operation.x].buffer)


@lowers(Concat, fields="parts")
def _concat(lane: Lane, operation: Concat) -> None:
    y, first = lane.result(operation), 0
    for part in (lane[value] for value in operation.parts):
        copy(lane, Matrix(y.buffer[first:], y.width), part.matrix, y.rows, part.width)
        first += part.width


@lowers(Columns, fields="x first")
def _columns(lane: Lane, operation: Columns) -> None:
    x, y = lane[operation.x], lane.result(operation)
    copy(lane, y.matrix, Matrix(x.buffer[operation.first :], x.width), y.rows, y.width)


@lowers(ColumnsGradient, fields="dy first")
def _columns_gradient(lane: Lane, operation: ColumnsGradient) -> None:
    dy, dx = lane[operation.dy], lane.result(operation)
    copy(lane, dx.matrix, 0.0, dx.rows, dx.width)
    copy(lane, Matrix(dx.buffer[operation.first :], dx.width), dy.matrix, dx.rows, dy.width)
