"""The steps that end a window: sum the gradients, decide, and apply the optimizer's rule. Every lane takes a part."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trainctl.core.errors import DivergenceError
from trainctl.core.examples import Array
from trainctl.kernels import constants, memory
from trainctl.kernels.loader import Kernel
from trainctl.kernels.memory import Cell
from trainctl.kernels.program import Barrier, HostCall, Steps
from trainctl.nn.executor import even_slice
from trainctl.nn.parameter import clear
from trainctl.training.cluster import Cluster
from trainctl.training.exchange import CompressedSum, FlatSum, LocalSum, Member, RowSum
from trainctl.training.optimizers import Optimizer
from trainctl.training.settings import Compression
from trainctl.training.state import RULES, ParameterState

_DIVERGENCE_ADVICE = (
    "Lower optimizer.learning_rate, set optimizer.clip_global_norm, or scale the inputs and targets down."
)


def _rule_settings(optimizer: Optimizer) -> Array:
    settings = memory.zeros(constants.RULE_SETTINGS, np.float64)
    settings[constants.RESCALE] = optimizer.rescale_grad
    settings[constants.CLIP_NORM] = optimizer.clip_global_norm or math.inf
    settings[constants.CLIP_ELEMENT] = optimizer.clip_gradient or math.inf
    settings[constants.DECAY] = optimizer.wd
    settings[constants.EPSILON] = getattr(optimizer, "epsilon", 0.0)
    for place, name in enumerate(RULES[optimizer.type_name].rates, constants.FIRST_RATE):
        settings[place] = getattr(optimizer, name)
    return settings


class Update:
    """`gradients` maps each parameter's state to its contexts' lanes' gradients. The caller fills `window`."""

    def __init__(
        self,
        optimizer: Optimizer,
        gradients: Mapping[ParameterState, list[list[Any]]],
        lanes: int,
        cluster: Cluster,
        shards: Cluster,
        compression: Compression | None,
        window_size: int = constants.WINDOW_SUMS,
    ) -> None:
        self.window, self.epoch_sums = (memory.zeros(window_size, np.float64) for _ in range(2))
        self._optimizer, self._lanes, self._cluster, self._shards = optimizer, lanes, cluster, shards
        self._settings, self._rates, self._limits = _rule_settings(optimizer), Cell(), (Cell(), Cell())
        self._verdicts = [memory.zeros(constants.VERDICT, np.int64) for _ in range(lanes)]
        self._squares = memory.zeros((lanes, len(gradients)), np.float64)
        self.members = [
            Member(state, own, [row[index:] for row in self._squares])
            for index, (state, own) in enumerate(gradients.items())
        ]
        dense = [member for member in self.members if not member.state.parameter.is_sparse]
        sparse = [member for member in self.members if member.state.parameter.is_sparse]
        self.row_sums = [RowSum(member, lanes, cluster, optimizer.lazy_update) for member in sparse]
        self._dense = LocalSum(dense, lanes)
        if dense and compression:
            self._dense = CompressedSum(dense, lanes, cluster, shards, compression.threshold, self.window)
        elif dense and cluster.size > 1:
            self._dense = FlatSum(dense, lanes, cluster, shards)

    def plan(self, steps: Steps, lane: int, fill_window: Callable[[Steps], None] | None = None) -> Cell:
        """`fill_window` plans this rank's share of `window`; without it, `window` is already the whole.

        Returns the cell that says whether another window is wanted.
        """
        sums: list[LocalSum | RowSum] = [self._dense, *self.row_sums]
        window_sum = [self._cluster.plan_sum(self.window)] if fill_window else []
        steps.label = ("optimizer", "summing")
        steps.add(Barrier())
        if fill_window and lane == 0:
            fill_window(steps)
        if isinstance(self._dense, CompressedSum):  # it must know whether the window has targets
            self._meet(steps, window_sum)
            window_sum = []
        for part in sums:
            part.plan_before(steps, lane)
        if self._cluster.size > 1:
            self._meet(steps, [*window_sum, *(part.exchange for part in sums)])
        for part in sums:
            part.plan_after(steps, lane)
        self._meet(steps, [self._sum_squares] if self._shards.size > 1 else [])

        steps.label = ("optimizer", "update")
        verdict, factor = self._verdicts[lane], memory.zeros(1, np.float64)
        figures = self.window, len(self.window), None if lane else self.epoch_sums, self._squares, self._squares.size
        steps.call("sums.decide", verdict, factor, *figures, self._settings, *self._limits)
        self._plan_rule(steps, lane, (verdict, factor, self._rates, self._settings))
        pulls = [part.pull for part in sums if isinstance(part, FlatSum | RowSum)]
        self._meet(steps, pulls if self._shards.size > 1 else [])
        return Cell(array=verdict[constants.GO_ON :])

    def _meet(self, steps: Steps, exchanges: Sequence[Callable[[], None]]) -> None:
        def exchange() -> None:
            for function in exchanges:
                function()

        steps.add(HostCall(exchange) if exchanges and self._cluster.size > 1 else Barrier())

    def _sum_squares(self) -> None:
        total = self._squares.sum(axis=0)
        self._shards.sum(total)
        self._squares[0], self._squares[1:] = total, 0

    def _plan_rule(self, steps: Steps, lane: int, shared: tuple[Any, ...]) -> None:
        rule = (self._optimizer.type_name,)
        for member, total in zip(self._dense.members, self._dense.totals, strict=True):
            state, part = member.state, even_slice(0, len(total), lane, self._lanes)
            states = [*(values[part] for values in state.states), None, None][:2]
            operands = state.parameter.storage[member.owned][part], total[part], *states, len(total[part])
            steps.call(Kernel("optimizers.dense", rule), *operands, *shared, state.for_kernels)
        for row_sum in self.row_sums:
            row_sum.plan_clearing(steps, lane)
            state = row_sum.member.state
            table = state.parameter.storage, row_sum.totals[lane].header, *[*state.states, None, None][:2]
            owned = int(self._optimizer.lazy_update), self._shards.rank, self._shards.size, lane, self._lanes
            steps.call(
                Kernel("optimizers.sparse", rule), *table, state.parameter.shape[0], *owned, *shared, state.for_kernels
            )

    def begin(self, rates: Array, max_windows: int) -> None:
        """Reads the settings for a run of windows. `rates` has the scheduled rate of each update that may come."""
        self._rates.point_at(np.ascontiguousarray(rates, np.float64))
        self._limits[0].set(max_windows)
        self._limits[1].set(len(rates))
        for verdict in self._verdicts:
            verdict[:] = 0
        for member in self.members:
            state = member.state
            state.for_kernels[:] = state.parameter.lr_mult, state.parameter.wd_mult, state.count

    def finish(self) -> Array:
        """Counts the updates that were made, and returns the verdict."""
        verdict = self._verdicts[0]
        for member in self.members:
            member.state.count += int(verdict[constants.UPDATES])
            member.state.parameter.fresh = [False] * len(member.gradients)
        return verdict

    def divergence(self, update: int) -> DivergenceError:
        """Also clears what is left of the window's gradients."""
        finite = np.isfinite(self._squares.sum(axis=0))
        affected = [member.state.name for member, sound in zip(self.members, finite, strict=True) if not sound]
        what = [f"the gradient of {affected[0]}"] if affected else []
        what = what if math.isfinite(self.window[constants.LOSS]) else ["the loss", *what]
        for member in self.members:
            for gradient in member.all_gradients:
                clear(gradient)
        return DivergenceError(
            f"Training diverged at update {update}: NaN or infinity in {' and in '.join(what)}. "
            f"That update was not applied. {_DIVERGENCE_ADVICE}"
        )
