"""Convolutions, as matrix products that read their patches in place. The weights lie as (taps, filters)."""

import math

import numpy as np

from trainctl.backend.cpu.lowering.convolution import repays_rounding
from trainctl.backend.cuda.arguments import Matrix, Patches
from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.lowering.product import multiply
from trainctl.backend.cuda.lowering.rules import lowers
from trainctl.backend.cuda.lowering.shapes import permuted
from trainctl.ir.graph import Value
from trainctl.ir.operations.convolution import Convolution, ConvolutionInputGradient, ConvolutionWeightGradient
from trainctl.ir.operations.shapes import Permutation
from trainctl.ir.sliding_window import line_width


def _patches(lane: Lane, convolution: Convolution, read: Value, made: Value, backwards: bool = False) -> Patches:
    """A group's part of `read`, for each pixel of `made`. Backwards, each input pixel collects from the outputs."""
    window, rows, source = convolution.window, lane.rows(made), lane[read]
    sign, stride, spacing = (-1, (1, 1), window.stride) if backwards else (1, window.stride, (1, 1))
    pixels, corner = lane.buffer(4 * rows.most, np.int64), (-sign * padding for padding in window.before)
    widths = line_width(made.shape), line_width(read.shape)
    lane.launch("windows.locate_patches", rows.most, pixels, rows, source.rows.starts, *widths, *stride, *corner)
    taps = np.indices((*window.size, read.width // convolution.groups)).reshape(3, -1).T
    table = lane.constant(taps * [sign * window.dilation[0], sign * window.dilation[1], 1], np.int64)
    return Patches(source.buffer, pixels, table, widths[1], read.width, *spacing, 0)


def _sizes(convolution: Convolution) -> tuple[int, int, int]:
    """The window's pixels, and a group's channels and filters."""
    groups = convolution.groups
    return math.prod(convolution.window.size), convolution.x.width // groups, convolution.y.width // groups


@lowers(Convolution, fields="x weight bias window groups relu pads")
def _convolution(lane: Lane, operation: Convolution) -> None:
    (area, channels, filters), y = _sizes(operation), lane.result(operation)
    lane.saved[operation.saved] = operation
    patches, weights = (
        _patches(lane, operation, operation.x, operation.y),
        Matrix(lane.storage(operation.weight), y.width),
    )
    bias = lane.features(operation.bias)
    groups = operation.groups, channels, filters, filters
    multiply(
        lane,
        (y.rows, filters, area * channels),
        patches,
        weights,
        y.matrix,
        bias,
        operation.relu,
        groups,
        repays_rounding(operation),
    )


@lowers(ConvolutionWeightGradient, fields="dy x weight forward")
def _weight_gradient(lane: Lane, operation: ConvolutionWeightGradient) -> None:
    forward, dy = lane.saved[operation.forward], lane[operation.dy]
    (area, channels, filters), total = _sizes(forward), Matrix(lane.gradient_of(operation.weight)[0], dy.width)
    operands = _patches(lane, forward, operation.x, operation.dy)._replace(is_transposed=1), dy.matrix, total, total
    groups = forward.groups, channels, filters, filters
    multiply(lane, (area * channels, filters, dy.rows), *operands, False, groups, repays_rounding(forward))


@lowers(ConvolutionInputGradient, fields="dy weight forward")
def _input_gradient(lane: Lane, operation: ConvolutionInputGradient) -> None:
    forward, dx = lane.saved[operation.forward], lane.result(operation)
    area, channels, filters = _sizes(forward)
    by_filter = Permutation((channels, forward.groups, filters), (2, 1, 0))
    weights = Matrix(permuted(lane, lane.storage(operation.weight), by_filter, area, area), dx.width)
    operands = _patches(lane, forward, operation.dy, operation.y, backwards=True), weights, dx.matrix
    groups = forward.groups, filters, channels, channels
    multiply(lane, (dx.rows, channels, area * filters), *operands, groups=groups, may_round=repays_rounding(forward))
