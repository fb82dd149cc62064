"""NumPy arrays: an .npz, a folder of .npy files, or a single .npy that holds x."""

import contextlib
import io
import lzma
import math
import os
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO, cast

import numpy as np

from trainctl.core.errors import DataError
from trainctl.data.files import NUMPY, binary_kind, open_bytes, size_of
from trainctl.data.sources.arrays import Arrays, StoredArray

_MOST_ARRAYS = 200
_LONGEST_HEADER = 10_000
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, NotImplementedError, UnicodeError)


class NumpyFiles(Arrays):
    @contextlib.contextmanager
    def opened(self) -> Iterator[dict[str, StoredArray]]:
        path = self.path
        with contextlib.ExitStack() as files:
            if os.path.isdir(path):
                names = _array_names(path, os.listdir(path))
                yield {name[:-4]: _npy_file(os.path.join(path, name), files) for name in names}
            elif path.lower().endswith(".npy") or binary_kind(path) == NUMPY:
                yield {"x": _npy_file(path, files)}
            else:
                try:
                    yield _archived(path, files)
                except _ZIP_ERRORS as error:
                    raise DataError(f"{path} is not a valid .npz file: {error}. Write it with numpy.savez.") from None


def _array_names(path: str, names: list[str]) -> list[str]:
    names = sorted(name for name in names if name.endswith(".npy") and not os.path.basename(name).startswith("."))
    if len(names) > _MOST_ARRAYS:
        raise DataError(f"{path} contains {len(names):,} arrays. Stack the examples into one x and one y.")
    return names


def _archived(path: str, files: contextlib.ExitStack) -> dict[str, StoredArray]:
    file = files.enter_context(open_bytes(path, unpack=False))
    stored = {}
    try:
        archive = files.enter_context(zipfile.ZipFile(file))
        names = _array_names(path, archive.namelist())
        entries = [cast(BinaryIO, files.enter_context(archive.open(name))) for name in names]
    except DataError:
        raise
    except (RuntimeError, ValueError) as error:  # a password, or a position outside the file
        raise zipfile.BadZipFile(error) from None
    for name, entry in zip(names, entries, strict=True):
        stored[name[:-4]] = _array(f"{path}: {name[:-4]!r}", entry, archive.getinfo(name).file_size)
    return stored


def _npy_file(path: str, files: contextlib.ExitStack) -> StoredArray:
    array = _array(path, files.enter_context(open_bytes(path, unpack=False)), size_of(path))
    array.mappable = not array.fortran_order
    return array


def _array(name: str, file: BinaryIO, size: int) -> StoredArray:
    """NumPy parses the header, as a literal. The values are read here, so nothing is ever unpickled."""
    try:
        with warnings.catch_warnings(action="ignore"):
            major, _ = np.lib.format.read_magic(file)
            length_bytes = file.read(2 if major == 1 else 4)
            text = file.read(min(int.from_bytes(length_bytes, "little"), _LONGEST_HEADER))
            read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            shape, fortran_order, dtype = read_header(io.BytesIO(length_bytes + text))
    except (ValueError, TypeError, IndexError, SyntaxError, tokenize.TokenError, RecursionError, MemoryError):
        raise DataError(f"{name} is not a NumPy array: its header is damaged.") from None
    shape, promised = tuple(map(int, shape)), math.prod(map(int, shape)) * dtype.itemsize
    if not dtype.hasobject and (min(shape, default=0) < 0 or len(shape) > 32 or promised != size - file.tell()):
        raise DataError(f"{name} is damaged or incomplete: its size does not fit its shape, {shape}.")
    return StoredArray(name, shape, dtype, file, fortran_order)


SOURCE = NumpyFiles
