"""A loss on a split's examples, and the Tally of what it counted on every thread and rank."""

from collections.abc import Hashable

import numpy as np

from trainctl.backend.interface import Executable
from trainctl.backend.scores import Sums
from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.core.examples import Column, Examples
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.data import Output
from trainctl.ir.operations.losses import LossOperation
from trainctl.nn.checks import real_values
from trainctl.nn.objective import Given, Objective
from trainctl.training.cluster import Cluster
from trainctl.training.tally import Tally


class Scoreboard:
    """For checked `examples`, whose output has `lengths`. With `details` it keeps each target's outcome."""

    def __init__(self, objective: Objective, examples: Examples, lengths: Array | None, details: bool) -> None:
        self._objective, self._indices, self._details = objective, examples.indices, details
        self._labels = labels = objective.checked_labels(examples.labels, examples.indices, lengths)
        self._has_class_labels = labels is not None and labels.shape.holds_ids
        self.columns: dict[Hashable, Column] = dict(examples.inputs.items())  # all that the graph reads
        self.columns |= {} if labels is None else {Given.LABELS: labels}
        self.scores = objective.new_scores(labels)
        self._keeps_scores = objective.keep_scores and self.scores.classes == 2
        self._earlier = Tally()
        self._kept: dict[str, Array] = {}  # for each target: the class guessed and the loss, and the raw outputs
        if not (details or self._keeps_scores):
            return
        self._rows = np.ones(len(examples), np.int64) if lengths is None else lengths
        self._starts = np.zeros(examples.indices.max(initial=0) + 1, np.int64)
        self._starts[examples.indices] = np.cumsum(self._rows) - self._rows
        self._kept["outcomes"] = np.zeros((self._rows.sum(), 2), np.float32)
        if self._keeps_scores or (labels is not None and not self._has_class_labels):
            self._kept["outputs"] = np.zeros((self._rows.sum(), objective.width), np.float32)

    def add_loss(self, graph: Graph, output: Value) -> LossOperation:
        loss = self._objective.add_to(graph, output, self._labels)
        for name, value in zip(self._kept, (loss.y, output), strict=False):
            graph.add(Output(name, value, by_place=False))
        return loss

    def connect(self, executable: Executable) -> None:
        """Points it at these examples. Its graph is one to which this loss was added."""
        for source, column in self.columns.items():
            executable.read_from(source, column)
        for name, kept in self._kept.items():
            output = self._objective.output
            pixels = 1 if name == "outcomes" or output.has_steps else output.size // output.features
            executable.write_to(name, kept, self._starts * pixels)

    def begin(self, earlier: Tally | None = None) -> Array:
        """Starts again from nothing, or from an earlier tally, and returns the packed sums that go with it."""
        self.scores.clear()
        if self._kept:
            self._kept["outcomes"][:] = -1
        self._earlier = earlier or Tally()
        if earlier is None:
            return self.scores.sums()
        if earlier.hits.size != self.scores.classes or earlier.column_sums.size != 4 * self.scores.columns:
            raise UsageError("The epoch's running metrics belong to another loss or output.")
        return Sums(earlier.targets, earlier.loss_sum, earlier.log_loss_sum, earlier.column_sums).packed()

    def tally(self, sums: Array, cluster: Cluster) -> Tally:
        """`sums` already cover all ranks, and the earlier tally."""
        earlier, classes, counted = self._earlier, self.scores.classes, self.scores.counts()
        cluster.sum(counted)
        per_class, unseen, ranks = np.split(counted, [3 * classes, 3 * classes + 1])
        hits, predicted, actual = per_class.reshape(3, -1)
        if earlier.hits.size:
            hits, predicted, actual = hits + earlier.hits, predicted + earlier.predicted, actual + earlier.actual
        top_k = {k: int(ranks[:k].sum()) + earlier.top_k_hits.get(k, 0) for k in self._objective.top_k}
        targets, loss, log_loss, columns = Sums.unpacked(sums)
        tally = Tally(targets, loss, log_loss, hits, predicted, actual, int(unseen[0]) + earlier.unseen, top_k, columns)
        for name, values in self._per_target().items():
            before = getattr(earlier, name)
            setattr(tally, name, np.concatenate([*([] if before is None else [before]), *cluster.gather_all(values)]))
        return tally

    def _per_target(self) -> dict[str, Array]:
        """For this rank's targets so far."""
        if not self._kept:
            return {}
        outcomes = self._kept["outcomes"]
        seen = outcomes[:, 0] >= 0
        found = {
            "example": np.repeat(self._indices, self._rows)[seen],
            "guess": outcomes[seen, 0].astype(np.int64),
            "losses": outcomes[seen, 1],
        }
        if self._labels is not None:
            pieces = [rows for rows, _ in real_values(self._labels, self._indices)]
            truth = np.concatenate([self._labels.values[:0], *pieces])[seen]
            if self._has_class_labels:
                found["truth"] = truth.ravel().astype(np.int64)
            else:
                if self._labels.shape.kind == "image":  # as the outputs lie
                    truth = np.moveaxis(truth.reshape(-1, *self._labels.shape.dims), 1, -1)
                found["truth"] = (truth.reshape(-1, self._objective.width) * self._labels.scale).astype(np.float32)
        if "outputs" in self._kept:
            outputs = self._kept["outputs"][seen]
            if not self._has_class_labels:
                found["guess"] = outputs
            if self._keeps_scores:
                margins = outputs[:, -1] - (outputs[:, 0] if outputs.shape[1] == 2 else 0)
                found["scores"] = margins if self._has_class_labels else outputs
        return found if self._details else {name: found[name] for name in ("scores", "truth")}
