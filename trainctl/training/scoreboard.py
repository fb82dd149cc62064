"""Turns what the loss kernels counted on every lane and rank into a Tally."""

import numpy as np

from trainctl.core.errors import UsageError
from trainctl.core.examples import Array, Examples
from trainctl.kernels import memory
from trainctl.kernels.constants import LOG_LOSS, LOSS, TARGETS, WINDOW_SUMS
from trainctl.nn.checks import real_values
from trainctl.nn.objective import Objective, Scorer
from trainctl.training.cluster import Cluster
from trainctl.training.tally import Tally


class Scoreboard(Scorer):
    """For checked `examples`, whose output has `lengths`. With `details` it keeps each target's outcome."""

    def __init__(
        self, objective: Objective, examples: Examples, lengths: Array | None, lanes: int, details: bool
    ) -> None:
        super().__init__(objective, objective.checked_labels(examples.labels, examples.indices, lengths), lanes)
        self._indices, self._details = examples.indices, details
        self._keeps_scores = objective.keep_scores and self.classes == 2
        self._earlier = Tally()
        if not (details or self._keeps_scores):
            return
        self._rows = np.ones(len(examples), np.int64) if lengths is None else lengths
        starts = np.zeros(examples.indices.max(initial=0) + 1, np.int64)
        starts[examples.indices] = np.cumsum(self._rows) - self._rows
        self.kept_starts.point_at(starts)
        self.kept_notes = memory.zeros((int(self._rows.sum()), 2))
        if self._keeps_scores or (self.labels is not None and not self.has_class_labels):
            self.kept_outputs = memory.zeros((len(self.kept_notes), objective.width))

    def begin(self, earlier: Tally | None = None) -> Array:
        """Starts again from nothing, or from an earlier tally, and returns the sums that go with it."""
        self.restart()
        if self.kept_notes is not None:
            self.kept_notes[:] = -1
        self._earlier, sums = earlier or Tally(), np.zeros(self.sum_count)
        if earlier is not None:
            if earlier.hits.size != self.classes or earlier.column_sums.size != self.sum_count - WINDOW_SUMS:
                raise UsageError("The epoch's running metrics belong to another loss or output.")
            sums[[TARGETS, LOSS, LOG_LOSS]] = earlier.targets, earlier.loss_sum, earlier.log_loss_sum
            sums[WINDOW_SUMS:] = earlier.column_sums.ravel()
        return sums

    def tally(self, sums: Array, cluster: Cluster) -> Tally:
        """`sums` already cover all ranks, and the earlier tally."""
        earlier, counted = self._earlier, np.concatenate([np.sum(self.counts, axis=0), np.sum(self.ranks, axis=0)])
        cluster.sum(counted)
        per_class, unseen, ranks = np.split(counted, [3 * self.classes, 3 * self.classes + 1])
        hits, predicted, actual = per_class.reshape(3, -1)
        if earlier.hits.size:
            hits, predicted, actual = hits + earlier.hits, predicted + earlier.predicted, actual + earlier.actual
        top_k = {k: int(ranks[:k].sum()) + earlier.top_k_hits.get(k, 0) for k in self.objective.top_k}
        totals = int(sums[TARGETS]), float(sums[LOSS]), float(sums[LOG_LOSS])
        columns = sums[WINDOW_SUMS:].reshape(4, -1).copy()
        tally = Tally(*totals, hits, predicted, actual, int(unseen[0]) + earlier.unseen, top_k, columns)
        for name, values in self._per_target().items():
            before = getattr(earlier, name)
            setattr(tally, name, np.concatenate([*([] if before is None else [before]), *cluster.gather_all(values)]))
        return tally

    def _per_target(self) -> dict[str, Array]:
        """For this rank's targets so far."""
        if self.kept_notes is None:
            return {}
        seen = self.kept_notes[:, 0] >= 0
        found = {
            "example": np.repeat(self._indices, self._rows)[seen],
            "guess": self.kept_notes[seen, 0].astype(np.int64),
            "losses": self.kept_notes[seen, 1],
        }
        if self.labels is not None:
            pieces = [rows for rows, _ in real_values(self.labels, self._indices)]
            truth = np.concatenate([self.labels.values[:0], *pieces])[seen]
            if self.has_class_labels:
                found["truth"] = truth.ravel().astype(np.int64)
            else:
                if self.labels.shape.kind == "image":  # as the outputs lie
                    truth = np.moveaxis(truth.reshape(-1, *self.labels.shape.dims), 1, -1)
                found["truth"] = (truth.reshape(-1, self.objective.width) * self.labels.scale).astype(np.float32)
        if self.kept_outputs is not None:
            outputs = self.kept_outputs[seen]
            if not self.has_class_labels:
                found["guess"] = outputs
            if self._keeps_scores:
                margins = outputs[:, -1] - (outputs[:, 0] if outputs.shape[1] == 2 else 0)
                found["scores"] = margins if self.has_class_labels else outputs
        return found if self._details else {name: found[name] for name in ("scores", "truth")}
