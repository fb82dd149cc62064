"""Compares the tuned path with the reference at one point, under each `grad_req`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainctl.core.examples import Array
from trainctl.core.settings.base import GradReq
from trainctl.gradcheck.case import Case
from trainctl.gradcheck.differences import Reference, Slopes, joined
from trainctl.gradcheck.point import Point
from trainctl.gradcheck.tuned import Outcome, Tuned

THREADS = (1, 2)
MICRO_BATCHES = 3
# An error is relative to its tensor's largest slope. A gradient that cancels to zero, as a bias's does before
# batch_norm, still rounds like its terms: so that scale is at least a share of the case's largest, and never zero.
_SHARE_OF_LARGEST, _SMALLEST_SCALE = 0.01, 1e-4

Errors = Iterator[tuple[str, float]]  # what was compared, and how far off it is


@dataclass(frozen=True)
class Truth:
    reference: Reference
    slopes: dict[str, Slopes]

    @property
    def scales(self) -> dict[str, float]:
        own = {name: _largest(np.nan_to_num(slopes.values)) for name, slopes in self.slopes.items()}
        floor = max(_SHARE_OF_LARGEST * max(own.values(), default=0), _SMALLEST_SCALE)
        return {name: max(scale, floor) for name, scale in own.items()}


class Comparison:
    def __init__(self, case: Case, point: Point) -> None:
        self._case, self._point = case, point
        network = case.network
        self._parameters = [
            name for name, spec in network.tensors.items() if not spec.is_statistic and name not in network.unreached
        ]
        self.truths: list[Truth] = []

    def worst_errors(self, train: bool) -> dict[GradReq, tuple[str, float]]:
        errors: dict[GradReq, list[tuple[str, float]]] = {"write": [], "add": [], "null": []}
        for threads in THREADS:
            tuned = Tuned(self._case, self._point, train, threads)
            written = tuned.run(self._every("write"), self._filled(0.0))
            truth = self._truth(train, frozenset(), written)
            layout = f", on {threads} threads" if threads > 1 else ""
            errors["write"] += [(what + layout, error) for what, error in self._write(tuned, written, truth, train)]
            errors["add"] += [(what + layout, error) for what, error in self._add(tuned, written, truth)]
            errors["null"] += [(what + layout, error) for what, error in self._null(tuned, written, truth, train)]
        return {request: max(found, key=lambda pair: pair[1]) for request, found in errors.items()}

    def _every(self, request: GradReq) -> dict[str, GradReq]:
        return dict.fromkeys(self._parameters, request)

    def _filled(self, value: float) -> dict[str, Array]:
        return {name: np.full(self._point.tensors[name].shape, value, np.float32) for name in self._parameters}

    def _old_gradients(self, truth: Truth) -> dict[str, Array]:
        """As large as the new ones, so that neither is lost in rounding. A sparse one lacks every other row."""
        random, old = np.random.default_rng(self._point.seed), {}
        for name in self._parameters:
            spec = self._case.network.tensors[name]
            old[name] = (random.random(spec.shape, np.float32) + np.float32(0.5)) * np.float32(truth.scales[name])
            if spec.sparse_grad:
                old[name][1::2] = 0
        return old

    def _truth(self, train: bool, frozen: frozenset[str], written: Outcome) -> Truth:
        """Differences are slow, and mode and freezing change few layers: the same outputs mean the same function."""
        reference = Reference(self._case, self._point, train, frozen)
        for truth in self.truths:
            if truth.reference.base.outputs.tobytes() == reference.base.outputs.tobytes():
                return truth
        self.truths.append(Truth(reference, reference.slopes(written.gradients)))
        return self.truths[-1]

    def _write(self, tuned: Tuned, written: Outcome, truth: Truth, train: bool) -> Errors:
        yield from _against_truth(written, truth, frozenset())
        for name, rows in written.sparse_rows.items():
            readers = [node for node in self._case.network.live_nodes if name in node.tensors.values()]
            ids = joined([example for node in readers for example in self._point.inputs[node.inputs[0]]])
            yield f"the rows of {name}'s sparse gradient", _unless(np.array_equal(rows, np.unique(ids)))
        for name in written.changed_tensors:
            yield f"{name}, which the pass changed", _unless(train and self._case.network.tensors[name].is_statistic)
        again = tuned.run(self._every("write"), self._filled(math.nan))
        for name, gradient in again.gradients.items():
            same = np.array_equal(gradient, written.gradients[name], equal_nan=True)
            yield f"the gradient of {name}, written a second time over NaN", _unless(same)

    def _add(self, tuned: Tuned, written: Outcome, truth: Truth) -> Errors:
        """Once without the inputs' gradients, as in training, where the backward pass leaves work out."""
        old, scales = self._old_gradients(truth), truth.scales
        runs = {"added to an old one": (1, False)}
        if not truth.reference.couples_examples:
            runs[f"summed over {MICRO_BATCHES} micro-batches"] = MICRO_BATCHES, True
        for how, (micro_batches, inputs_need_grad) in runs.items():
            added = tuned.run(self._every("add"), old, micro_batches, inputs_need_grad)
            yield "the output", _error(added.outputs, written.outputs)
            for name, total in added.gradients.items():
                wanted = old.get(name, 0) + written.gradients[name]
                yield f"the gradient of {name}, {how}", _error(total, wanted, scales[name])

    def _null(self, tuned: Tuned, written: Outcome, truth: Truth, train: bool) -> Errors:
        """All parameters frozen, and then every other one: the remaining gradients must not suffer."""
        old, names = self._old_gradients(truth), self._parameters
        for frozen in dict.fromkeys(map(frozenset, (names, names[::2], names[1::2]))):
            outcome = tuned.run(self._every("write") | dict.fromkeys(frozen, "null"), old)
            for name in sorted(frozen):
                yield f"the gradient of the frozen {name}", _unless(np.array_equal(outcome.gradients[name], old[name]))
            yield from _against_truth(outcome, self._truth(train, frozen, written), frozen)


def _against_truth(outcome: Outcome, truth: Truth, frozen: frozenset[str]) -> Errors:
    base, scales = truth.reference.base, truth.scales
    yield "the output", _error(outcome.outputs, base.outputs)
    yield "the padding of the output or of an input's gradient", _unless(outcome.padding_is_zero)
    if outcome.loss is not None:
        size = max(float(np.abs(base.terms).sum()), 1.0)
        yield "the loss", _error(np.array(outcome.loss.loss), base.terms.sum(), size)
        yield "the number of targets", _unless(outcome.loss.targets == len(base.terms))
    for name, slopes in truth.slopes.items():
        if name not in frozen:
            gradient, measured = outcome.gradients[name], ~np.isnan(slopes.values)
            error = _error(slopes.of(gradient)[measured], slopes.values[measured], scales[name])
            yield f"the gradient of {name}", max(error, _unless(bool(np.isfinite(gradient).all())))
            yield f"the gradient of {name}, for which no difference could be taken", _unless(bool(measured.any()))


def _largest(values: Array) -> float:
    return float(np.abs(values).max(initial=0))


def _error(got: Array, wanted: Array, scale: float | None = None) -> float:
    error = _largest(got - wanted) / (scale or max(_largest(wanted), _SMALLEST_SCALE))
    return math.inf if math.isnan(error) else error


def _unless(holds: bool) -> float:
    """The error of something that must hold exactly."""
    return 0.0 if holds else math.inf
