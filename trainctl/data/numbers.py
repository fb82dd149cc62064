"""Numbers as people and spreadsheets write them: 1234.5, 1,234.5, 1 234,5, (12), 12%, $12, 74 km/h, 1:30:00."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

from trainctl.data.settings import Mark

LARGEST = 1e150  # its square still fits a float64
SCALING_UNITS = ("%", "k", "K", "M", "B", "mn", "bn")
CURRENCIES = (*"$€£¥₹", *"USD EUR GBP JPY CNY CHF CAD AUD INR SEK NOK DKK BRL ZAR MXN R$ US$ Rs kr".split())  # noqa: SIM905
_LONGEST_NUMBER = 400
_PARTS = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])? ?(?P<currency>{'|'.join(map(re.escape, CURRENCIES))})? ?(?P<late_sign>-)?"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.])?)(?P<exponent>[eE][-+]?\d+)?"
    r" ?(?P<unit>[^\d\s.,:/+()'_-][^\d()]{0,14}?)?(?P<minus>-)?(?(open)\))"
)
_WITH_MARK = {
    ".": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:[,' ]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d*)?", re.ASCII),
    ",": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:[.' ]\d{3})+)(?:,\d+)?", re.ASCII),
}
_TO_PLAIN = {".": str.maketrans("", "", ",' "), ",": str.maketrans(",", ".", ".' ")}
# Other minus signs and apostrophes, and the invisible marks that come with text copied from a page.
_TYPOGRAPHY = str.maketrans("\u2212\u2019", "-'", "\u200b\u200e\u200f\u202a\u202c")
_BARE = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_DURATION = re.compile(r"(?:(-?\d{1,9}) days?,? \+?)?(\d{1,9}):([0-5]\d)(:[0-5]\d(?:\.\d+)?)?", re.ASCII)
INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
BOUND = re.compile(r"\s*([<>]=?|[≤≥])")  # before a reading beyond an instrument's range
_CLEAR_LEAD = 5  # cells


class NumberStyle(msgspec.Struct, frozen=True, omit_defaults=True):
    """How the training file wrote a column's numbers. It settles what a new file leaves open."""

    unit: str = ""  # beside each number, such as % or $
    decimal: Mark | None = None
    holds: Literal["flags", "whole numbers", "fractions"] | None = None  # if it had no others
    censored: bool = False  # >500 is read as 500
    clock: bool = False  # 14:30 is a time of day


class Numeral(NamedTuple):
    values: dict[str, float]  # for each decimal mark that the digits allow
    unit: str

    @property
    def is_unclear(self) -> bool:
        """As 1.234 and 1,234 are."""
        return len(set(self.values.values())) > 1


def numeral(cell: str, unit: str = "") -> Numeral | None:
    """None for what is no number. A `unit` that is given may stand on either side."""
    cell = cell.strip()
    if unit and (bare := cell.removesuffix(unit).removeprefix(unit)) != cell and (plain := numeral(bare)):
        return None if plain.unit else Numeral(plain.values, unit)
    if len(cell) > _LONGEST_NUMBER:
        return None
    if _BARE.fullmatch(cell) and cell[-4:-3] != ".":  # the usual case, quickly
        return Numeral(dict.fromkeys("." if "." in cell else ".,", float(cell)), "")
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(_TYPOGRAPHY)
    if not (found := _PARTS.fullmatch(cell)):
        return None
    minuses = sum(map(bool, (found["open"], found["sign"] == "-", found["late_sign"], found["minus"])))
    values = {
        mark: float("-" * minuses + found["digits"].translate(_TO_PLAIN[mark]) + (found["exponent"] or ""))
        for mark, pattern in _WITH_MARK.items()
        if minuses < 2 and pattern.fullmatch(found["digits"])
    }
    return Numeral(values, (found["currency"] or "") + (found["unit"] or "")) if values else None


def seconds_in(cell: str, is_clock: bool = False) -> float | None:
    """Reads a duration such as 1:30:00. Only a time of day may lack its seconds: 1:30 could be minutes."""
    if not (found := _DURATION.fullmatch(cell.strip())) or not (found[4] or is_clock):
        return None
    return int(found[1] or 0) * 86_400 + int(found[2]) * 3600 + int(found[3]) * 60 + float((found[4] or ":0")[1:])


def is_unit_of(unit: str, column: str) -> bool:
    """Whether the column's name says so, as in `length_mm` or `Share (%)`."""
    words = re.findall(r"[^\W\d_]+|\S", unicodedata.normalize("NFKC", column).casefold())
    return unit.casefold() in words[1:] or (unit == "%" and not {"%", "pct", "percent"}.isdisjoint(words))


def looks_numeric(cell: str) -> bool:
    return (found := numeral(cell)) is not None and found.unit in ("", "%", *CURRENCIES)


def shown_mark(cells: Iterable[str], unit: str = "") -> Mark | None:
    """The decimal mark that most cells leave no doubt about. 12,5 and 1.234,5 show a comma; 1,234 shows nothing."""
    votes: Counter[str] = Counter()
    for cell in cells:
        if ("." in cell or "," in cell) and (found := numeral(cell, unit)) and len(found.values) == 1:
            (mark,) = found.values
            votes[mark] += 1
            if abs(votes["."] - votes[","]) == _CLEAR_LEAD:
                break
    return None if not votes else "," if votes[","] > votes["."] else "."
