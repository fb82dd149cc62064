"""The words of a raw sentence, as a tagger reads them. Each is a part of the text, so it can be found there again."""

import re
from collections.abc import Iterable

_OPENING, _CLOSING = "\"'([{\u201c\u2018\u201e\u00ab\u00bf\u00a1$\u00a3\u20ac", "\"')]}\u201d\u2019\u00bb.,;:!?\u2026%"
_APOSTROPHE = "['\u2019]"
# Initials, titles, and the endings that treebanks write as words.
_WHOLE = re.compile(rf"(?:[^\W\d_]\.){{2,}}|[A-Z]\.|(?:Mrs?|Ms|Dr|Prof|St|st)\.|{_APOSTROPHE}(?:s|m|d|re|ve|ll)")
_POSSESSIVE = re.compile(rf"{_APOSTROPHE}[sS]$")
_BETWEEN_WORDS = re.compile(r"((?<=\w)(?:\u2014|\.{3,}|\u2026|--+)(?=\w))")
_RUN = re.compile(r"(.)\1*")


def words_of(text: str) -> list[str]:
    """Split at white space and dashes, and then from the punctuation at each end. What is inside a word stays."""
    parts = (part for own in text.split() for part in ([own] if "://" in own else _BETWEEN_WORDS.split(own)))
    return [word for part in parts for word in _peeled(part)]


def _peeled(part: str) -> list[str]:
    if not any(map(str.isalnum, part)) or _WHOLE.fullmatch(part):
        return [part]
    start, end = len(part) - len(part.lstrip(_OPENING)), len(part.rstrip(_CLOSING))
    end += bool(_WHOLE.fullmatch(part[start : end + 1])) and end < len(part)
    stem = _POSSESSIVE.sub("", word := part[start:end])
    before, after = ([run[0] for run in _RUN.finditer(marks)] for marks in (part[:start], part[end:]))
    return [*before, *filter(None, (stem, word[len(stem) :])), *after]


def places_of(words: Iterable[str], text: str) -> list[tuple[int, int]]:
    """Where each starts and ends, in characters."""
    places, end = [], 0
    for word in words:
        start = text.index(word, end)
        places.append((start, end := start + len(word)))
    return places
