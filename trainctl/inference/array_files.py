"""Writes an .npz a batch at a time, so that its arrays never have to fit in memory."""

import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from trainctl.core.arrays import Array
from trainctl.store.ownership import result_file


class _Spool:
    """The batches of one array, kept on disk: an .npy header needs the whole shape, which is known only at the end."""

    def __init__(self, file: IO[bytes], first: Array) -> None:
        self._file = file
        self._dtype = first.dtype
        self._dims = first.shape[1:]
        self._examples = self._batches = 0

    def append(self, batch: Array, dims: tuple[int, ...]) -> None:
        np.save(self._file, batch, allow_pickle=False)
        self._dims = tuple(map(max, self._dims, dims))
        self._dtype = np.promote_types(self._dtype, batch.dtype)  # text is as wide as its longest
        self._examples += len(batch)
        self._batches += 1

    def copy_to(self, entry: IO[bytes]) -> None:
        shape = (self._examples, *self._dims)
        np.lib.format.write_array_header_1_0(entry, {"descr": self._dtype.str, "fortran_order": False, "shape": shape})
        self._file.seek(0)
        for _ in range(self._batches):
            batch = np.load(self._file)
            # One long sequence elsewhere in the file can make this batch's padding huge, so pad one example at a time.
            for part in [batch] if batch.shape[1:] == self._dims else batch[:, None]:
                entry.write(pad_to(part, self._dims).astype(self._dtype, copy=False).tobytes())


class ArrayFile:
    """Named arrays that grow along their first axis. Batches of different widths are padded with zeros."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder = folder
        self._stack = stack
        self._spools: dict[str, _Spool] = {}

    def append(self, arrays: dict[str, Array], dims: dict[str, tuple[int, ...]] | None = None) -> None:
        """`dims` are those that some arrays' examples are to be padded to, at the least."""
        for name, batch in arrays.items():
            if name not in self._spools:
                # Beside the result rather than in /tmp, which is often held in memory.
                file = self._stack.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
                self._spools[name] = _Spool(file, batch)
            self._spools[name].append(batch, (dims or {}).get(name, batch.shape[1:]))

    def copy_to(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for name, spool in self._spools.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    spool.copy_to(entry)


@contextmanager
def array_file(path: Path, overwrite: bool = False) -> Iterator[ArrayFile]:
    with result_file(path, overwrite) as file, ExitStack() as stack:
        arrays = ArrayFile(path.parent, stack)
        yield arrays
        arrays.copy_to(file)


def pad_to(batch: Array, dims: tuple[int, ...]) -> Array:
    """`batch` with zeros added, so that each example has the shape `dims`."""
    if batch.shape[1:] == dims:
        return batch
    padded = np.zeros((len(batch), *dims), batch.dtype)
    padded[tuple(map(slice, batch.shape))] = batch
    return padded
