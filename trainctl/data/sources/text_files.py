"""Reads text files in blocks of whole lines."""

import functools
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.text import USUAL_ENCODINGS, encoding_of
from trainctl.data import limits
from trainctl.data.files import binary_kind, open_bytes, size_of
from trainctl.data.sources.base import Source

Lines = list[tuple[int, str]]  # each line's number, and its text without its end


class Block(NamedTuple):
    first_line: int  # from 1
    content: bytes  # UTF-8
    line_ends: int

    @classmethod
    def of(cls, first_line: int, content: bytes) -> "Block":
        codes, step = np.frombuffer(content, np.uint8), 2**18  # which stays in cache
        counts = (np.count_nonzero(codes[start : start + step] == ord("\n")) for start in range(0, len(codes), step))
        return cls(first_line, content, int(sum(counts)))

    @property
    def text(self) -> str:
        return self.content.decode()


class TextFile:
    def __init__(self, source: Source) -> None:
        self._source, self.path, self._comment = source, source.path, source.request.reading.comment
        if kind := binary_kind(self.path):
            raise DataError(f"{self.path} is {kind}, not text. Save the data as CSV or plain text.")
        self._most = max(limits.UNPACKED_TEXT_BYTES, limits.PACKING_RATIO * size_of(self.path))

    @functools.cached_property
    def _survey(self) -> tuple[bytes, bool]:
        """The first part that is not ASCII; and whether all is ASCII with nothing to replace or refuse."""
        size, is_plain = limits.BLOCK_BYTES, True
        with open_bytes(self.path) as file:
            for _ in range(self._most // size + 1):
                if not (part := file.read(size)) or not part.isascii():
                    return part + file.readline(limits.LINE_CHARACTERS), is_plain and not part
                is_plain = is_plain and not any(code in part for code in b"\r\0\x1a")
        return b"", False

    @functools.cached_property
    def _encoding(self) -> str:
        """A new file may be UTF-8 whatever the training file was."""
        request, sample = self._source.request, self._survey[0]
        if not (given := request.reading.encoding):
            if (found := encoding_of(sample)) == USUAL_ENCODINGS[-1]:
                self._source.tell(
                    f"{self.path} is not UTF-8, so it is read as Windows-1252. Set `encoding` to change that."
                )
            return found
        return encoding_of(sample, [given] if request.binding("encoding") or not sample else ["utf-8", given])

    def blocks(self, size: int = 0, long_lines: bool = False, skipped_lines: int = 0) -> Iterator[Block]:
        """Blocks of about `size` characters, with every line end as \\n. With `long_lines`, one is cut, not refused."""
        line, total, most = 1 + skipped_lines, 0, limits.LINE_CHARACTERS
        with open_bytes(self.path) as binary:
            is_ready = self._survey[1] and self._encoding == "utf-8"  # decoding and encoding would only copy it
            file: Any = binary if is_ready else io.TextIOWrapper(binary, self._encoding, "surrogateescape")
            try:
                for _ in range(skipped_lines):
                    file.readline()
                while text := file.read(max(size, limits.BLOCK_BYTES)):
                    text += (rest := file.readline(most + 1))
                    block = Block.of(line, text if is_ready else self._cleaned(line, text))
                    if len(rest) > most and not long_lines:
                        where = f"{self.path}, line {line + block.content.count(10, 0, -1)}"
                        raise DataError(f"{where} is longer than the limit of {most:,} characters.")
                    if (total := total + len(text)) > self._most:
                        raise DataError(
                            f"{self.path} unpacks to more than {limits.PACKING_RATIO} times its size, the limit for "
                            "gzipped text. If you trust the file, unpack it first."
                        )
                    yield block
                    line += block.line_ends
            except UnicodeError as error:
                line += error.object.count("\n", 0, error.start) if isinstance(error, UnicodeEncodeError) else 0
                where = f"{self.path}, line {line}"
                raise DataError(f"{where} is not {self._encoding} text. Save it as UTF-8, or set `encoding`.") from None

    def _cleaned(self, line: int, text: str) -> bytes:
        """Files that were joined have a byte-order mark each, and DOS ends a file with a mark of its own."""
        text = text.replace("\ufeff", "").removesuffix("\x1a")
        content = text.encode()  # raises at the first byte that could not be decoded
        if (at := text.find("\0")) >= 0:
            raise DataError(
                f"{self.path}, line {line + text.count(chr(10), 0, at)} contains a NUL character. "
                "Remove it; or, if this is UTF-16 with no byte-order mark, set `encoding: utf-16-le`."
            )
        return content

    def start(self) -> str:
        return next((block.text for block in self.blocks(long_lines=True)), "")

    def is_comment(self, line: str) -> bool:
        return self._comment is not None and line.lstrip().startswith(self._comment)

    def numbered_lines(self, size: int = 0) -> Iterator[Lines]:
        """Comment lines are left out."""
        for block in self.blocks(size):
            lines = enumerate(block.text.removesuffix("\n").split("\n"), block.first_line)
            yield [line for line in lines if not self.is_comment(line[1])] if self._comment else list(lines)

    def filled_lines(self, size: int = 0, trimmed: bool = True) -> Iterator[Lines]:
        """For formats that have an example on each line."""
        first_blank = 0
        for block in self.numbered_lines(size):
            lines = [(number, text if trimmed else line) for number, line in block if (text := line.strip())]
            if len(lines) < len(block) and not first_blank:
                first_blank = next(number for number, line in block if not line.strip())
            if lines and 0 < first_blank < lines[-1][0]:
                self._source.tell_of_gap(f"{self.path}, line {first_blank}")
            yield from [lines] if lines else ()
