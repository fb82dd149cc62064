"""Reads a column of dates: each distinct cell is looked at once."""

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.wording import quoted
from trainctl.data.dates import DayOrder, moment_of, parse, utc_offset
from trainctl.data.formats.table.base import Table
from trainctl.data.formats.table.cells import Cells, coded
from trainctl.data.layout import Request, Role
from trainctl.data.numbers import Missing
from trainctl.data.raw import Origin

_SET_THE_ORDER = "Set `day_first` to true or false, or write the dates as 2024-01-31."


def surveyed_dates(table: Table, place: int, role: Role, day_first: bool | None) -> Role:
    """With the order of day and month, and the clock, as the whole training column has them."""
    order, offsets = DayOrder(), set[int | None]()
    for rows in table.blocks([place]):
        cells = coded(rows.columns[0]).names
        order = order.seeing(cells)
        endings = {cell.rstrip()[-6:]: cell for cell in cells}.values()  # an offset stands at the end
        offsets |= {utc_offset(date) for cell in endings if (date := parse(cell, bool(order.shown)))}
        if offsets == {None} and (order.shown is not None or order == DayOrder()):
            break
    # Summer time, so that a midnight in winter stays on its day.
    clock = max((offset for offset in offsets if offset is not None), default=None)
    day_first = order.shown if day_first is None else day_first
    return replace(role, day_first=day_first, dotted=bool(order.dotted), clock=clock)


class DateReader:
    """Reads one column of one file, block by block. The order of day and month holds for all of it."""

    def __init__(self, role: Role, request: Request, missing: Missing) -> None:
        self._role, self._missing, self._seen = role, missing, DayOrder()
        self._day_first: bool | None = request.binding("day_first")

    def read(self, cells: Cells, origin: Origin) -> Array:
        """Float64 moments, NaN where missing."""
        found = coded(cells)

        def cell_at(cell: str) -> str:
            row = found.first_example_with([name.strip() for name in found.names].index(cell.strip()))
            return f"{origin[row]}, column {quoted(self._role.column)}: {quoted(cell.strip())}"

        if self._day_first is None:
            self._seen = self._seen.seeing(found.names)
            self._day_first = self._likely_order()
            if self._day_first is None and self._seen.unclear:
                raise DataError(f"{cell_at(self._seen.unclear)} may have the day or the month first. {_SET_THE_ORDER}")
        moments = np.full(len(found.names), np.nan)
        for code, cell in enumerate(found.names):
            if date := parse(cell, bool(self._day_first)):
                moments[code] = moment_of(date, self._role.clock)
            if self._missing.among_numbers(cell) or cell.strip() == "NaT":
                moments[code] = np.nan
            elif not date:
                raise DataError(f"{cell_at(cell)} {self._problem(cell)}")
        return moments[found.codes]

    def _likely_order(self) -> bool | None:
        """The file's own cells decide, then training, then custom: points come with the day first."""
        seen, role = self._seen, self._role
        if seen.shown is not None or not seen.unclear:
            return seen.shown
        if seen.dotted and (not role.dotted or role.day_first is None):
            return True
        return role.day_first

    def _problem(self, cell: str) -> str:
        if parse(cell, not self._day_first):
            this, others = ("month", "day") if self._day_first else ("day", "month")
            return f"has the {this} first, but the column is read with the {others} first. {_SET_THE_ORDER}"
        if cell.strip().replace(".", "", 1).isdecimal():
            return "is a number, not a date. If a spreadsheet saved it, format the column as dates."
        start, _, zone = cell.strip().rpartition(" ")
        if zone.isalpha() and ":" in start and parse(start, bool(self._day_first)):
            return f"names its time zone, {zone}. Write an offset such as +01:00 instead, or remove it."
        return "is not a date. Write it like 2024-01-31 or 2024-01-31 14:30, or list it under `missing_values`."
