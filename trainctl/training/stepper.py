"""The training loop in compiled code: micro-batches, then the update, window after window, with no Python between."""

from collections.abc import Hashable

import numpy as np

from trainctl.core.errors import UsageError
from trainctl.core.examples import Array, Examples
from trainctl.core.machine import available_cpus
from trainctl.kernels import constants, memory
from trainctl.kernels.memory import Cell
from trainctl.kernels.program import Label, RepeatIf, Steps
from trainctl.kernels.runner import Program
from trainctl.nn.checks import checked_inputs
from trainctl.nn.executor import Executor, Lanes, Workspace, most_rows
from trainctl.nn.module import Module
from trainctl.nn.objective import Objective
from trainctl.training.cluster import Cluster
from trainctl.training.scoreboard import Scoreboard
from trainctl.training.state import ParameterState
from trainctl.training.tally import Tally
from trainctl.training.trainer import Trainer, stale_error
from trainctl.training.update import Update


def thread_count(module: Module, cluster: Cluster) -> int:
    """Ranks on one host share its cores."""
    return module.threads or max(1, available_cpus() // cluster.local_size)


class Stepper:
    def __init__(
        self,
        module: Module,
        trainer: Trainer,
        objective: Objective,
        examples: Examples,
        batch_size: int,
        accumulation_steps: int = 1,
        ignore_stale_grad: bool = False,
        cluster: Cluster | None = None,
    ) -> None:
        self._module, self._trainer, self._cluster = module, trainer, cluster or trainer.cluster
        self._examples, lengths = checked_inputs(module.network, examples)
        self._batch = max(1, min(batch_size, len(examples)))
        self._window_size = max(1, min(batch_size * accumulation_steps, len(examples)))
        self._accumulates, self._ignore_stale_grad = accumulation_steps > 1, ignore_stale_grad
        self.lanes = Lanes.for_batch(
            self._batch, module.context_count, thread_count(module, self._cluster), self._cluster
        )
        self._scoreboard = Scoreboard(objective, self._examples, lengths, self.lanes.count, details=False)
        self._workspace, self._stop = Workspace(), Cell()
        self._planned: tuple[Hashable, Executor, Update, Program] | None = None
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

    def _members(self) -> list[ParameterState]:
        reached = {p for name, p in self._module.parameters.items() if name not in self._module.network.unreached}
        trainable = [state for state in self._trainer.states if not state.parameter.is_frozen]
        stale = [state.name for state in trainable if state.parameter not in reached]
        if stale and not self._ignore_stale_grad:
            remedy = "Connect or remove the layer, freeze it with grad_req: null, or set train.ignore_stale_grad: true."
            raise stale_error(stale, "the loss does not depend on it", remedy)
        members = [state for state in trainable if state.parameter in reached]
        if self._accumulates and (writing := [s.name for s in members if s.parameter.grad_req == "write"]):
            raise UsageError(
                f"{writing[0]} has grad_req: write, which under accumulation would keep only each window's last "
                "micro-batch. Use add."
            )
        return members

    def prepare(self) -> tuple[Executor, Update, Program]:
        """Plans and compiles for the parameters as they are frozen now, unless that is done."""
        members = self._members()
        key = tuple((parameter.is_frozen, parameter.version) for parameter in self._module.parameters.values())
        if self._planned is None or self._planned[0] != key:
            self._planned = key, *self._plan(members)
        return self._planned[1:]

    def _plan(self, members: list[ParameterState]) -> tuple[Executor, Update, Program]:
        module, lanes, scoreboard = self._module, self.lanes, self._scoreboard
        max_examples = lanes.max_examples(self._batch)
        capacity = max_examples, most_rows(self._examples, max_examples)
        executor = Executor(module.network, module.tensors, self._examples, lanes, capacity, True, self._workspace)
        parameters = [state.parameter for state in members]
        for parameter in parameters:
            if any(parameter.fresh):
                parameter.zero_grad()
        gradients = {state: executor.gradients(state.parameter) for state in members}
        update = self._trainer.new_update(gradients, lanes.count, scoreboard.sum_count)
        for row_sum in update.row_sums:
            rows = executor.touched_rows(row_sum.member.state.parameter) * -(-self._window_size // self._batch)
            row_sum.reserve(rows * lanes.count)
            for gradient in row_sum.member.all_gradients:
                gradient.reserve(rows)

        def fill_window(steps: Steps) -> None:
            steps.call(
                "sums.add_lanes", update.window, memory.addresses(scoreboard.sums), lanes.count, len(update.window), 1
            )
            steps.call("sums.vote", update.window, self._stop)

        for lane, (plan, output) in enumerate(zip(executor.plans, executor.outputs, strict=True)):
            back = executor.backward(lane, parameters)
            back.differentiate(output, scoreboard.plan(back, plan, output))
            plan.add(*back.items, RepeatIf(executor.more[lane]))
            plan.add(RepeatIf(update.plan(plan, lane, fill_window)))
        self._workspace.check_memory()
        program = Program(executor.plans, lanes.threads)
        program.link()
        return executor, update, program

    def run(self, windows: int, max_updates: int | None = None, timed: bool = False) -> None:
        """Up to `windows` more windows of the epoch, ending early once the trainer has made `max_updates` updates."""
        windows = min(windows, self.windows - self.window)
        updates = windows if max_updates is None else min(windows, max_updates - self._trainer.updates)
        if updates <= 0:
            return
        executor, update, program = self.prepare()
        executor.seed.set(self._module.seed)
        executor.epoch.set(self._epoch)
        executor.start(self._order, self._window_size, self._batch, self.window * self._window_size)
        update.epoch_sums[:] = self._sums
        verdict = self._trainer.run(update, program, windows, updates, timed)
        self._sums[:] = update.epoch_sums
        self.window += int(verdict[constants.WINDOWS])
        self.stopped = bool(verdict[constants.STOPPED])

    def request_stop(self) -> None:
        """From any thread. Every rank stops after the same window."""
        self._stop.set(1)

    def tally(self) -> Tally:
        """Of the epoch so far, over all ranks, which must all call it."""
        return self._scoreboard.tally(self._sums, self._cluster)

    def profile(self, windows: int) -> dict[Label, float]:
        """Trains as `run` does, and returns the seconds that all such calls have spent in each layer and phase."""
        self.run(windows, timed=True)
        return self.prepare()[2].seconds()
