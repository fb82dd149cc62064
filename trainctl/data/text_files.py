"""Reads text files in blocks, whatever their encoding and line ends."""

import codecs
import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainctl.core.errors import DataError
from trainctl.data import limits
from trainctl.data.files import check_exists, open_bytes
from trainctl.data.layout import Request

BLOCK_BYTES = 2**17
_MARKS = (  # UTF-32's come first, since one of them starts like UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or another zip archive",
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file",
    b"PAR1\x15": "a Parquet file",
    b"SQLite format 3\0": "an SQLite database",
    b"BZh91AY&SY": "a bzip2 archive",
    b"\xfd7zXZ\0": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"%PDF-": "a PDF file",
    b"\x93NUMPY": "a NumPy array",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
}
log = logging.getLogger("trainctl")


class Block(NamedTuple):
    first_line: int  # from 1
    text: str  # whole lines, with their ends as the file has them


def unix_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def count_lines(text: str) -> int:
    """Several times quicker than str.count, which matters for large tables."""
    content = np.frombuffer(text.encode(errors="replace"), np.uint8)
    ends = content == ord("\n")
    if "\r" in text:
        returns = content == ord("\r")
        ends[1:] &= ~returns[:-1]
        ends |= returns
    return int(np.count_nonzero(ends))


def line_blocks(path: str, request: Request, long_lines: bool = False) -> Iterator[Block]:
    """With `long_lines`, a line past the limit is cut between words, not refused."""
    pending: list[str] = []
    line, pending_size = 1, 0
    for text, following in itertools.pairwise(itertools.chain(_decoded(path, request), [""])):
        if not following:
            text = text.removesuffix("\x1a")  # DOS ends a file with Ctrl-Z
        end = text.rfind("\n") + 1
        end = text.rfind("\r", end, len(text) - following.startswith("\n")) + 1 or end
        if not end and long_lines and pending_size > BLOCK_BYTES:
            end = text.rfind(" ") + 1 or (len(text) - 1 if pending_size > limits.LINE_CHARACTERS // 2 else 0)
        if pending_size + (end or len(text)) > limits.LINE_CHARACTERS + BLOCK_BYTES:
            raise DataError(f"{path}, line {line} is longer than the limit of {limits.LINE_CHARACTERS:,} characters.")
        end = end if following else len(text)
        if (end or not following) and (whole := "".join([*pending, text[:end]])):
            yield Block(line, whole)
            line += count_lines(whole)
            pending, pending_size = [], 0
        pending.append(text[end:])
        pending_size += len(text) - end


def numbered_lines(path: str, request: Request) -> Iterator[list[tuple[int, str]]]:
    """Blocks of (line number, line without its end). Comment lines are left out."""
    comment = request.layout.comment
    for first, text in line_blocks(path, request):
        lines = enumerate(unix_ends(text).removesuffix("\n").split("\n"), first)
        yield [line for line in lines if not line[1].lstrip().startswith(comment)] if comment else list(lines)


def _decoded(path: str, request: Request) -> Iterator[str]:
    """Pieces of text, none empty."""
    check_exists(path)
    status = os.stat(path)
    encoding = _encoding(path, (status.st_mtime_ns, status.st_size), request.layout.encoding, request.new_file)
    decoder = codecs.getincrementaldecoder(encoding)()
    for content in _byte_blocks(path):
        try:
            text = decoder.decode(content, final=not content)
        except UnicodeError:
            where = _first_fault(path, encoding)
            raise DataError(
                f"{where} is not valid {encoding} text. Save the file as UTF-8, or set `encoding`."
            ) from None
        if "\0" in text:
            raise _nul_error(path, encoding)
        if text := text.replace("\ufeff", ""):  # files that were joined have a byte-order mark each
            yield text


def _nul_error(path: str, encoding: str) -> DataError:
    return DataError(
        f"{_first_fault(path, encoding)} holds a NUL character. Remove it; or, if this is UTF-16 with no byte-order "
        "mark, set `encoding: utf-16-le`."
    )


def _first_fault(path: str, encoding: str) -> str:
    """The first line with a NUL or with bytes that cannot be decoded. Lines are counted only once there is one."""
    codecs.register_error("trainctl-nul", lambda error: ("\0", getattr(error, "end", 0)))
    decoder, line = codecs.getincrementaldecoder(encoding)("trainctl-nul"), 1
    with contextlib.suppress(UnicodeError):
        for content in _byte_blocks(path):
            before, fault, _ = decoder.decode(content, final=not content).partition("\0")
            line += before.count("\n") or before.count("\r")
            if fault:
                break
    return f"{path}, line {line}"


def _byte_blocks(path: str) -> Iterator[bytes]:
    """The last one is empty."""
    most, size = max(limits.UNPACKED_TEXT_BYTES, limits.PACKING_RATIO * os.path.getsize(path)), 0
    with open_bytes(path) as file:
        while content := file.read(BLOCK_BYTES):
            size += len(content)
            if size > most:
                raise DataError(
                    f"{path} unpacks to more than {limits.PACKING_RATIO} times its size, the limit for gzipped text. "
                    "If it is sound, unpack it first."
                )
            yield content
    yield b""


@functools.lru_cache(maxsize=16)
def _encoding(path: str, version: tuple[int, int], configured: str | None, new_file: bool) -> str:
    """Cached, since a file is surveyed before it is read. For a new file, the config's encoding is a fallback."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    for number, content in enumerate(_byte_blocks(path)):
        if not number:
            for mark, kind in _NOT_TEXT.items():
                if content.startswith(mark):
                    raise DataError(f"{path} is {kind}, not text. Save the data as CSV or plain text.")
            if marked := next((name for mark, name in _MARKS if content.startswith(mark)), None):
                return marked
            if configured and (not new_file or b"\0" in content):
                return configured
        if b"\0" in content:
            raise _nul_error(path, "latin-1")
        try:
            decoder.decode(content, final=not content)
        except UnicodeDecodeError:
            if not configured:
                where = _first_fault(path, "utf-8")
                log.warning("%s is not UTF-8, so the file is read as Windows-1252. `encoding` overrides.", where)
            return configured or "cp1252"
    return "utf-8"
