"""How a micro-batch is shared out.

It is cut among the replicas (each rank's contexts), and a replica's share among its lanes. A lane runs the whole graph
on its examples. Either each thread has a lane, or a replica has one lane, whose threads divide each operation.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.examples import Examples
from trainctl.ir.graph import Value


class Ranks(Protocol):
    """The processes that share each micro-batch, and their collectives. A `plan_…` method returns one to call."""

    rank: int
    size: int

    def sum(self, array: Array) -> None: ...

    def plan_sum(self, values: Array) -> Callable[[], None]: ...

    def plan_sum_scatter(self, values: Array, counts: Sequence[int]) -> Callable[[], None]: ...

    def plan_gather(self, values: Array, counts: Sequence[int]) -> Callable[[], None]: ...

    def concatenate(self, *arrays: Array) -> list[Array]: ...


class Capacity(NamedTuple):
    """The most examples in a share of a micro-batch, and their most steps in each input that has steps."""

    examples: int
    steps: tuple[tuple[str, int], ...] = ()

    def rows(self, value: Value) -> int:
        if value.lengths is None:
            return self.examples * value.rows_per_example
        rows = value.lengths.most or dict(self.steps)[value.lengths.source]
        for margin, stride in value.lengths.windows:
            rows = (rows + self.examples * max(margin + stride, 0)) // stride
        return rows


class Lanes(NamedTuple):
    contexts: int
    per_context: int
    threads_each: int
    capacity: Capacity  # of each
    ranks: Ranks | None = None

    @property
    def total(self) -> int:
        """In this process."""
        return self.contexts * self.per_context

    def place(self, lane: int) -> tuple[int, int, int, int]:
        """Its replica and their number, then its number within the replica and how many are there."""
        context, within = divmod(lane, self.per_context)
        rank, ranks = (self.ranks.rank, self.ranks.size) if self.ranks else (0, 1)
        return rank * self.contexts + context, ranks * self.contexts, within, self.per_context


class Workload(NamedTuple):
    """The micro-batches that a program is for, as the two ways to share them."""

    by_examples: Lanes
    by_operations: Lanes
    threads: int  # if there are fewer than contexts, a thread takes several in turn
    device: str

    @classmethod
    def of(
        cls,
        examples: Examples,
        batch: int,
        contexts: int,
        threads: int,
        ranks: Ranks | None = None,
        rounded: bool = False,
        *,
        device: str,
    ) -> "Workload":
        """For micro-batches of up to `batch` of these examples. If `rounded` up, similar sizes share a program."""
        columns, size = examples.inputs.items(), _rounded_up if rounded else int
        lengths = {name: np.sort(c.lengths[examples.indices]) for name, c in columns if c.lengths is not None}

        def capacity(count: int) -> Capacity:
            return Capacity(size(count), tuple((name, size(int(own[-count:].sum()))) for name, own in lengths.items()))

        share, each = -(-batch // (contexts * (ranks.size if ranks else 1))), max(1, threads // contexts)
        lanes = min(each, share)
        by_examples = Lanes(contexts, lanes, 1, capacity(-(-share // lanes)), ranks)
        return cls(by_examples, Lanes(contexts, 1, each, capacity(share), ranks), threads, device)


def _rounded_up(size: int) -> int:
    """To one of four sizes per doubling."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step
