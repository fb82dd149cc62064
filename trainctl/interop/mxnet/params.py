"""A .params file: MXNet's list of named arrays, little-endian.

    uint64 0x112, uint64 0, uint64 count, the arrays, uint64 count, the names (uint64 length, bytes)

Every size is held against the bytes that are left before it is used. Dense values stay on disk until they are read.
"""

import math
import mmap
import os
import struct
from typing import NamedTuple

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.machine import require_memory
from trainctl.core.wording import quoted
from trainctl.data.files import open_bytes

FILE_MARK = struct.pack("<Q", 0x112)
MOST_ARRAYS = 100_000
# An array starts with one of these; or, up to version 0.10, with its number of axes.
_WIDE_SIZES, _WITH_STORAGE, _NUMPY_SHAPES = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_MOST_AXES = 32
_DENSE, _ROW_SPARSE = 0, 1
_TYPES = dict(enumerate(["<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8", "?"]))
_OTHER_FILES = {
    b"version https://git-lfs": "It is a Git LFS pointer: fetch the file with `git lfs pull`.",
    b"\x1f\x8b": "It is compressed: unpack it first.",
    b"PK": "It is a zip archive: unpack it first.",
    b"{": "It looks like JSON: name the symbol file first, and then the parameters.",
}


class Params(NamedTuple):
    path: str
    arrays: dict[str, Array]  # read-only, in their stored types, and named without `arg:` or `aux:`


class _Reader:
    def __init__(self, path: str, content: mmap.mmap) -> None:
        self._path, self._content, self._position = path, content, 2 * len(FILE_MARK)
        self._unpacked = 0  # bytes, of sparse arrays
        self.place = "its header"

    def damaged(self, problem: str) -> DataError:
        return DataError(f"{self._path} is damaged: {self.place} {problem}. Copy or download it again.")

    def _advance(self, size: int) -> int:
        start, self._position = self._position, self._position + size
        if self._position > len(self._content):
            raise DataError(
                f"{self._path} is truncated or damaged: {self.place} reaches past its end, at "
                f"{len(self._content):,} bytes. Copy or download it again."
            )
        return start

    def numbers(self, code: str, count: int = 1) -> tuple[int, ...]:
        return struct.unpack_from(f"<{count}{code}", self._content, self._advance(count * struct.calcsize(f"<{code}")))

    def name(self) -> str:
        start = self._advance(*self.numbers("Q"))
        return self._content[start : self._position].decode(errors="replace")

    def _shape(self, axes: int, code: str = "q") -> tuple[int, ...]:
        if not 0 <= axes <= _MOST_AXES:
            raise self.damaged(f"has {axes:,} axes")
        shape = self.numbers(code, axes)
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
            raise self.damaged(f"has the shape {shape}")
        return shape

    def _type(self) -> str:
        (flag,) = self.numbers("i")
        if flag not in _TYPES:
            raise DataError(f"{self._path}: {self.place} has the unknown type {flag}. Save the model in float32.")
        return _TYPES[flag]

    def _values(self, shape: tuple[int, ...], dtype: str) -> Array:
        start = self._advance(math.prod(shape) * np.dtype(dtype).itemsize)
        return np.frombuffer(self._content, dtype, math.prod(shape), start).reshape(shape)

    def array(self) -> Array:
        (mark,) = self.numbers("I")
        (storage,) = self.numbers("i") if mark in (_WITH_STORAGE, _NUMPY_SHAPES) else (_DENSE,)
        if storage not in (_DENSE, _ROW_SPARSE, -1):
            raise DataError(f"{self._path}: {self.place} is neither dense nor row_sparse. Save it as a dense array.")
        stored_shape = self._shape(self.numbers("i")[0]) if storage == _ROW_SPARSE else None
        is_marked = mark in (_WIDE_SIZES, _WITH_STORAGE, _NUMPY_SHAPES)
        (axes,) = self.numbers("i") if is_marked else (mark,)
        if axes == (-1 if mark == _NUMPY_SHAPES else 0):  # an array that was never given values
            return np.empty(0, np.float32)
        shape = self._shape(axes, "q" if is_marked else "I")
        self.numbers("i", 2)  # the device that it was on
        dtype = self._type()
        return self._values(shape, dtype) if stored_shape is None else self._from_rows(shape, stored_shape, dtype)

    def _from_rows(self, shape: tuple[int, ...], stored_shape: tuple[int, ...], dtype: str) -> Array:
        index_type, index_shape = self._type(), self._shape(self.numbers("i")[0])
        rows, indices = self._values(stored_shape, dtype), self._values(index_shape, index_type)
        fits = indices.ndim == 1 and indices.dtype.kind == "i" and shape and stored_shape == (len(indices), *shape[1:])
        if not fits or ((indices < 0) | (indices >= shape[0])).any():
            raise self.damaged("has rows that do not fit its shape")
        self._unpacked += math.prod(shape) * rows.itemsize
        require_memory(self._unpacked, f"{self._path}: {self.place}, of shape {shape},", "Is it damaged?", DataError)
        dense = np.zeros(shape, dtype)
        dense[indices] = rows
        return dense

    def finish(self) -> None:
        if extra := len(self._content) - self._position:
            raise self.damaged(f"is followed by {extra:,} more bytes")


def read_params(path: str) -> Params:
    with open_bytes(path, unpack=False) as file:
        if not (start := file.read(64)).startswith(FILE_MARK):
            known = (advice for mark, advice in _OTHER_FILES.items() if start.startswith(mark))
            usual = "`save_checkpoint` and Gluon's `export` write one as PREFIX-0000.params."
            state = "is not an MXNet parameter file" if os.path.getsize(path) else "is empty"
            raise DataError(f"{path} {state}. {next(known, usual)}")
        reader = _Reader(path, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    (count,) = reader.numbers("Q")
    if count > MOST_ARRAYS:
        raise reader.damaged(f"counts {count:,} arrays, but the limit is {MOST_ARRAYS:,}")
    arrays = []
    for number in range(1, count + 1):
        reader.place = f"array {number:,} of {count:,}"
        arrays.append(reader.array())
    reader.place = "the list of names"
    (names,) = reader.numbers("Q")
    if count and not names:
        raise DataError(f"{path} contains arrays without names. Save the model with `save_checkpoint` or `export`.")
    if names != count:
        raise reader.damaged(f"has {names:,} entries for {count:,} arrays")
    named: dict[str, Array] = {}
    for array in arrays:
        name = reader.name()
        name = name[4:] if name.startswith(("arg:", "aux:")) else name
        if name in named and not np.array_equal(named[name], array):
            raise reader.damaged(f"gives {quoted(name)} to two different arrays")
        named[name] = array
    reader.finish()
    return Params(path, named)
