"""Bytes to text, for configs and data alike."""

from collections.abc import Sequence
from typing import NamedTuple

USUAL_ENCODINGS = ("utf-8", "cp1252")


class Decoded(NamedTuple):
    text: str
    encoding: str
    has_mark: bool = False


def decode(content: bytes, encodings: Sequence[str] = USUAL_ENCODINGS) -> Decoded:
    """By its byte-order mark, else in the first of `encodings` that fits. Raises UnicodeError if none does."""
    if content.isascii() and encodings[0] in USUAL_ENCODINGS:  # spares the import, 0.1 s
        return Decoded(content.decode(), encodings[0])
    from bs4 import UnicodeDammit

    # Latin-1 fits any bytes, which keeps the library from going on to guess by statistics.
    found = UnicodeDammit(content, user_encodings=[*encodings, "latin-1"])
    marked = found.detector.sniffed_encoding
    for encoding in [marked] if marked else encodings:
        if found.find_codec(encoding) == found.original_encoding:
            return Decoded(found.unicode_markup or "", encoding, bool(marked))
    return Decoded(content.decode(encoding), encoding)  # raises, with the position of the fault
