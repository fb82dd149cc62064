"""A text or a pair of texts, as the subwords of a published model's tokenizer."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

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
    segments: Column | None = None  # of a pair's subwords

    def spread(self, by_word: Strings) -> Strings:
        """A word's string goes on its first subword, and the others get ""."""
        assert self.starts is not None
        codes = np.where(self.starts >= 0, by_word.codes[self.starts], len(by_word.names)).astype(np.int32)
        return Strings([*by_word.names, ""], codes, self.ids.lengths).renamed(str)


class SubwordEncoder(Encoder, frozen=True, kw_only=True, tag="subwords"):
    tokenizer: Tokenizer
    form: Literal["texts", "words", "running"] = "texts"  # what an example comes as
    second: str | None = None  # the column of a pair's other text

    def __post_init__(self) -> None:
        tokenizer, ids = self.tokenizer, (self.tokenizer.start or 0, *self.tokenizer.ends)
        require_sound(
            1 <= tokenizer.longest < 2**31 and 0 <= min(ids) <= max(ids) < tokenizer.size < 2**31, "tokenizers"
        )

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,) if self.second is None else (self.column, self.second)

    @functools.cached_property
    def vocabulary(self) -> list[str]:
        return self.tokenizer.subwords()

    def read(self, cells: Any, origin: Origin, source: Source) -> Strings:
        """A whole text is one string until it is transformed."""
        if isinstance(cells, Strings):
            return cells
        return Strings.of_sequences([(text,) for text in texts_in(cells, self.column, origin)])

    def running(self, text: str) -> Strings:
        """With no special tokens."""
        return Strings.of(map(self.vocabulary.__getitem__, self.tokenizer.encode(text)))

    def subwords(self, values: Strings, max_length: int | None, seconds: Strings | None = None) -> Subwords:
        tokenizer, engine, size = self.tokenizer, self.tokenizer.engine, len(self.vocabulary)
        if self.form == "running":
            ids = values.look_up(lambda name: engine.token_to_id(name) or 0 if name else tokenizer.start or 0)
            return Subwords(values.as_column(ids, size), np.zeros(len(values), bool))
        special = engine.num_special_tokens_to_add(seconds is not None)
        if (most := self.longest(max_length)) <= special:
            raise ConfigError(f"leaves no room beside the tokenizer's {special} special tokens", ("data", "max_length"))
        sides, are_words = [self._texts(own) for own in (values, seconds) if own is not None], self.form == "words"
        encode = functools.partial(engine.encode_batch, is_pretokenized=are_words, add_special_tokens=False)
        sequences, cut, words, segments = list[list[int]](), list[bool](), list[int](), list[int]()
        for start in range(0, len(values), _TEXTS_AT_ONCE):
            for encodings in zip(*(encode(texts[start : start + _TEXTS_AT_ONCE]) for texts in sides), strict=True):
                found, is_cut = tokenizer.finished(encodings, most)
                cut.append(is_cut)
                sequences.append(found.ids or [tokenizer.start or 0])  # a sequence needs a step
                words += (-1 if word is None else word for word in found.word_ids) if are_words else ()
                segments += () if seconds is None else found.type_ids or [0]
        lengths = np.fromiter(map(len, sequences), np.int64)
        ids = np.fromiter(itertools.chain.from_iterable(sequences), np.int32)
        column, starts = Strings([], ids, lengths).as_column(ids, size), None
        if are_words and values.lengths is not None:
            numbers = np.array(words, np.int64)
            places = np.where(numbers < 0, -1, np.repeat(np.cumsum(values.lengths) - values.lengths, lengths) + numbers)
            starts = np.where(np.diff(places, prepend=-1) != 0, places, -1)
        paired = replace(column, values=np.array(segments, np.int32), shape=replace(column.shape, vocabulary=2))
        return Subwords(column, np.array(cut), starts, None if seconds is None else paired)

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


class SegmentEncoder(Encoder, frozen=True, kw_only=True, tag="segments"):
    """The text of a pair that each subword belongs to. It is made from the pair's input, as a word feature is."""

    feature: ClassVar[str] = "segment"
    vocabulary: ClassVar[list[str]] = ["first", "second"]

    def spelled(self, ids: Iterable[int]) -> list[str]:
        return [self.vocabulary[number] for number in ids]

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(self.spelled(ids))
