"""Text to the pieces of a published model's tokenizer."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.paths import readable
from trainctl.data.layout import Layout
from trainctl.data.raw import Coded, CodedJoiner, Raw
from trainctl.pretrained.tokenizer import Tokenizer

_TEXTS_AT_ONCE = 1000
_LAST_WORD_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)


def longest_input(layout: Layout, name: str) -> int:
    longest = layout.tokenizers[name].longest
    return min(longest, layout.max_length or longest)


def in_pieces(raw: Raw, layout: Layout) -> tuple[Raw, dict[str, int]]:
    """From whole texts, or a sentence's words. Also returns how many of each input's were too long, and were cut."""
    shortened = {}
    for name, tokenizer in layout.tokenizers.items() if layout.format != "text" else ():
        texts, pieces, shortened[name] = raw.inputs[name], CodedJoiner(), 0
        assert isinstance(texts, Coded)
        firsts = list[Array]()
        for block in _encoded(texts.sequences(), tokenizer, longest_input(layout, name), layout.format == "conll"):
            encodings = [encoding for encoding, _ in block]
            # A sequence needs a step, and some tokenizers add no special token to an empty text.
            empty = whole_pieces("", tokenizer)
            pieces.add(Coded.of_sequences([_pieces(tokenizer, found.ids) or empty for found in encodings]))
            shortened[name] += sum(is_cut for _, is_cut in block)
            if layout.format == "conll":
                firsts += [_word_numbers(found.word_ids) for found in encodings]
        raw = replace(raw, inputs=raw.inputs | {name: pieces.result()})
        if firsts:
            raw = _tagged(raw, texts, firsts)
    return raw, shortened


def running_pieces(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[str]]:
    """Of one long text, with no special tokens. It is cut between two words, where that changes no piece."""
    rest = ""
    for block in blocks:
        text = rest + block
        end = found.end() if (found := _LAST_WORD_BREAK.match(text)) else len(text)
        yield _pieces(tokenizer, tokenizer.encode(text[:end]))
        rest = text[end:]
    yield _pieces(tokenizer, tokenizer.encode(rest))


def whole_pieces(text: str, tokenizer: Tokenizer) -> list[str]:
    """Of a text to continue. It has no special tokens, unless it is empty."""
    return _pieces(tokenizer, tokenizer.encode(text) or [tokenizer.start or 0])


def _pieces(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """An encoding's own `tokens` would give an unknown piece as it is written."""
    return list(map(tokenizer.engine.id_to_token, ids))


def _encoded(sequences: list[list[str]], tokenizer: Tokenizer, most: int, are_words: bool) -> Iterator[list[Any]]:
    engine = tokenizer.engine
    if most <= (special := engine.num_special_tokens_to_add(False)):
        raise ConfigError(f"leaves no room beside the tokenizer's {special} special tokens", ("data", "max_length"))
    texts: list[Any] = [readable(" ".join(words)) for words in sequences]
    if are_words:
        # A word that the tokenizer drops, such as a zero-width space, still needs a piece to carry its tag.
        distinct = {word for words in sequences for word in words}
        spelled = {
            word: tokenizer.word_prefix + (readable(word) if tokenizer.encode(word) else "_") for word in distinct
        }
        texts = [[spelled[word] for word in words] for words in sequences]
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        block = texts[start : start + _TEXTS_AT_ONCE]
        encodings = engine.encode_batch(block, is_pretokenized=are_words, add_special_tokens=False)
        yield [tokenizer.finished(encoding, most) for encoding in encodings]


def _word_numbers(words: list[int | None]) -> Array:
    """For each piece, the number of the word that it starts, or -1."""
    numbers = np.array([-1 if word is None else word for word in words], np.int64)
    return np.where(np.diff(numbers, prepend=-1) != 0, numbers, -1)


def _tagged(raw: Raw, words: Coded, firsts: list[Array]) -> Raw:
    """A word's tag goes on its first piece, and the other pieces have none."""
    assert words.lengths is not None
    lengths, numbers = np.array(list(map(len, firsts)), np.int64), np.concatenate(firsts)
    places = np.repeat(np.cumsum(words.lengths) - words.lengths, lengths) + numbers

    def spread(by_word: Coded) -> Coded:
        codes = np.where(numbers >= 0, by_word.codes[places], len(by_word.names)).astype(np.int32)
        return Coded([*by_word.names, ""], codes, lengths).renamed(str)

    return replace(raw, words=spread(words), labels=spread(raw.labels) if isinstance(raw.labels, Coded) else None)
