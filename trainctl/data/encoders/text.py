"""A text, as tokens of a vocabulary that is fitted to it."""

import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import DataError
from trainctl.core.examples import Column
from trainctl.core.wording import quoted
from trainctl.data.batch import Origin, Strings
from trainctl.data.encoders.base import Encoder, Fitting, Remarks
from trainctl.data.settings import TokenKind
from trainctl.data.sources.base import Source
from trainctl.data.spelling import NESTED, cell_text, composed

UNKNOWN = "<unk>"
_FEATURES = r"pair|shape|(?:prefix|suffix)[1-9]"
WORD_FEATURE = re.compile(rf"(?P<text>.+)\.(?P<feature>{_FEATURES})", re.DOTALL)  # an input's name
_ASCII_WORDS = re.compile(r"[A-Za-z0-9]+|\S")
# What word processors put in place of the marks that were typed.
PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--")


@functools.cache
def _words_of_any_script() -> re.Pattern[str]:
    """`\\w` leaves out combining marks, which would cut Hindi or Thai words apart."""
    marks = [code for code in range(0x300, 0x10000) if unicodedata.category(chr(code))[0] == "M"]
    return re.compile(rf"[^\W_]+(?:[{''.join(map(chr, marks))}]+[^\W_]*)*|\S")


def tokens_of(text: str, kind: TokenKind) -> Sequence[str]:
    """As they are written."""
    if kind != "word":
        return text.split() if kind == "whitespace" else composed(text)
    return _ASCII_WORDS.findall(text) if text.isascii() else _words_of_any_script().findall(composed(text))


class _Codes(dict[str, bytes]):
    """For what stands between spaces, its tokens' places in `names`, as int32. Most recurs, and is split only once."""

    def __init__(self, kind: TokenKind) -> None:
        self._kind, self.names = kind, list[str]()

    def __missing__(self, unspaced: str) -> bytes:
        is_one = self._kind != "word" or (unspaced.isascii() and (unspaced.isalnum() or len(unspaced) < 2))
        if is_one or (words := tokens_of(unspaced, "word")) == [unspaced]:
            codes = len(self.names).to_bytes(4, sys.byteorder)
            self.names.append(unspaced)
        else:
            codes = b"".join(map(self.__getitem__, words))
        self[unspaced] = codes
        return codes


def texts_in(cells: Any, column: str, origin: Origin) -> list[str]:
    texts = list(map(str.strip, map(cell_text, cells if isinstance(cells, list) else cells.tolist())))
    for row in [row for row, text in enumerate(texts) if text[:1] == NESTED]:
        raise DataError(f"{origin[row]}, column {quoted(column)} contains a list or an object, not text.")
    return texts


def commonest(tokens: Strings, fitting: Fitting, usual_min_count: int) -> list[str]:
    """A vocabulary. Equally common tokens are in code point order."""
    counts, names, most = tokens.counts(fitting.rows), tokens.names, fitting.settings.max_vocabulary
    frequent = np.flatnonzero(counts >= (fitting.settings.min_count or usual_min_count)).tolist()
    kept = np.array(sorted((code for code in frequent if names[code] not in ("", UNKNOWN)), key=names.__getitem__), int)
    return [UNKNOWN, *map(names.__getitem__, kept[np.argsort(-counts[kept], kind="stable")])][:most]


class TextEncoder(Encoder, frozen=True, kw_only=True, tag="text"):
    """`vocabulary[i]` has the id i. Id 0 stands for any other token."""

    tokens: TokenKind = "word"
    lowercase: bool = False
    feature: Annotated[str, msgspec.Meta(pattern=rf"^({_FEATURES})?$")] = ""  # stands for each word, in its place
    vocabulary: list[str] = []

    def read(self, cells: Any, origin: Origin, source: Source) -> Strings:
        """A sequence needs a step, so an empty text is one unknown token."""
        if isinstance(cells, Strings):
            return cells
        split, known = composed if self.tokens == "char" else str.split, _Codes(self.tokens)
        if not source.request.new_file:  # which is streamed, and must not fill the memory
            known = source.readers.setdefault(("text", self.column), known)
        codes = [
            b"".join(map(known.__getitem__, split(text) or ("",))) for text in texts_in(cells, self.column, origin)
        ]
        return Strings(
            known.names, np.frombuffer(b"".join(codes), np.int32), np.fromiter(map(len, codes), np.int64) // 4
        )

    def running(self, text: str) -> Strings:
        return Strings.of(tokens_of(text, self.tokens))

    def fit(self, values: Strings, fitting: Fitting) -> Self:
        usual_min_count = 1 if self.tokens == "char" else 2
        return replace(self, vocabulary=commonest(self._respelled(self._featured(values)), fitting, usual_min_count))

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.vocabulary)}

    def transform(self, values: Strings, origin: Origin, remarks: Remarks) -> Column:
        return values.as_column(self.ids_of(self._featured(values)), len(self.vocabulary))

    def ids_of(self, tokens: Strings) -> Any:
        ids = self._ids
        return self._respelled(tokens).look_up(lambda token: ids.get(token, 0))

    def spelled(self, ids: Iterable[int]) -> list[str]:
        return [self.vocabulary[number] if 0 <= number < len(self.vocabulary) else UNKNOWN for number in ids]

    def decode(self, ids: Iterable[int]) -> str:
        if self.tokens == "char":
            return "".join("\ufffd" if token == UNKNOWN else token for token in self.spelled(ids))
        return " ".join(self.spelled(ids))

    def _respelled(self, tokens: Strings) -> Strings:
        return tokens.renamed(self._spelling) if self.lowercase or not "".join(tokens.names).isascii() else tokens

    def _spelling(self, token: str) -> str:
        if not token.isascii() and self.tokens != "char":
            token = composed(token).translate(PLAIN_MARKS)
        return token.lower() if self.lowercase else token

    def _featured(self, words: Strings) -> Strings:
        if self.feature in ("", "pair", "shape"):
            return _pairs(words) if self.feature == "pair" else words.renamed(_shape) if self.feature else words
        letters = int(self.feature[6])
        part = slice(letters) if self.feature.startswith("prefix") else slice(-letters, None)
        return words.renamed(lambda word: word[part].lower())


def _shape(word: str) -> str:
    """McCoy-2 is ulul-d."""
    kinds = ("u" if c.isupper() else "l" if c.isalpha() else "d" if c.isdigit() else c for c in word)
    return "".join(kind for kind, _ in itertools.groupby(kinds))


def _pairs(words: Strings) -> Strings:
    """Each word after the one before it, with a space between. A text's first word comes after nothing."""
    assert words.lengths is not None
    names, before = [*words.names, ""], np.roll(words.codes, 1).astype(np.int64)
    before[np.cumsum(words.lengths) - words.lengths] = len(words.names)
    pairs, codes = np.unique(before * len(names) + words.codes, return_inverse=True)
    spelled = [f"{names[pair // len(names)]} {names[pair % len(names)]}" for pair in pairs.tolist()]
    return Strings(spelled, codes.astype(np.int32), words.lengths)
