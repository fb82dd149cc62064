"""A column of numbers, standardised; and a column of dates, as a trend and places in the year, week and day."""

import math
from typing import Any, Literal, Self

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.wording import quoted
from trainctl.data.batch import Origin
from trainctl.data.dates import DAY, DateStyle, written
from trainctl.data.encoders.base import Encoder, Fitting, Remarks
from trainctl.data.encoders.scale import Scale
from trainctl.data.numbers import NumberStyle
from trainctl.data.sources.base import Source

Cycle = Literal["year", "week", "day"]
CYCLES: tuple[Cycle, ...] = ("year", "week", "day")
MISSING = "(missing)"
_EXACT_IN_FLOAT32 = 2**21


class NumberEncoder(Encoder, frozen=True, kw_only=True, tag="number"):
    style: NumberStyle = NumberStyle()
    scale: Scale | None = Scale()  # None for a target that is not standardised
    keep_missing: bool = False  # as NaN, and not as the mean
    is_share: bool = False  # a target of a sigmoid, from 0 to 1
    width = 1

    def read(self, cells: Any, origin: Origin, source: Source) -> Array:
        if (key := ("number", self.column)) not in source.readers:
            from trainctl.data.number_reader import NumberReader

            source.readers[key] = NumberReader(
                self.column, self.style, source, (self.scale and self.scale.extremes) or None
            )
        return source.readers[key].read(cells, origin)

    def fit(self, values: Array, fitting: Fitting) -> Self | None:
        if not (scale := Scale.of(known := fitting.chosen(values), fitting.weights)).extremes:
            return None
        low, high = scale.extremes
        is_whole = low.is_integer() and high.is_integer() and not (known > np.floor(known)).any()
        holds: Any = "whole numbers" if is_whole else "fractions" if max(-low, high) <= 1 else None
        holds = "flags" if self.style.holds == "flags" or (is_whole and (low, high) == (0, 1)) else holds
        style = replace(self.style, holds=holds, decimal=fitting.source.readers["number", self.column].mark)
        return replace(self, style=style, scale=self.scale and scale)

    def transform(self, values: Array, origin: Origin, remarks: Remarks) -> Array:
        if self.scale:
            self.scale.watch(f"column {quoted(self.column)}", values, origin, remarks)
        return _standardized(values, self.scale or Scale(), self.column, origin, self.keep_missing)

    def parts(self, values: Array, origin: Origin, remarks: Remarks) -> list[tuple[Any, ...]]:
        """For `backend.tables.side_by_side`, which does the work of `transform` as it writes them."""
        (scale := self.scale or Scale()).watch(f"column {quoted(self.column)}", values, origin, remarks)
        return [(values, 1, scale.mean, scale.std, math.nan if self.keep_missing else 0)]

    @property
    def loses_digits(self) -> bool:
        """Whether it has whole numbers, such as ids, that cannot be told from their float32 feature."""
        low, high = (self.scale and self.scale.extremes) or (0, 0)
        return self.style.holds == "whole numbers" and high - low > _EXACT_IN_FLOAT32

    def show(self, features: Array) -> str:
        """The cell that this column's part of an example stands for."""
        if np.isnan(features[0]):
            return MISSING
        scale = self.scale or Scale()
        offset = float(features[0]) * scale.std  # float32, so good for six digits
        decimals = 6 - math.ceil(math.log10(abs(offset))) if 0 < abs(offset) < math.inf else 300
        if self.style.holds == "whole numbers" and 1e6 <= abs(scale.mean + offset) < 1e19:
            return f"{scale.mean + offset:.0f}"
        return f"{round(scale.mean + offset, decimals) + 0.0:.6g}"


class DateEncoder(Encoder, frozen=True, kw_only=True, tag="date"):
    style: DateStyle = DateStyle()
    scale: Scale | None = None  # of the trend, once it is fitted
    cycles: list[Cycle] = []
    keep_missing: bool = False

    @property
    def width(self) -> int:
        return 1 + 3 * len(self.cycles)

    def read(self, cells: Any, origin: Origin, source: Source) -> Array:
        if (key := ("date", self.column)) not in source.readers:
            from trainctl.data.date_reader import DateReader

            source.readers[key] = DateReader(self.column, self.style, source, is_fitted=self.scale is not None)
        return source.readers[key].read(cells, origin)

    def fit(self, values: Array, fitting: Fitting) -> Self | None:
        if not len(known := (values := fitting.chosen(values))[~np.isnan(values)]):
            return None
        scale, style = Scale.of(known), fitting.source.readers["date", self.column].style
        style = replace(style, first_year=style.first_year or min(max(int(written(scale.mean)[:4]) - 50, 1000), 9000))
        cycles = [cycle for cycle in CYCLES if np.ptp(_place_in(cycle, known[:99])) or np.ptp(_place_in(cycle, known))]
        return replace(self, style=style, scale=scale, cycles=cycles)

    def transform(self, values: Array, origin: Origin, remarks: Remarks) -> Array:
        """(N, width). A cycle gives the place in it, which can be cut into bins, and a sine and cosine, which join its
        end to its start. Each has a variance of 1 over a whole cycle, and is 0 for a missing date."""
        features, gaps = np.empty((self.width, len(values)), np.float32), np.isnan(values)
        features[0] = _standardized(values, self.scale or Scale(), self.column, origin, self.keep_missing)
        timestamps = np.where(gaps, 0, values) if gaps.any() else values
        for number, cycle in enumerate(self.cycles):
            steps, period = _steps_in(cycle, timestamps)
            if steps.dtype.kind == "i" and period < len(steps):
                waves(np.arange(period) / period).take(steps, axis=1, out=features[1 + 3 * number :][:3], mode="clip")
            else:
                features[1 + 3 * number :][:3] = waves(steps / period)
        features[1:, gaps] = 0
        return features.T

    def parts(self, values: Array, origin: Origin, remarks: Remarks) -> list[tuple[Any, ...]]:
        return [(feature,) for feature in self.transform(values, origin, remarks).T]

    def show(self, features: Array) -> str:
        if np.isnan(features[0]) or (self.cycles and not features.any()) or not self.scale:
            return MISSING
        unit = DAY if "day" not in self.cycles else 60  # float32 is good for a minute in ten years
        clock = (self.scale.extremes or (0, 0))[0] % DAY if unit == DAY else 0  # which all training dates share
        return written(round((self.scale.mean + float(features[0]) * self.scale.std - clock) / unit) * unit + clock)


def _standardized(values: Array, scale: Scale, column: str, origin: Origin, keep_missing: bool) -> Array:
    """Float32."""
    result = np.empty(len(values), np.float32)
    with np.errstate(over="ignore"):
        np.divide(values - scale.mean, scale.std, out=result, casting="same_kind")
    if not np.isfinite(result).all():
        if (infinite := np.isinf(result)).any():
            row = int(infinite.argmax())
            raise DataError(
                f"{origin[row]}, column {quoted(column)}: {values[row]:g} is too far from the training data's values "
                f"(mean {scale.mean:g}) to compute with."
            )
        result[np.isnan(result)] = np.nan if keep_missing else 0
    return result


def _steps_in(cycle: Cycle, timestamps: Array) -> tuple[Array, int]:
    """Days since 1 January or since Monday, or seconds since midnight; and how many the cycle has."""
    days = np.floor(timestamps / DAY).astype(np.int64)
    if cycle == "day":
        seconds = timestamps - days * DAY
        return whole if (seconds == (whole := seconds.astype(np.int64))).all() else seconds, DAY
    if cycle == "week":
        return (days + 3) % 7, 7  # 1970 began on a Thursday
    dates = np.arange(first := days.min(), days.max() + 1).astype("M8[D]")
    return (dates - dates.astype("M8[Y]")).astype(np.int64).take(days - first), 366


def _place_in(cycle: Cycle, timestamps: Array) -> Array:
    return _steps_in(cycle, timestamps)[0]


def waves(places: Array) -> Array:
    angles = 2 * np.pi * places
    return np.array(
        [(places - 0.5) * math.sqrt(12), math.sqrt(2) * np.sin(angles), math.sqrt(2) * np.cos(angles)], np.float32
    )
