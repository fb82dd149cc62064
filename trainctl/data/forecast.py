"""Rows in order of time: sorting them, finding their step, and cutting them into a forecast's examples."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.examples import NO_TARGET, Column, Examples
from trainctl.core.settings.base import Count
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted
from trainctl.data.batch import Origin
from trainctl.data.dates import DAY
from trainctl.data.needs import DEFAULT_INPUT

_BY_ROW = "To take the rows as consecutive whatever their times, train with `step: row` in `forecast`."
_MOST_ABSENT = 10  # steps for each row
_LONGEST_PERIOD = 7 * 24 * 60  # steps


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    """The time from one row of a series to the next."""

    size: Annotated[float, msgspec.Meta(gt=0)]  # on average, since months differ
    in_seconds: bool = False
    radix: float = 0  # of two columns, such as year and month: how much of the second makes one of the first
    period: Count = 1  # the steps in a week or a day, of which only some, such as Monday to Friday, are `used`
    used: tuple[int, ...] = ()

    @classmethod
    def of(cls, times: Sequence[Array], are_dates: bool, has_clock: bool) -> "Step":
        radix = 0.0 if len(times) == 1 else DAY if has_clock else float(np.ptp(times[1])) + 1
        step = cls(1, are_dates and radix in (0, DAY), radix / (DAY if are_dates else 1))
        gaps = np.diff(line := step._line(times))
        if not (gaps > 0).any():
            return step
        usual = np.quantile(gaps[gaps > 0], 0.25, method="lower")
        step = msgspec.structs.replace(
            step, size=float(usual if usual <= DAY else gaps[np.abs(gaps / usual - 1) < 0.2].mean())
        )
        for length in (7 * DAY, DAY) if step.in_seconds and DAY % step.size == 0 else ():
            if (period := int(length // step.size)) <= _LONGEST_PERIOD and np.ptp(line) >= 3 * length:
                used = np.unique(step._ticks(line) % period).tolist()
                return msgspec.structs.replace(step, period=period, used=tuple(used)) if len(used) < period else step
        return step

    def _line(self, times: Sequence[Array]) -> Array:
        return times[0] * self.radix + times[1] if len(times) > 1 else times[0]

    def _ticks(self, line: Array) -> Array:
        return np.floor(line / self.size + 0.25).astype(np.int64)  # summer time may start a day an hour early

    def positions(self, times: Sequence[Array], origin: Origin) -> Array:
        """Of each of the sorted rows, in steps from the first."""
        gaps = np.diff(line := self._line(times))
        if not gaps.all():
            raise DataError(
                f"{origin[int(np.argmin(gaps)) + 1]} has the same time as {origin[int(np.argmin(gaps))]}. A forecast "
                f"reads one series: put each series in a file of its own, or add a column to `order_by`. {_BY_ROW}"
            )
        steps = np.round(gaps / self.size)
        if self.period > 1:
            periods, ticks = np.divmod(self._ticks(line), self.period)
            steps = np.diff(periods * len(self.used) + np.searchsorted(self.used, ticks))
        if len(steps) and (steps.min() < 1 or (len(steps) > 2 and steps.min() > 1)):
            row = int(np.argmin(steps))
            raise DataError(
                f"{origin[row + 1]} is {self._spelled(gaps[row])} after the row before, but the series' step is "
                f"{self._spelled(self.size)}. Give one row for each step. {_BY_ROW}"
            )
        if steps.sum() > _MOST_ABSENT * len(line):
            row = int(np.argmax(steps))
            raise DataError(
                f"{origin[row + 1]} follows a gap of {steps[row]:,.0f} steps, more than the file has rows. {_BY_ROW}"
            )
        return np.r_[0, np.cumsum(steps)].astype(np.int64)

    def _spelled(self, time: float) -> str:
        time = float(time)
        for unit, length in (("day", DAY), ("hour", 3600), ("minute", 60), ("second", 0)) if self.in_seconds else ():
            if time >= length:
                return f"{time / (length or 1):.3g} {unit}" + "s" * (time != (length or 1))
        return f"{time:g}"


class Windows(msgspec.Struct, frozen=True, omit_defaults=True):
    """An example is `history` consecutive rows, and its label is the targets in the next `horizon`."""

    history: Count
    horizon: Count = 1
    step: Step | None = None  # without one, rows are consecutive whatever their times

    def examples(self, rows: Examples, is_known: Array | None, is_real: Array, path: str) -> Examples:
        """From an example for each row. Example i has the history that ends with row i, and no row is copied for it."""
        table, ends, labels = rows.inputs[DEFAULT_INPUT].values, rows.indices, rows.labels
        starts, lengths = (ends - self.history + 1).clip(0), np.full(len(ends), self.history, np.int64)
        inputs = {DEFAULT_INPUT: Column(table, Shape("sequence", (self.history, table.shape[1])), starts, lengths)}
        usable = (ends >= self.history - 1) & is_real
        if labels is not None and self.horizon < len(ends):
            ahead = ends[:, None] + np.arange(1, self.horizon + 1)
            is_known = labels.values != NO_TARGET if is_known is None else is_known
            usable &= np.r_[is_known, np.zeros(self.horizon, bool)][ahead].all(axis=1)
            values = labels.values[ahead.clip(max=len(ends) - 1)].reshape(len(ends), -1)
            labels = (
                Column(values[:, 0], labels.shape)
                if labels.shape.holds_ids
                else Column(values, Shape("vector", values.shape[1:]))
            )
        if not usable.any() or (labels is not None and self.horizon >= len(ends)):
            after = f", and {counted(self.horizon, 'row')} with a target value after them" * (labels is not None)
            raise DataError(
                f"{path} has {counted(int(is_real.sum()), 'row')}. A forecast needs {counted(self.history, 'row')} of "
                f"history{after}."
            )
        return Examples(inputs, labels, np.flatnonzero(usable))

    def within(self, examples: Examples, rows: Array) -> Array:
        """Those of the examples whose labels all lie among these consecutive rows."""
        ends = examples.indices
        return ends[(ends + 1 >= rows[0]) & (ends + self.horizon <= rows[-1])]


def carried_on(values: Array) -> Array:
    """A missing number becomes the last known one."""
    return values[np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))))]
