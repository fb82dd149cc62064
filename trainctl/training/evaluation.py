"""The loss and the counts behind the metrics over a split, in eval mode. Each rank takes its own examples."""

from collections.abc import Sequence

import numpy as np

from trainctl.backend.devices import compile_graph
from trainctl.backend.interface import Executable
from trainctl.backend.lanes import Workload
from trainctl.backend.scores import Scores
from trainctl.backend.workspace import Workspace
from trainctl.core.errors import about_output
from trainctl.core.examples import Examples
from trainctl.nn.batch_size import examples_per_lane, forward_batch
from trainctl.nn.checks import checked_inputs
from trainctl.nn.module import Module
from trainctl.nn.objective import Objective
from trainctl.training.cluster import Cluster
from trainctl.training.contrast import scoreboard_for
from trainctl.training.stepper import thread_count
from trainctl.training.tally import Tally

_WORK_BETWEEN_CHECKS = 2_000_000_000  # multiply-adds a lane: about 0.1 s


class Evaluator:
    """With `details`, the tally holds each target's outcome. Between updates it may use training's `workspace`."""

    def __init__(
        self,
        module: Module,
        objectives: Sequence[Objective],
        examples: Examples,
        cluster: Cluster | None = None,
        details: bool = False,
        workspace: Workspace | None = None,
    ) -> None:
        self._module, self._objectives, self._details = module, objectives, details
        self._cluster = cluster or Cluster.alone()
        self._workspace, self._stop_requested, self.stopped = workspace or Workspace(), False, False
        self._compiled: tuple[object, Executable, Scores] | None = None
        self.take(examples)

    def take(self, examples: Examples) -> None:
        """In place of the earlier examples. The program is kept, if they are of the same types and similar sizes."""
        network, cluster = self._module.network, self._cluster
        examples, lengths = checked_inputs(network, examples)  # all of them, so that every rank finds the same fault
        for own in self._objectives:
            with about_output(own.name):
                own.checked_labels(examples.of_output(own.name).labels, examples.indices, lengths.get(own.name))
        together = self._objectives[0].window or 1  # the examples that a contrastive loss compares stay on one rank
        firsts = np.array_split(np.arange(0, len(examples), together), cluster.size)[cluster.rank]
        mine = np.arange(firsts[0], min(firsts[-1] + together, len(examples))) if len(firsts) else firsts
        self._examples = examples.subset(examples.indices[mine])
        self._threads = thread_count(self._module, cluster)
        self._batch = max(1, min(forward_batch(network, self._threads), len(mine)))
        self._window = self._batch * max(1, _WORK_BETWEEN_CHECKS // (network.work * examples_per_lane(network)))
        self._window = self._objectives[0].window or self._window
        lengths = {name: None if own is None else own[mine] for name, own in lengths.items()}
        self._scoreboard = scoreboard_for(network, self._objectives, self._examples, lengths, self._details)
        self._scoreboard.arrange(self._examples.indices)

    def program(self) -> Executable:
        module, scoreboard = self._module, self._scoreboard
        workload = Workload.of(self._examples, self._batch, 1, self._threads, rounded=True, device=module.device)
        key = workload, [(column.values.dtype, column.shape.kind) for column in scoreboard.columns.values()]
        if self._compiled is None or self._compiled[0] != key:
            graph, values, _ = module.network.forward()
            scoreboard.add_losses(graph, values)
            program = compile_graph(
                graph, module.tensors, scoreboard.columns, workload, self._workspace, scoreboard.scores
            )
            self._compiled = key, program, scoreboard.scores
        _, program, scoreboard.scores = self._compiled
        scoreboard.connect(program)
        scoreboard.compile(module, False, (), workload, self._workspace)
        return program

    def request_stop(self) -> None:
        """From any thread. The tally of a run that `stopped` is incomplete."""
        self._stop_requested = True

    def loss(self) -> float:
        """The total over the outputs; infinite where it has no value."""
        loss = self.run().mean_loss([own.weight for own in self._objectives])
        return np.inf if loss is None else loss

    def run(self) -> Tally:
        """All ranks must call it."""
        indices, cut_short, alone = self._examples.indices, np.zeros(1), Cluster.alone()
        program, sums = self.program(), self._scoreboard.begin()
        for position in range(0, len(indices), self._window):
            if self._stop_requested:
                cut_short[0] = 1
                break
            self._scoreboard.start(program, indices, self._window, self._batch, position, 0, 0, alone)
            program.run()
        sums += self._scoreboard.scores.sums()
        self._cluster.sum(sums)
        self._cluster.sum(cut_short)
        self.stopped = bool(cut_short[0])
        return self._scoreboard.tally(sums, self._cluster)
