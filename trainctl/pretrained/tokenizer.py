"""A published model's own tokenizer."""

import functools
import json
from collections.abc import Iterable
from typing import Any

import msgspec

from trainctl.core.errors import DataError
from trainctl.core.extras import require
from trainctl.core.settings.paths import readable


class Tokenizer(msgspec.Struct, frozen=True, dict=True):
    definition: str  # tokenizer.json
    size: int  # the model's number of ids, which may be above the tokenizer's
    longest: int  # the model's longest input, with the special tokens
    start: int | None = None  # the id that a text from nothing follows
    ends: tuple[int, ...] = ()  # the ids with which the model ends a text

    @functools.cached_property
    def engine(self) -> Any:
        """The `tokenizers` library's object, without the file's own padding and truncation."""
        library = require("tokenizers", "pretrained")
        try:
            engine = library.Tokenizer.from_str(self.definition)
        except Exception as problem:  # the library raises nothing narrower
            raise DataError(f"The model's tokenizer.json is damaged: {problem}.") from None
        engine.no_padding()
        engine.no_truncation()
        return engine

    def pieces(self) -> list[str]:
        """By id, as the tokenizer spells them."""
        by_id = {number: piece for piece, number in self.engine.get_vocab().items()}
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
        """Each piece as it reads in the text: with the space before it, where it starts a word."""
        anchor = self.encode("a")[-1:]
        start = len(self.decode(anchor))
        first, *rest = [self.decode([*anchor, number])[start:] for number in ids]
        return [first.lstrip(" ") or first, *rest]

    @functools.cached_property
    def word_prefix(self) -> str:
        """A byte-level tokenizer knows the start of a word only by the space before it."""
        return " " if '"ByteLevel"' in json.dumps(json.loads(self.definition).get("pre_tokenizer")) else ""
