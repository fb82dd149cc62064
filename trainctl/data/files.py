"""Opens data files, gzipped or not, with errors that name them."""

import contextlib
import gzip
import os
import stat
import zlib
from collections.abc import Iterator
from typing import BinaryIO, cast

from trainctl.core.errors import DataError
from trainctl.core.wording import suggestion

GZIP_MARK = b"\x1f\x8b"
BLOCK_BYTES = 2**20


def check_exists(path: str) -> None:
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
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            raise DataError(f"{path} is a folder; this source reads a file.")
        if not stat.S_ISREG(mode):
            raise DataError(f"{path} is a pipe or a device. Save its content to a file, and give that.")
        with open(path, "rb") as file:
            if unpack and file.peek(2)[:2] == GZIP_MARK:
                with gzip.GzipFile(fileobj=file) as unpacked:
                    yield cast(BinaryIO, unpacked)
            else:
                yield file


def read_into(file: BinaryIO, target: memoryview) -> int:
    """Fill `target` in blocks, so that unpacking never holds a second copy. Returns how many bytes there were."""
    done = 0
    while done < len(target) and (block := file.read(min(BLOCK_BYTES, len(target) - done))):
        target[done : done + len(block)] = block
        done += len(block)
    return done
