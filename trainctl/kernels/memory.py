"""Memory that kernels are handed: aligned arrays, cells, and buffers planned inside a shared workspace.

With NUMBA_BOUNDSCHECK=1 every array and buffer ends at a page that cannot be touched and starts after guard values,
which are verified after each program. Numba's own checks do not see raw pointers.
"""

import bisect
import contextlib
import ctypes
import math
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trainctl.core.examples import Array

_LINE = 64
_LARGE, _HUGE_PAGE = 32 << 10, 2 << 20
_GUARD_BYTE = 0xFF  # NaN as a float and −1 as an integer, so that reading a guard shows too
GUARDED = os.environ.get("NUMBA_BOUNDSCHECK", "0") not in ("", "0")
_guarded: "weakref.WeakKeyDictionary[mmap.mmap, int]" = weakref.WeakKeyDictionary()  # → where its content starts


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _guarded_bytes(size: int) -> Array:
    end = -(-(size + _LINE) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, end + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    whole = np.frombuffer(pages, np.uint8)
    whole[: end - size] = _GUARD_BYTE
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(address_of(whole) + end), ctypes.c_size_t(mmap.PAGESIZE), 0):
        raise MemoryError("no guard page could be set")
    _guarded[pages] = end - size
    return whole[end - size : end]


def verify_guards() -> None:
    for pages, start in list(_guarded.items()):
        if pages[start - _LINE : start] != bytes([_GUARD_BYTE]) * _LINE:
            pages[:start] = bytes([_GUARD_BYTE]) * start
            raise IndexError("a kernel wrote before the start of a buffer")


class _HugePages:
    """Arrays that share huge pages spread evenly over the caches' sets, and seldom miss the TLB.

    A page is unmapped once its last array has gone.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rest = np.zeros(0, np.uint8)

    def take(self, size: int) -> Array:
        span = (size + _LINE - 1) // _LINE * _LINE + _LINE
        with self._lock:
            if span > len(self._rest):
                self._rest = self._mapped(-(-span // _HUGE_PAGE) * _HUGE_PAGE)
            taken, self._rest = self._rest[:size], self._rest[span:]
            if span > _HUGE_PAGE:  # a later, smaller array must not keep a large one's pages alive
                self._rest = np.zeros(0, np.uint8)
        return taken

    @staticmethod
    def _mapped(size: int) -> Array:
        try:
            pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise MemoryError(f"Unable to allocate {size:,} bytes") from None
        with contextlib.suppress(AttributeError, OSError):  # only Linux has the choice
            pages.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(pages, np.uint8)
        return whole[-address_of(whole) % _HUGE_PAGE :][:size]


_huge_pages = _HugePages()


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
    """On cache lines of its own. Pages take memory only once they are written."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    if GUARDED:
        return _guarded_bytes(size).view(dtype).reshape(shape)
    if size >= _LARGE:
        return _huge_pages.take(size).view(dtype).reshape(shape)
    raw = np.zeros(size + 2 * _LINE, np.uint8)
    start = -address_of(raw) % _LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def table(values: Any) -> Array:
    """Integers that a kernel reads."""
    given = np.asarray(values, np.int64)
    result = zeros(given.size, np.int64)
    result[:] = given.ravel()
    return result


class _Addresses(np.ndarray[Any, Any]):
    targets: Sequence[Array]


def addresses(arrays: Sequence[Array]) -> Array:
    """A table of pointers, which keeps what they point at alive."""
    result = table([address_of(array) for array in arrays]).view(_Addresses)
    result.targets = arrays
    return result


class Cell:
    """An argument that is read each time its kernel runs. Pass `array` to a kernel that sets it."""

    def __init__(self, value: float = 0, array: Array | None = None) -> None:
        self.array = zeros(1, np.float64 if isinstance(value, float) else np.int64) if array is None else array
        self._target: Array | None = None
        if array is None:
            self.set(value)

    def set(self, value: float) -> None:
        self.array[0] = value

    def point_at(self, target: Array | None) -> None:
        """Makes the cell a pointer argument, and keeps what it points at alive."""
        self._target = target
        self.set(0 if target is None else address_of(target))


class Block:
    """Bytes that can grow, and so move. Programs are linked again when they have."""

    def __init__(self) -> None:
        self.needed = 0
        self._bytes = np.zeros(0, np.uint8)

    @property
    def shortfall(self) -> int:
        """The bytes that the next use will allocate."""
        return self.needed if len(self._bytes) < self.needed else 0

    @property
    def memory(self) -> Array:
        if len(self._bytes) < self.needed:
            grown = zeros(self.needed, np.uint8)
            if GUARDED:
                grown[:] = _GUARD_BYTE
            grown[: len(self._bytes)] = self._bytes  # a backward pass may be planned after its forward pass ran
            self._bytes = grown
        return self._bytes


@dataclass(frozen=True)
class Buffer:
    """A planned stretch of a block. `buffer + n` starts n elements later."""

    block: Block
    offset: int
    size: int
    dtype: np.dtype[Any]

    def __add__(self, elements: int) -> "Buffer":
        return Buffer(self.block, self.offset + elements * self.dtype.itemsize, self.size - elements, self.dtype)


class Allocator:
    """Plans buffers in a block, first fit. Allocators that share a block overlap: only one's programs may be in use."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._gaps: list[tuple[int, int]] = []  # (start, end), sorted
        self._top = 0

    def fork(self) -> "Allocator":
        """Goes on from here, and leaves this allocator as it is."""
        other = Allocator(self._block)
        other._gaps, other._top = list(self._gaps), self._top
        return other

    @staticmethod
    def _span(size: int, dtype: np.dtype[Any]) -> int:
        # The extra line keeps buffers whose sizes are powers of two out of each other's cache sets.
        return (size * dtype.itemsize + _LINE - 1) // _LINE * _LINE + _LINE

    def take(self, size: int, dtype: DTypeLike = np.float32) -> Buffer:
        """The content is undefined."""
        kind = np.dtype(dtype)
        if GUARDED:
            alone = Block()
            alone.needed = size * kind.itemsize
            return Buffer(alone, 0, size, kind)
        span = self._span(size, kind)
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= span:
                self._gaps[index : index + 1] = [(start + span, end)] if end - start > span else []
                return Buffer(self._block, start, size, kind)
        start, self._top = self._top, self._top + span
        self._block.needed = max(self._block.needed, self._top)
        return Buffer(self._block, start, size, kind)

    def release(self, buffer: Buffer) -> None:
        if GUARDED:
            return
        start, end = buffer.offset, buffer.offset + self._span(buffer.size, buffer.dtype)
        index = bisect.bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        if end == self._top:
            self._top = start
        else:
            self._gaps.insert(index, (start, end))
