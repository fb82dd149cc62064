"""A published model's own tokenizer."""

import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from trainctl.core.errors import DataError
from trainctl.core.extras import require
from trainctl.core.settings.paths import readable
from trainctl.pretrained.generation import Generation

_NO_ID = 2**32 - 1


def engine_of(definition: str) -> Any:
    library = require("tokenizers", "pretrained")
    try:
        engine = library.Tokenizer.from_str(definition)
    except Exception as problem:  # the library raises nothing narrower
        raise DataError(f"The model's tokenizer.json is damaged: {problem}.") from None
    engine.no_padding()
    engine.no_truncation()
    return engine


def marks_of(engine: Any) -> tuple[list[int], list[int]]:
    """The special tokens that an engine puts before each text, and after it."""
    encoding = require("tokenizers", "pretrained").Encoding()
    encoding.pad(1, pad_id=_NO_ID)  # stands for a text
    ids = engine.post_process(encoding).ids
    return ids[: ids.index(_NO_ID)], ids[ids.index(_NO_ID) + 1 :]


class Tokenizer(msgspec.Struct, frozen=True, dict=True):
    definition: str  # tokenizer.json
    size: int  # the model's number of ids, which may be above the tokenizer's
    longest: int  # the model's longest input, with the special tokens
    start: int | None = None  # the id that a text from nothing follows
    ends: tuple[int, ...] = ()  # the ids with which the model ends a text
    keeps_end: bool = False  # a text that is too long loses its start
    splits_special: bool = False  # a special token that is written in a text is ordinary text
    padding: int | None = None  # the id that the model's head passes over at the end of a text
    generation: Generation = Generation()

    @functools.cached_property
    def engine(self) -> Any:
        """The `tokenizers` library's object, without the file's own padding and truncation."""
        engine = engine_of(self.definition)
        engine.encode_special_tokens = self.splits_special
        return engine

    def finished(self, texts: Sequence[Any], most: int) -> tuple[Any, bool]:
        """From the encodings of a text or a pair, without special tokens, to the network's `most` ids.

        Also whether it was cut. Of a pair, the shorter text may keep half of the room, and the other gets the rest.
        """
        room = most - self.engine.num_special_tokens_to_add(len(texts) > 1)
        is_cut = sum(map(len, texts)) > room
        # Not by the engine's own setting, since Python threads may share it.
        for done, text in enumerate(sorted(texts, key=len) if is_cut else ()):
            text.truncate(room // (len(texts) - done), direction="left" if self.keeps_end else "right")
            room -= len(text)
        encoding = self.engine.post_process(*texts)
        if self.padding is not None and (ids := encoding.ids)[-1:] == [self.padding]:
            encoding.truncate(1 + max((at for at, number in enumerate(ids) if number != self.padding), default=0))
        return encoding, is_cut

    def prompt(self, text: str) -> list[int]:
        """A text to continue, after the tokens that start every text, unless it has them."""
        before, ids = marks_of(self.engine)[0], self.encode(text)
        return (ids if ids[: len(before)] == before else before + ids) or [self.start or 0]

    def subwords(self) -> list[str]:
        """By id, as the tokenizer spells them."""
        by_id = {number: subword for subword, number in self.engine.get_vocab().items()}
        if max(by_id, default=0) >= self.size:
            raise DataError(
                f"The model's tokenizer.json has ids up to {max(by_id):,}, but its config.json has only {self.size:,} "
                "tokens. The two files are from different models."
            )
        return [by_id.get(number, f"<unused id {number}>") for number in range(self.size)]

    def encode(self, text: str) -> list[int]:
        """Without special tokens."""
        return self.engine.encode(readable(text), add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        return self.engine.decode(list(ids), skip_special_tokens=False)

    def spelled(self, ids: Iterable[int]) -> list[str]:
        """Each subword as it reads in the text: with the space before it, where it starts a word."""
        anchor = self.encode("a")[-1:]
        start = len(self.decode(anchor))
        first, *rest = [self.decode([*anchor, number])[start:] for number in ids]
        return [first.lstrip(" ") or first, *rest]

    @functools.cached_property
    def word_prefix(self) -> str:
        """A byte-level tokenizer knows the start of a word only by the space before it."""
        return " " if '"ByteLevel"' in json.dumps(json.loads(self.definition).get("pre_tokenizer")) else ""
