"""Summing a window's gradients over threads, contexts and ranks.

Each way of doing so writes a thread's steps before and after `exchange`, the one step that talks to other ranks. Then
`squares` holds each thread's sum of squares for each parameter, and the gradients that were summed are zero.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from trainctl.backend.gradient_buffers import drain
from trainctl.backend.lanes import Ranks
from trainctl.backend.runtime import memory
from trainctl.backend.runtime.memory import even_slice
from trainctl.backend.runtime.row_set import RowList, RowSet
from trainctl.backend.runtime.steps import Steps
from trainctl.backend.tensor import Trainable
from trainctl.core.examples import Array


class OptimizerState(Protocol):
    """Of one parameter. Each rank in `shards` holds a stretch of it, or every n-th row if the gradient is sparse."""

    name: str
    count: int  # of the parameter's updates

    @property
    def parameter(self) -> Trainable: ...

    @property
    def shards(self) -> Ranks: ...

    @property
    def states(self) -> list[Array]: ...

    @property
    def residuals(self) -> list[Array]:
        """What compression has not yet sent, for each context."""

    def shard(self, rank: int) -> slice: ...


class Member(NamedTuple):
    """A parameter that takes part in an update."""

    state: OptimizerState
    gradients: list[list[Any]]  # for each context, its own and its spares
    squares: list[Array]  # a double for each thread
    numbers: Array  # its lr_mult, wd_mult and count of updates

    @property
    def all_gradients(self) -> list[Any]:
        return [gradient for context in self.gradients for gradient in context]

    @property
    def owned(self) -> slice:
        return self.state.shard(self.state.shards.rank)


class LocalSum:
    """Dense gradients within one process. The first context's gradient becomes the total."""

    def __init__(self, members: Sequence[Member], threads: int) -> None:
        self.members, self.threads = members, threads
        self.totals = [member.gradients[0][0] for member in members]  # each covers the stretch that this rank owns

    def before(self, steps: Steps, thread: int) -> None:
        for member, total in zip(self.members, self.totals, strict=True):
            part = even_slice(len(total), thread, self.threads)
            drain(steps, total[part], True, member.all_gradients[1:], part.start, member.squares[thread])

    def exchange(self) -> None:
        """Nothing travels."""

    def after(self, steps: Steps, thread: int) -> None:
        """`before` has done it all."""


class FlatSum(LocalSum):
    """Dense gradients across ranks, in one flat buffer. It lies shard by shard, so that each rank's is one stretch."""

    def __init__(self, members: Sequence[Member], threads: int, cluster: Ranks, shards: Ranks) -> None:
        self.members, self.threads, self._cluster, self._shards = members, threads, cluster, shards
        stretches = [[member.state.shard(rank) for member in members] for rank in range(shards.size)]
        sizes = [[stretch.stop - stretch.start for stretch in row] for row in stretches]
        self._counts = [sum(row) for row in sizes]
        self._flat = memory.zeros(sum(self._counts))
        pieces = iter(np.split(self._flat, np.cumsum(sizes, dtype=np.int64)))
        self._pieces = [
            [(member, stretch, next(pieces)) for member, stretch in zip(members, row, strict=True)] for row in stretches
        ]
        self.totals = [piece for _, _, piece in self._pieces[shards.rank]]
        self._gather_weights = shards.plan_gather(self._flat, self._counts)

    @cached_property
    def _exchange(self) -> Callable[[], None]:
        if self._shards.size > 1:
            return self._cluster.plan_sum_scatter(self._flat, self._counts)
        return self._cluster.plan_sum(self._flat)

    def before(self, steps: Steps, thread: int) -> None:
        for row in self._pieces:
            for member, stretch, piece in row:
                part = even_slice(len(piece), thread, self.threads)
                drain(steps, piece[part], False, member.all_gradients, stretch.start + part.start)

    def exchange(self) -> None:
        self._exchange()

    def after(self, steps: Steps, thread: int) -> None:
        for member, total in zip(self.members, self.totals, strict=True):
            drain(steps, total[even_slice(len(total), thread, self.threads)], True, [], 0, member.squares[thread])

    def pull(self) -> None:
        """After a sharded update, every rank gets the others' new weights."""
        for member, stretch, piece in self._pieces[self._shards.rank]:
            piece[:] = member.state.parameter.storage[stretch]
        self._gather_weights()
        for row in self._pieces:
            for member, stretch, piece in row:
                member.state.parameter.storage[stretch] = piece


class CompressedSum(FlatSum):
    """Dense gradients as two bits a value. Every replica's codes reach every rank, which decodes what it owns."""

    def __init__(
        self, members: Sequence[Member], threads: int, cluster: Ranks, shards: Ranks, threshold: float, window: Array
    ) -> None:
        super().__init__(members, threads, cluster, shards)
        self._threshold, self._window = threshold, window
        *self._starts, size = np.cumsum([0, *(-(-member.state.parameter.size // 4) for member in members)]).tolist()
        self._codes = memory.zeros((cluster.size, len(members[0].gradients), size), np.uint8)

    def before(self, steps: Steps, thread: int) -> None:
        for member, start in zip(self.members, self._starts, strict=True):
            part = even_slice(member.state.parameter.size, thread, self.threads)
            contexts = zip(member.gradients, member.state.residuals, self._codes[self._cluster.rank], strict=True)
            for (gradient, *spares), residual, codes in contexts:
                drain(steps, gradient[part], True, spares, part.start)
                values = residual[part], gradient[part], part.stop - part.start
                steps.call(
                    "compression.encode", codes[start + part.start // 4 :], *values, self._threshold, self._window
                )

    @cached_property
    def _exchange(self) -> Callable[[], None]:
        return self._cluster.plan_gather(self._codes.ravel(), [self._codes[0].size] * self._cluster.size)

    def after(self, steps: Steps, thread: int) -> None:
        ranks, contexts, size = self._codes.shape
        for member, start, total in zip(self.members, self._starts, self.totals, strict=True):
            part = even_slice(len(total), thread, self.threads)
            codes = self._codes.ravel()[start + (member.owned.start + part.start) // 4 :]
            steps.call(
                "compression.decode", total[part], codes, ranks * contexts, size, len(total[part]), self._threshold
            )
        super().after(steps, thread)


class RowSum:
    """One sparse gradient. Each thread collects the rows that it owns, and only touched rows travel."""

    def __init__(self, member: Member, threads: int, cluster: Ranks, lazy: bool) -> None:
        self.member, self._cluster, self._lazy = member, cluster, lazy
        self._shards = member.state.shards
        self.totals = [RowSet(*member.state.parameter.shape) for _ in range(threads)]
        self._received = RowList()

    def reserve(self, rows: int) -> None:
        for total in self.totals:
            total.clear()
            total.reserve(rows)

    def _collect(self, steps: Steps, thread: int, sources: Sequence[RowSet | RowList], shards: tuple[int, int]) -> None:
        total = self.totals[thread]
        steps.call("rows.clear", total.header)
        for source in sources:
            steps.call("rows.merge", total.header, source.header, *shards, thread, len(self.totals))

    def before(self, steps: Steps, thread: int) -> None:
        self._collect(steps, thread, self.member.all_gradients, (0, 1))

    def exchange(self) -> None:
        ids, rows = self._cluster.concatenate(
            np.concatenate([total.ids for total in self.totals]),
            np.concatenate([total.values for total in self.totals]),
        )
        self._received.point_at(ids, rows)
        self.reserve(len(ids))

    def after(self, steps: Steps, thread: int) -> None:
        if self._cluster.size > 1:
            self._collect(steps, thread, [self._received], (self._shards.rank, self._shards.size))
        steps.call("rows.measure", self.member.squares[thread], self.totals[thread].header)

    def clear_sources(self, steps: Steps, thread: int) -> None:
        """Once every thread has collected its rows."""
        for gradient in self.member.all_gradients[thread :: len(self.totals)]:
            steps.call("rows.clear", gradient.header)

    def pull(self) -> None:
        table, shards = self.member.state.parameter.data, self._shards
        touched = np.concatenate([total.ids for total in self.totals])
        mine = touched if self._lazy else np.arange(shards.rank, len(table), shards.size)
        ids, rows = shards.concatenate(mine, table[mine])
        table[ids] = rows
