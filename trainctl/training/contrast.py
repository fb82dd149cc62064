"""The scoreboard of a contrastive loss, in which every example of a window depends on all the others.

A first pass over the window's micro-batches keeps only their vectors, from which the loss and its gradient for each
vector follow. The pass that trains then starts from those gradients. Both draw the same dropout masks, so the update is
that of the whole window, in the memory of one micro-batch.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from trainctl.backend.devices import compile_graph
from trainctl.backend.lanes import Workload
from trainctl.backend.workspace import Workspace
from trainctl.core.arrays import Array
from trainctl.core.examples import Column, Examples
from trainctl.core.shapes import Shape
from trainctl.ir.gradients import differentiate
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.data import Input, Output
from trainctl.nn.contrast import contrast
from trainctl.nn.losses import Contrastive
from trainctl.nn.module import Module
from trainctl.nn.network import Network
from trainctl.nn.objective import Given, Objective
from trainctl.training.cluster import Cluster
from trainctl.training.scoreboard import Lengths, Scoreboard

_ONE_NUMBER = Shape("vector", (1,))


class ContrastBoard(Scoreboard):
    """Each window is an order of its own: `look_ahead` at it, and then run it from its place 0."""

    def __init__(
        self, network: Network, objectives: Sequence[Objective], examples: Examples, lengths: Lengths, details: bool
    ) -> None:
        super().__init__(network, objectives, examples, lengths, details)
        (self._objective,) = objectives
        rows, shape = min(self._objective.window, len(examples)), network.output
        self._vectors = np.zeros((2, rows, shape.size), np.float32)
        self._losses = self._add_by_place(Given.LOSSES, Column(np.zeros((rows, 1), np.float32), _ONE_NUMBER))
        self._gradients = [
            self._add_by_place((Given.OUTPUT_GRADIENT, name), Column(np.zeros_like(self._vectors[0]), shape))
            for name in network.output_nodes
        ]

    def _scored_value(self, graph: Graph, objective: Objective, values: Mapping[str, Value]) -> Value:
        graph.label = ("loss", "forward")
        return graph.add(Input(Given.LOSSES, by_place=True, y=Value(_ONE_NUMBER)))

    def add_backward_pass(self, graph: Graph, values: Mapping[str, Value]) -> dict[Value, Value]:
        self.add_losses(graph, values)
        graph.label, sides = ("loss", "backward"), []
        for name, node in self._network.output_nodes.items():
            vectors = values[node.name]
            sides.append((vectors, graph.add(Input((Given.OUTPUT_GRADIENT, name), by_place=True, y=vectors.like()))))
        return differentiate(graph, sides)

    def compile(
        self, module: Module, train_mode: bool, frozen: Collection[str], workload: Workload, workspace: Workspace
    ) -> None:
        """The first pass."""
        graph, values, _ = self._network.forward(train_mode, frozen)
        graph.precision = module.precision if train_mode else "float32"
        for name, node in self._network.output_nodes.items():
            graph.add(Output(name, values[node.name]))
        self._module, self._train_mode = module, train_mode
        self._first_pass = compile_graph(
            graph, module.tensors, dict(self._examples.inputs.items()), workload, workspace
        )
        for name, vectors in zip(self._network.output_nodes, self._vectors, strict=True):
            self._first_pass.write_to(name, vectors)

    def look_ahead(self, window: Array, batch: int, epoch: int, cluster: Cluster) -> Array:
        """The ranks of the `cluster` share each micro-batch. Returns the vectors, (2, examples, width)."""
        module, count, loss = self._module, len(window), self._objective.loss
        assert isinstance(loss, Contrastive)
        moving = module.tensors.keys() - module.parameters.keys() if self._train_mode else ()
        statistics = {name: module.tensors[name].data.copy() for name in moving}
        self._vectors[:] = 0
        self._first_pass.start(window, count, batch, 0, module.seed, epoch)
        self._first_pass.run()
        for name, values in statistics.items():  # the second pass moves them
            module.tensors[name].data[...] = values
        cluster.sum(self._vectors.ravel())  # each example is on one rank
        weights = np.ones(count) if self._examples.weights is None else self._examples.weights[window]
        factors = self._objective.weight * weights if self._train_mode else None
        found = contrast(self._vectors[0, :count], self._vectors[1, :count], loss.scale, factors)
        self._losses[:count, 0], self._gradients[0][:count], self._gradients[1][:count] = found
        self.arrange(window)
        return self._vectors[:, :count]


def scoreboard_for(
    network: Network, objectives: Sequence[Objective], examples: Examples, lengths: Lengths, details: bool = False
) -> Scoreboard:
    kind = ContrastBoard if isinstance(objectives[0].loss, Contrastive) else Scoreboard
    return kind(network, objectives, examples, lengths, details)
