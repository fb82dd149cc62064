"""A text, as the subwords of a published model's tokenizer."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.examples import Column
from trainctl.core.settings.paths import readable
from trainctl.data.batch import Origin, Strings
from trainctl.data.encoders.base import Encoder, require_sound
from trainctl.data.encoders.text import texts_in
from trainctl.data.sources.base import Source
from trainctl.pretrained.tokenizer import Tokenizer

_TEXTS_AT_ONCE = 1000


class Subwords(NamedTuple):
    ids: Column
    cut: Array  # for each text, whether it was too long
    starts: Array | None = None  # of a sentence's subwords: the place in `codes` of the word that each starts, or -1

    def spread(self, by_word: Strings) -> Strings:
        """A word's string goes on its first subword, and the others get ""."""
        assert self.starts is not None
        codes = np.where(self.starts >= 0, by_word.codes[self.starts], len(by_word.names)).astype(np.int32)
        return Strings([*by_word.names, ""], codes, self.ids.lengths).renamed(str)


class SubwordEncoder(Encoder, frozen=True, kw_only=True, tag="subwords"):
    tokenizer: Tokenizer
    form: Literal["texts", "words", "running"] = "texts"  # what an example comes as

    def __post_init__(self) -> None:
        tokenizer, ids = self.tokenizer, (self.tokenizer.start or 0, *self.tokenizer.ends)
        require_sound(
            1 <= tokenizer.longest < 2**31 and 0 <= min(ids) <= max(ids) < tokenizer.size < 2**31, "tokenizers"
        )

    @functools.cached_property
    def vocabulary(self) -> list[str]:
        return self.tokenizer.pieces()

    def read(self, cells: Any, origin: Origin, source: Source) -> Strings:
        """A whole text is one string until it is transformed."""
        if isinstance(cells, Strings):
            return cells
        return Strings.of_sequences([(text,) for text in texts_in(cells, self.column, origin)])

    def running(self, text: str) -> Strings:
        """With no special tokens."""
        return Strings.of(map(self.vocabulary.__getitem__, self.tokenizer.encode(text)))

    def subwords(self, values: Strings, max_length: int | None) -> Subwords:
        tokenizer, engine, size = self.tokenizer, self.tokenizer.engine, len(self.vocabulary)
        if self.form == "running":
            ids = values.look_up(lambda name: engine.token_to_id(name) or 0 if name else tokenizer.start or 0)
            return Subwords(values.as_column(ids, size), np.zeros(len(values), bool))
        special = engine.num_special_tokens_to_add(False)
        if (most := self.longest(max_length)) <= special:
            raise ConfigError(f"leaves no room beside the tokenizer's {special} special tokens", ("data", "max_length"))
        texts, are_words = self._texts(values), self.form == "words"
        sequences, cut, words = list[list[int]](), list[bool](), list[int]()
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            for found in engine.encode_batch(
                texts[start : start + _TEXTS_AT_ONCE], is_pretokenized=are_words, add_special_tokens=False
            ):
                found, is_cut = tokenizer.finished(found, most)
                cut.append(is_cut)
                sequences.append(found.ids or [tokenizer.start or 0])  # a sequence needs a step
                words += (-1 if word is None else word for word in found.word_ids) if are_words else ()
        lengths = np.fromiter(map(len, sequences), np.int64)
        ids = np.fromiter(itertools.chain.from_iterable(sequences), np.int32)
        column, starts = Strings([], ids, lengths).as_column(ids, size), None
        if are_words and values.lengths is not None:
            numbers = np.array(words, np.int64)
            places = np.where(numbers < 0, -1, np.repeat(np.cumsum(values.lengths) - values.lengths, lengths) + numbers)
            starts = np.where(np.diff(places, prepend=-1) != 0, places, -1)
        return Subwords(column, np.array(cut), starts)

    def longest(self, max_length: int | None) -> int:
        return min(self.tokenizer.longest, max_length or self.tokenizer.longest)

    def spelled(self, ids: Iterable[int]) -> list[str]:
        """Subwords bring their own spaces."""
        return self.tokenizer.spelled(ids)

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(ids)

    def _texts(self, values: Strings) -> list[Any]:
        if self.form == "texts":
            return [readable(" ".join(words)) for words in values.sequences()]
        # A word that the tokenizer drops, such as a zero-width space, still needs a subword to carry its tag.
        tokenizer = self.tokenizer
        return values.renamed(
            lambda word: tokenizer.word_prefix + (readable(word) if tokenizer.encode(word) else "_")
        ).sequences()
