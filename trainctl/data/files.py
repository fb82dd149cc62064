"""Opens data files, gzipped or not, with errors that name them."""

import contextlib
import gzip
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

from trainctl.core.errors import DataError
from trainctl.core.wording import suggestion

GZIP_MARK = b"\x1f\x8b"
BLOCK_BYTES = 2**20
FRAME_KEY = b"trainctl.frame"  # in the metadata of a data frame that a run stored; its value names it in messages
WORKBOOK, OLD_WORKBOOK, PARQUET = "a workbook or another zip archive", "an old Excel or Word file", "a Parquet file"
NUMPY, IMAGE, JSON = "a NumPy array", "an image", "JSON"
# In any encoding, and after any comment or code fence.
_JSON_START = re.compile(rb'[\xef\xbb\xbf\xfe\xff]*(\s|(//|```).*\n|/\*(?s:.*?)\*/)*+(\[\s*)?\{\s*"')
_BINARY_KINDS = {  # by their first bytes
    b"PK\x03\x04": WORKBOOK,
    b"\xd0\xcf\x11\xe0": OLD_WORKBOOK,
    b"PAR1\x15": PARQUET,
    b"ARROW1\0": "an Arrow or Feather file",
    b"SQLite format 3\0": "an SQLite database",
    b"BZh91AY&SY": "a bzip2 archive",
    b"\xfd7zXZ\0": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"%PDF-": "a PDF file",
    b"\x93NUMPY": NUMPY,
    b"\x89PNG": IMAGE,
    b"\xff\xd8\xff": IMAGE,
}


class Received(str):
    """Takes the place of a path, for content that came another way. Its text is only a name for messages."""

    opened: Callable[[], BinaryIO]

    @classmethod
    def named(cls, name: str, opened: Callable[[], BinaryIO]) -> "Received":
        (received := cls(name)).opened = opened
        return received


@contextlib.contextmanager
def spooled(stream: BinaryIO, name: str) -> Iterator[Received]:
    """Readers go over a file more than once, so all of the stream is copied to a temporary one."""
    import shutil
    import tempfile

    with tempfile.TemporaryDirectory(prefix="trainctl-") as folder:
        with open(path := os.path.join(folder, "data"), "wb") as file:
            shutil.copyfileobj(stream, file, BLOCK_BYTES)
        yield Received.named(name, lambda: open(path, "rb"))  # noqa: SIM115 (the reader closes it)


def open_raw(path: str) -> BinaryIO:
    return path.opened() if isinstance(path, Received) else open(path, "rb")


def size_of(path: str) -> int:
    with open_raw(path) as file:
        return file.seek(0, os.SEEK_END)


def check_exists(path: str) -> None:
    if isinstance(path, Received):
        return
    if os.path.islink(path) and not os.path.exists(path):
        raise DataError(f"{path} is a link to {os.readlink(path)}, which does not exist.")
    if not os.path.exists(path):
        folder, name = os.path.split(path)
        try:
            neighbours = os.listdir(folder or ".")
        except (OSError, ValueError):
            neighbours = []
        hint = " Write paths with forward slashes." if "\\" in name else suggestion(name, neighbours)
        raise DataError(f"{path} does not exist.{hint}")


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is damaged or incomplete: {error}.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from None


@contextlib.contextmanager
def open_bytes(path: str, unpack: bool = True) -> Iterator[BinaryIO]:
    """Errors in reading, inside the block too, become DataErrors."""
    check_exists(path)
    with reading(path):
        mode = stat.S_IFREG if isinstance(path, Received) else os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            raise DataError(f"{path} is a folder; this source reads a file.")
        if not stat.S_ISREG(mode):
            raise DataError(f"{path} is a pipe or a device. Save its content to a file, and give that.")
        with open_raw(path) as file:
            start, _ = file.read(2), file.seek(0)
            if unpack and start == GZIP_MARK:
                with gzip.GzipFile(fileobj=file) as unpacked:
                    yield cast(BinaryIO, unpacked)
            else:
                yield file


def binary_kind(path: str) -> str | None:
    with open_bytes(path) as file:
        start = file.read(16)
    return next((kind for mark, kind in _BINARY_KINDS.items() if start.startswith(mark)), None)


def table_kind(path: str) -> str | None:
    """Mostly by its content. None for text that is not JSON."""
    if kind := PARQUET if os.path.isdir(path) else binary_kind(path):
        return kind
    with open_bytes(path) as file:
        start = file.read(2**12).replace(b"\0", b"")
    return JSON if _JSON_START.match(start) or re.search(r"\.(jsonl?|ndjson)(\.gz)?$", path, re.IGNORECASE) else None


def read_into(file: BinaryIO, target: memoryview) -> int:
    """Fill `target` in blocks, so that unpacking never holds a second copy. Returns how many bytes there were."""
    done = 0
    while done < len(target) and (block := file.read(min(BLOCK_BYTES, len(target) - done))):
        target[done : done + len(block)] = block
        done += len(block)
    return done
