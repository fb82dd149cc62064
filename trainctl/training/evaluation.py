"""The loss and the counts behind the metrics over a split, in eval mode. Each rank takes its own examples."""

import numpy as np

from trainctl.core.examples import Examples
from trainctl.kernels.program import RepeatIf
from trainctl.kernels.runner import Program
from trainctl.nn.checks import checked_inputs
from trainctl.nn.executor import Executor, Lanes, Workspace, most_rows
from trainctl.nn.module import Module
from trainctl.nn.objective import Objective
from trainctl.training.cluster import Cluster
from trainctl.training.scoreboard import Scoreboard
from trainctl.training.stepper import thread_count
from trainctl.training.tally import Tally

_VALUES_PER_LANE = 1 << 18  # a lane's activations stay in the cache, with rows enough to fill the tiles
_MOST_PER_LANE = 192
_USES_OF_A_WEIGHT = 64  # in a batch, to repay reading it
_WORK_BETWEEN_CHECKS = 2_000_000_000  # multiply-adds a lane: about 0.1 s


class Evaluator:
    """With `details`, the tally holds each target's outcome."""

    def __init__(
        self,
        module: Module,
        objective: Objective,
        examples: Examples,
        cluster: Cluster | None = None,
        details: bool = False,
    ) -> None:
        self._module, self._cluster = module, cluster or Cluster.alone()
        network = module.network
        examples, lengths = checked_inputs(network, examples)  # all of them, so that every rank finds the same fault
        objective.checked_labels(examples.labels, examples.indices, lengths)
        mine = np.array_split(np.arange(len(examples)), self._cluster.size)[self._cluster.rank]
        self._examples = examples.subset(examples.indices[mine])
        values = sum(shape.size for shape in (*network.inputs.values(), *(node.shape for node in network.live_nodes)))
        weights = sum(spec.size for spec in network.tensors.values())
        fewest = min(1 + _USES_OF_A_WEIGHT * weights // network.work, 8 if values < 32 * _VALUES_PER_LANE else 1)
        per_lane = min(max(_VALUES_PER_LANE // values, fewest), _MOST_PER_LANE)
        threads = thread_count(module, self._cluster)
        self._batch = max(1, min(per_lane * threads, len(mine)))
        self._window = self._batch * max(1, _WORK_BETWEEN_CHECKS // (network.work * per_lane))
        self._lanes = Lanes.for_batch(self._batch, 1, threads)
        own_lengths = None if lengths is None else lengths[mine]
        self._scoreboard = Scoreboard(objective, self._examples, own_lengths, self._lanes.count, details)
        self._planned: tuple[Executor, Program] | None = None
        self._stop_requested = self.stopped = False

    def _plan(self) -> tuple[Executor, Program]:
        module, lanes, workspace = self._module, self._lanes, Workspace()
        max_examples = lanes.max_examples(self._batch)
        capacity = max_examples, most_rows(self._examples, max_examples)
        executor = Executor(module.network, module.tensors, self._examples, lanes, capacity, False, workspace)
        for plan, output, more in zip(executor.plans, executor.outputs, executor.more, strict=True):
            self._scoreboard.plan(plan, plan, output)
            plan.add(RepeatIf(more))
        workspace.check_memory()
        return executor, Program(executor.plans, lanes.threads)

    def request_stop(self) -> None:
        """From any thread. The tally of a run that `stopped` is incomplete."""
        self._stop_requested = True

    def run(self) -> Tally:
        """All ranks must call it."""
        sums, indices, cut_short = self._scoreboard.begin(), self._examples.indices, np.zeros(1)
        for position in range(0, len(indices), self._window):
            if self._stop_requested:
                cut_short[0] = 1
                break
            executor, program = self._planned = self._planned or self._plan()
            executor.start(indices, self._window, self._batch, position)
            program.run()
        sums += np.sum(self._scoreboard.sums, axis=0)
        self._cluster.sum(sums)
        self._cluster.sum(cut_short)
        self.stopped = bool(cut_short[0])
        return self._scoreboard.tally(sums, self._cluster)
