"""When two ways of writing a name, a category or a date mean the same."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

NESTED = "\0"  # starts a cell that holds a list or an object, and stands between its items
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:\.0+|,00?)", re.ASCII)
_SCIENTIFIC = re.compile(r"-?\d(?:\.\d+)?[eE]\+0\d", re.ASCII)
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+", re.ASCII)
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_PLAIN_DATES = (
    re.compile(r"(?P<y>\d{4})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)(?:[T ]00:00(?::00)?)?", re.ASCII),
    re.compile(r"(?P<d>\d\d?)\.(?P<m>\d\d?)\.(?P<y>\d{4})", re.ASCII),
    re.compile(r"(?P<d>\d\d?)[- ](?P<m>[A-Za-z]{3})[a-z]*[- ](?P<y>\d{4})", re.ASCII),
    re.compile(r"(?P<m>[A-Za-z]{3})[a-z]* (?P<d>\d\d?), (?P<y>\d{4})", re.ASCII),
)
_TEXT_HEADINGS = {"text", "sentence", "review", "message", "question", "word", "words", "token", "tokens", "form"}
_LABEL_HEADINGS = {"label", "labels", "class", "category", "target", "sentiment", "tag", "tags", "upos", "ner"}
_SHORTEST_LOOSE_MATCH = 3  # "a" and "A", or "Co" and "CO", may well differ


def composed(text: str) -> str:
    """One spelling for an accented letter, however the system stored it."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def unpadded(code: str) -> str:
    """A number without leading zeros, as a spreadsheet leaves an id such as 007."""
    return (code.lstrip("0") or "0") if code.isascii() and code.isdecimal() else code


def unpadded_places(codes: Sequence[str]) -> dict[str, int]:
    """Where each number is, by its unpadded form. If both 07 and 007 are there, 7 is neither."""
    places: dict[str, int] = {}
    for place, code in enumerate(codes):
        if code.isdecimal():
            places[unpadded(code)] = -1 if unpadded(code) in places else place
    return {code: place for code, place in places.items() if place >= 0}


def tidy(value: str) -> str:
    """A label or category without what spreadsheets and systems add: 12.0 is 12, and a no-break space is a space."""
    value = value.strip()
    if not value.isascii():
        value = composed(value).replace("\u00a0", " ")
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


def respellings(names: Sequence[str], counts: Iterable[int]) -> dict[str, str]:
    """Each rarer spelling of a value, with the commonest one."""
    groups = defaultdict(list)
    for name, count in zip(names, counts, strict=True):
        if count:
            groups[loose(name)].append((-count, name))
    return {name: min(group)[1] for group in groups.values() for _, name in sorted(group)[1:]}


def column_keys(name: str) -> tuple[str, str]:
    """A column's name without its case, and then also without what stands between its words."""
    key = unicodedata.normalize("NFKC", name).strip().casefold()
    return key, re.sub(r"[\s_-]+", "", key) or key


def are_headings(text: str, label: str) -> bool:
    """Whether these are what people write above a column of text and a column of labels."""
    return text.strip().casefold() in _TEXT_HEADINGS and label.strip().casefold() in _LABEL_HEADINGS


def sorted_names(names: Iterable[str]) -> list[str]:
    """Numerically if all are numbers."""
    ordered = sorted(names)
    if all(_NUMBER.fullmatch(name) for name in ordered):
        ordered.sort(key=float)
    return ordered


def iso_date(value: str) -> str | None:
    """The date as 2024-01-31; None unless the order of day and month is beyond doubt."""
    for pattern in _PLAIN_DATES:
        if found := pattern.fullmatch(value):
            month = found["m"].lower()
            if month.isdigit() or month in _MONTHS:
                number = int(month) if month.isdigit() else _MONTHS.index(month) + 1
                return f"{found['y']}-{number:02}-{int(found['d']):02}"
    return None
