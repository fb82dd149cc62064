"""What may change between runs of a program without compiling it again: the arrays that it reads and writes."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from trainctl.backend.cuda.arguments import Source
from trainctl.backend.cuda.driver import Gpu
from trainctl.backend.cuda.memory import Buffer, HostArray
from trainctl.core.arrays import Array
from trainctl.core.examples import Column

TOTAL, WINDOW, BATCH, POSITION, FIRST_POSITION, SEED, EPOCH, PAST, _NUMBERS = range(9)


class Feed:
    """Where an Input reads. A copy of a stretch of its column stays on the GPU."""

    def __init__(self, gpu: Gpu, column: Column) -> None:
        self._arrays = values, starts, lengths, first, scale = [HostArray(gpu, constant=True) for _ in range(5)]
        self.values, self.scale = Buffer(values, column.values.dtype), Buffer(scale, np.float32)
        self.source = Source(*(Buffer(array, np.int64) for array in (starts, lengths, first)))
        self.point_at(column)

    def point_at(self, column: Column) -> None:
        assert column.values.dtype == self.values.dtype
        self._column, self._held = column, range(0)

    def holds(self, examples: Array) -> bool:
        return not len(examples) or (int(examples.min()) in self._held and int(examples.max()) in self._held)

    def copy(self, low: int, high: int) -> None:
        """This stretch of examples, as they are when the next run begins."""
        column = self._column
        parts: list[Array | None] = [column.values[low:high], None, None]
        if column.starts is not None and column.lengths is not None and low < high:
            starts, lengths = column.starts[low:high], column.lengths[low:high]
            parts = [column.values[starts.min() : (starts + lengths).max()], starts - starts.min(), lengths]
        parts += np.array([low], np.int64), np.array([column.scale], np.float32)
        for array, part in zip(self._arrays, parts, strict=True):
            array.point_at(part)
        self._held = range(low, high)


class Ports:
    def __init__(self, gpu: Gpu, columns: Mapping[Hashable, Column]) -> None:
        self._gpu = gpu
        self.feeds = {name: Feed(gpu, column) for name, column in columns.items()}
        # An Output's array, and each example's first row there.
        self.outputs: defaultdict[str, list[HostArray]] = defaultdict(
            lambda: [HostArray(gpu, written=True), HostArray(gpu, constant=True)]
        )
        # A Recurrence's initial h and c and final h and c, each (examples, hidden) or none.
        self.states: defaultdict[tuple[str, int], list[HostArray]] = defaultdict(
            lambda: [HostArray(gpu, written=is_final) for is_final in (False, False, True, True)]
        )
        self.caches: defaultdict[str, HostArray] = defaultdict(lambda: HostArray(gpu, written=True))
        self.order = HostArray(gpu)  # from FIRST_POSITION on
        self.numbers = np.zeros(_NUMBERS, np.int64)
        self._numbers = Buffer(HostArray(gpu, self.numbers), np.int64)

    def number(self, which: int) -> Buffer:
        return self._numbers[which:]

    def with_feeds(self, columns: Mapping[Hashable, Column]) -> "Ports":
        """The same ports, and some more to read from."""
        ports = copy.copy(self)
        ports.feeds = self.feeds | {name: Feed(self._gpu, column) for name, column in columns.items()}
        return ports
