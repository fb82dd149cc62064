"""Dates and times as people write them. A timestamp is a float: the seconds since 1970, on the clock of the data."""

import contextlib
import datetime as dt
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from trainctl.data.settings import Year

DAY = 86_400
EPOCH = dt.datetime(1970, 1, 1)
USUAL_FIRST_YEAR = 1950
_ISO_START = re.compile(r"\d{4}($|-)|\d{8}($|T)", re.ASCII)
_COMPACT = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(\d\d){1,3}", re.ASCII)
_QUARTER = re.compile(r"(?P<a>\d{4})[- ]?Q(?P<q>[1-4])|Q(?P<r>[1-4])[- /]?(?P<b>\d{4})", re.ASCII)
_DAY_AND_CLOCK = re.compile(r"(.*?)(?:(?:T|,? (?:at )?)(\d\d?:\d\d.*|\d\d? ?[ap]m))?", re.IGNORECASE)
_EITHER_ORDER = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(?:\d\d|\d{4})(?![\d/.-])", re.ASCII)
_MONTH_AND_NUMBER = re.compile(r"([A-Za-z]{3})[a-z]*[- ](\d\d)", re.ASCII)
_WEEKDAY_OR_ORDINAL = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d)(st|nd|rd|th)\b")
_NUMERIC_DAY = re.compile(r"\d+([-/.]) ?\d+\1 ?\d+|\d{4}[-/]\d\d?|\d\d?[-/]\d{4}")
_CLEAR_DAYS = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_MONTHS = ("%Y %m", "%m %Y", "%b %Y", "%Y %b", "%b %y")
_CLOCKS = [
    clock + zone
    for clock in ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p", "%I:%M:%S.%f%p", "%I%p")
    for zone in ("", "%z")
]


class DateStyle(msgspec.Struct, frozen=True, omit_defaults=True):
    """How the training file wrote a column's dates. It settles what a new file leaves open."""

    day_first: bool | None = None  # of dates such as 3/1/2024
    dotted: bool = False  # those were written like 3.1.2024
    first_year: Year | None = None  # of the hundred that two digits stand for
    clock: int | None = None  # the offset from UTC, in seconds, that times with an offset are moved to
    several_offsets: bool = False


class DayOrder(NamedTuple):
    """What a column's dates such as 3/1/2024 show: each field is the first cell of its kind, or ""."""

    day_first: str = ""  # 13/1/2024
    month_first: str = ""  # 1/13/2024
    unclear: str = ""  # 3/1/2024
    dotted: bool = False

    @classmethod
    def of(cls, cells: Iterable[str]) -> "DayOrder":
        day_first, month_first, unclear, dotted = cls()
        for cell in map(str.strip, cells):
            if found := _EITHER_ORDER.search(cell) if cell[:1].isalpha() else _EITHER_ORDER.match(cell):
                first, second, dotted = int(found[1]), int(found[3]), found[2] == "."
                if 31 >= first > 12 >= second:
                    day_first = day_first or cell
                elif 31 >= second > 12 >= first:
                    month_first = month_first or cell
                elif first != second:
                    unclear = unclear or cell
        return cls(day_first, month_first, unclear, dotted)

    @property
    def shown(self) -> bool | None:
        """Whether the day is first, if a cell proves either."""
        return True if self.day_first else False if self.month_first else None


def day_part(cell: str) -> str:
    return _split(cell)[0]


def _split(cell: str) -> tuple[str, str]:
    parts = _DAY_AND_CLOCK.fullmatch(" ".join(cell.split()))
    assert parts is not None
    return parts[1], parts[2] or "0:00"


def parse(cell: str, day_first: bool, first_year: int = USUAL_FIRST_YEAR) -> dt.datetime | None:
    """With its offset from UTC, if it has one. None if it is no date."""
    cell = cell.strip()
    if len(cell) > 60:
        return None
    if found := _QUARTER.fullmatch(cell):
        cell = f"{found['a'] or found['b']}-{3 * int(found['q'] or found['r']) - 2:02}-01"
    if _ISO_START.match(cell):
        with contextlib.suppress(ValueError):
            return dt.datetime.fromisoformat(f"{cell}-01-01" if len(cell) == 4 else cell)
    day_text, clock_text = _split(cell)
    day, clock = _day(day_text, day_first, first_year), _clock(clock_text)
    return None if day is None or clock is None else dt.datetime.combine(day, clock)


@functools.lru_cache(2**16)
def _day(text: str, day_first: bool, first_year: int) -> dt.date | None:
    text = _WEEKDAY_OR_ORDINAL.sub("", text.lower())
    if not re.search(r"\d", text) or not (re.search("[a-z]", text) or _NUMERIC_DAY.fullmatch(text)):
        return None
    text = re.sub(r"\b(sept|january|february|march|april|june|july|august|\w+ber)\b", lambda name: name[0][:3], text)
    words = " ".join(re.findall(r"[^\W\d]+|\d+|[^\w\s,./-]", text))
    order = "%d %m" if day_first else "%m %d"
    for format in (f"{order} %Y", f"{order} %y", *_CLEAR_DAYS, *_MONTHS):
        with contextlib.suppress(ValueError):
            day = dt.datetime.strptime(words, format).date()
            return day.replace(year=first_year + (day.year - first_year) % 100) if "%y" in format else day
    return None


@functools.lru_cache(2**17)
def _clock(text: str) -> dt.time | None:
    text = re.sub(r"(UTC|GMT)$", "Z", text.upper().replace(" ", "").replace(".M.", "M"))
    text = re.sub(r"UTC|GMT", "", text)
    with contextlib.suppress(ValueError):
        return dt.time.fromisoformat(text)
    for format in _CLOCKS:
        with contextlib.suppress(ValueError):
            return dt.datetime.strptime(text, format).timetz()
    return None


def compact(digits: str) -> dt.datetime | None:
    """Reads 2024013114, 202401311430 or 20240131143000."""
    if _COMPACT.fullmatch(digits):
        with contextlib.suppress(ValueError):
            return dt.datetime.fromisoformat(f"{digits[:8]}T{digits[8:]}")
    return None


def first_year_of(days: Iterable[str]) -> int | None:
    """That puts two-digit years closest together, none after 2049. 0 without any; None if they fill the century."""
    short = (day for day in days if not re.search(r"\d{4}", day))
    years = sorted({date.year % 100 for day in short if (date := parse(day, True) or parse(day, False))})
    if not years:
        return 0
    gap, last = max((after - year, year) for year, after in itertools.pairwise([*years, years[0] + 100]))
    return None if gap < 5 else (2000 if last < 50 else 1900) + last + gap // 2 - 99


def lack_years(days: Sequence[str]) -> bool:
    """Whether cells such as Jan-05 go Jan-06, Jan-07, as days do. Excel's months go Jan-05, Feb-05."""
    found = [parts.groups() for parts in map(_MONTH_AND_NUMBER.fullmatch, days) if parts]
    next_days = sum(a[0] == b[0] and abs(int(a[1]) - int(b[1])) in (1, 7) for a, b in itertools.pairwise(found))
    return 2 * next_days > len(found) and all(1 <= int(number) <= 31 for _, number in found)


def iso_date(name: str) -> str | None:
    """One spelling for a category that is a date. None unless it is one beyond doubt."""
    if not re.search(r"\d{4}", name) or re.fullmatch(r"[\d.]{,7}|\d+", name):
        return None
    order = DayOrder.of([name])
    date = None if order.unclear and not order.dotted else parse(name, not order.month_first)
    return written((date - EPOCH).total_seconds()) if date and not date.tzinfo else None


def written(timestamp: float) -> str:
    """As ISO 8601 has it, without a time of midnight."""
    date = EPOCH + dt.timedelta(seconds=min(max(timestamp, -719_162 * DAY), 2_932_896 * DAY))  # years 1 to 9999
    return str(date).removesuffix(" 00:00:00")
