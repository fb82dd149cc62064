"""The training loop in compiled code: micro-batches, then the update, window after window, with no Python between."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from trainctl.backend.devices import compile_graph, useful_threads
from trainctl.backend.interface import Executable, Update
from trainctl.backend.lanes import Workload
from trainctl.backend.workspace import Workspace
from trainctl.core.arrays import Array
from trainctl.core.device import CPU
from trainctl.core.errors import UsageError
from trainctl.core.examples import Examples
from trainctl.core.machine import available_cpus
from trainctl.ir.graph import Graph, Label
from trainctl.nn.batch_size import bounded_batch
from trainctl.nn.checks import checked_inputs
from trainctl.nn.module import Module
from trainctl.nn.objective import Objective
from trainctl.training.cluster import Cluster
from trainctl.training.contrast import scoreboard_for
from trainctl.training.state import ParameterState
from trainctl.training.tally import Tally
from trainctl.training.trainer import Trainer, refuse_stale


class Compiled(NamedTuple):
    key: Hashable
    graph: Graph  # before any rewrite
    trained: list[ParameterState]
    executable: Executable
    update: Update


def thread_count(module: Module, cluster: Cluster) -> int:
    """Ranks on one host share its cores."""
    return module.threads or max(1, available_cpus() // cluster.local_size)


def _may_merge(module: Module, cluster: Cluster) -> bool:
    """Small micro-batches leave a GPU idle. Unless a batch has statistics or replicas, only its window matters."""
    has_statistics = any(spec.is_statistic for spec in module.network.tensors.values())
    return module.device != CPU and not has_statistics and module.context_count * cluster.size == 1


class Stepper:
    def __init__(
        self,
        module: Module,
        trainer: Trainer,
        objectives: Sequence[Objective],
        examples: Examples,
        batch_size: int,
        accumulation_steps: int = 1,
        ignore_stale_grad: bool = False,
        cluster: Cluster | None = None,
        recomputes: bool = False,
        may_use_fewer: bool = False,
    ) -> None:
        """With `may_use_fewer`, or if the module has no number of threads, it takes only those that repay."""
        self._recomputes, self._may_use_fewer = recomputes, may_use_fewer or module.threads is None
        self._module, self._trainer, self._cluster = module, trainer, cluster or trainer.cluster
        self._examples, lengths = checked_inputs(module.network, examples)
        self._batch = max(1, min(batch_size, len(examples)))
        self._window_size = max(1, min(batch_size * accumulation_steps, len(examples)))
        if _may_merge(module, self._cluster):
            steps = (column.lengths for column in self._examples.inputs.values() if column.lengths is not None)
            longest = max((int(own.max(initial=1)) for own in steps), default=1)
            self._batch = max(self._batch, min(self._window_size, bounded_batch(module.network, longest)))
        self._accumulates, self._ignore_stale_grad = accumulation_steps > 1, ignore_stale_grad
        self.threads = self._most_threads = thread_count(module, self._cluster)
        self._scoreboard = scoreboard_for(module.network, objectives, self._examples, lengths)
        self.workspace, self._stop_requested = Workspace(), False
        self._compiled: Compiled | None = None
        self.windows = -(-len(examples) // self._window_size)
        self.stopped = False
        self.begin_epoch(1, self._examples.indices)

    def begin_epoch(self, epoch: int, order: Array, window: int = 0, tally: Tally | None = None) -> None:
        """`order` holds the examples' indices. `window` and `tally` resume an epoch that was begun."""
        order, indices = np.ascontiguousarray(order, np.int64), self._examples.indices
        known = np.zeros(indices.max(initial=0) + 1, bool)
        known[indices] = True
        within = order.shape == indices.shape and order.min(initial=0) >= 0 and order.max(initial=0) < len(known)
        if not (within and known[order].all() and 0 <= window <= self.windows):
            raise UsageError("The epoch's order or position does not belong to these examples.")
        self._epoch, self._order, self.window = epoch, order, window
        self._sums = self._scoreboard.begin(tally)
        self._scoreboard.arrange(order, self._window_size)

    def _trained_states(self) -> list[ParameterState]:
        reached = {p for name, p in self._module.parameters.items() if name not in self._module.network.unreached}
        trainable = [state for state in self._trainer.states if not state.parameter.is_frozen]
        if not self._ignore_stale_grad:
            refuse_stale(
                [state for state in trainable if state.parameter not in reached],
                "the loss does not depend on it",
                "Connect or remove the layer, freeze it with grad_req: null, or set train.ignore_stale_grad: true.",
            )
        trained = [state for state in trainable if state.parameter in reached]
        if self._accumulates and (writing := [s.name for s in trained if s.parameter.grad_req == "write"]):
            raise UsageError(
                f"{writing[0]} has grad_req: write, which under accumulation would keep only each update's last "
                "micro-batch. Use grad_req: add."
            )
        return trained

    def compiled(self) -> Compiled:
        """For the parameters as they are frozen now. No kernel is compiled, and no memory is taken yet."""
        trained, module, scoreboard = self._trained_states(), self._module, self._scoreboard
        key = tuple((parameter.is_frozen, parameter.version) for parameter in module.parameters.values())
        if self._compiled is None or self._compiled.key != key:
            frozen = {name for name, parameter in module.parameters.items() if parameter.is_frozen}
            graph, values, _ = module.network.forward(True, frozen)
            scoreboard.add_backward_pass(graph, values)
            graph.trained = frozenset(state.parameter.name for state in trained)
            graph.precision, graph.recomputes = module.precision, self._recomputes
            for state in trained:
                if any(state.parameter.fresh):
                    state.parameter.zero_grad()
            update, graph = self._trainer.new_update(trained, module.device), graph.pruned()
            self.threads = self._threads_for(graph, trained)
            resources = self._workload(self.threads), self.workspace
            executable = compile_graph(graph, module.tensors, scoreboard.columns, *resources, scoreboard.scores, update)
            scoreboard.connect(executable)
            scoreboard.compile(module, True, frozen, *resources)
            self._compiled = Compiled(key, graph, trained, executable, update)
        return self._compiled

    def _workload(self, threads: int) -> Workload:
        sharing = self._module.context_count, threads, self._cluster
        return Workload.of(self._examples, self._batch, *sharing, device=self._module.device)

    def _threads_for(self, graph: Graph, trained: Sequence[ParameterState]) -> int:
        most, module = self._most_threads, self._module
        if most == 1 or not self._may_use_fewer or module.context_count > 1 or module.device != CPU:
            return most
        updated = sum(state.parameter.size for state in trained if not state.parameter.is_sparse)
        return useful_threads(graph, self._workload(most), -(-self._window_size // self._batch), updated)

    def prepare(self) -> Compiled:
        compiled = self.compiled()
        compiled.executable.link()
        return compiled

    def run(self, windows: int, max_updates: int | None = None, timed: bool = False) -> None:
        """Up to `windows` more windows of the epoch, ending early once the trainer has made `max_updates` updates."""
        end = min(self.window + windows, self.windows)
        while self.window < end and (max_updates is None or self._trainer.updates < max_updates):
            windows = 1 if self._scoreboard.starts_each_window else end - self.window
            self._run(
                windows, windows if max_updates is None else min(windows, max_updates - self._trainer.updates), timed
            )
            if self.stopped:
                break

    def _run(self, windows: int, updates: int, timed: bool) -> None:
        _, _, trained, executable, update = self.prepare()
        if self._stop_requested:
            update.request_stop()
        size, seed = self._window_size, self._module.seed
        self._scoreboard.start(
            executable, self._order, size, self._batch, self.window * size, seed, self._epoch, self._cluster
        )
        update.epoch_sums[:] = self._sums
        verdict = self._trainer.run(update, trained, windows, updates, timed=timed)
        self._sums[:] = update.epoch_sums
        self.window += verdict.windows
        self.stopped = verdict.stopped

    def request_stop(self) -> None:
        """From any thread. Every rank stops after the same window."""
        self._stop_requested = True
        if self._compiled:
            self._compiled.update.request_stop()

    def tally(self) -> Tally:
        """The epoch's tally so far, over all ranks, which must all call it."""
        return self._scoreboard.tally(self._sums, self._cluster)

    def profile(self, windows: int) -> dict[Label, float]:
        """Trains as `run` does, and returns the seconds that all such calls have spent in each layer and phase."""
        self.run(windows, timed=True)
        return self.compiled().executable.seconds()
