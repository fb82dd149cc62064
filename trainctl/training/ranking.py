"""Yes-or-no targets in the order of their scores: the ROC and precision-recall curves, and what follows from them."""

import math

import numpy as np

from trainctl.core.arrays import Array


class _Side:
    """The targets that have the same answer."""

    def __init__(self, scores: Array, weights: Array | None) -> None:
        if weights is None:
            self.scores, self._below = np.sort(scores), None
        else:
            order = np.argsort(scores)
            self.scores, self._below = scores[order], np.r_[0, np.cumsum(weights[order], dtype=np.float64)]
        self.total = float(len(scores) if self._below is None else self._below[-1])

    def from_up(self, levels: Array, ties: bool = True) -> Array:
        """The weight of those that score at least each level; without `ties`, more."""
        places = self.scores.searchsorted(levels, "left" if ties else "right")
        return self.total - (places if self._below is None else self._below[places])


class Ranking:
    """`scores` and `truth` are (targets,), or (targets, labels), which are pooled. `weights` are (targets,).

    A truth of one half or more is yes, and a negative one, an unseen label, is left out. Class 0 may be the `positive`.
    """

    def __init__(self, scores: Array, truth: Array, weights: Array | None = None, positive: int = 1) -> None:
        yes, no = truth >= 0.5, (truth >= 0) & (truth < 0.5)
        if weights is not None:
            weights = np.broadcast_to(weights, scores.T.shape).T
            yes, no = yes & (weights > 0), no & (weights > 0)
        scores, sides = (scores, (yes, no)) if positive else (-scores, (no, yes))
        self._yes, self._no = (_Side(scores[side], None if weights is None else weights[side]) for side in sides)
        # Only at a positive's score can a curve rise. These are (levels,), from the highest score down.
        self._levels = np.unique(self._yes.scores)[::-1]
        self._hits, self._false_alarms = self._yes.from_up(self._levels), self._no.from_up(self._levels)
        self.has_both = bool(self._yes.total and self._no.total)

    @property
    def share(self) -> float:
        """The share of positives."""
        return self._yes.total / (self._yes.total + self._no.total)

    def roc(self) -> Array:
        """(2, points): false and true positive rates at the curve's corners. A tie is a slope."""
        before = self._no.from_up(self._levels, ties=False), np.r_[0, self._hits[:-1]]
        corners = np.stack([before, (self._false_alarms, self._hits)], axis=-1).reshape(2, -1)
        return np.c_[(0, 0), corners / [[self._no.total], [self._yes.total]], (1, 1)]

    def precision_recall(self) -> Array:
        """(2, points): recall and precision."""
        return np.stack([self._hits / self._yes.total, self._hits / (self._hits + self._false_alarms)])

    def auc(self) -> float:
        if not self.has_both:
            return math.nan
        false, true = self.roc()
        return float((np.diff(false) * (true[1:] + true[:-1])).sum() / 2)

    def average_precision(self) -> float:
        if not self._yes.total:
            return math.nan
        recall, precision = self.precision_recall()
        return float((np.diff(recall, prepend=0) * precision).sum())

    def best_cut(self) -> float:
        """The score above which saying yes has the best F1: halfway to the next lower score. 0 without both answers."""
        if not self.has_both:
            return 0.0
        level = self._levels[np.argmax(self._hits / (self._hits + self._false_alarms + self._yes.total))]
        lower = [side.scores[at - 1] for side in (self._yes, self._no) if (at := side.scores.searchsorted(level))]
        return (float(level) + float(max(lower, default=level - 1))) / 2
