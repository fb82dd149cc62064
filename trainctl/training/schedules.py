"""Learning-rate schedules: pure functions of the update's number, so resuming stores nothing for them."""

from typing import Annotated, ClassVar

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Choice, Count, Natural, NonNegative

Decay = Annotated[float, msgspec.Meta(gt=0, le=1)]


class Schedule(Choice, frozen=True, kw_only=True):
    """How the learning rate changes from update to update."""

    warmup_updates: Natural = 0
    warmup_begin_lr: NonNegative = 0.0
    total_updates: Count | None = None

    def rates(self, base: float, updates: Array, default_total: int | None = None) -> Array:
        """The rate of each update, counted from 1. `default_total` stands in for an unset `total_updates`."""
        numbers = np.asarray(updates, np.float64)
        warming = self.warmup_begin_lr + (base - self.warmup_begin_lr) * numbers / max(self.warmup_updates, 1)
        total = self.total_updates or default_total
        return np.where(numbers < self.warmup_updates, warming, self._after_warmup(base, numbers, total))

    def _after_warmup(self, base: float, numbers: Array, total: int | None) -> Array:
        raise NotImplementedError


class Constant(Schedule, tag="constant", frozen=True, kw_only=True):
    """The base rate, after any warm-up."""

    def _after_warmup(self, base: float, numbers: Array, total: int | None) -> Array:
        return np.full_like(numbers, base)


class Factor(Schedule, tag="factor", frozen=True, kw_only=True):
    """Multiplies the rate by `factor` after each `every` updates."""

    every: Count
    factor: Decay
    stop_factor_lr: NonNegative = 1e-8

    def _after_warmup(self, base: float, numbers: Array, total: int | None) -> Array:
        return np.maximum(self.stop_factor_lr, base * self.factor ** (np.maximum(numbers - 1, 0) // self.every))


class MultiFactor(Schedule, tag="multi_factor", frozen=True, kw_only=True):
    """Multiplies the rate by `factor` after each of the updates in `milestones`."""

    milestones: tuple[Natural, ...]
    factor: Decay

    def _after_warmup(self, base: float, numbers: Array, total: int | None) -> Array:
        return base * self.factor ** np.searchsorted(sorted(self.milestones), numbers, side="left")


class Annealing(Schedule, frozen=True, kw_only=True):
    """A curve from the base rate at the end of the warm-up to `final_lr` at `total_updates`."""

    final_lr: NonNegative = 0.0

    def __post_init__(self) -> None:
        if self.total_updates is not None and self.total_updates < self.warmup_updates:
            raise ConfigError(f"must be at least warmup_updates ({self.warmup_updates}).", ("total_updates",))

    def _after_warmup(self, base: float, numbers: Array, total: int | None) -> Array:
        if total is None:
            raise ConfigError(
                f"The {self.type_name} schedule needs total_updates.", ("optimizer", "lr_scheduler", "total_updates")
            )
        # A run no longer than its warm-up has no decay: its progress stays 0.
        done = np.maximum(np.minimum(numbers, total) - self.warmup_updates, 0)
        return self.final_lr + (base - self.final_lr) * self._curve(done / max(total - self.warmup_updates, 1))

    def _curve(self, progress: Array) -> Array:
        raise NotImplementedError


class Poly(Annealing, tag="poly", frozen=True, kw_only=True):
    """Polynomial decay to `final_lr`; linear with `power: 1`."""

    power: NonNegative = 2.0

    def _curve(self, progress: Array) -> Array:
        return (1 - progress) ** self.power


class Cosine(Annealing, tag="cosine", frozen=True, kw_only=True):
    """Half a cosine wave down to `final_lr`."""

    def _curve(self, progress: Array) -> Array:
        return (1 + np.cos(np.pi * progress)) / 2


class PythonSchedule(Schedule, tag="python", frozen=True, kw_only=True):
    """Stands for a function that was given from Python."""

    name: str

    is_offered: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.warmup_updates or self.warmup_begin_lr or self.total_updates:
            raise ConfigError(f"the function {self.name} gives every rate, so it takes no warm-up or total_updates.")
