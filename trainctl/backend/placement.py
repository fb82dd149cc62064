"""Offsets for buffers in one stretch of memory, so that those whose lifetimes do not overlap share it."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

LINE = 64  # bytes of a cache line
FOREVER = 2**62


class Placed:
    """`size` bytes."""

    def __init__(self, size: int) -> None:
        self.size, self.offset = size, 0
        self.permanent = False  # it outlasts its program, for those that go on from it


Item = TypeVar("Item", bound=Placed)


class Lifetime(NamedTuple):
    first: int
    last: int


def fit(allocations: Sequence[Item], lives: Mapping[Item, Lifetime], fixed: Container[Item]) -> None:
    """Each in turn takes the lowest gap that is free for all of its lifetime."""
    # Entry 0 is always there, and bounds the lowest and the highest gap.
    first, last = np.array([(-1, FOREVER), *(lives[item] for item in allocations)]).T
    starts, ends = np.full(len(first), FOREVER), np.zeros(len(first), np.int64)
    for index, allocation in enumerate(allocations, 1):
        # The extra line keeps buffers whose sizes are powers of two out of each other's cache sets.
        span = -(-allocation.size // LINE) * LINE + LINE
        if allocation not in fixed:
            rivals = (first[:index] <= last[index]) & (last[:index] >= first[index])
            # However the rivals overlap each other, a gap runs from their n-th end to the start after their n-th.
            lows, highs = ends[:index][rivals], starts[:index][rivals]
            lows.sort()
            highs.sort()
            allocation.offset = int(lows[(highs - lows >= span).argmax()])
        starts[index], ends[index] = allocation.offset, allocation.offset + span
