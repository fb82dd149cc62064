"""Numbers as people and spreadsheets write them: 1234.5, 1,234.5, 1 234,5, (12), 12%, $12."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from trainctl.data.layout import Role
from trainctl.data.spelling import tidy

Mark = Literal[".", ","]
LARGEST = 1e150  # its square still fits a float64
_LONGEST_NUMBER = 400
CURRENCIES = "$€£¥₹"
_PARTS = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])? ?(?P<currency>[{CURRENCIES}])? ?(?P<late_sign>-)?"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.])?)(?P<exponent>[eE][-+]?\d+)?"
    rf" ?(?P<unit>[%{CURRENCIES}]|[^\W\d_]{{1,5}})?(?P<minus>-)?(?(open)\))"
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
TRUTHS = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(("false", "f", "no", "n"), 0.0)
_CLEAR_LEAD = 5  # cells


class Written(NamedTuple):
    values: dict[str, float]  # for each decimal mark that the digits allow
    unit: str

    @property
    def is_unclear(self) -> bool:
        """As 1.234 and 1,234 are."""
        return len(set(self.values.values())) > 1


def as_written(cell: str, unit: str = "") -> Written | None:
    """None for what is no number. Only a short unit is recognised, unless it is given."""
    cell = cell.strip()
    if unit and (bare := cell.removesuffix(unit).removeprefix(unit)) != cell and (plain := as_written(bare)):
        return None if plain.unit else Written(plain.values, unit)
    if len(cell) <= _LONGEST_NUMBER and _BARE.fullmatch(cell) and cell[-4:-3] != ".":  # the usual case, quickly
        return Written(dict.fromkeys("." if "." in cell else ".,", float(cell)), "")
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
    return Written(values, (found["currency"] or "") + (found["unit"] or "")) if values else None


def _is_unit_of(unit: str, column: str) -> bool:
    """Whether the column's name says so, as in `length_mm` or `Share (%)`."""
    words = re.findall(r"[^\W\d_]+|\S", unicodedata.normalize("NFKC", column).casefold())
    return unit.casefold() in words[1:] or (unit == "%" and not {"%", "pct", "percent"}.isdisjoint(words))


def looks_numeric(cell: str) -> bool:
    return (written := as_written(cell)) is not None and written.unit in ("", "%", *CURRENCIES)


def surveyed(role: Role, cells: Sequence[str]) -> tuple[Role, float]:
    """What some cells, none of them missing, say about their column, and the share of them that are numbers."""
    counts, units, sizes = Counter(cells), Counter[str](), list[float]()
    for cell, count in counts.items():
        if written := as_written(cell, role.unit):
            units[written.unit] += count
            sizes += map(abs, written.values.values())
        elif _INFINITY.fullmatch(cell.strip()):
            units[""] += count
    numeric = {
        unit: count
        for unit, count in units.items()
        if unit in ("", "%", *CURRENCIES, role.unit)
        or _is_unit_of(unit, role.column)
        or (count == len(cells) and len(counts) > 20)
    }
    unit = role.unit or max(filter(None, numeric), key=numeric.__getitem__, default="")
    found = Role(role.column, role.kind, role.input, unit, shown_mark(counts, unit))
    if all(map(float.is_integer, sizes)) or max(sizes) <= 1:
        found = replace(found, holds="whole numbers" if all(map(float.is_integer, sizes)) else "fractions")
    return found, sum(numeric.values()) / max(len(cells), 1)


def shown_mark(cells: Iterable[str], unit: str = "") -> Mark | None:
    """The decimal mark that most cells leave no doubt about. 12,5 and 1.234,5 show a comma; 1,234 shows nothing."""
    votes: Counter[str] = Counter()
    for cell in cells:
        if ("." in cell or "," in cell) and (written := as_written(cell, unit)) and len(written.values) == 1:
            (mark,) = written.values
            votes[mark] += 1
            if abs(votes["."] - votes[","]) == _CLEAR_LEAD:
                break
    return None if not votes else "," if votes[","] > votes["."] else "."


def number_in(cell: str, role: Role, mark: Mark, truths: bool = False) -> float:
    """A cell's value in this column. Raises a ValueError that says what is wrong with it."""
    if truths and cell.strip().lower() in TRUTHS:
        return TRUTHS[cell.strip().lower()]
    if role.unit and cell.strip() == role.unit:
        return float("nan")
    written = as_written(cell, role.unit)
    if _INFINITY.fullmatch(cell.strip()) or (written and abs(written.values.get(mark, 0)) > LARGEST):
        raise ValueError("is too large to compute with. Fix it, or add it to `missing_values`")
    if written is None:
        raise ValueError("is not a number, in a column of numbers. Fix it, or add it to `missing_values`")
    if written.unit == "%" != role.unit and role.holds == "fractions":
        raise ValueError("is a percentage, in a column of fractions such as 0.12. Write it as a fraction too")
    implied = not role.unit and (written.unit in CURRENCIES or _is_unit_of(written.unit, role.column))
    if written.unit not in ("", role.unit) and not implied:
        have = f"are in {role.unit!r}" if role.unit else "have no unit"
        raise ValueError(f"has the unit {written.unit!r}, but the column's other numbers {have}. Write it like them")
    if mark not in written.values:
        raise ValueError(
            f"does not fit the decimal mark {mark!r} that the column is read with. Fix it, or set `decimal`"
        )
    return written.values[mark]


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
