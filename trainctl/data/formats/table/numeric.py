"""Reads a column of numbers: Arrow converts the plain ones, and each other spelling is looked at once."""

import contextlib
from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.wording import quoted
from trainctl.data.formats.table.cells import Cells, coded, from_texts, is_text, select, texts, to_numpy
from trainctl.data.formats.table.old_rounding import round_as_format_1
from trainctl.data.layout import Request, Role
from trainctl.data.numbers import CURRENCIES, LARGEST, Mark, Missing, as_written, number_in, shown_mark
from trainctl.data.raw import Origin

_FIRST_LOOK = 12  # cells that usually show the decimal mark
_MULTIPLIERS = ("k", "K", "M", "B", "mn", "bn")


def plain_numbers(cells: Cells, mark: Mark | None, gaps: Collection[str] = ()) -> Array:
    """Float64 for cells such as -12.5 or 1.25e+01, and NaN for all others. With no `mark`, whole numbers only.

    It is quickest where all the others are among `gaps`.
    """
    numbers = cells
    if is_text(cells):
        pointed, numbers = pc.replace_substring(cells, ",", ".") if mark == "," else cells, None
        if not any(other.encode() in cells.buffers()[2].to_pybytes() for other in ".," if other != mark):
            with contextlib.suppress(pa.ArrowInvalid):
                numbers = _only(pointed, pc.invert(pc.is_in(cells, from_texts(gaps)))).cast(pa.float64())
        if numbers is None:
            digits = rf"(\d+([{mark}]\d*)?|[{mark}]\d+)" if mark else r"\d+"
            is_plain = pc.match_substring_regex(cells, rf"^ *[-+]?{digits}([eE][-+]?\d+)? *$")
            numbers = pc.ascii_trim_whitespace(_only(pointed, is_plain)).cast(pa.float64())
    values = to_numpy(numbers, np.float64)
    usable = np.abs(values) <= LARGEST
    return np.where(usable & to_numpy(numbers.is_valid(), np.uint8) if numbers.null_count else usable, values, np.nan)


def _only(cells: Cells, condition: Cells) -> Cells:
    """Null elsewhere."""
    return pc.if_else(condition, cells, pa.nulls(1, pa.string())[0])


class NumberReader:
    """Reads one column of one file, block by block. The decimal mark is settled by the first cells that have one."""

    def __init__(self, role: Role, request: Request, missing: Missing) -> None:
        self._role, self._request, self._missing = role, request, missing
        self.was_plain = False  # in the last block, every cell was a plain number or missing
        self.mark: Mark | None = request.binding("decimal")

    def read(self, cells: Cells, origin: Origin, mark_if_unclear: Callable[[str], Mark | None]) -> Array:
        """Float64, NaN where missing. `mark_if_unclear` is asked about a cell such as 1,234 if no other one helps."""
        role = self._role
        if self.mark is None and is_text(cells):
            self.mark = shown_mark(texts(cells[:_FIRST_LOOK]), role.unit)
        values = plain_numbers(cells, self.mark, self._missing.spellings)
        if is_old := self._request.layout.version == 1 and not self._request.new_file and is_text(cells):
            round_as_format_1(cells, values)
        self.was_plain = not role.unit and not is_old
        if len(rows := np.flatnonzero(np.isnan(values))):
            others = coded(select(cells, rows))

            def cell_at(code: int) -> str:
                return self._cell(origin, int(rows[others.first_example_with(code)]), others.names[code])

            self.mark = self.mark or self._settled_mark(others.names, cell_at, mark_if_unclear)
            numbers, truths = np.full(len(others.names), np.nan), role.is_label and self._request.layout.sigmoid
            for code, cell in enumerate(others.names):
                try:
                    self.was_plain &= cell in self._missing.spellings
                    if not self._missing.among_numbers(cell):
                        numbers[code] = number_in(cell, role, self.mark or ".", truths)
                except ValueError as problem:
                    message = f"{cell_at(code)} {problem}."
                    if not self._request.new_file:
                        message += (
                            " For classes, use a cross-entropy loss." if role.is_label else " See also `categorical`."
                        )
                    raise DataError(message) from None
            values[rows] = numbers[others.codes]
        if self._missing.numbers:
            values[np.isin(values, self._missing.numbers)] = np.nan
        if role.unit in ("%", *_MULTIPLIERS):
            self._refuse_other_scale(cells, values, origin)
        return values

    def _cell(self, origin: Origin, row: int, text: str) -> str:
        return f"{origin[row]}, column {quoted(self._role.column)}: {quoted(text.strip())}"

    def _settled_mark(
        self, cells: list[str], cell_at: Callable[[int], str], mark_if_unclear: Callable[[str], Mark | None]
    ) -> Mark | None:
        role = self._role
        if mark := shown_mark(cells, role.unit):
            return mark
        for code, cell in enumerate(cells):
            if ("." in cell or "," in cell) and (written := as_written(cell, role.unit)) and written.is_unclear:
                if not (mark := mark_if_unclear(cell)):
                    raise DataError(
                        f"{cell_at(code)} has a separator that could mean decimals or thousands. Give the decimal "
                        "mark, as "
                        '`decimal: "."` or `decimal: ","`, or write the numbers unambiguously, as in 1234 or 1.2340.'
                    )
                is_money = written.unit in tuple(CURRENCIES)
                if mark in cell and (is_money or role.holds == "whole numbers"):  # neither has three decimals
                    self._request.tell(
                        f"{cell_at(code)} is read as {written.values[mark]:g}. If that is a thousands separator, "
                        "write the number without it, or set `decimal` to the other mark."
                    )
                return mark
        return None

    def _refuse_other_scale(self, cells: Cells, values: Array, origin: Origin) -> None:
        """A spreadsheet saves 12% as 0.12, and 45k as 45000, once the cell loses its format."""
        unit, sizes = self._role.unit, np.abs(values)
        rows = np.flatnonzero((sizes > 0) & (sizes < 1) if unit == "%" else sizes >= 1000)
        for row, cell in zip(rows.tolist(), texts(select(cells, rows)), strict=True):
            if unit not in cell and (written := as_written(cell)) and not written.unit:
                doubt = f"{values[row]:g}% or {100 * values[row]:g}%" if unit == "%" else "in that unit or have no unit"
                raise DataError(
                    f"{self._cell(origin, row, cell)}, in a column of numbers in {unit}, may be {doubt}. "
                    f"Write it with {unit}."
                )
