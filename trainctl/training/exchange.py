"""Summing a window's gradients over lanes, contexts and ranks.

Each way of doing so plans a lane's work before and after `exchange`, the one step that talks to other ranks. Afterwards
`squares` holds each lane's sum of squares for each parameter, and the gradients that were summed are zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trainctl.core.examples import Array
from trainctl.kernels import memory
from trainctl.kernels.program import Steps
from trainctl.kernels.row_set import RowList, RowSet
from trainctl.nn.executor import even_slice
from trainctl.training.cluster import Cluster
from trainctl.training.messenger import Collective
from trainctl.training.state import ParameterState


@dataclass(frozen=True, eq=False)
class Member:
    """A parameter that takes part in an update."""

    state: ParameterState
    gradients: list[list[Any]]  # for each context, its lanes'
    squares: list[Array]  # a double for each lane

    @property
    def all_gradients(self) -> list[Any]:
        return [gradient for context in self.gradients for gradient in context]

    @property
    def owned(self) -> slice:
        return self.state.shard(self.state.shards.rank)


def _drain(
    steps: Steps, total: Array, keep: bool, sources: Sequence[Array], offset: int, squares: Array | None
) -> None:
    steps.call("sums.drain", total, int(keep), memory.addresses(sources), len(sources), offset, len(total), squares)


class LocalSum:
    """Dense gradients within one process. The first context's gradient becomes the total."""

    def __init__(self, members: Sequence[Member], lanes: int) -> None:
        self.members, self.lanes = members, lanes
        self.totals = [member.gradients[0][0] for member in members]  # each covers the stretch that this rank owns

    def plan_before(self, steps: Steps, lane: int) -> None:
        for member, total in zip(self.members, self.totals, strict=True):
            part = even_slice(0, len(total), lane, self.lanes)
            _drain(steps, total[part], True, member.all_gradients[1:], part.start, member.squares[lane])

    def exchange(self) -> None:
        """Nothing travels."""

    def plan_after(self, steps: Steps, lane: int) -> None:
        """`plan_before` has done it all."""


class FlatSum(LocalSum):
    """Dense gradients across ranks, in one flat buffer. It lies shard by shard, so that each rank's is one stretch."""

    def __init__(self, members: Sequence[Member], lanes: int, cluster: Cluster, shards: Cluster) -> None:
        self.members, self.lanes, self._cluster, self._shards = members, lanes, cluster, shards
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
    def _exchange(self) -> Collective:
        if self._shards.size > 1:
            return self._cluster.plan_sum_scatter(self._flat, self._counts)
        return self._cluster.plan_sum(self._flat)

    def plan_before(self, steps: Steps, lane: int) -> None:
        for row in self._pieces:
            for member, stretch, piece in row:
                part = even_slice(0, len(piece), lane, self.lanes)
                _drain(steps, piece[part], False, member.all_gradients, stretch.start + part.start, None)

    def exchange(self) -> None:
        self._exchange()

    def plan_after(self, steps: Steps, lane: int) -> None:
        for member, total in zip(self.members, self.totals, strict=True):
            _drain(steps, total[even_slice(0, len(total), lane, self.lanes)], True, [], 0, member.squares[lane])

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
        self, members: Sequence[Member], lanes: int, cluster: Cluster, shards: Cluster, threshold: float, window: Array
    ) -> None:
        super().__init__(members, lanes, cluster, shards)
        self._threshold, self._window = threshold, window
        *self._starts, size = np.cumsum([0, *(-(-member.state.parameter.size // 4) for member in members)]).tolist()
        self._codes = memory.zeros((cluster.size, len(members[0].gradients), size), np.uint8)

    def plan_before(self, steps: Steps, lane: int) -> None:
        for member, start in zip(self.members, self._starts, strict=True):
            part = even_slice(0, member.state.parameter.size, lane, self.lanes)
            contexts = zip(member.gradients, member.state.residuals, self._codes[self._cluster.rank], strict=True)
            for (gradient, *spares), residual, codes in contexts:
                _drain(steps, gradient[part], True, spares, part.start, None)
                values = residual[part], gradient[part], part.stop - part.start
                steps.call(
                    "compression.encode", codes[start + part.start // 4 :], *values, self._threshold, self._window
                )

    @cached_property
    def _exchange(self) -> Collective:
        return self._cluster.plan_gather(self._codes.ravel(), [self._codes[0].size] * self._cluster.size)

    def plan_after(self, steps: Steps, lane: int) -> None:
        ranks, contexts, size = self._codes.shape
        for member, start, total in zip(self.members, self._starts, self.totals, strict=True):
            part = even_slice(0, len(total), lane, self.lanes)
            codes = self._codes.ravel()[start + (member.owned.start + part.start) // 4 :]
            steps.call(
                "compression.decode", total[part], codes, ranks * contexts, size, len(total[part]), self._threshold
            )
        super().plan_after(steps, lane)


class RowSum:
    """One sparse gradient. Each lane collects the rows that it owns, and only touched rows travel."""

    def __init__(self, member: Member, lanes: int, cluster: Cluster, lazy: bool) -> None:
        self.member, self._cluster, self._lazy = member, cluster, lazy
        self._shards = member.state.shards
        self.totals = [RowSet(*member.state.parameter.shape) for _ in range(lanes)]
        self._received = RowList()

    def reserve(self, rows: int) -> None:
        """Room for `rows` rows from this rank."""
        for total in self.totals:
            total.clear()
            total.reserve(rows)

    def _collect(self, steps: Steps, lane: int, sources: Sequence[RowSet | RowList], shards: tuple[int, int]) -> None:
        total = self.totals[lane]
        steps.call("rows.clear", total.header)
        for source in sources:
            steps.call("rows.merge", total.header, source.header, *shards, lane, len(self.totals))

    def plan_before(self, steps: Steps, lane: int) -> None:
        self._collect(steps, lane, self.member.all_gradients, (0, 1))

    def exchange(self) -> None:
        ids, rows = self._cluster.concatenate(
            np.concatenate([total.ids for total in self.totals]),
            np.concatenate([total.values for total in self.totals]),
        )
        self._received.point_at(ids, rows)
        self.reserve(len(ids))

    def plan_after(self, steps: Steps, lane: int) -> None:
        if self._cluster.size > 1:
            self._collect(steps, lane, [self._received], (self._shards.rank, self._shards.size))
        steps.call("rows.measure", self.member.squares[lane], self.totals[lane].header)

    def plan_clearing(self, steps: Steps, lane: int) -> None:
        """Once every lane has collected its rows."""
        for gradient in self.member.all_gradients[lane :: len(self.totals)]:
            steps.call("rows.clear", gradient.header)

    def pull(self) -> None:
        table, shards = self.member.state.parameter.data, self._shards
        touched = np.concatenate([total.ids for total in self.totals])
        mine = touched if self._lazy else np.arange(shards.rank, len(table), shards.size)
        ids, rows = shards.concatenate(mine, table[mine])
        table[ids] = rows
