"""The losses on a split's examples, and the Tally of what they counted on every thread and rank."""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from trainctl.backend.interface import Executable
from trainctl.backend.lanes import Workload
from trainctl.backend.scores import Counts, Scores, Sums
from trainctl.backend.workspace import Workspace
from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError, about_output
from trainctl.core.examples import Column, Examples
from trainctl.ir.gradients import differentiate_loss
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.data import Output
from trainctl.ir.operations.losses import LossOperation
from trainctl.nn.checks import real_values
from trainctl.nn.losses import Interval
from trainctl.nn.module import Module
from trainctl.nn.network import Network
from trainctl.nn.objective import WEIGHTS, Given, Objective
from trainctl.training.cluster import Cluster
from trainctl.training.entities import entity_counts
from trainctl.training.tally import Tally

Lengths = Mapping[str, Array | None]  # of each output's steps


class Scoreboard:
    """For checked `examples`. With `details` it keeps each target's outcome.

    Weights are read by place, so `arrange` must be told each order in which the examples are run.
    """

    starts_each_window = False  # or else one `start` serves any number of windows

    def __init__(
        self, network: Network, objectives: Sequence[Objective], examples: Examples, lengths: Lengths, details: bool
    ) -> None:
        self._network, self._examples = network, examples
        self._outputs = [
            _Scored(own, examples.of_output(own.name), lengths.get(own.name), details) for own in objectives
        ]
        self.scores = Scores([own.objective.counted(own.labels) for own in self._outputs])
        self.columns: dict[Hashable, Column] = dict(examples.inputs.items())  # all that the graph reads
        self._by_place: dict[Hashable, Column] = {}
        self._is_rearranged = False  # since the last `start`
        is_weighted = examples.weights is not None or len(objectives) > 1 or objectives[0].weight != 1
        for own in self._outputs:
            self.columns |= {} if own.labels is None else {(Given.LABELS, own.objective.name): own.labels}
            if is_weighted:
                self._add_by_place(
                    (Given.WEIGHTS, own.objective.name), Column(np.ones((len(examples), 2), "f"), WEIGHTS)
                )
        self._earlier = [Tally() for _ in objectives]

    def _add_by_place(self, key: Hashable, column: Column) -> Array:
        self.columns[key] = self._by_place[key] = column
        return column.values

    def add_losses(self, graph: Graph, values: Mapping[str, Value]) -> list[LossOperation]:
        """Adds them to the network's forward pass, which gave the `values`."""
        losses = []
        for place, own in enumerate(self._outputs):
            z = self._scored_value(graph, own.objective, values)
            losses.append(own.objective.add_to(graph, z, self.columns, place))
            for name, value in zip(own.kept, (losses[-1].y, z), strict=False):
                graph.add(Output(f"{name} {place}", value, by_place=False))
        return losses

    def _scored_value(self, graph: Graph, objective: Objective, values: Mapping[str, Value]) -> Value:
        return values[self._network.output_nodes[objective.name].name]

    def add_backward_pass(self, graph: Graph, values: Mapping[str, Value]) -> dict[Value, Value]:
        """Adds the losses too. Returns the gradient of each value."""
        return differentiate_loss(graph, *self.add_losses(graph, values))

    def compile(
        self, module: Module, train_mode: bool, frozen: Collection[str], workload: Workload, workspace: Workspace
    ) -> None:
        """Compiles any program that the loss needs besides the network's own."""

    def connect(self, executable: Executable) -> None:
        """Points it at these examples. Its graph is one to which these losses were added."""
        for source, column in self.columns.items():
            executable.read_from(source, column)
        for place, output in enumerate(self._outputs):
            for name, kept in output.kept.items():
                executable.write_to(f"{name} {place}", kept, output.first_rows(name))

    def connect_arranged(self, executable: Executable, first: int = 0) -> None:
        """After each change to what is read by place. The program will run the order from the place `first` on."""
        for source, column in self._by_place.items():
            executable.read_from(source, replace(column, values=column.values[first:]))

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
        """As `program.start`, for a connected program. The ranks of the `cluster` share each micro-batch."""
        if self._is_rearranged:
            self.connect_arranged(program)
            self._is_rearranged = False
        program.start(order, window, batch, position, seed, epoch)

    def arrange(self, order: Array, window: int | None = None) -> None:
        """Puts the weights in that order. Training also gives the size of its windows.

        An update divides by all outputs' targets together, so each output's gradient is scaled by the window's ratio
        of those to its own. What remains is the mean over its own.
        """
        if not self._by_place:
            return
        self._is_rearranged = True
        weights = 1.0 if self._examples.weights is None else self._examples.weights[order]
        ratios = np.ones((len(self._outputs), 1))
        if window and len(self._outputs) > 1:
            starts = np.arange(0, len(order), window)
            counts = np.array([np.add.reduceat(own.target_counts[order], starts) for own in self._outputs])
            ratios = np.repeat(counts.sum(0) / counts.clip(1), window, axis=1)[:, : len(order)]
        for own, ratio in zip(self._outputs, ratios, strict=True):
            if (column := self._by_place.get((Given.WEIGHTS, own.objective.name))) is not None:
                column.values[: len(order), 0] = weights
                column.values[: len(order), 1] = own.objective.weight * ratio * weights

    def begin(self, earlier: Tally | None = None) -> Array:
        """Starts again from nothing, or from an earlier tally, and returns the packed sums that go with it."""
        self.scores.clear()
        for own in self._outputs:
            if own.kept:
                own.kept["outcomes"][:] = -1
        self._earlier = earlier.by_output if earlier else [Tally() for _ in self._outputs]
        if earlier is None:
            return self.scores.sums()
        sizes = [(own.hits.size, own.column_sums.size // 4) for own in self._earlier]
        if sizes != [(own.classes, own.columns) for own in self.scores.outputs]:
            raise UsageError("The epoch's running metrics belong to another loss or output.")
        return self.scores.packed_sums(
            [
                Sums(own.targets, own.loss_sum, own.log_loss_sum, own.total_weight, own.column_sums)
                for own in self._earlier
            ]
        )

    def tally(self, sums: Array, cluster: Cluster) -> Tally:
        """`sums` already cover all ranks, and the earlier tally."""
        counts = self.scores.counts()
        cluster.sum(counts)
        counts = counts.astype(np.int64) if self._examples.weights is None else counts
        found = self._outputs, self.scores.unpacked_sums(sums), self.scores.unpacked_counts(counts), self._earlier
        return Tally.of_outputs([own.tally(a, b, c, cluster) for own, a, b, c in zip(*found, strict=True)])


class _Scored:
    """One output's labels, and what is kept for each of its targets."""

    def __init__(self, objective: Objective, examples: Examples, lengths: Array | None, details: bool) -> None:
        self.objective, self._examples, self._lengths, self._details = objective, examples, lengths, details
        with about_output(objective.name):
            self.labels = labels = objective.checked_labels(examples.labels, examples.indices, lengths)
        self._has_class_labels = labels is not None and labels.shape.holds_ids
        self._keeps_scores = objective.keep_scores and (
            objective.counted(labels).classes == 2 or isinstance(objective.loss, Interval)
        )
        self.kept: dict[str, Array] = {}  # for each target: the class guessed and the loss, and the raw outputs
        if not (details or self._keeps_scores or objective.tags):
            return
        self._rows = np.ones(len(examples), np.int64) if lengths is None else lengths
        self._starts = self._by_example(np.cumsum(self._rows) - self._rows)
        self.kept["outcomes"] = np.zeros((self._rows.sum(), 2), np.float32)
        if self._keeps_scores or (labels is not None and not self._has_class_labels):
            self.kept["outputs"] = np.zeros((self._rows.sum(), objective.width), np.float32)

    def _by_example(self, values: Array) -> Array:
        spread = np.zeros(self._examples.indices.max(initial=0) + 1, np.int64)
        spread[self._examples.indices] = values
        return spread

    @functools.cached_property
    def target_counts(self) -> Array:
        return self._by_example(self.objective.target_counts(self.labels, self._examples.indices, self._lengths))

    def first_rows(self, name: str) -> Array:
        """Each example's first row, in what is kept under that name."""
        output = self.objective.output
        return self._starts * (1 if name == "outcomes" or output.has_steps else output.size // output.features)

    def tally(self, sums: Sums, counts: Counts, earlier: Tally, cluster: Cluster) -> Tally:
        hits, predicted, actual = counts.by_class
        if earlier.hits.size:
            hits, predicted, actual = hits + earlier.hits, predicted + earlier.predicted, actual + earlier.actual
        top_k = {k: counts.ranks[:k].sum().item() + earlier.top_k_hits.get(k, 0) for k in self.objective.top_k}
        unseen = counts.unseen + earlier.unseen
        tally = Tally(sums.targets, sums.loss, sums.log_loss, hits, predicted, actual, unseen, top_k, sums.columns)
        tally.weight_sum = None if self._examples.weights is None else sums.weight
        found = self._per_target()
        if tags := self.objective.tags:
            tally.entities = entity_counts(tags, found["truth"], found["guess"], found["example"], found.get("weights"))
            cluster.sum(tally.entities)
            tally.entities += 0 if earlier.entities is None else earlier.entities
        wanted = found if self._details else ("scores", "truth", "weights") * self._keeps_scores
        for name, values in ((name, found[name]) for name in wanted if name in found):
            before = getattr(earlier, name)
            setattr(tally, name, np.concatenate([*([] if before is None else [before]), *cluster.gather_all(values)]))
        return tally

    def _per_target(self) -> dict[str, Array]:
        """For this rank's targets so far."""
        if not self.kept:
            return {}
        outcomes, labels, indices = self.kept["outcomes"], self.labels, self._examples.indices
        seen = outcomes[:, 0] >= 0
        found = {
            "example": np.repeat(indices, self._rows)[seen],
            "guess": outcomes[seen, 0].astype(np.int64),
            "losses": outcomes[seen, 1],
        }
        if self._examples.weights is not None:
            found["weights"] = self._examples.weights[found["example"]].astype(np.float64)
        if labels is not None:
            truth = np.concatenate([labels.values[:0], *(rows for rows, _ in real_values(labels, indices))])[seen]
            if self._has_class_labels:
                found["truth"] = truth.ravel().astype(np.int64)
            else:
                if labels.shape.kind == "image":  # as the outputs lie
                    truth = np.moveaxis(truth.reshape(-1, *labels.shape.dims), 1, -1)
                found["truth"] = (truth.reshape(-1, self.objective.label_width) * labels.scale).astype(np.float32)
        if "outputs" in self.kept:
            outputs = self.kept["outputs"][seen]
            if not self._has_class_labels:
                found["guess"] = self.objective.loss.scored_numbers(outputs)
            if self._keeps_scores:
                margins = outputs[:, -1] - (outputs[:, 0] if outputs.shape[1] == 2 else 0)
                found["scores"] = margins if self._has_class_labels else outputs
        return found
