"""The settings to try, and which to try next."""

import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import yaml

from trainctl.core.errors import UsageError
from trainctl.core.extras import require

Choice = dict[str, str]  # by key: its value, as --set takes it
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER}) *\.\. *({_NUMBER})(:log)?")
_RANDOM_TRIALS = 6  # before the scores steer the search


@dataclass(frozen=True)
class Axis:
    key: str
    values: tuple[str, ...]  # or the two ends of a range
    is_range: bool = False
    is_log: bool = False
    is_whole: bool = False  # its setting takes only whole numbers

    @classmethod
    def parse(cls, text: str) -> "Axis":
        key, _, values = (part.strip() for part in text.partition("="))
        if found := _RANGE.fullmatch(values):
            low, high = float(found[1]), float(found[2])
            if not low < high < math.inf or (found[3] and low <= 0):
                raise UsageError(f"--try {text}: LOW must be below HIGH, and above 0 with :log.")
            return cls(key, (found[1], found[2]), True, bool(found[3]))
        try:
            listed: Any = yaml.compose(f"[{values}]")
            marks = [(node.start_mark.index, node.end_mark.index) for node in listed.value]
        except (yaml.YAMLError, RecursionError):
            marks = []
        if not key or not marks or re.search(r"\d *\.\.", values):
            raise UsageError(f"--try {text}: write KEY=A,B,C, KEY=LOW..HIGH or KEY=LOW..HIGH:log.")
        return cls(key, tuple(dict.fromkeys(f"[{values}]"[start:end] for start, end in marks)))

    def distribution(self, optuna: Any) -> Any:
        kinds = optuna.distributions
        if not self.is_range:
            return kinds.CategoricalDistribution(self.values)
        if self.is_whole:
            return kinds.IntDistribution(*(int(Decimal(end)) for end in self.values), log=self.is_log)
        return kinds.FloatDistribution(*map(float, self.values), log=self.is_log)

    def written(self, value: Any) -> str:
        """Three digits will do, if they stay within the range."""
        if (
            self.is_range
            and not self.is_whole
            and float(self.values[0]) < float(f"{value:.3g}") < float(self.values[1])
        ):
            return f"{value:.3g}"
        return str(value)


class Space:
    def __init__(self, tries: Sequence[str], seed: int, is_valid: Callable[[Choice], bool] = lambda _: True) -> None:
        """`is_valid` tells whether a config takes a choice, and so whether a range's setting takes fractions."""
        self.axes, self._seed = [Axis.parse(text) for text in tries], seed
        keys = [axis.key for axis in self.axes]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise UsageError(f"--try names {twice[0]} twice. List all its values in one --try.")
        first = self.corners()[0]
        for place, axis in enumerate(self.axes):
            if axis.is_range and all(float(end).is_integer() for end in axis.values):
                fraction = f"{Decimal(axis.values[0]) + Decimal('0.5')}"
                self.axes[place] = replace(axis, is_whole=not is_valid(first | {axis.key: fraction}))
        self.grid_size = math.prod(len(axis.values) for axis in self.axes)
        self.is_grid = not any(axis.is_range for axis in self.axes)
        self._optuna = None if self.is_grid else require("optuna", "sweep")

    def corners(self) -> list[Choice]:
        """Each listed value and each end of a range, beside the first of every other key."""
        first = {axis.key: axis.values[0] for axis in self.axes}
        return [first | {axis.key: value} for axis in self.axes for value in axis.values]

    def next_choice(self, tried: Sequence[tuple[Choice, float | None]]) -> Choice:
        """`tried` has each one's loss: infinite if it failed, and None if it has not ended."""
        return self._from_grid([choice for choice, _ in tried]) if self.is_grid else self._from_optuna(tried)

    def _from_grid(self, tried: list[Choice]) -> Choice:
        """In a seeded order, so that a sweep which ends early has seen all parts of the grid."""
        draws = random.Random(self._seed)
        while (choice := {axis.key: draws.choice(axis.values) for axis in self.axes}) in tried:
            pass
        return choice

    def _from_optuna(self, tried: Sequence[tuple[Choice, float | None]]) -> Choice:
        """The study is rebuilt each time, so a resumed sweep needs only its own record."""
        optuna: Any = self._optuna
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=(self._seed + len(tried)) % 2**32, n_startup_trials=_RANDOM_TRIALS)
        study, kinds = optuna.create_study(sampler=sampler), {axis.key: axis.distribution(optuna) for axis in self.axes}
        for choice, loss in tried:
            if loss is not None:
                values = {
                    axis.key: float(choice[axis.key]) if axis.is_range else choice[axis.key] for axis in self.axes
                }
                study.add_trial(optuna.trial.create_trial(params=values, distributions=kinds, value=loss))
        values = study.ask(kinds).params
        return {axis.key: axis.written(values[axis.key]) for axis in self.axes}
