"""The loss and the counts behind the metrics over a split, in eval mode. Each rank takes its own examples."""

import numpy as np

from trainctl.backend.devices import compile_graph
from trainctl.backend.interface import Executable
from trainctl.backend.lanes import Workload
from trainctl.backend.scores import Scores
from trainctl.backend.workspace import Workspace
from trainctl.core.examples import Examples
from trainctl.nn.batch_size import examples_per_lane, forward_batch
from trainctl.nn.checks import checked_inputs
from trainctl.nn.module import Module
from trainctl.nn.objective import Objective
from trainctl.training.cluster import Cluster
from trainctl.training.scoreboard import Scoreboard
from trainctl.training.stepper import thread_count
from trainctl.training.tally import Tally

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
        self._module, self._objective, self._details = module, objective, details
        self._cluster = cluster or Cluster.alone()
        self._workspace, self._stop_requested, self.stopped = workspace or Workspace(), False, False
        self._compiled: tuple[object, Executable, Scores] | None = None
        self.take(examples)

    def take(self, examples: Examples) -> None:
        """In place of the earlier examples. The program is kept, if they are of the same types and similar sizes."""
        network, cluster = self._module.network, self._cluster
        examples, lengths = checked_inputs(network, examples)  # all of them, so that every rank finds the same fault
        self._objective.checked_labels(examples.labels, examples.indices, lengths)
        mine = np.array_split(np.arange(len(examples)), cluster.size)[cluster.rank]
        self._examples = examples.subset(examples.indices[mine])
        self._threads = thread_count(self._module, cluster)
        self._batch = max(1, min(forward_batch(network, self._threads), len(mine)))
        self._window = self._batch * max(1, _WORK_BETWEEN_CHECKS // (network.work * examples_per_lane(network)))
        own_lengths = None if lengths is None else lengths[mine]
        self._scoreboard = Scoreboard(self._objective, self._examples, own_lengths, self._details)

    def program(self) -> Executable:
        module, scoreboard = self._module, self._scoreboard
        workload = Workload.of(self._examples, self._batch, 1, self._threads, rounded=True, device=module.device)
        key = workload, [(column.values.dtype, column.shape.kind) for column in scoreboard.columns.values()]
        if self._compiled is None or self._compiled[0] != key:
            graph, _, output = module.network.forward()
            scoreboard.add_loss(graph, output)
            program = compile_graph(
                graph, module.tensors, scoreboard.columns, workload, self._workspace, scoreboard.scores
            )
            self._compiled = key, program, scoreboard.scores
        _, program, scoreboard.scores = self._compiled
        scoreboard.connect(program)
        return program

    def request_stop(self) -> None:
        """From any thread. The tally of a run that `stopped` is incomplete."""
        self._stop_requested = True

    def run(self) -> Tally:
        """All ranks must call it."""
        indices, cut_short = self._examples.indices, np.zeros(1)
        program, sums = self.program(), self._scoreboard.begin()
        for position in range(0, len(indices), self._window):
            if self._stop_requested:
                cut_short[0] = 1
                break
            program.start(indices, self._window, self._batch, position)
            program.run()
        sums += self._scoreboard.scores.sums()
        self._cluster.sum(sums)
        self._cluster.sum(cut_short)
        self.stopped = bool(cut_short[0])
        return self._scoreboard.tally(sums, self._cluster)
