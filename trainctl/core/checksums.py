"""Whether a file has the content that was published, however a mirror or a browser has packed it."""

import gzip
import hashlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec

Progress = Callable[[str, int, int | None], None]  # a file's name, the bytes so far, and their total if it is known


class Published(msgspec.Struct, frozen=True):
    """One file. The size and checksum are those of its unpacked content."""

    size: int
    sha256: str

    def matches(self, path: Path, copy_to: BinaryIO | None = None) -> bool:
        """False also if the file is missing or unreadable. `copy_to` receives the unpacked content."""
        if not os.path.isfile(path):
            return False
        digest, size = hashlib.sha256(), 0
        try:
            with path.open("rb") as stored:
                file = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored
                while size <= self.size and (block := file.read(2**18)):
                    digest.update(block)
                    size += len(block)
                    if copy_to:
                        copy_to.write(block)
        except (OSError, EOFError, zlib.error):
            return False
        return digest.hexdigest() == self.sha256
