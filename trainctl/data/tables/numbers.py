"""Numbers as people and spreadsheets write them: 1234.5, 1,234.5, 1 234,5, (12), 12%, $12."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.examples import Array
from trainctl.core.wording import quoted
from trainctl.data.layout import Role
from trainctl.data.raw import Origin
from trainctl.data.spelling import tidy
from trainctl.data.tables.cells import CellColumn

Mark = Literal[".", ","]
_LARGEST = 1e150  # its square still fits a float64
_LONGEST_NUMBER = 400
_CURRENCIES = "$€£¥₹"
_PARTS = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])? ?(?P<currency>[{_CURRENCIES}])? ?(?P<late_sign>-)?"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.])?)(?P<exponent>[eE][-+]?\d+)?"
    rf" ?(?P<unit>[%{_CURRENCIES}]|[^\W\d_]{{1,5}})?(?P<minus>-)?(?(open)\))"
)
_WITH_MARK = {
    ".": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:[,' ]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d*)?", re.ASCII),
    ",": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:[.' ]\d{3})+)(?:,\d+)?", re.ASCII),
}
_TO_PLAIN = {".": str.maketrans("", "", ",' "), ",": str.maketrans(",", ".", ".' ")}
# Other minus signs and apostrophes, and the invisible marks that come with text copied from a page.
_TYPOGRAPHY = str.maketrans("\u2212\u2019", "-'", "\u200b\u200e\u200f\u202a\u202c")
_BARE = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_CLEAR_LEAD = 5  # cells
_FIRST_LOOK = 12  # cells that usually show the decimal mark


class _Written(NamedTuple):
    values: dict[str, float]  # for each decimal mark that the digits allow
    unit: str


def _written(cell: str) -> _Written | None:
    cell = cell.strip()
    if len(cell) <= _LONGEST_NUMBER and _BARE.fullmatch(cell) and cell[-4:-3] != ".":  # the usual case, quickly
        return _Written(dict.fromkeys("." if "." in cell else ".,", float(cell)), "")
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(_TYPOGRAPHY)
    found = _PARTS.fullmatch(cell) if len(cell) <= _LONGEST_NUMBER else None
    if found is None:
        return None
    minuses = sum(map(bool, (found["open"], found["sign"] == "-", found["late_sign"], found["minus"])))
    values = {
        mark: float("-" * minuses + found["digits"].translate(_TO_PLAIN[mark]) + (found["exponent"] or ""))
        for mark, pattern in _WITH_MARK.items()
        if minuses < 2 and pattern.fullmatch(found["digits"])
    }
    return _Written(values, (found["currency"] or "") + (found["unit"] or "")) if values else None


def _is_unit_of(unit: str, column: str) -> bool:
    """Whether the column's name says so, as in `length_mm` or `Share (%)`."""
    words = re.findall(r"[^\W\d_]+|\S", unicodedata.normalize("NFKC", column).casefold())
    return unit.casefold() in words[1:] or (unit == "%" and not {"%", "pct", "percent"}.isdisjoint(words))


def looks_numeric(cell: str) -> bool:
    written = _written(cell)
    return written is not None and (not written.unit or written.unit in f"%{_CURRENCIES}")


def is_number(cell: str, unit: str) -> bool:
    """Bare, or with this unit."""
    return (written := _written(cell)) is not None and written.unit in ("", unit)


class Survey(NamedTuple):
    numeric_share: float
    unit: str
    decimal: Mark | None


def survey_cells(column: str, cells: Collection[str]) -> Survey:
    """What some cells, none of them missing, say about their column."""
    units: Counter[str] = Counter()
    counts = Counter(cells)
    for cell, count in counts.items():
        if written := _written(cell):
            units[written.unit] += count
        elif _INFINITY.fullmatch(cell.strip()):
            units[""] += count
    numeric = {
        unit: count
        for unit, count in units.items()
        if not unit
        or unit in f"%{_CURRENCIES}"
        or _is_unit_of(unit, column)
        or (count == len(cells) and len(counts) > 20)
    }
    unit = max((unit for unit in numeric if unit), key=numeric.__getitem__, default="")
    return Survey(sum(numeric.values()) / max(len(cells), 1), unit, shown_mark(counts))


def shown_mark(cells: Iterable[str]) -> Mark | None:
    """The decimal mark that most cells leave no doubt about. 12,5 and 1.234,5 show a comma; 1,234 shows nothing."""
    votes: Counter[str] = Counter()
    for cell in cells:
        if ("." in cell or "," in cell) and (written := _written(cell)) and len(written.values) == 1:
            (mark,) = written.values
            votes[mark] += 1
            if abs(votes["."] - votes[","]) == _CLEAR_LEAD:
                break
    return None if not votes else "," if votes[","] > votes["."] else "."


class Missing:
    """The cells that stand for no value."""

    def __init__(self, values: Collection[str]) -> None:
        self._any_case = {"", *(value.strip().casefold() for value in values)}
        self.spellings = {"", *(spell(value.strip()) for value in values for spell in (str, str.lower, str.upper))}
        self.numbers = [float(value) for value in self.spellings if _BARE.fullmatch(value)]

    def among_numbers(self, cell: str) -> bool:
        """In any letter case; and if -999 is missing, so is -999.0."""
        return (tidy(cell) if self.numbers else cell.strip()).casefold() in self._any_case

    def among_words(self, cell: str) -> bool:
        """Stricter, since Na and Nan are also names."""
        return cell.strip() in self.spellings


class _Cell(NamedTuple):
    text: str
    where: Callable[[], str]


class NumberReader:
    """Reads one column of one file, block by block. The decimal mark is settled by the first cells that have one."""

    def __init__(self, role: Role, missing: Missing, mark: Mark | None, truths: bool = False) -> None:
        self._role, self._missing, self._mark, self._truths = role, missing, mark, truths

    def read(self, column: CellColumn, origin: Origin, mark_if_unclear: Callable[[str], Mark | None]) -> Array:
        """Float64, NaN where missing. `mark_if_unclear` is asked about a cell such as 1,234 if no other one helps."""
        if self._mark is None:
            self._mark = shown_mark(column.select(np.arange(min(len(column), _FIRST_LOOK))).texts())
        values = column.bare_numbers(self._mark)
        if len(rows := np.flatnonzero(np.isnan(values))):
            left = column.select(rows).coded()

            def where(code: int) -> str:
                return f"{origin[int(rows[left.first_example_with(code)])]}, column {quoted(self._role.column)}"

            # In the order of their first cells, so that an error names the first fault.
            codes = left.codes[np.sort(np.unique(left.codes, return_index=True)[1])].tolist()
            cells = [_Cell(left.names[code], functools.partial(where, code)) for code in codes]
            self._mark = self._mark or _settled_mark(cells, mark_if_unclear)
            numbers = np.empty(len(left.names))
            numbers[codes] = list(map(self._one, cells))
            values[rows] = numbers[left.codes]
        if self._missing.numbers:
            values[np.isin(values, self._missing.numbers)] = np.nan
        if self._role.unit == "%":
            self._refuse_fractions(column, values, origin)
        return values

    def _refuse_fractions(self, column: CellColumn, values: Array, origin: Origin) -> None:
        """A spreadsheet saves 12% as 0.12 once the cell loses its format."""
        rows = np.flatnonzero((values != 0) & (np.abs(values) < 1))
        for row, cell in zip(rows.tolist(), column.select(rows).texts(), strict=True):
            if (written := _written(cell)) and not written.unit:
                raise DataError(
                    f"{origin[row]}, column {quoted(self._role.column)}: {quoted(cell.strip())}, in a column of "
                    f"percentages, may be {values[row]:g}% or {100 * values[row]:g}%. Write it with the % sign."
                )

    def _one(self, found: _Cell) -> float:
        cell = found.text
        if self._missing.among_numbers(cell):
            return np.nan
        if self._truths and cell.strip().lower() in _TRUTHS:
            return _TRUTHS[cell.strip().lower()]
        written, mark = _written(cell), self._mark or "."
        if _INFINITY.fullmatch(cell.strip()) or (written and abs(written.values.get(mark, 0)) > _LARGEST):
            problem = "is too large to compute with. Mend it, or add it to `missing_values`"
        elif written is None or (written.unit and not self._allows(written.unit)):
            other_way = (
                "make it the only target, with a cross-entropy loss"
                if self._role.is_label
                else "list the column under `categorical`"
            )
            problem = f"is not a number, in a column of numbers. Mend it, add it to `missing_values`, or {other_way}"
        elif mark not in written.values:
            problem = (
                f"does not fit the decimal mark {mark!r}, which the column is read with. Mend it, or see `decimal`"
            )
        else:
            return written.values[mark]
        raise DataError(f"{found.where()}: {quoted(cell.strip())} {problem}.")

    def _allows(self, unit: str) -> bool:
        role = self._role
        return unit == role.unit or (not role.unit and (unit in _CURRENCIES or _is_unit_of(unit, role.column)))


def _settled_mark(cells: list[_Cell], mark_if_unclear: Callable[[str], Mark | None]) -> Mark | None:
    if mark := shown_mark(cell.text for cell in cells):
        return mark
    for text, where in cells:
        if ("." in text or "," in text) and (written := _written(text)) and len(set(written.values.values())) > 1:
            if mark := mark_if_unclear(text):
                return mark
            raise DataError(
                f"{where()}: the mark in {quoted(text)} may set off decimals or thousands. Give the decimal mark, as "
                '`decimal: "."` or `decimal: ","`, or write the numbers so that it shows, as in 1234 or 1.2340.'
            )
    return None
