"""Tokens to ids."""

import functools
from collections.abc import Iterable
from typing import Literal

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.shapes import Shape
from trainctl.data.raw import Coded
from trainctl.data.spelling import composed, unpadded, unpadded_places

UNKNOWN = "<unk>"
VocabularyKind = Literal["word", "whitespace", "char", "id", "piece"]
# What word processors put in place of the marks that were typed.
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--")


class Vocabulary(msgspec.Struct, frozen=True, dict=True):
    """`tokens[i]` has the id i. Id 0 stands for every token that is not listed; a tokenizer's pieces all are."""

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

    def shape_of(self, coded: Coded) -> Shape:
        if coded.lengths is None:
            return Shape("id", (), vocabulary=len(self.tokens))
        return Shape("tokens", (int(coded.lengths.max()),), ragged=True, vocabulary=len(self.tokens))

    def decode(self, ids: Iterable[int]) -> str:
        tokens = (self.tokens[number] if 0 <= number < len(self.tokens) else UNKNOWN for number in ids)
        if self.kind == "char":
            return "".join("\ufffd" if token == UNKNOWN else token for token in tokens)
        return " ".join(tokens)
