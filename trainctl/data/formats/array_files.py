"""Reads arrays that lie in files, whole or some examples at a time."""

import math
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.data import limits
from trainctl.data.files import read_into, reading
from trainctl.data.formats.arrays import LABELS, LENGTHS, Header, raw_from_arrays, wanted_keys
from trainctl.data.layout import Request
from trainctl.data.raw import Origin, Raw


class StoredArray(msgspec.Struct):
    """An array whose header has been read. `file` stands at its first value."""

    name: str  # for messages
    header: Header
    file: BinaryIO
    fortran_order: bool = False
    mappable: bool = False
    _whole: Array | None = None
    _done: int = 0

    def take(self, count: int) -> Array:
        """The next `count` examples, or those that are left."""
        total, *dims = self.header.shape
        start, self._done = self._done, min(self._done + count, total)
        if not self.fortran_order:
            return self._read((self._done - start, *dims))
        if self._whole is None:
            self._whole = self._read(self.header.shape[::-1]).T
        return self._whole[start : self._done]

    def mapped(self) -> Array:
        """All of it, left on disk."""
        header = self.header
        return np.asarray(np.memmap(self.file, header.dtype, "r", self.file.tell(), header.shape))

    def _read(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.header.dtype.itemsize
        advice = "Set `limit`, or save the arrays in C order as a folder of .npy files, which is read from disk."
        limits.check_fits(size, f"{self.name}, of shape {self.header.shape},", advice)
        content = np.empty(size, np.uint8)
        finished = self._done == self.header.shape[0] or self.fortran_order
        with reading(self.name):
            if read_into(self.file, content.data) < size:
                raise DataError(
                    f"{self.name} is incomplete: it has too little data for its shape, {self.header.shape}."
                )
            if finished and self.file.read(1):  # reaching the end also makes gzip and zip check their checksums
                raise DataError(f"{self.name} is damaged: it has too much data for its shape, {self.header.shape}.")
        return content.view(self.header.dtype).reshape(shape)


def read_arrays(path: str, stored: Mapping[str, StoredArray], request: Request) -> Iterator[Raw]:
    headers = {key: array.header for key, array in stored.items()}
    keys = wanted_keys(path, headers, request.layout.arrays, request.labels)
    count = headers[keys[0]].shape[0]
    if request.new_file:
        step = limits.examples_per_block(max(math.prod(headers[key].shape[1:]) for key in keys))
        for start in range(0, count, step):
            arrays = {key: stored[key].take(step) for key in keys}
            yield raw_from_arrays(arrays, request.layout, Origin(path, first=start))
        return
    arrays = {}
    for key in keys:
        rows = count if key in (LABELS, LENGTHS) else request.rows or count
        arrays[key] = stored[key].mapped()[:rows] if stored[key].mappable else stored[key].take(rows)
    yield raw_from_arrays(arrays, request.layout, Origin(path))
