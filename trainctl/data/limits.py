"""What data may ask of the machine. docs/limits.md lists these limits."""

import time
from collections.abc import Iterator
from typing import TypeVar

from trainctl.core import machine
from trainctl.core.errors import DataError

LINE_CHARACTERS = 10_000_000  # also for one table row
SENTENCE_WORDS = 100_000
COLUMNS = 100_000
CATEGORIES = 10_000  # in one column
CLASSES = 100_000  # named ones
CLASS_INDICES = 2**31 - 1
IMAGE_PIXELS = 150_000_000
UNPACKED_TEXT_BYTES = 64 * 2**20  # gzipped text may pass this size only if it is packed no tighter than the ratio
PACKING_RATIO = 200
BLOCK_BYTES = 2**17  # of text, read at a time
LESS_DATA = "Use a part of the file, or read fewer columns of a table, with `ignore` or `features`."
WATCH_SECONDS = 0.1
Item = TypeVar("Item")


def check_fits(size: int, what: str, advice: str) -> None:
    machine.require_memory(size, what, advice, DataError)


def while_it_fits(batches: Iterator[Item], path: str) -> Iterator[Item]:
    """For a file that is held whole, whose distinct strings no sample can foresee. Encoding it takes memory too."""
    free, looked = None, time.monotonic()
    for batch in batches:
        yield batch
        if time.monotonic() - looked >= WATCH_SECONDS:
            free, looked = free or machine.available_memory(), time.monotonic()
            check_fits((free - machine.available_memory()) // 2, f"Loading the rest of {path}", LESS_DATA)


def examples_per_block(values: int) -> int:
    """How many examples of so many values a stream holds at a time."""
    return min(max(2**21 // max(values, 1), 1), 4096)


def block_bytes(columns: int, is_streamed: bool) -> int:
    """How much of a table's text is parsed at a time. A wide table's blocks still need many rows."""
    return min(columns * BLOCK_BYTES // (4 if is_streamed else 1), 256 * BLOCK_BYTES)
