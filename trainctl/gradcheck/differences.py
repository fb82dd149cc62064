"""What a case should give: its float64 outputs, and its slopes by central differences that step around kinks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trainctl.core.examples import Array
from trainctl.gradcheck.case import Case
from trainctl.gradcheck.point import Point
from trainctl.nn.layers.base import Mode
from trainctl.nn.reference import reference_forward

EPOCH = 1  # with the seed, it fixes the dropout masks
DIRECTIONS = 3
_STEPS = (1e-5, 1e-6, 1e-7, 1e-8)
_SIDES_AGREE = 1e-5
_JITTER = 1e-5  # relative: about a hundred float32 roundings
_MOST_ELEMENTS, _FEWEST_ELEMENTS = 16, 4
_WORK_PER_CASE = 2e9  # multiply-adds per example, over all of a sampled case's forward passes


class Evaluation(NamedTuple):
    outputs: Array  # every example's, flattened and joined
    terms: Array  # their sum is the number that is differentiated
    branches: bytes  # which side of each kink was taken


@dataclass(frozen=True)
class Slopes:
    """One tensor's or input's, flattened: at some elements, and then along some directions through all of them."""

    elements: Array
    directions: Array  # (directions, size) of ±1
    values: Array  # NaN where a kink lies on both sides

    def of(self, gradient: Array) -> Array:
        """The same slopes, according to a gradient."""
        flat = gradient.astype(np.float64).ravel()
        along = [flat @ signs / math.sqrt(flat.size) for signs in self.directions]
        return np.concatenate([flat[self.elements], along])


class Reference:
    """A case at a point, in one mode. `values` holds each tensor and each input of numbers, flat and float64."""

    def __init__(self, case: Case, point: Point, train: bool, frozen: frozenset[str]) -> None:
        self._case, self._point = case, point
        self._mode = Mode(train, point.seed, EPOCH, frozen=frozen)
        self._tensors = {name: np.array(values, np.float64, order="C") for name, values in point.tensors.items()}
        self._values = {name: values.reshape(-1) for name, values in self._tensors.items()}
        self._inputs, self._ends = dict(point.inputs), {}
        for name, examples in point.inputs.items():
            if not case.network.inputs[name].holds_ids:
                self._values[name] = joined(examples).astype(np.float64)
                self._ends[name] = np.cumsum([example.size for example in examples])
                views = np.split(self._values[name], self._ends[name][:-1])
                self._inputs[name] = [
                    view.reshape(example.shape) for view, example in zip(views, examples, strict=True)
                ]
        self._everyone = np.arange(len(point))
        self.base = self._evaluate(self._everyone)
        self._alone = [self._evaluate(self._everyone[index : index + 1]) for index in self._everyone]
        separately = joined([evaluation.outputs for evaluation in self._alone])
        self.couples_examples = not np.allclose(separately, self.base.outputs, rtol=1e-9, atol=1e-9, equal_nan=True)

    def _evaluate(self, examples: Array) -> Evaluation:
        case, choices = self._case, list[Array]()
        states = self._point.state_of(examples)
        mode = replace(self._mode, examples=examples.tolist(), initial_state=states, on_branch=choices.append)
        inputs = {name: [values[index] for index in examples] for name, values in self._inputs.items()}
        outputs = joined(reference_forward(case.network, self._tensors, inputs, mode))
        targets = joined([self._point.targets[index] for index in examples])
        if case.loss is None:
            terms = outputs * targets
        else:
            shape = case.network.output
            rows = outputs.reshape(-1, shape.features if shape.has_steps else shape.size)
            terms = case.loss.reference(rows, targets if case.class_labels else targets.reshape(rows.shape), mode)
        return Evaluation(outputs, terms, b"".join(choice.tobytes() for choice in choices))

    def _moved(self, name: str, where: int | slice, change: Array | float, examples: Array) -> Evaluation:
        values = self._values[name]
        before = values[where].copy()
        values[where] += change
        evaluation = self._evaluate(examples)
        values[where] = before
        return evaluation

    def _slope(self, name: str, where: int | slice, direction: Array | float = 1.0) -> float:
        examples, base = self._everyone, self.base
        if name in self._ends and isinstance(where, int) and not self.couples_examples:
            owner = int(np.searchsorted(self._ends[name], where, "right"))
            examples, base = examples[owner : owner + 1], self._alone[owner]
        one_sided = math.nan
        for step in _STEPS:
            up, down = (self._moved(name, where, side * step * direction, examples) for side in (1, -1))
            right, left = float((up.terms - base.terms).sum()) / step, float((base.terms - down.terms).sum()) / step
            # A changed branch is harmless between values that tie and move together, as a repeated token's do.
            if up.branches == base.branches == down.branches or abs(right - left) <= _SIDES_AGREE * abs(right + left):
                return (right + left) / 2
            if math.isnan(one_sided) and base.branches in (up.branches, down.branches):
                one_sided = right if up.branches == base.branches else left
        return one_sided  # the point is on the kink itself

    def slopes(self, claimed: Mapping[str, Array]) -> dict[str, Slopes]:
        """For each gradient in `claimed`, whose largest elements are among those sampled."""
        random, found = np.random.default_rng(self._point.seed), {}
        affordable = _WORK_PER_CASE / (2 * max(len(claimed), 1) * self._case.network.work)
        count = int(np.clip(affordable, _FEWEST_ELEMENTS, _MOST_ELEMENTS))
        for name, gradient in claimed.items():
            size = gradient.size
            elements, directions = np.arange(size), np.zeros((0, size), np.int8)
            if self._case.sampled and size > count + DIRECTIONS:
                largest = np.argpartition(-np.abs(gradient.ravel()), count // 4)[: count // 4]
                elements = np.unique([0, size - 1, *largest, *random.integers(size, size=count - len(largest) - 2)])
                directions = 2 * random.integers(2, size=(DIRECTIONS, size), dtype=np.int8) - 1
            values = [self._slope(name, element) for element in elements.tolist()]
            values += [self._slope(name, slice(None), signs / math.sqrt(size)) for signs in directions]
            found[name] = Slopes(elements, directions, np.array(values))
        return found

    def is_near_kink(self) -> bool:
        """Whether float32 rounding could take another branch than float64 does."""
        random = np.random.default_rng(self._point.seed)
        for name, values in self._values.items():
            change = values * random.normal(0, _JITTER, values.size)
            moved = (self._moved(name, slice(None), side * change, self._everyone) for side in (1, -1))
            if any(evaluation.branches != self.base.branches for evaluation in moved):
                return True
        return False


def joined(examples: list[Array]) -> Array:
    return np.concatenate([example.ravel() for example in examples])
