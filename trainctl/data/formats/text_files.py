"""Reads text files in blocks of whole lines, whatever their line ends."""

import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.text import USUAL_ENCODINGS, decode
from trainctl.data import limits
from trainctl.data.files import binary_kind, open_bytes
from trainctl.data.layout import Request

BLOCK_BYTES = 2**17

Lines = list[tuple[int, str]]  # each line's number, and its text without its end


class Block(NamedTuple):
    first_line: int  # from 1
    text: str  # whole lines, with their ends as the file has them


def unix_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def count_lines(text: str | bytes) -> int:
    """Line ends. Several times quicker than str.count, and other threads can run meanwhile."""
    content = text.encode(errors="replace") if isinstance(text, str) else text
    codes = np.frombuffer(content, np.uint8)
    ends = codes == ord("\n")
    if b"\r" in content:
        returns = codes == ord("\r")
        ends[1:] &= ~returns[:-1]
        ends |= returns
    return int(np.count_nonzero(ends))


def line_blocks(path: str, request: Request, size: int = 0, long_lines: bool = False) -> Iterator[Block]:
    """Of about `size` bytes. With `long_lines`, a long line is cut between words, not refused."""
    if kind := binary_kind(path):
        raise DataError(f"{path} is {kind}, not text. Save the data as CSV or plain text.")
    line, rest, marked, told = 1, "", None, False
    for content, following in itertools.pairwise(_byte_blocks(path, max(size, BLOCK_BYTES))):
        configured = marked or request.layout.encoding
        binding = marked or request.binding("encoding") or (b"\0" in content and configured)
        encodings = [binding] if binding else ["utf-8", configured] if configured else USUAL_ENCODINGS
        try:
            text, encoding, has_mark = decode(content, encodings)
        except UnicodeError as error:
            where = f"{path}, line {line + _lines_before_fault(content, getattr(error, 'encoding', 'utf-8'))}"
            raise DataError(f"{where} is not {encodings[-1]} text. Save it as UTF-8, or set `encoding`.") from None
        if "\0" in text:
            raise DataError(
                f"{path}, line {line + count_lines(text.partition(chr(0))[0])} contains a NUL character. "
                "Remove it; or, if this is UTF-16 with no byte-order mark, set `encoding: utf-16-le`."
            )
        if encoding == "cp1252" and not configured and not told:
            told, where = True, f"{path}, line {line + _lines_before_fault(content, 'utf-8')}"
            request.tell(f"{where} is not UTF-8, so the file is read as Windows-1252. Set `encoding` to change that.")
        marked = encoding if has_mark else marked
        text = rest + text.replace("\ufeff", "")  # files that were joined have a byte-order mark each
        end = text.rfind("\n") + 1
        end = text.rfind("\r", end, -1) + 1 or end
        if long_lines and not end:
            end = text.rfind(" ") + 1 or (len(text) - 1 if len(text) > limits.LINE_CHARACTERS else 0)
        elif not long_lines:
            _check_length(path, line, text, end)
        whole, rest = (text[:end], text[end:]) if following else (text.removesuffix("\x1a"), "")  # DOS's last byte
        if whole:
            yield Block(line, whole)
            line += count_lines(whole)


def numbered_lines(path: str, request: Request) -> Iterator[Lines]:
    """Comment lines are left out."""
    comment = request.layout.comment
    for first, text in line_blocks(path, request):
        lines = enumerate(unix_ends(text).removesuffix("\n").split("\n"), first)
        yield [line for line in lines if not line[1].lstrip().startswith(comment)] if comment else list(lines)


def filled_lines(path: str, request: Request) -> Iterator[Lines]:
    """Trimmed, for formats that have an example on each line."""
    first_blank, told = 0, False
    for block in numbered_lines(path, request):
        first_blank = first_blank or next((number for number, line in block if not line.strip()), 0)
        if lines := [(number, text) for number, line in block if (text := line.strip())]:
            if 0 < first_blank < lines[-1][0] and not told:
                request.tell_of_gap(f"{path}, line {first_blank}")
                told = True
            yield lines


def _check_length(path: str, line: int, text: str, end: int) -> None:
    """Only a block's first line can be longer than the block, and only its last can go on."""
    most = limits.LINE_CHARACTERS
    first_is_long = len(text) > most and max(text.find("\n", 0, most + 1), text.find("\r", 0, most + 1)) < 0
    if first_is_long or len(text) - end > most:
        line += 0 if first_is_long else count_lines(text)
        raise DataError(f"{path}, line {line} is longer than the limit of {most:,} characters.")


def _lines_before_fault(content: bytes, encoding: str) -> int:
    encoding = "cp1252" if encoding == "charmap" else encoding
    return count_lines(content.decode(encoding, "replace").partition("\ufffd")[0])


def _byte_blocks(path: str, size: int) -> Iterator[bytes]:
    """Of whole characters, and then an empty one."""
    most, total, rest = max(limits.UNPACKED_TEXT_BYTES, limits.PACKING_RATIO * os.path.getsize(path)), 0, b""
    is_wide = False
    with open_bytes(path) as file:
        while more := file.read(size) + file.readline(2**12):
            if (total := total + len(more)) > most:
                raise DataError(
                    f"{path} unpacks to more than {limits.PACKING_RATIO} times its size, the limit for gzipped text. "
                    "If you trust the file, unpack it first."
                )
            content = rest + more
            is_wide = is_wide or b"\0" in more  # as UTF-16 is, in which a line feed's byte ends no character
            line_end = 0 if is_wide else content.rfind(b"\n") + 1 or content.rfind(b"\r") + 1
            end = len(content) if len(more) < size else line_end or _last_boundary(content)
            if end:
                yield content[:end]
            rest = content[end:]
    yield from [rest, b""] if rest else [b""]


def _last_boundary(content: bytes) -> int:
    """In UTF-8, -16 and -32 alike, a character ends with any four bytes that end in ASCII and in no surrogate."""
    start = max(len(content) // 4 - 4096, 0)
    words = np.frombuffer(content, np.uint8, len(content) // 4 * 4).reshape(-1, 4)[start:]
    if len(ends := np.flatnonzero((words[:, 3] < 0x80) & (words[:, 2] >> 2 != 0xD8 >> 2))):
        return 4 * (start + int(ends[-1]) + 1)
    return len(content) if len(content) > 4 * limits.LINE_CHARACTERS else 0
