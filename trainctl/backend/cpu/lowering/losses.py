"""A loss's kernel gives the loss, the counts behind the metrics and the gradient, in one pass."""

import numpy as np

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import COUNT, Along, LaneArgument, Operand, PerThread
from trainctl.backend.jit.loader import Kernel
from trainctl.ir.graph import Value
from trainctl.ir.operations.losses import (
    FormulaLoss,
    LossGradient,
    LossOperation,
    RegressionLoss,
    SigmoidLoss,
    SoftmaxLoss,
    SumLoss,
)


def _by_target(lane: Lane, value: Value | None) -> Along:
    """A whole image is one target."""
    if value is None:
        return Along(None)
    return Along(lane[value].buffer, value.width if value.shape.has_steps else value.shape.size)


def _call(lane: Lane, operation: LossOperation, kernel: Kernel | str, labels: list[Along], *rest: LaneArgument) -> None:
    z, outcomes = _by_target(lane, operation.z), lane.result(operation)
    in_place = isinstance(operation, SoftmaxLoss) and lane.is_spent(lane[operation.z].buffer)
    dz = lane.saved[operation.saved] = z.start if in_place else lane.buffer(lane[operation.z].buffer.size)
    scoring = _weights(lane, operation, outcomes), *_counters(lane, operation)[:2]
    lane.divide(outcomes.rows, kernel, Along(dz, z.stride), outcomes, z, *labels, COUNT, z.stride, *scoring, *rest)


def _weights(lane: Lane, operation: LossOperation, outcomes: Operand) -> Along:
    """Two numbers for each target."""
    if operation.weights is None or not operation.z.shape.has_steps:
        return _by_target(lane, operation.weights)
    spread = lane.buffer(2 * outcomes.rows.most)
    lane.divide(lane.count, "losses.for_each_step", spread, lane[operation.weights], COUNT, Along(outcomes.rows.starts))
    return Along(spread, 2)


def _counters(lane: Lane, operation: LossOperation) -> tuple[PerThread, PerThread, PerThread, PerThread, int]:
    scores = lane.job.scores
    assert scores is not None
    each = [scores.of_output(operation.output, lane.first_thread + thread) for thread in range(len(lane.threads))]
    window, sums, counts, ranks = map(PerThread, zip(*each, strict=True))
    return window, sums, counts, ranks, scores.outputs[operation.output].max_rank


@lowers(SoftmaxLoss, divided=1)
def _softmax(lane: Lane, operation: SoftmaxLoss) -> None:
    weights = None if operation.class_weights is None else np.ascontiguousarray(operation.class_weights, np.float32)
    labels = [_by_target(lane, operation.labels)]
    _call(lane, operation, "losses.softmax", labels, *_counters(lane, operation)[2:], operation.smoothing, weights)


@lowers(SigmoidLoss, divided=1)
def _sigmoid(lane: Lane, operation: SigmoidLoss) -> None:
    classes, answers = (operation.labels, None) if operation.labels.shape.holds_ids else (None, operation.labels)
    rest = *_counters(lane, operation)[2:], _by_target(lane, answers)
    _call(lane, operation, "losses.logistic", [_by_target(lane, classes)], *rest)


@lowers(RegressionLoss, divided=1)
def _regression(lane: Lane, operation: RegressionLoss) -> None:
    kernel = Kernel("losses.regression", (operation.penalty,))
    _call(lane, operation, kernel, [_by_target(lane, operation.labels)], operation.delta)


@lowers(FormulaLoss, divided=1)
def _formula(lane: Lane, operation: FormulaLoss) -> None:
    known = (_by_target(lane, value) for value in (operation.losses, operation.slopes, operation.predictions))
    labels = [_by_target(lane, operation.labels)]
    _call(lane, operation, "losses.formula", labels, *known, operation.levels, operation.scored)


@lowers(SumLoss, divided=1)
def _sum(lane: Lane, operation: SumLoss) -> None:
    _call(lane, operation, "losses.output_sum", [])


@lowers(LossGradient, divided=1)
def _gradient(lane: Lane, operation: LossGradient) -> None:
    lane.bind(operation.y, Operand(lane.saved[operation.forward], operation.y.width, lane.rows(operation.y)))
