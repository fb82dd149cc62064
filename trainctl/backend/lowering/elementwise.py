"""Passes over each element or row. Their kernels may write where they read."""

import zlib

import numpy as np

from trainctl.backend.jit.loader import Kernel
from trainctl.backend.lowering.lane import Lane
from trainctl.backend.lowering.rules import lowers
from trainctl.backend.lowering.team import COUNT, FIRST
from trainctl.ir.operations.elementwise import (
    Activation,
    ActivationGradient,
    Add,
    Dropout,
    Multiply,
    Scale,
    ScaleWeightGradient,
    Times,
)


@lowers(Activation, divided=1)
def _activation(lane: Lane, operation: Activation) -> None:
    x = lane[operation.x]
    y = lane.result(operation, x)
    lane.divide(y.rows, Kernel("activations.forward", (operation.function,)), y, x, COUNT, y.width)


@lowers(ActivationGradient, divided=1)
def _activation_gradient(lane: Lane, operation: ActivationGradient) -> None:
    dy, at = lane[operation.dy], lane[operation.at]
    dx = lane.result(operation, dy)
    lane.divide(dx.rows, Kernel("activations.backward", (operation.function,)), dx, dy, at, COUNT, dx.width)


@lowers(Add, Multiply, divided=1)
def _join(lane: Lane, operation: Add | Multiply) -> None:
    left, right = lane[operation.left], lane[operation.right]
    y = lane.result(operation, left, right)
    kernel = "elementwise.add" if isinstance(operation, Add) else "elementwise.multiply"
    lane.divide(y.rows, kernel, y, left, right, COUNT, y.width)


@lowers(Scale, Times, divided=1)
def _scale(lane: Lane, operation: Scale | Times) -> None:
    x = lane[operation.x]
    factors = lane.storage(operation.weight) if isinstance(operation, Scale) else np.full(1, operation.factor, "f4")
    y = lane.result(operation, x)
    lane.divide(y.rows, "elementwise.scale", y, x, factors, len(factors), COUNT, y.width)


@lowers(ScaleWeightGradient, divided=1)
def _scale_weight_gradient(lane: Lane, operation: ScaleWeightGradient) -> None:
    dy, x, weight = lane[operation.dy], lane[operation.x], operation.weight
    sums = lane.own_gradients(weight), weight.shape[0]
    lane.divide(x.rows, "elementwise.add_scale_gradient", *sums, dy, x, COUNT, x.width)


@lowers(Dropout, divided=1)
def _dropout(lane: Lane, operation: Dropout) -> None:
    x, ports = lane[operation.x], lane.job.ports
    y = lane.result(operation, x)
    examples = lane.examples, lane.count, y.rows.starts, y.width
    key = ports.seed, ports.epoch, zlib.crc32(operation.place.encode())
    lane.divide(y.rows, "dropout.apply", y.buffer, x.buffer, FIRST, COUNT, *examples, operation.rate, *key)
