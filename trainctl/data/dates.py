"""Dates and times as people write them."""

import contextlib
import datetime as dt
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from trainctl.data.clock import EPOCH

_UNIX_TIME = re.compile(r"(\d{9,10})(?:\.(\d+)|(\d{3}|\d{6}|\d{9}))?", re.ASCII)  # in seconds, down to nanoseconds
_ISO_START = re.compile(r"\d{4}($|-)|\d{8}($|T)", re.ASCII)
_QUARTER = re.compile(r"(?P<a>\d{4})[- ]?Q(?P<q>[1-4])|Q(?P<r>[1-4])[- /]?(?P<b>\d{4})", re.ASCII)
_DAY_AND_CLOCK = re.compile(r"(.*?)(?:(?:T|,? (?:at )?)(\d\d?:\d\d.*|\d\d? ?[ap]m))?", re.IGNORECASE)
_EITHER_ORDER = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(?:\d\d|\d{4})(?![\d/.-])", re.ASCII)
_WEEKDAY_OR_ORDINAL = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d)(st|nd|rd|th)\b")
_NUMERIC_DAY = re.compile(r"\d+([-/.]) ?\d+\1 ?\d+|\d{4}[-/]\d\d?|\d\d?[-/]\d{4}")
_CLEAR_DAYS = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_MONTHS = ("%Y %m", "%m %Y", "%b %Y", "%Y %b")
_CLOCKS = [
    clock + zone
    for clock in ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p", "%I:%M:%S.%f%p", "%I%p")
    for zone in ("", "%z")
]


class DayOrder(NamedTuple):
    """What a column's dates such as 3/1/2024 show: each field is the first cell of its kind, or ""."""

    day_first: str = ""  # 13/1/2024
    month_first: str = ""  # 1/13/2024
    unclear: str = ""  # 3/1/2024
    dotted: bool | None = None  # None until such a date is seen

    def seeing(self, cells: Iterable[str]) -> "DayOrder":
        day_first, month_first, unclear, dotted = self
        for cell in map(str.strip, cells):
            if found := _EITHER_ORDER.search(cell) if cell[:1].isalpha() else _EITHER_ORDER.match(cell):
                first, second, dotted = int(found[1]), int(found[3]), found[2] == "."
                if 31 >= first > 12 >= second:
                    day_first = day_first or cell
                elif 31 >= second > 12 >= first:
                    month_first = month_first or cell
                elif first != second:
                    unclear = unclear or cell
        return DayOrder(day_first, month_first, unclear, dotted)

    @property
    def shown(self) -> bool | None:
        """Whether the day is first, if a cell proves either."""
        return True if self.day_first else False if self.month_first else None


def parse(cell: str, day_first: bool) -> dt.datetime | None:
    """With its offset from UTC, if it has one. None if it is no date."""
    cell = " ".join(cell.split())
    if found := _UNIX_TIME.fullmatch(cell):
        return dt.datetime.fromtimestamp(float(f"{found[1]}.{found[2] or found[3] or 0}"), dt.UTC)
    if found := _QUARTER.fullmatch(cell):
        cell = f"{found['a'] or found['b']}-{3 * int(found['q'] or found['r']) - 2:02}-01"
    if _ISO_START.match(cell):
        with contextlib.suppress(ValueError):
            return dt.datetime.fromisoformat(f"{cell}-01-01" if len(cell) == 4 else cell)
    parts = _DAY_AND_CLOCK.fullmatch(cell)
    assert parts is not None
    day, clock = _day(parts[1], day_first), _clock(parts[2] or "0:00")
    return None if day is None or clock is None else dt.datetime.combine(day, clock)


@functools.lru_cache(2**14)
def _day(text: str, day_first: bool) -> dt.date | None:
    text = _WEEKDAY_OR_ORDINAL.sub("", text.lower())
    if not re.search("[a-z]", text) and not _NUMERIC_DAY.fullmatch(text):
        return None
    text = re.sub(r"\b(sept|january|february|march|april|june|july|august|\w+ber)\b", lambda name: name[0][:3], text)
    words = " ".join(re.findall(r"[^\W\d]+|\d+|[^\w\s,./-]", text))
    order = "%d %m" if day_first else "%m %d"
    found = _first_match(words, (f"{order} %Y", f"{order} %y", *_CLEAR_DAYS, *_MONTHS))
    return found.date() if found else None


@functools.lru_cache(2**17)
def _clock(text: str) -> dt.time | None:
    text = re.sub(r"(UTC|GMT)$", "Z", text.upper().replace(" ", "").replace(".M.", "M"))
    text = re.sub(r"UTC|GMT", "", text)
    with contextlib.suppress(ValueError):
        return dt.time.fromisoformat(text)
    found = _first_match(text, _CLOCKS)
    return found.timetz() if found else None


def _first_match(text: str, formats: Iterable[str]) -> dt.datetime | None:
    for format in formats:
        with contextlib.suppress(ValueError):
            return dt.datetime.strptime(text, format)
    return None


def utc_offset(date: dt.datetime) -> int | None:
    offset = date.utcoffset()
    return None if offset is None else int(offset.total_seconds())


def moment_of(date: dt.datetime, clock: int | None) -> float:
    """A date with an offset is moved to the `clock`, itself an offset in seconds. Any other stands as it is."""
    if clock is None or date.tzinfo is None:
        return (date.replace(tzinfo=None) - EPOCH).total_seconds()
    return date.timestamp() + clock
