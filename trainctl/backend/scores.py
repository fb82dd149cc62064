"""What the loss adds up as a program runs. Each thread has counters of its own, as `kernels.losses` describes them."""

from typing import NamedTuple

import numpy as np

from trainctl.backend.cpu.kernels.constants import LOG_LOSS, LOSS, TARGETS, WINDOW_SUMS
from trainctl.backend.cpu.runtime import memory
from trainctl.core.arrays import Array


class Sums(NamedTuple):
    targets: int
    loss: float
    log_loss: float  # without class weights or smoothing
    columns: Array  # (4, outputs): Σerror², Σ|error|, Σy and Σy², where the labels are numbers

    @classmethod
    def unpacked(cls, flat: Array) -> "Sums":
        return cls(
            int(flat[TARGETS]), float(flat[LOSS]), float(flat[LOG_LOSS]), flat[WINDOW_SUMS:].reshape(4, -1).copy()
        )

    def packed(self) -> Array:
        flat = np.concatenate([np.zeros(WINDOW_SUMS), self.columns.ravel()])
        flat[[TARGETS, LOSS, LOG_LOSS]] = self.targets, self.loss, self.log_loss
        return flat


class Counters(NamedTuple):
    sums: Array  # packed
    counts: Array  # each class's hits, guesses and labels, then the unseen labels
    ranks: Array  # the labels that 0, 1… classes come before


class Scores:
    def __init__(self, classes: int, columns: int, max_rank: int) -> None:
        self.classes, self.columns, self.max_rank = classes, columns, max_rank
        self.threads: list[Counters] = []
        self.of_thread(0)

    def of_thread(self, thread: int) -> Counters:
        while len(self.threads) <= thread:
            sums = memory.zeros(WINDOW_SUMS + 4 * self.columns, np.float64)
            counts, ranks = (memory.zeros(size + 1, np.int64) for size in (3 * self.classes, self.max_rank))
            self.threads.append(Counters(sums, counts, ranks))
        return self.threads[thread]

    def sums(self) -> Array:
        """Packed, over all threads."""
        return np.asarray(sum(counters.sums for counters in self.threads))

    def counts(self) -> Array:
        """The counts and then the ranks, over all threads."""
        return np.asarray(sum(np.concatenate(counters[1:]) for counters in self.threads))

    def clear(self) -> None:
        for counters in self.threads:
            for array in counters:
                array[:] = 0
