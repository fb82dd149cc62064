"""What may change between runs of a program without compiling it again: the arrays that it reads and writes."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from trainctl.backend.cuda.driver import Gpu
from trainctl.backend.cuda.feed import Feed
from trainctl.backend.cuda.memory import Buffer, HostArray, Mirrored
from trainctl.core.examples import Column

TOTAL, WINDOW, BATCH, POSITION, FIRST_POSITION, SEED, EPOCH, PAST, _NUMBERS = range(9)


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
        self.caches: defaultdict[str, Mirrored] = defaultdict(lambda: Mirrored(gpu, written=True))
        self.order = HostArray(gpu)  # from FIRST_POSITION on
        self.numbers = np.zeros(_NUMBERS, np.int64)
        self._numbers = Buffer(HostArray(gpu, self.numbers), np.int64)

    def number(self, which: int) -> Buffer:
        return self._numbers[which : which + 1]

    def with_feeds(self, columns: Mapping[Hashable, Column]) -> "Ports":
        """The same ports, and some more to read from."""
        ports = copy.copy(self)
        ports.feeds = self.feeds | {name: Feed(self._gpu, column) for name, column in columns.items()}
        return ports
