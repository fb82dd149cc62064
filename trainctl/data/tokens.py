"""Text to tokens, and tokens to ids."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import msgspec
import numpy as np

from trainctl.core.examples import Array
from trainctl.data.raw import Coded
from trainctl.data.settings import TokenKind

UNKNOWN = "<unk>"
VocabularyKind = Literal["word", "whitespace", "char", "id"]
_ASCII_WORDS = re.compile(r"[A-Za-z0-9]+|\S")
# What word processors put in place of the marks that were typed.
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--")


@functools.cache
def _words_of_any_script() -> re.Pattern[str]:
    """`\\w` leaves out combining marks, which would cut Hindi or Thai words into pieces."""
    marks = [code for code in range(0x300, 0x10000) if unicodedata.category(chr(code))[0] == "M"]
    return re.compile(rf"[^\W_]+(?:[{''.join(map(chr, marks))}]+[^\W_]*)*|\S")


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


def _words(text: str) -> list[str]:
    return _ASCII_WORDS.findall(text) if text.isascii() else _words_of_any_script().findall(composed(text))


def splitter(kind: TokenKind) -> Callable[[str], Sequence[str]]:
    """A function from text to its tokens as they are written."""
    splitters: dict[str, Callable[[str], Sequence[str]]] = {"word": _words, "whitespace": str.split, "char": composed}
    return splitters[kind]


def tokenize(texts: Iterable[str], kind: TokenKind) -> Coded:
    """A sequence needs a step, so an empty text is one unknown token."""
    return Coded.of_sequences([tokens or ("",) for tokens in map(splitter(kind), texts)])


class Vocabulary(msgspec.Struct, frozen=True, dict=True):
    """`tokens[i]` has the id i. Id 0 stands for every token that is not listed."""

    kind: VocabularyKind
    lowercase: bool
    tokens: list[str]

    @classmethod
    def fit(
        cls, coded: Coded, training: Array, kind: VocabularyKind, lowercase: bool, min_count: int, most: int | None
    ) -> "Vocabulary":
        """The commonest tokens first, and equally common ones in code point order."""
        spelled = Coded.of(map(cls(kind, lowercase, []).spelling, coded.names))
        counts = np.bincount(spelled.codes, coded.counts(training), len(spelled.names))
        kept = [
            code for code in np.flatnonzero(counts >= min_count).tolist() if spelled.names[code] not in ("", UNKNOWN)
        ]
        kept.sort(key=spelled.names.__getitem__)
        by_count = np.argsort(-counts[kept], kind="stable")[: None if most is None else most - 1]
        return cls(kind, lowercase, [UNKNOWN, *(spelled.names[kept[place]] for place in by_count.tolist())])

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    @functools.cached_property
    def _unpadded_ids(self) -> dict[str, int]:
        return unpadded_places(self.tokens)

    def spelling(self, token: str) -> str:
        if not token.isascii() and self.kind in ("word", "whitespace"):
            token = composed(token).translate(_PLAIN_MARKS)
        return token.lower() if self.lowercase else token

    def encode(self, coded: Coded) -> Array:
        ids, spelling = self._ids, self.spelling
        if self.kind == "id":
            return coded.look_up(lambda code: ids.get(code) or self._unpadded_ids.get(unpadded(code), 0))
        return coded.look_up(lambda token: ids.get(spelling(token), 0))

    def decode(self, ids: Iterable[int]) -> str:
        tokens = (self.tokens[number] if 0 <= number < len(self.tokens) else UNKNOWN for number in ids)
        if self.kind == "char":
            return "".join("\ufffd" if token == UNKNOWN else token for token in tokens)
        return " ".join(tokens)
