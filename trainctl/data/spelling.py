"""When two ways of writing a name or a category mean the same."""

import datetime
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

NESTED = "\0"  # starts a cell that holds a list or an object, and stands between its items
NESTED_ADVICE = (
    "a list or an object, not a number or text. Give each value a column of its own, or list this one under `ignore`"
)
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:\.0+|,00?)", re.ASCII)
_SCIENTIFIC = re.compile(r"-?\d(?:\.\d+)?[eE]\+0\d", re.ASCII)
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+", re.ASCII)
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_TEXT_HEADINGS = {"text", "sentence", "review", "message", "question", "word", "words", "token", "tokens", "form"}
_LABEL_HEADINGS = {"label", "labels", "class", "category", "target", "sentiment", "tag", "tags", "upos", "ner"}
_SHORTEST_LOOSE_MATCH = 3  # "a" and "A", or "Co" and "CO", may well differ
_RARER = 4  # times
TRUTHS = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(("false", "f", "no", "n"), 0.0)


def cell_text(value: Any) -> str:
    """As the value's CSV would have it. It names a category, and is never parsed again."""
    if type(value) is str:
        return value
    if type(value) is not float and isinstance(value, list | tuple | set | Mapping | np.ndarray):
        return NESTED + NESTED.join(map(cell_text, value))
    if isinstance(value, (float, np.floating)) and value.is_integer() and abs(float(value)) < 1e16:
        return str(int(value))
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    if isinstance(value, datetime.datetime):
        text = text.removesuffix(" 00:00:00")
    return "" if text in ("None", "nan", "NaN", "NaT", "<NA>") and not isinstance(value, str) else text


class Missing:
    """The cells that stand for no value."""

    def __init__(self, values: Collection[str]) -> None:
        self._any_case = {"", *(value.strip().casefold() for value in values)}
        self.spellings = {"", *(spell(value.strip()) for value in values for spell in (str, str.lower, str.upper))}
        self.numbers = [float(value) for value in self.spellings if _NUMBER.fullmatch(value)]

    def among_numbers(self, cell: str) -> bool:
        """In any letter case; and if -999 is missing, so is -999.0."""
        return (tidy(cell) if self.numbers else cell.strip()).casefold() in self._any_case

    def among_words(self, cell: str) -> bool:
        """Stricter, since Na and Nan are also names."""
        return cell.strip() in self.spellings


def composed(text: str) -> str:
    """One spelling for an accented letter, however the system stored it."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def by_value(name: str) -> str:
    """The same for 007 and 7, for 1.50 and 1.5, and for True and 1, as spreadsheets and databases change them."""
    if name.lower() in ("true", "false", "yes", "no"):
        return str(int(TRUTHS[name.lower()]))
    if name.isascii() and name.isdecimal():
        return name.lstrip("0") or "0"
    return (
        name.rstrip("0").rstrip(".") or "0"
        if "." in name and _NUMBER.fullmatch(name) and "e" not in name.lower()
        else name
    )


def unique_places(keys: Iterable[str]) -> dict[str, int]:
    """Where each key is that occurs once. If both 07 and 007 are known, 7 is neither."""
    places: dict[str, int] = {}
    for place, key in enumerate(keys):
        places[key] = -1 if key in places else place
    return {key: place for key, place in places.items() if place >= 0}


def tidy(value: str, keeps_digits: bool = False) -> str:
    """A label or category without what spreadsheets and systems add: 12.0 is 12, and a no-break space is a space."""
    value = value.strip()
    if not value.isascii():
        value = composed(value).replace("\u00a0", " ")
    if keeps_digits:
        return value
    if whole := value.endswith("0") and _WHOLE_NUMBER.fullmatch(value):
        return whole[1]
    if "+" in value and _SCIENTIFIC.fullmatch(value) and float(value).is_integer():  # as numpy.savetxt writes
        return str(int(float(value)))
    return value


def loose(value: str) -> str:
    """The same for spellings that differ only in letter case, width, spacing, decimal mark or a final full stop."""
    if _DECIMAL_COMMA.fullmatch(value):
        return value.replace(",", ".")
    if not value.isascii():
        value = unicodedata.normalize("NFKC", value).replace("\u2019", "'").replace("\u2013", "-")
    key = " ".join(value.casefold().removesuffix(".").split())
    return key if len(key) >= _SHORTEST_LOOSE_MATCH or key == "no" else value


def respellings(names: Sequence[str], counts: Iterable[int]) -> tuple[dict[str, str], dict[str, str]]:
    """Other spellings of a value, with its commonest one: those that are slips, and those too common to tell."""
    groups, slips, unclear = defaultdict(list), dict[str, str](), dict[str, str]()
    for name, count in zip(names, counts, strict=True):
        if count:
            groups[loose(name)].append((-count, name))
    for (most, usual), *others in map(sorted, groups.values()):
        for count, name in others:
            differs_in_case = name != usual and name.casefold() == usual.casefold() and name.lower() not in TRUTHS
            is_common = -count > max(-most / _RARER, 1)
            (unclear if differs_in_case and is_common else slips)[name] = usual
    return slips, unclear


def column_keys(name: str) -> tuple[str, str]:
    """A column's name without its case, and then also without what stands between its words."""
    key = unicodedata.normalize("NFKC", name).strip().casefold()
    return key, "".join(key.replace("_", "").replace("-", "").split()) or key


class ColumnFinder:
    """The exact name wins over one in another case, and that over one with other marks between its words."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._only = names, unique_places(names)

    @functools.cached_property
    def _places(self) -> dict[tuple[int, str], list[int]]:
        places = defaultdict(list)
        for place, name in enumerate(self._names):
            for key in enumerate((name, *column_keys(name))):
                places[key].append(place)
        return places

    def places(self, name: str) -> list[int]:
        """The places of the columns that fit best; empty if none does."""
        if name in self._only:
            return [self._only[name]]
        found = (self._places[key] for key in enumerate((name, *column_keys(name))) if key in self._places)
        return next(found, [])


def are_headings(text: str, label: str) -> bool:
    """Whether these are what people write above a column of text and a column of labels."""
    return text.strip().casefold() in _TEXT_HEADINGS and label.strip().casefold() in _LABEL_HEADINGS


def sorted_names(names: Iterable[str]) -> list[str]:
    """Numerically if all are numbers."""
    ordered = sorted(names)
    if all(_NUMBER.fullmatch(name) for name in ordered):
        ordered.sort(key=float)
    return ordered
