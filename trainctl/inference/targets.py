"""What a model's raw outputs mean: classes with probabilities, or numbers in the target's own units."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.wording import quoted
from trainctl.store.task import Task, has_entities
from trainctl.training.scoring import Scoring


def visible(name: str) -> str:
    """A class or token, in quotes if it could be missed without: a language model's include white space and marks."""
    return name if name.strip() == name and any(map(str.isalnum, name)) else repr(name)


def level_names(labels: list[str], levels: list[str]) -> list[str]:
    """The outputs' names, where each label has those levels."""
    if len(labels) == 1 or not levels:
        return levels or labels
    return [f"{label}_{level}" for level in levels for label in labels]


def _plain(numbers: Array) -> Array:
    return numbers[..., 0] if numbers.shape[-1] == 1 else numbers


class Form(NamedTuple):
    """What a table needs to know of a model's predictions."""

    names: list[str]
    has_classes: bool
    is_multi_label: bool
    space: str  # between steps
    has_entities: bool  # in tagged sentences

    def chosen(self, flags: Array) -> list[str]:
        return [self.names[output] for output in np.flatnonzero(flags)]


class Targets:
    """Arrays here have the outputs on their last axis."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.per_step, self.width = task.network.output.has_steps, task.output_width
        self.scoring = task.scoring or Scoring()
        self.is_sigmoid = task.loss.yes_or_no
        self.has_probabilities = task.loss.targets == "classes"
        self.is_multi_label = self.is_sigmoid and self.width > 1
        self.has_classes = self.has_probabilities and not self.is_multi_label
        self.is_softmax = task.loss.one_class
        self._takes_largest = not (self.is_sigmoid or self.scoring.has_threshold)

    @cached_property
    def form(self) -> Form:
        stored = self._task.preprocessing
        are_characters = stored.next_token and any(getattr(e, "tokens", "") == "char" for e in stored.encoders.values())
        return Form(
            self.label_names if self.scoring.widening else self.names,
            self.has_classes,
            self.is_multi_label,
            "" if are_characters else " ",
            stored.format == "conll" and self.has_classes and has_entities(stored),
        )

    @cached_property
    def names(self) -> list[str]:
        """The classes' names; without classes, the outputs'."""
        if self.has_classes:
            return self._task.class_names
        return level_names(self.label_names, self._task.loss.level_names)

    @property
    def label_names(self) -> list[str]:
        """The names of labels that are numbers, each of which may have several outputs."""
        return self._task.preprocessing.target_names or [str(index) for index in range(self._task.label_width)]

    @property
    def output_names(self) -> list[str]:
        """A single sigmoid output speaks for the second of its two classes."""
        return self.names[-self.width :]

    @cached_property
    def scales(self) -> Array:
        """The target's own units per unit of each raw output."""
        scales = self._task.preprocessing.target_std
        return np.ones(self.width) if scales is None else np.resize(scales, self.width)

    @property
    def threshold_text(self) -> str:
        """A sentence, or "" for one half."""
        if not self.scoring.has_threshold:
            return ""
        what = "A label" if self.is_multi_label else quoted(self.names[self.scoring.positive])
        return f"{what} is predicted where its probability is above {self.scoring.threshold:.4g}."

    def probabilities(self, outputs: Array) -> Array:
        """One for each of `names`."""
        return self._task.loss.probabilities(outputs)

    def class_indices(self, outputs: Array) -> Array:
        if self._takes_largest:
            return outputs.argmax(-1)
        return self.scoring.says_second(outputs[..., -1] - (0 if self.is_sigmoid else outputs[..., 0])).astype(np.int64)

    def numbers(self, outputs: Array) -> Array:
        return self.in_own_units(self._task.loss.numbers(outputs))

    def in_own_units(self, values: Array) -> Array:
        """Standardisation undone, in float64: a mean of 1e9 would leave float32 no digits for the prediction."""
        means, count = self._means, values.shape[-1]
        return values if means is None else values * self.scales[:count] + means[:count]

    def predictions(self, outputs: Array) -> Array:
        """Class names, or indices where classes have none; 0 or 1 for each yes-or-no output; or numbers."""
        if self.has_classes:
            indices = self.class_indices(outputs)
            return indices if self._name_array is None else self._name_array[indices]
        if self.is_multi_label:
            return self.scoring.says_second(outputs).astype(np.int64)
        return _plain(self.numbers(outputs)[..., : len(self.form.names)]).copy()

    def bounds(self, outputs: Array) -> list[Array] | None:
        """The lower and the upper, like `predictions`."""
        widening = self.scoring.widening
        if not widening:
            return None
        lower, upper = widening.bounds(outputs)
        at_floor = lower == [np.nan if own is None else own for own in widening.floor]
        return [_plain(np.where(at_floor, 0, self.in_own_units(lower))), _plain(self.in_own_units(upper))]

    @cached_property
    def _means(self) -> Array | None:
        means = self._task.preprocessing.target_mean
        return None if means is None else np.resize(means, self.width)

    @cached_property
    def _name_array(self) -> Array | None:
        if self._task.preprocessing.class_names is None:
            return None
        return np.array(self.names, object)  # a fixed-width type would give every prediction the longest name's size
