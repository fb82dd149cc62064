"""Memory that is asked for while a program is written, and placed in an arena once its lifetime is known."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trainctl.backend.cpu.kernels.constants import POISON_BYTE
from trainctl.backend.cpu.runtime import memory
from trainctl.backend.cpu.runtime.memory import Cell, address_of
from trainctl.backend.placement import Placed
from trainctl.core.arrays import Array, DTypeLike

_NESTED = tuple, list


class Arena:
    """Bytes that can grow, and so move. Programs are linked again when they have."""

    def __init__(self) -> None:
        self.memory: Array = np.zeros(0, np.uint8)
        self.address = 0

    def grow(self, size: int, kept: int = 0, poisoned: bool = False) -> None:
        """The first `kept` bytes stay as they are."""
        if size > len(self.memory):
            grown = memory.zeros(size, np.uint8)
            if poisoned:
                grown[:] = POISON_BYTE
            grown[:kept] = self.memory[:kept]
            self.memory, self.address = grown, address_of(grown)


class Allocation(Placed):
    """In the arena of the thread `owner`."""

    def __init__(self, size: int, owner: int) -> None:
        super().__init__(size)
        self.owner = owner
        self.arena: Arena | None = None


class Buffer:
    """`size` elements of an allocation. `buffer[n:]` starts n elements later, as an array's slice does."""

    def __init__(self, allocation: Allocation, size: int, dtype: np.dtype[Any], start: int = 0) -> None:
        self.allocation, self.size, self.dtype, self._start = allocation, size, dtype, start

    @classmethod
    def new(cls, size: int, dtype: DTypeLike, owner: int) -> "Buffer":
        """Its content is undefined until it is written."""
        kind = np.dtype(dtype)
        return cls(Allocation(size * kind.itemsize, owner), size, kind)

    def __getitem__(self, rest: slice) -> "Buffer":
        return Buffer(self.allocation, self.size - rest.start, self.dtype, self._start + rest.start)

    @property
    def address(self) -> int:
        allocation = self.allocation
        assert allocation.arena is not None, "the buffer has not been placed"
        return allocation.arena.address + allocation.offset + self._start * self.dtype.itemsize


class Addresses:
    """A table of pointers, which is filled when its program is linked."""

    def __init__(self, targets: Sequence[Buffer | Array]) -> None:
        self.targets = targets

    def table(self) -> Array:
        return memory.table([item.address if isinstance(item, Buffer) else address_of(item) for item in self.targets])


class Pointing(Cell):
    """A pointer to somewhere in `target`, which an earlier kernel works out."""

    def __init__(self, array: Array, target: Buffer | Array) -> None:
        super().__init__(array=array)
        self.target = target


def allocations_in(items: Iterable[object]) -> Iterator[Allocation]:
    """Those that a kernel can reach through these arguments, which may be nested."""
    for item in items:
        if type(item) is Buffer:
            yield item.allocation
        elif type(item) is Pointing:
            yield from allocations_in((item.target,))
        elif type(item) is Addresses:
            yield from allocations_in(item.targets)
        elif isinstance(item, _NESTED):
            yield from allocations_in(item)
