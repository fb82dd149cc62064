"""Reads a column of dates. Typed cells keep their value, Arrow converts ISO text, and any other is looked at once.

Until its clock is applied, a time is the microseconds on its own clock, with its offset from UTC in seconds, or NaN.
"""

import contextlib
import datetime as dt
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.data.batch import Origin
from trainctl.data.cells import Cells, distinct, from_numpy, is_number, is_text, nulled, texts, to_floats
from trainctl.data.dates import (
    DAY,
    EPOCH,
    USUAL_FIRST_YEAR,
    DateStyle,
    DayOrder,
    compact,
    day_part,
    first_year_of,
    lack_years,
    parse,
)
from trainctl.data.sources.base import Source
from trainctl.data.spelling import cell_text

Times = tuple[Array, Array]
_MICROSECONDS = 10**6
_COUNT = re.compile(r"-?\d{5,19}(\.\d+)?", re.ASCII)
_SET_THE_ORDER = "Set `day_first` to true or false, or write the dates as 2024-01-31."
_FEWEST_SECONDS, _MOST_SECONDS = 1e8, 1e10  # from 1970, for a count to be a date


def typed_times(cells: Cells) -> Times | None:
    """None unless all are dates or timestamps, or ISO text. Text that is missing must be null."""
    if isinstance(cells, list):
        return None
    if is_text(cells):
        return _iso_times(cells)
    if not (pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)):
        return None
    zone = getattr(cells.type, "tz", None)
    instants = cells.cast(pa.timestamp("us", zone), safe=False)
    local = _counted(pc.local_timestamp(instants) if zone else instants)
    return local, (local - _counted(instants)) / _MICROSECONDS if zone else np.full(len(local), np.nan)


def _iso_times(cells: Cells) -> Times | None:
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            cells[:16].cast(kind := pa.timestamp("us", zone))  # Arrow goes on to the end after a fault
            instants = _counted(cells.cast(kind))
            if zone is None:
                return instants, np.full(len(cells), np.nan)
            endings, codes = distinct(pc.replace_substring_regex(pc.utf8_slice_codeunits(cells, -6), r"^[^-+Z]*", ""))
            zones = [dt.time.fromisoformat(f"00:00{ending}").utcoffset() if ending else None for ending in endings]
            offsets = np.array([np.nan if found is None else found.total_seconds() for found in zones])[codes]
            return instants + offsets * _MICROSECONDS, offsets
    return None


def _counted(timestamps: Cells) -> Array:
    return to_floats(timestamps.cast(pa.int64()))


def _microseconds(date: dt.datetime) -> float:
    return (date.replace(tzinfo=None) - EPOCH) / dt.timedelta(microseconds=1)


def _unix_times(counts: Array) -> Array:
    """In microseconds, from the coarsest unit that suits the largest count; NaN for one that is no date."""
    sizes = np.abs(counts)
    if not _FEWEST_SECONDS <= (largest := np.nanmax(sizes, initial=0)) < _MOST_SECONDS * 10**9:
        return np.full(len(counts), np.nan)
    are_days = not (np.nan_to_num(counts) % (1000 * DAY)).any()  # of milliseconds, however near 1970
    unit = next(unit for unit in (1, 10**3, 10**6, 10**9)[are_days:] if largest / unit < _MOST_SECONDS)
    times, are_small = np.round(counts * (_MICROSECONDS / unit)), sizes * 100 < largest
    if are_small.any() and np.nanmin(sizes[~are_small]) / unit > 3e8:  # far from all others: in a coarser unit
        times[are_small] = _unix_times(counts[are_small])
    return times


class DateReader:
    """For one column of one file. The order of day and month, and the century, hold for all of it."""

    def __init__(self, column: str, style: DateStyle, source: Source, is_fitted: bool) -> None:
        self._column, self.style, self._source = column, style, source
        self._has_seen_days, self._has_clock = False, is_fitted

    def read(self, cells: Cells, origin: Origin) -> Array:
        """Float64 timestamps, NaN where missing."""
        local, offsets = self._times(cells, origin)
        if not self._has_clock and not np.isnan(offsets).all():
            # The largest offset is summer time, on which a midnight in winter stays on its day.
            is_utc = not np.nansum(np.abs(offsets))
            every = [offsets] if is_utc else [self._times(*part)[1] for part in self._whole_column()]
            found = np.unique(np.concatenate([part[~np.isnan(part)] for part in every]))
            self.style = replace(self.style, clock=int(found[-1]), several_offsets=len(found) > 1)
        self._has_clock |= not np.isnan(local).all()
        if self.style.clock is None:
            return local / _MICROSECONDS
        if self.style.several_offsets and (bare := np.isnan(offsets) & (local % (DAY * _MICROSECONDS) > 0)).any():
            raise DataError(
                f"{origin.cell(row := int(bare.argmax()), self._column, texts(cells[row : row + 1])[0])} has no offset "
                "from UTC, but the training times had several. Add it, or set `time_zone`, such as Europe/Oslo."
            )
        return (local + np.nan_to_num(self.style.clock - offsets) * _MICROSECONDS) / _MICROSECONDS

    def _whole_column(self) -> Iterator[tuple[Cells, Origin]]:
        return ((batch.columns[self._column], batch.origin) for batch in self._source.batches([self._column]))

    def _times(self, cells: Cells, origin: Origin) -> Times:
        gaps = [*self._source.missing.spellings, "NaT"]
        local, offsets = (
            typed_times(cells)
            or (is_text(cells) and typed_times(nulled(cells, gaps)))
            or self._cell_by_cell(cells, origin)
        )
        if zone := self._source.request.reading.time_zone:
            bare = from_numpy(local.astype("m8[us]").view("M8[us]"))
            instants = _counted(pc.assume_timezone(bare, zone, ambiguous="earliest", nonexistent="latest"))
            offsets = np.where(np.isnan(offsets), np.round((local - instants) / _MICROSECONDS), offsets)
        return local, offsets

    def _cell_by_cell(self, cells: Cells, origin: Origin) -> Times:
        values, codes = distinct(cells)
        if not self._has_seen_days and not is_number(cells):
            self._settle_days()
        (local, offsets, counts), style = np.full((3, len(values)), np.nan), self.style
        present = np.array(
            [not (self._source.missing.among_numbers(text := cell_text(v)) or text == "NaT") for v in values]
        )
        for code in np.flatnonzero(present).tolist():
            if date := _date_in(values[code], style):
                local[code] = _microseconds(date)
                offsets[code] = np.nan if (offset := date.utcoffset()) is None else offset.total_seconds()
            elif values[code] == 0 or _COUNT.fullmatch(cell_text(values[code]).strip()):
                counts[code] = float(values[code])
        are_counts = ~np.isnan(counts)
        dates = [compact(f"{count:.0f}") for count in counts[are_counts].tolist()]
        if 2 * dates.count(None) < len(dates):  # few Unix times have such digits
            local[are_counts] = [_microseconds(date) if date else np.nan for date in dates]
        else:
            local[are_counts], offsets[are_counts] = _unix_times(counts[are_counts]), 0
        if (unread := present & np.isnan(local)).any():
            text = cell_text(values[code := int(unread.argmax())])
            raise DataError(f"{origin.cell(int(np.argmax(codes == code)), self._column, text)} {self._problem(text)}")
        return local[codes], offsets[codes]

    def _settle_days(self) -> None:
        """The file's own cells decide, then training, then custom: points come with the day first."""
        self._has_seen_days, request, style = True, self._source.request, self.style
        days = dict[str, tuple[Origin, int]]()  # where each is first written
        for cells, origin in self._whole_column():
            values, codes = distinct(cells)
            for code, row in zip(*(part.tolist() for part in np.unique(codes, return_index=True)), strict=True):
                if isinstance(values[code], str):
                    days.setdefault(day_part(values[code]), (origin, row))

        def refusal(day: str, problem: str) -> DataError:
            return DataError(f"{days[day][0].cell(days[day][1], self._column, day)} {problem}")

        order, day_first = DayOrder.of(days), request.binding("day_first")
        if day_first is None and (day_first := order.shown) is None:
            day_first = True if order.dotted and (not style.dotted or style.day_first is None) else style.day_first
            if day_first is None and order.unclear:
                raise refusal(order.unclear, f"may have the day or the month first. {_SET_THE_ORDER}")
        if lack_years(list(days)):
            raise refusal(next(filter(None, days)), "has no year. Write the dates as 2024-01-31.")
        if (first_year := request.binding("first_year") or style.first_year or first_year_of(days)) is None:
            problem = "has a two-digit year, and the column's years fill a century. Set `first_year`, such as 1930."
            raise refusal(next(filter(None, days)), problem)
        self.style = replace(style, day_first=day_first, dotted=order.dotted, first_year=first_year or None)

    def _problem(self, cell: str) -> str:
        day_first = bool(self.style.day_first)
        if parse(cell, not day_first):
            this, others = ("month", "day") if day_first else ("day", "month")
            return f"has the {this} first, but the column is read with the {others} first. {_SET_THE_ORDER}"
        if cell.strip().replace(".", "", 1).isdecimal():
            return "is a number, not a date. Write it like 2024-01-31; in a spreadsheet, format the column as dates."
        start, _, zone = cell.strip().rpartition(" ")
        if zone.isalpha() and ":" in start and parse(start, day_first):
            return f"names its time zone, {zone}. Write an offset such as +01:00 instead, or remove it."
        return "is not a date. Write it like 2024-01-31 or 2024-01-31 14:30, or list it under `missing_values`."


def _date_in(cell: Any, style: DateStyle) -> dt.datetime | None:
    """A whole number can be a year, or the digits of a day."""
    if isinstance(cell, np.datetime64):
        cell = cell.astype("M8[us]").item()
    if isinstance(cell, dt.date):
        return cell if isinstance(cell, dt.datetime) else dt.datetime.combine(cell, dt.time())
    return parse(cell_text(cell), bool(style.day_first), style.first_year or USUAL_FIRST_YEAR)
