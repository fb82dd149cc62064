"""The loss and the counts behind the metrics over a split, in eval mode. Each rank takes its own examples."""

import functools

import numpy as np

from trainctl.backend.compiler import compile_graph
from trainctl.backend.executable import Executable
from trainctl.backend.lanes import Workload
from trainctl.backend.workspace import Workspace
from trainctl.core.examples import Examples
from trainctl.nn.checks import checked_inputs
from trainctl.nn.module import Module
from trainctl.nn.objective import Objective
from trainctl.training.cluster import Cluster
from trainctl.training.scoreboard import Scoreboard
from trainctl.training.stepper import thread_count
from trainctl.training.tally import Tally

_VALUES_PER_LANE = 1 << 18  # a lane's activations stay in the cache, with rows enough to fill the tiles
_MOST_PER_LANE = 192
_HUGE_VALUE = 1 << 23  # floats of one example: threads then divide its operations, rather than each hold another
_USES_OF_A_WEIGHT = 64  # in a batch, to repay reading it
_WORK_BETWEEN_CHECKS = 2_000_000_000  # multiply-adds a lane: about 0.1 s


class Evaluator:
    """With `details`, the tally holds each target's outcome. Between updates it may use training's `workspace`."""

    def __init__(
        self,
        module: Module,
        objective: Objective,
        examples: Examples,
        cluster: Cluster | None = None,
        details: bool = False,
        workspace: Workspace | None = None,
    ) -> None:
        self._module, self._cluster = module, cluster or Cluster.alone()
        self._workspace, network = workspace or Workspace(), module.network
        examples, lengths = checked_inputs(network, examples)  # all of them, so that every rank finds the same fault
        objective.checked_labels(examples.labels, examples.indices, lengths)
        mine = np.array_split(np.arange(len(examples)), self._cluster.size)[self._cluster.rank]
        self._examples = examples.subset(examples.indices[mine])
        values = network.values_per_example()
        weights = sum(spec.size for spec in network.tensors.values())
        fewest = min(1 + _USES_OF_A_WEIGHT * weights // network.work, 8 if values < 32 * _VALUES_PER_LANE else 1)
        per_lane = min(max(_VALUES_PER_LANE // values, fewest), _MOST_PER_LANE)
        self._threads = threads = thread_count(module, self._cluster)
        is_huge = max(node.shape.size for node in network.live_nodes) >= _HUGE_VALUE
        self._batch = 1 if is_huge else max(1, min(per_lane * threads, len(mine)))
        self._window = self._batch * max(1, _WORK_BETWEEN_CHECKS // (network.work * per_lane))
        own_lengths = None if lengths is None else lengths[mine]
        self._scoreboard = Scoreboard(objective, self._examples, own_lengths, details)
        self._stop_requested = self.stopped = False

    @functools.cached_property
    def _executable(self) -> Executable:
        module, scoreboard = self._module, self._scoreboard
        graph, _, output = module.network.forward()
        scoreboard.add_loss(graph, output)
        workload = Workload.of(self._examples, self._batch, 1, self._threads)
        executable = compile_graph(
            graph, module.tensors, scoreboard.columns, workload, self._workspace, scoreboard.scores
        )
        scoreboard.connect(executable)
        return executable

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
            self._executable.start(indices, self._window, self._batch, position)
            self._executable.run()
        sums += self._scoreboard.scores.sums()
        self._cluster.sum(sums)
        self._cluster.sum(cut_short)
        self.stopped = bool(cut_short[0])
        return self._scoreboard.tally(sums, self._cluster)
