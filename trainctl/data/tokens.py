"""Text to tokens."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from trainctl.data.raw import Coded
from trainctl.data.settings import TokenKind
from trainctl.data.spelling import composed

_ASCII_WORDS = re.compile(r"[A-Za-z0-9]+|\S")


@functools.cache
def _words_of_any_script() -> re.Pattern[str]:
    """`\\w` leaves out combining marks, which would cut Hindi or Thai words into pieces."""
    marks = [code for code in range(0x300, 0x10000) if unicodedata.category(chr(code))[0] == "M"]
    return re.compile(rf"[^\W_]+(?:[{''.join(map(chr, marks))}]+[^\W_]*)*|\S")


def _words(text: str) -> list[str]:
    return _ASCII_WORDS.findall(text) if text.isascii() else _words_of_any_script().findall(composed(text))


def splitter(kind: TokenKind) -> Callable[[str], Sequence[str]]:
    """A function from text to its tokens as they are written."""
    splitters: dict[str, Callable[[str], Sequence[str]]] = {"word": _words, "whitespace": str.split, "char": composed}
    return splitters[kind]


def tokenize(texts: Iterable[str], kind: TokenKind | None) -> Coded:
    """A sequence needs a step, so an empty text is one unknown token. Without a kind, each text is one token."""
    if kind is None:
        return Coded.of_sequences([(text,) for text in texts])
    return Coded.of_sequences([tokens or ("",) for tokens in map(splitter(kind), texts)])
