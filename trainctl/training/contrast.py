"""The scoreboard of a contrastive loss, in which every example of a window depends on all the others.

A first pass over the window's micro-batches keeps only their vectors, from which the loss and its gradient for each
vector follow. The pass that trains then starts from those gradients. Both draw the same dropout masks, so the update is
that of the whole window, in the memory of one micro-batch.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from trainctl.backend.devices import compile_graph
from trainctl.backend.interface import Executable
from trainctl.backend.lanes import Workload
from trainctl.backend.workspace import Workspace
from trainctl.core.arrays import Array
from trainctl.core.examples import Column, Examples
from trainctl.core.shapes import Shape
from trainctl.ir.gradients import differentiate
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.data import Input, Output
from trainctl.nn.contrast import contrast, ranks
from trainctl.nn.losses import Contrastive
from trainctl.nn.module import Module
from trainctl.nn.network import Network
from trainctl.nn.objective import Given, Objective
from trainctl.training.cluster import Cluster
from trainctl.training.scoreboard import Lengths, Scoreboard
from trainctl.training.tally import Tally

_ONE_NUMBER = Shape("vector", (1,))
_MOST_CANDIDATES = 10_000  # pairs that are ranked together, since the time grows with their square


class ContrastBoard(Scoreboard):
    """Each window is an order of its own: `look_ahead` at it, and then run it from its place 0."""

    starts_each_window = True

    def __init__(
        self, network: Network, objectives: Sequence[Objective], examples: Examples, lengths: Lengths, details: bool
    ) -> None:
        super().__init__(network, objectives, examples, lengths, details)
        (self._objective,) = objectives
        self._train_mode = True  # until it is compiled
        self._seen = list[tuple[Array, Array]]()  # in eval mode, for recall: each window, and its vectors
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
        """Compiles the first pass."""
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

    def start(
        self,
        program: Executable,
        order: Array,
        window: int,
        batch: int,
        position: int,
        seed: int,
        epoch: int,
        cluster: Cluster,
    ) -> None:
        self.look_ahead(own := order[position : position + window], batch, epoch, cluster)
        super().start(program, own, window, batch, 0, seed, epoch, cluster)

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
        if self._objective.top_k and not self._train_mode:
            self._seen.append((window, np.concatenate(self._vectors[:, :count], axis=1)))
        return self._vectors[:, :count]

    def tally(self, sums: Array, cluster: Cluster) -> Tally:
        """Recall needs vectors that the same weights gave, so training has none."""
        tally, seen = super().tally(sums, cluster), self._seen
        tally.top_k_hits, self._seen = {}, []
        if not self._objective.top_k or self._train_mode:
            return tally
        rows = np.concatenate([np.zeros(0, np.int64), *(window for window, _ in seen)])
        vectors = np.concatenate([np.zeros((0, 2 * self._vectors.shape[2]), np.float32), *(own for _, own in seen)])
        rows, vectors = cluster.concatenate(rows, vectors)
        weights = np.ones(len(rows)) if self._examples.weights is None else self._examples.weights[rows]
        found, keys = np.zeros(len(rows), np.int64), self._second_keys(rows)
        for part in np.array_split(np.arange(len(rows)), -(-len(rows) // _MOST_CANDIDATES)) if len(rows) else ():
            first, second = np.hsplit(vectors[part], 2)
            found[part] = ranks(first, second, keys[part])
        tally.top_k_hits = {k: float(weights[found < k].sum(dtype=np.float64)) for k in self._objective.top_k}
        return tally

    def _second_keys(self, rows: Array) -> Array:
        """Equal for examples whose second sides have the same inputs, as one answer to several questions has."""
        *_, second = self._network.output_nodes
        digests = [hashlib.blake2s() for _ in rows]
        for column in map(self._examples.inputs.__getitem__, self._network.of_output(second).live_inputs):
            for digest, row in zip(digests, rows.tolist(), strict=True):
                first = row if column.starts is None else column.starts[row]
                count = 1 if column.lengths is None else column.lengths[row]
                digest.update(column.values[first : first + count].tobytes() + bytes(8))
        return np.array([digest.digest() for digest in digests], "S32")


def scoreboard_for(
    network: Network, objectives: Sequence[Objective], examples: Examples, lengths: Lengths, details: bool = False
) -> Scoreboard:
    kind = ContrastBoard if isinstance(objectives[0].loss, Contrastive) else Scoreboard
    return kind(network, objectives, examples, lengths, details)
