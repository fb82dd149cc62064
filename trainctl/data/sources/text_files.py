"""Reads text files in blocks of whole lines."""

import functools
import io
import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.text import USUAL_ENCODINGS, encoding_of
from trainctl.data import limits
from trainctl.data.files import binary_kind, open_bytes
from trainctl.data.sources.base import Source

Lines = list[tuple[int, str]]  # each line's number, and its text without its end


class Block(NamedTuple):
    first_line: int  # from 1
    text: str
    content: bytes  # the text as UTF-8


class TextFile:
    def __init__(self, source: Source) -> None:
        self._source, self.path, self._comment = source, source.path, source.request.reading.comment
        if kind := binary_kind(self.path):
            raise DataError(f"{self.path} is {kind}, not text. Save the data as CSV or plain text.")
        self._most = max(limits.UNPACKED_TEXT_BYTES, limits.PACKING_RATIO * os.path.getsize(self.path))

    @functools.cached_property
    def _encoding(self) -> str:
        """By the first part that is not ASCII. A new file may be UTF-8 whatever the training file was."""
        request, size = self._source.request, limits.BLOCK_BYTES
        with open_bytes(self.path) as file:
            parts = itertools.islice(
                iter(lambda: file.read(size) + file.readline(limits.LINE_CHARACTERS), b""), self._most // size
            )
            sample = next((part for part in parts if not part.isascii()), b"")
        if not (given := request.reading.encoding):
            if (found := encoding_of(sample)) == USUAL_ENCODINGS[-1]:
                self._source.tell(
                    f"{self.path} is not UTF-8, so it is read as Windows-1252. Set `encoding` to change that."
                )
            return found
        return encoding_of(sample, [given] if request.binding("encoding") or not sample else ["utf-8", given])

    def blocks(self, size: int = 0, long_lines: bool = False, skipped_lines: int = 0) -> Iterator[Block]:
        """Of about `size` characters, with every line end as \\n. With `long_lines`, one is cut, not refused."""
        line, total, most = 1 + skipped_lines, 0, limits.LINE_CHARACTERS
        with open_bytes(self.path) as binary:
            file = io.TextIOWrapper(binary, self._encoding, "surrogateescape")
            try:
                for _ in range(skipped_lines):
                    file.readline()
                while text := file.read(max(size, limits.BLOCK_BYTES)):
                    text += (rest := file.readline(most + 1))
                    if len(rest) > most and not long_lines:
                        where = f"{self.path}, line {line + text.count(chr(10), 0, -1)}"
                        raise DataError(f"{where} is longer than the limit of {most:,} characters.")
                    if (total := total + len(text)) > self._most:
                        raise DataError(
                            f"{self.path} unpacks to more than {limits.PACKING_RATIO} times its size, the limit for "
                            "gzipped text. If you trust the file, unpack it first."
                        )
                    # Files that were joined have a byte-order mark each, and DOS ends a file with \x1a.
                    yield (block := self._checked(line, text.replace("\ufeff", "").removesuffix("\x1a")))
                    line += int(np.count_nonzero(np.frombuffer(block.content, np.uint8) == ord("\n")))
            except UnicodeError as error:
                line += error.object.count("\n", 0, error.start) if isinstance(error, UnicodeEncodeError) else 0
                where = f"{self.path}, line {line}"
                raise DataError(f"{where} is not {self._encoding} text. Save it as UTF-8, or set `encoding`.") from None

    def _checked(self, line: int, text: str) -> Block:
        content = text.encode()  # raises at the first byte that could not be decoded
        if (at := text.find("\0")) >= 0:
            raise DataError(
                f"{self.path}, line {line + text.count(chr(10), 0, at)} contains a NUL character. "
                "Remove it; or, if this is UTF-16 with no byte-order mark, set `encoding: utf-16-le`."
            )
        return Block(line, text, content)

    def start(self) -> str:
        return next((block.text for block in self.blocks(long_lines=True)), "")

    def is_comment(self, line: str) -> bool:
        return self._comment is not None and line.lstrip().startswith(self._comment)

    def numbered_lines(self, size: int = 0) -> Iterator[Lines]:
        """Comment lines are left out."""
        for first, text, _ in self.blocks(size):
            lines = enumerate(text.removesuffix("\n").split("\n"), first)
            yield [line for line in lines if not self.is_comment(line[1])] if self._comment else list(lines)

    def filled_lines(self, size: int = 0) -> Iterator[Lines]:
        """Trimmed, for formats that have an example on each line."""
        first_blank = 0
        for block in self.numbered_lines(size):
            lines = [(number, text) for number, line in block if (text := line.strip())]
            if len(lines) < len(block) and not first_blank:
                first_blank = next(number for number, line in block if not line.strip())
            if lines and 0 < first_blank < lines[-1][0]:
                self._source.tell_of_gap(f"{self.path}, line {first_blank}")
            yield from [lines] if lines else ()
