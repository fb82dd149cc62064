"""The time from one row of a series to the next. `times` are the values of one or two `order_by` columns."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.settings.base import Count
from trainctl.data.dates import DAY

WEEK, YEAR = 7 * DAY, 365.2425 * DAY
_LONGEST_PERIOD = 7 * 24 * 60  # steps
_SAMPLED_GAPS = 2**20


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    size: Annotated[float, msgspec.Meta(gt=0)]  # on average, since months differ
    in_seconds: bool = False
    radix: float = 0  # of two columns, such as year and month: how much of the second makes one of the first
    period: Count = 1  # the steps in a week or a day, of which only some, such as Monday to Friday, are `used`
    used: tuple[int, ...] = ()
    lowest: float = 0  # of the second column
    keeps_day: bool = False  # months are not dated by their last day
    month_days: tuple[int, ...] = ()  # of two or three steps in each month, as `_days_of_months` gives them

    @classmethod
    def of(cls, times: Sequence[Array], starts: Array, are_dates: bool, has_clock: bool) -> "Step":
        """From sorted rows, in which each series has its `starts`."""
        radix = 0.0 if len(times) == 1 else DAY if has_clock else float(np.ptp(times[1])) + 1
        lowest = float(times[1].min()) if radix and not has_clock else 0
        step = cls(1, are_dates and radix in (0, DAY), radix / (DAY if are_dates else 1), lowest=lowest)
        line = step.line(times)
        rows = np.setdiff1d(np.arange(1, len(line), len(line) // _SAMPLED_GAPS + 1), starts, assume_unique=True)
        gaps = line[rows] - line[rows - 1]
        if not (gaps > 0).any():
            return step
        usual = np.quantile(gaps[gaps > 0], 0.25, method="lower")
        step = replace(step, size=float(usual if usual <= DAY else gaps[np.abs(gaps / usual - 1) < 0.2].mean()))
        for length in (WEEK, DAY) if step.in_seconds and DAY % step.size == 0 else ():
            if (period := int(length // step.size)) <= _LONGEST_PERIOD and np.ptp(line) >= 3 * length:
                used = np.unique(step._ticks(np.unique(line)) % period).tolist()
                return replace(step, period=period, used=tuple(used)) if len(used) < period else step
        is_uneven = (
            step.in_seconds and WEEK < step.size < YEAR / 20 and np.ptp(gaps % usual) and np.ptp(line) > YEAR / 4
        )
        if is_uneven and len(days := np.unique(_days_of_months(line))) == round(YEAR / 12 / step.size):
            return replace(step, size=YEAR / 12 / len(days), month_days=tuple(days.tolist()))
        return replace(step, keeps_day=not _end_months(line[rows]).all()) if step.months else step

    @property
    def months(self) -> int:
        """In a step of calendar months, which is not one of 30 days or of some weeks. Else 0."""
        months = self.size / (YEAR / 12)
        is_even = self.size % WEEK == 0 or self.size % (30 * DAY) == 0
        return round(months) if self.in_seconds and not is_even and abs(months - round(months)) < months / 50 else 0

    @property
    def seasons(self) -> list[int]:
        """The steps in a day and a week, in a week and a year, or in a year: whichever are next longer than one."""
        if not self.in_seconds:  # the second of two columns, such as the month, goes round once a season
            found = [self.radix * (DAY if self.radix < 1 else 1) / self.size]
            found += [7 * found[0]] * (self.radix < 1)
        elif self.size < DAY:
            week = WEEK / self.size * (len(self.used) / self.period if self.used else 1)
            days = {tick * self.size // DAY for tick in self.used} if self.period * self.size == WEEK else range(7)
            found = [week / len(days), week]
        else:
            week = len(self.used) or 7
            found = [week, 52 * week] if self.size == DAY else [YEAR / self.size]
        return sorted({round(season) for season in found} - {0, 1})

    def line(self, times: Sequence[Array]) -> Array:
        """As one number."""
        return times[0] * self.radix + times[1] if len(times) > 1 else times[0]

    def _ticks(self, line: Array) -> Array:
        return np.floor(line / self.size + 0.25).astype(np.int64)  # summer time may start a day an hour early

    def counted(self, times: Sequence[Array]) -> Array:
        """In steps, from no start in particular. Differences are to be rounded."""
        if self.period == 1:
            return self.line(times) / self.size
        periods, ticks = np.divmod(self._ticks(self.line(times)), self.period)
        return np.asarray(periods * len(self.used) + np.searchsorted(self.used, ticks), float)

    def after(self, times: Sequence[Array], steps: Array) -> list[Array]:
        """Each time, so many steps later."""
        line = self.line(times)
        if self.months or self.month_days:
            days, months = _days_of_months(line, self.keeps_day), steps * self.months
            if self.month_days:
                months, places = np.divmod(np.searchsorted(self.month_days, days) + steps, len(self.month_days))
                days = np.take(self.month_days, places)
            month = (line // DAY).astype("M8[D]").astype("M8[M]") + months
            first, last = ((month + n).astype("M8[D]").astype(float) - n for n in (0, 1))
            line = np.minimum(first + days, last) * DAY + line % DAY
        elif self.period > 1:
            periods, places = np.divmod(self.counted(times).astype(np.int64) + steps, len(self.used))
            line = line + (periods * self.period + np.take(self.used, places) - self._ticks(line)) * self.size
        else:
            line = line + steps * (round(self.size / DAY) * DAY if self.in_seconds and self.size > DAY else self.size)
        if len(times) == 1:
            return [line]
        unit = DAY if self.radix < 1 or self.in_seconds else 1  # the first column has dates
        first, second = np.divmod(line.round(6) - self.lowest, round(self.radix * unit, 6))
        return [first * unit, second + self.lowest]

    def timestamps(self, times: Sequence[Array]) -> Array | None:
        """None without dates."""
        if self.in_seconds:
            return self.line(times)
        return times[0] + (times[1] - self.lowest) / self.radix if 0 < self.radix < 1 else None

    def spelled(self, time: float) -> str:
        time = float(time)
        for unit, length in (("day", DAY), ("hour", 3600), ("minute", 60), ("second", 0)) if self.in_seconds else ():
            if time >= length:
                return f"{time / (length or 1):.3g} {unit}" + "s" * (time != (length or 1))
        return f"{time:g}"

    def __str__(self) -> str:
        size = f"{self.months} month" + "s" * (self.months > 1) if self.months else self.spelled(self.size)
        size = f"1/{len(self.month_days)} month" if self.month_days else size
        return size + f", {len(self.used):,} in every {self.period:,}" * bool(self.used)


def _days_of_months(timestamps: Array, keeps_day: bool = False) -> Array:
    """From 0. A month's last is 30, unless it `keeps_day`."""
    days = (timestamps // DAY).astype("M8[D]")
    return np.where(_end_months(timestamps) & (not keeps_day), 30, (days - days.astype("M8[M]")).astype(np.int64))


def _end_months(timestamps: Array) -> Array:
    days = (timestamps // DAY).astype("M8[D]")
    return np.asarray((days + 1).astype("M8[M]") != days.astype("M8[M]"))
