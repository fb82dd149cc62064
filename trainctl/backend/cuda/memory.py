"""What a kernel's pointers point at: a program's own buffers, and the host's arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainctl.backend.cpu.runtime.buffers import Allocation
from trainctl.backend.cuda.driver import Gpu, Owned
from trainctl.backend.tensor import RowSet
from trainctl.core.arrays import Array, DTypeLike


class Room:
    """Bytes on the GPU that can grow, and so move. What they held is then lost."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.address = gpu, 0
        self._memory: Owned | None = None

    @functools.cached_property
    def next(self) -> "Room":
        """Another, for the programs that go on from those in this one."""
        return Room(self._gpu)

    def grow(self, size: int, what: str, advice: str) -> None:
        if self._memory is None or size > self._memory.size:
            self._memory, self.address = None, 0  # first, to make room
            self._memory = self._gpu.allocate(max(size, 1), what, advice)
            self.address = self._memory.value


class Temporary(Allocation):
    """It has a place in a room from its first use to its last."""

    room: Room

    @property
    def address(self) -> int:
        return self.room.address + self.offset


class HostArray:
    """An array that kernels use, or none. Unless they can reach it where it lies, it is copied for each run.

    A `constant` one is copied once, and a `written` one is also copied back.
    """

    def __init__(self, gpu: Gpu, array: Array | None = None, constant: bool = False, written: bool = False) -> None:
        self._gpu, self._room, self._constant, self.written = gpu, Room(gpu), constant, written
        self.address = 0
        self.point_at(array)

    def point_at(self, array: Array | None) -> None:
        assert array is None or array.flags.c_contiguous
        self._array, self._is_new = array, True
        self._is_copied = array is not None and not self._gpu.reaches(array)

    def before_run(self, prefetches: bool) -> None:
        if self._array is None:
            self.address = 0
        elif not self._is_copied:
            if prefetches or not self.address:  # pages that the host has touched would come back one fault at a time
                self._gpu.prefetch(self._array)
            self.address = self._array.ctypes.data
        elif self._is_new or not self._constant:
            advice = "The data and the network must fit the GPU's memory together. Use less of either, or --device cpu."
            self._room.grow(self._array.nbytes, "An array", advice)
            self._gpu.upload(self._room.address, self._array)
            self.address = self._room.address
        self._is_new = False

    def after_run(self) -> None:
        if self.written and self._is_copied and self._array is not None:
            self._gpu.download(self._array, self.address)


class Buffer:
    """Elements of some memory. `buffer[n:]` starts n elements later, as an array's slice does."""

    def __init__(self, memory: Temporary | HostArray, dtype: DTypeLike, start: int = 0) -> None:
        self.memory, self._start = memory, start
        self.dtype: np.dtype[Any] = np.dtype(dtype)

    def __getitem__(self, rest: slice) -> "Buffer":
        return Buffer(self.memory, self.dtype, self._start + rest.start)

    @property
    def address(self) -> int:
        return self.memory.address + self._start * self.dtype.itemsize


class Table(HostArray):
    """Integers and the addresses of host arrays, which must be ready for a run before it is."""

    def __init__(self, gpu: Gpu, entries: Sequence[Buffer | int]) -> None:
        self._entries, self._words = entries, np.zeros(len(entries), np.int64)
        super().__init__(gpu, self._words)

    def before_run(self, prefetches: bool) -> None:
        self._words[:] = [entry.address if isinstance(entry, Buffer) else entry for entry in self._entries]
        super().before_run(prefetches)


class SpreadRows:
    """A sparse gradient as kernels have it: a whole table, with a flag for each row that is touched.

    Between runs the rows are in the set, and the table is zero.
    """

    def __init__(self, gpu: Gpu, rows: RowSet) -> None:
        self._rows = rows
        self.values = gpu.zeros(rows.table_rows * rows.width).reshape(-1, rows.width)
        self.touched = gpu.zeros(rows.table_rows)

    def spread(self) -> None:
        self.values[self._rows.ids], self.touched[self._rows.ids] = self._rows.values, 1
        self._rows.clear()

    def collect(self) -> None:
        ids = np.flatnonzero(self.touched)
        self._rows.add(ids, self.values[ids])
        self.values[ids] = self.touched[ids] = 0
