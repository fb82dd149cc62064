"""Reads a column of numbers. Typed cells keep their value, Arrow converts plain text, and Python any other."""

import contextlib
import datetime as dt
import decimal
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.data.batch import Origin
from trainctl.data.cells import (
    Cells,
    Parsed,
    as_written,
    distinct,
    from_arrow,
    is_category,
    is_number,
    is_text,
    nulled,
    only,
    python_values,
    select,
    to_floats,
)
from trainctl.data.numbers import (
    BOUND,
    CURRENCIES,
    INFINITY,
    LARGEST,
    SCALING_UNITS,
    NumberStyle,
    Numeral,
    is_unit_of,
    numeral,
    seconds_in,
    shown_mark,
)
from trainctl.data.settings import Mark
from trainctl.data.sources.base import Source
from trainctl.data.spelling import NESTED, NESTED_ADVICE, TRUTHS, cell_text

QUANTITIES = (int, float, decimal.Decimal, np.number, dt.timedelta, dt.time)
_FIRST_LOOK = 8  # cells that usually show the decimal mark
_LARGEST_SHARE = 2  # a column with no larger number holds fractions, and not percentages
_AMONG_FRACTIONS = "is a percentage, in a column of fractions such as 0.12. Write it as a fraction too"
_UNCLEAR = (
    'has a separator that could mean decimals or thousands. Give the decimal mark, as `decimal: "."` or '
    '`decimal: ","`, or write the numbers unambiguously, as in 1234 or 1.2340'
)
_TOO_LARGE = "is too large to compute with. Fix it, or add it to `missing_values`"


def plain_numbers(cells: Cells, mark: Mark | None, gaps: Collection[str] = ()) -> Array:
    """Float64 for typed numbers and for text such as -12.5 or 1.25e+01, and NaN for all others. It may be read-only.

    With no `mark`, text counts only if it has none. It is quickest where all the others are among `gaps`.
    """
    if isinstance(cells, list) or not (is_text(cells) or is_number(cells)):
        return np.full(len(cells), np.nan)
    values = to_floats(_cast(cells, mark, gaps) if is_text(cells) else cells)
    is_usable = not len(values) or -LARGEST <= values.min() <= values.max() <= LARGEST
    return values if is_usable else np.where(np.abs(values) <= LARGEST, values, np.nan)


def _cast(cells: Cells, mark: Mark | None, gaps: Collection[str]) -> Cells:
    pointed = pc.replace_substring(cells, ",", ".") if mark == "," else cells
    if mark == "." or b"." not in cells.buffers()[2].to_pybytes():
        with contextlib.suppress(pa.ArrowInvalid):
            return pointed.cast(pa.float64())
        with contextlib.suppress(pa.ArrowInvalid):
            return nulled(pointed, gaps).cast(pa.float64())
    digits = rf"(\d+([{mark}]\d*)?|[{mark}]\d+)" if mark else r"\d+"
    is_plain = pc.match_substring_regex(cells, rf"^ *[-+]?{digits}([eE][-+]?\d+)? *$")
    return pc.ascii_trim_whitespace(only(pointed, is_plain)).cast(pa.float64())


def number_in(cell: Any, column: str, style: NumberStyle, mark: Mark) -> float:
    """A cell's value in this column. Raises a ValueError that says what is wrong with it."""
    if isinstance(cell, int | float | decimal.Decimal | np.number | np.bool_) and not isinstance(cell, np.timedelta64):
        if cell == cell and abs(cell if isinstance(cell, int) else float(cell)) > LARGEST:
            raise ValueError(_TOO_LARGE)
        return float(cell)
    if isinstance(cell, dt.time):
        return cell.hour * 3600 + cell.minute * 60 + cell.second + cell.microsecond / 1e6
    if isinstance(cell, dt.timedelta | np.timedelta64):
        return float(cell / (dt.timedelta(seconds=1) if isinstance(cell, dt.timedelta) else np.timedelta64(1, "s")))
    if not isinstance(cell, str):
        raise ValueError(
            f"is {NESTED_ADVICE}" if cell_text(cell).startswith(NESTED) else "is not a number, in a column of numbers"
        )
    text = cell.strip()
    if style.holds == "flags" and text.lower() in TRUTHS:
        return TRUTHS[text.lower()]
    if style.unit and text == style.unit:
        return math.nan
    if (bound := BOUND.match(text)) and numeral(text[bound.end() :], style.unit):
        if not style.censored:
            raise ValueError("gives only a bound. To read it as that number, list the column under `censored`")
        text = text[bound.end() :]
    if (seconds := seconds_in(text, style.clock)) is not None:
        return seconds
    found = numeral(text, style.unit)
    if INFINITY.fullmatch(text) or (found and abs(found.values.get(mark, 0)) > LARGEST):
        raise ValueError(_TOO_LARGE)
    if found is None:
        raise ValueError("is not a number, in a column of numbers. Fix it, or add it to `missing_values`")
    if found.unit == "%" != style.unit and style.holds in ("fractions", "flags"):
        raise ValueError(_AMONG_FRACTIONS)
    implied = not style.unit and (found.unit in CURRENCIES or is_unit_of(found.unit, column))
    if found.unit not in ("", style.unit) and not implied:
        have = f"are in {style.unit!r}" if style.unit else "have no unit"
        raise ValueError(f"has the unit {found.unit!r}, but the column's other numbers {have}. Write it like them")
    if mark not in found.values:
        raise ValueError(
            f"does not fit the decimal mark {mark!r} that the column is read with. Fix it, or set `decimal`"
        )
    return found.values[mark]


class NumberReader:
    """For one column of one file. The first text that needs a decimal mark settles it for all."""

    def __init__(self, column: str, style: NumberStyle, source: Source, trained: tuple[float, float] | None) -> None:
        """`trained` are the extremes of the training values."""
        self._column, self._style, self._source = column, style, source
        self._largest = trained and max(map(abs, trained))  # until it is fitted, of the plain numbers so far
        self._is_fitted, self._currency = trained is not None, ""
        self._may_hold_shares = not self._is_fitted and "%" not in style.unit and is_unit_of("%", column)
        self.mark: Mark | None = source.request.binding("decimal")

    def read(self, cells: Cells, origin: Origin) -> Array:
        """Float64, NaN where missing."""
        style, missing = self._style, self._source.missing
        if isinstance(cells, Parsed) and (not self.mark or cells.mark in (None, self.mark)):
            self.mark, values = self.mark or cells.mark, cells.numbers
        else:
            cells = from_arrow(cells.dictionary_decode()) if is_category(cells) else as_written(cells)
            if self.mark is None and is_text(cells):
                self.mark = shown_mark(cells[:_FIRST_LOOK].tolist(), style.unit)
            values = plain_numbers(cells, self.mark, missing.spellings)
        if self._may_hold_shares:
            self._largest = float(np.nanmax(np.abs(values), initial=self._largest or 0))
        if not isinstance(cells, Parsed) and len(rows := np.flatnonzero(np.isnan(values))):
            values = values.copy()
            values[rows] = self._others(
                select(cells, rows), lambda row, text: origin.cell(rows[row], self._column, text), values
            )
        if missing.numbers:
            values = np.where(np.isin(values, missing.numbers), np.nan, values)
        if style.unit in SCALING_UNITS:
            self._refuse_other_scale(cells, values, origin)
        return values

    def _others(self, cells: Cells, cell_at: Callable[[int, str], str], plain: Array) -> Array:
        others, codes = distinct(cells)
        words, unit = [cell for cell in others if isinstance(cell, str)], self._style.unit
        self.mark = self.mark or shown_mark(words, unit)
        numbers = np.full(len(others), np.nan)
        for code, cell in enumerate(others):
            try:
                if self._source.missing.among_numbers(cell_text(cell)):
                    continue
                found = None if self.mark or not isinstance(cell, str) else numeral(BOUND.sub("", cell), unit)
                if found and found.is_unclear:
                    self.mark = self._unclear_mark(cell, found, plain)
                numbers[code] = number_in(cell, self._column, self._style, self.mark or ".")
                if isinstance(cell, str) and not unit and (found := numeral(cell)) and found.unit:
                    self._check_unit(found.unit)
            except ValueError as problem:
                where = cell_at(int(np.argmax(codes == code)), cell_text(cell).replace(NESTED, " "))
                raise DataError(f"{where} {problem}.") from None
        return numbers[codes]

    def _check_unit(self, unit: str) -> None:
        """In a column whose other numbers have none."""
        if unit == "%" and self._largest and self._largest <= _LARGEST_SHARE:
            raise ValueError(_AMONG_FRACTIONS)
        if unit in CURRENCIES:
            if self._currency not in ("", unit):
                raise ValueError(f"has the unit {unit!r}, but others have {self._currency!r}. Convert them to one")
            self._currency = unit

    def _unclear_mark(self, cell: str, found: Numeral, plain: Array) -> Mark:
        """For a cell such as 1,234: the rest of the column decides, then the file's other columns, then training."""
        source, style, reading = self._source, self._style, self._source.request.reading
        shown = source.shown_marks = _shown_marks(source) if source.shown_marks is None else source.shown_marks
        if mark := shown.get(self._column, next(iter(shown.values())) if len(set(shown.values())) == 1 else None):
            return mark
        if source.delimiter == reading.usual_delimiter or source.delimiter not in (",", ";"):
            mark = style.decimal or reading.decimal
        # Three decimals are odd for money, for counts, and beside whole numbers that could lack a thousand.
        has_hundreds = bool(((np.abs(plain) >= 100) & (np.abs(plain) < 1000)).any())
        is_odd = found.unit in CURRENCIES or style.holds == "whole numbers" or (has_hundreds and not mark)
        sizes = sorted(map(abs, found.values.values()))
        if mark and mark not in cell and self._is_fitted and sizes[1] > 10 * (self._largest or 0) >= 5 * sizes[0]:
            raise ValueError(_UNCLEAR)  # only as decimals would it be like the training values
        if mark and (mark not in cell or not is_odd or not source.request.new_file):
            return mark
        if "." in cell and not source.request.follows("doubts"):
            return "."
        if not mark and "." in cell and not is_odd and (source.delimiter == "," or source.usually_has_points):
            return "."
        raise ValueError(_UNCLEAR)

    def _refuse_other_scale(self, cells: Cells, values: Array, origin: Origin) -> None:
        """A spreadsheet saves 12% as 0.12, and 45k as 45000, once the cell loses its format."""
        unit, sizes = self._style.unit, np.abs(values)
        could_be_shares = np.nanmax(sizes, initial=0) * 50 < (self._largest or 0)  # all of them, by training's range
        rows = np.flatnonzero((sizes > 0) & ((sizes < 1) | could_be_shares) if unit == "%" else sizes >= 1000)
        for row, cell in zip(rows.tolist(), map(cell_text, python_values(select(cells, rows))), strict=True):
            if unit not in cell:
                doubt = f"{values[row]:g}% or {100 * values[row]:g}%" if unit == "%" else "in that unit or have no unit"
                raise DataError(
                    f"{origin.cell(row, self._column, cell)}, in a column of numbers in {unit}, may be {doubt}. "
                    f"Write it with {unit}."
                )


def _shown_marks(source: Source) -> dict[str, Mark]:
    """By column of numbers, from the whole file."""
    shown: dict[str, Mark] = {}
    for batch in source.batches(source.number_columns):
        for name in itertools.filterfalse(shown.__contains__, source.number_columns):
            cells = as_written(batch.columns[name])
            if is_text(cells):  # most cells that show nothing are told apart quickly
                shows_nothing = pc.match_substring_regex(cells, r"^-?(\d*|[1-9]\d?\d?[.,]\d\d\d)$")
                cells = cells.filter(pc.invert(shows_nothing)).tolist()
            if isinstance(cells, list) and (mark := shown_mark(cell for cell in cells if isinstance(cell, str))):
                shown[name] = mark
    return shown
