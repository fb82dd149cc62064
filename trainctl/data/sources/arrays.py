"""Arrays by name: in files, which are read whole or some examples at a time, or in memory."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.wording import listed
from trainctl.data import limits
from trainctl.data.batch import Batch, Origin, Padded
from trainctl.data.files import read_into, reading
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.sources.base import ARRAY, LABELS, Request, Source

LENGTHS = "lengths"


class StoredArray(msgspec.Struct):
    """An array whose header has been read. `file` stands at its first value."""

    name: str  # for messages
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    file: BinaryIO | None = None
    fortran_order: bool = False
    mappable: bool = False
    whole: Array | None = None
    _done: int = 0

    def take(self, count: int) -> Array:
        """The next `count` examples, or those that are left."""
        total, *dims = self.shape
        start, self._done = self._done, min(self._done + count, total)
        if self.whole is None and self.fortran_order:
            self.whole = self._read(self.shape[::-1]).T
        return self._read((self._done - start, *dims)) if self.whole is None else self.whole[start : self._done]

    def first(self, count: int) -> Array:
        """Left on disk, if it can be."""
        if self.file is None or not self.mappable:
            return self.take(count)
        return np.asarray(np.memmap(self.file, self.dtype, "r", self.file.tell(), self.shape))[:count]

    def _read(self, shape: tuple[int, ...]) -> Array:
        assert self.file is not None
        size = math.prod(shape) * self.dtype.itemsize
        advice = "Set `limit`, or save the arrays in C order as a folder of .npy files, which is read from disk."
        limits.check_fits(size, f"{self.name}, of shape {self.shape},", advice)
        content = np.empty(size, np.uint8)
        finished = self._done == self.shape[0] or self.fortran_order
        with reading(self.name):
            if read_into(self.file, content.data) < size:
                raise DataError(f"{self.name} is incomplete: it has too little data for its shape, {self.shape}.")
            if finished and self.file.read(1):  # reaching the end also makes gzip and zip check their checksums
                raise DataError(f"{self.name} is damaged: it has too much data for its shape, {self.shape}.")
        return content.view(self.dtype).reshape(shape)


class Arrays(Source):
    """A column is an array, by its name. Files call the input `data` x."""

    @abstractmethod
    def opened(self) -> contextlib.AbstractContextManager[dict[str, StoredArray]]: ...

    def _are_labels(self, key: str) -> bool:
        return key == LABELS or key in self.request.label_columns

    def chosen(self, stored: Mapping[str, StoredArray], columns: Sequence[str]) -> dict[str, StoredArray]:
        """With any `lengths`; checked to be there, of a usable type, and equally many."""
        found: dict[str, StoredArray] = {}
        for column in [*columns, *[LENGTHS] * (LENGTHS in stored)]:
            key = DEFAULT_INPUT if column == ARRAY and ARRAY not in stored and DEFAULT_INPUT in stored else column
            if key not in stored:
                purpose = "the labels" if self._are_labels(key) else "an input of the network"
                advice = " Name the arrays when saving, as in numpy.savez(FILE, x=inputs, y=labels)."
                advice *= key in (ARRAY, LABELS) and self.path.endswith(".npz")
                raise DataError(
                    f"{self.path} has no array {key!r}, {purpose}. It has {listed(stored) or 'none'}.{advice}"
                )
            array = found[column] = stored[key]
            if array.dtype.kind not in ("biufUS" if self._are_labels(key) else "biuf") or not array.dtype.itemsize:
                raise DataError(f"{self.path}: {key!r} has the type {array.dtype}. Save it as integers or floats.")
            if not array.shape or 0 in array.shape:
                raise DataError(f"{self.path}: {key!r} has the shape {array.shape}, so it contains no examples.")
            if (size := math.prod(array.shape[1:])) >= 2**31:
                raise DataError(f"{self.path}: an example of {key!r} has {size:,} values; the limit is 2,147,483,647.")
            if array.shape[0] != (count := found[columns[0]].shape[0]):
                raise DataError(
                    f"{self.path}: {columns[0]!r} has {count:,} examples and {key!r} has {array.shape[0]:,}."
                )
        return found

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        request = self.request
        with self.opened() as stored:
            arrays = self.chosen(stored, columns)
            count = step = arrays[columns[0]].shape[0]
            if request.streams and arrays[columns[0]].whole is None:
                sizes = (math.prod(array.shape[1:]) for array in arrays.values())
                step = limits.examples_per_block(max(*sizes, request.values_per_example))
            for start in range(0, count, step):
                rows = {
                    key: count if self._are_labels(key) or key == LENGTHS else request.rows or count for key in arrays
                }
                values = {key: a.take(step) if request.new_file else a.first(rows[key]) for key, a in arrays.items()}
                origin = Origin.of_examples(self.path, min(step, count - start), start)
                yield Batch({key: Padded(values[key], values.get(LENGTHS)) for key in columns}, origin)


class MemoryArrays(Arrays):
    def __init__(self, name: str, data: Mapping[str, Any], request: Request) -> None:
        super().__init__(name, request)
        try:
            self._arrays = {key: np.asarray(values) for key, values in data.items() if values is not None}
        except ValueError:
            raise DataError("The examples differ in shape. Pad sequences to one length, and give `lengths`.") from None

    def opened(self) -> contextlib.AbstractContextManager[dict[str, StoredArray]]:
        return contextlib.nullcontext(
            {key: StoredArray(key, a.shape, a.dtype, whole=a) for key, a in self._arrays.items()}
        )
