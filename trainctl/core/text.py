"""Bytes to text, for configs and data alike."""

from collections.abc import Sequence

USUAL_ENCODINGS = ("utf-8", "cp1252")


def encoding_of(content: bytes, encodings: Sequence[str] = USUAL_ENCODINGS) -> str:
    """By its byte-order mark, else the first of `encodings` that fits, else the last."""
    if content.isascii():  # spares the import, 0.1 s
        return encodings[0]
    from bs4 import UnicodeDammit

    # Latin-1 fits any bytes, which keeps the library from going on to guess by statistics.
    found = UnicodeDammit(content, user_encodings=[*encodings[:-1], "latin-1"])
    fitted = found.original_encoding if found.original_encoding in encodings else None
    return found.detector.sniffed_encoding or fitted or encodings[-1]
