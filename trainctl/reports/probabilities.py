"""How good a classifier's probabilities are: whether they rank its targets, and whether they come true."""

from dataclasses import dataclass

import numpy as np

from trainctl.core.arrays import Array
from trainctl.inference.targets import Targets, visible
from trainctl.nn.layers.activation import sigmoid
from trainctl.runs.evaluate import Evaluation
from trainctl.training.metrics import ranking_of

_MOST_POINTS = 300
_BINS, _FEWEST_IN_BIN = 10, 10


@dataclass(frozen=True)
class Curves:
    """The curves of the rarer of two classes, or of all labels pooled. Arrays are (points, 2)."""

    name: str
    share: float  # of positives, which is the baseline's precision
    precision_recall: Array  # recall first
    average_precision: float
    roc: Array
    auc: float
    calibration: Array
    decided: tuple[float, float, float]  # at the threshold: recall, precision and the false positive rate


def curves_of(evaluation: Evaluation) -> Curves | None:
    """None unless the targets are yes or no, and both occur."""
    tally, targets = evaluation.tally, Targets(evaluation.model)
    if tally.scores is None or tally.truth is None or tally.scores.shape != tally.truth.shape:
        return None
    positive = targets.scoring.positive
    if not (ranking := ranking_of(tally, positive)).has_both:
        return None
    known = tally.truth >= 0
    weights = None if tally.weights is None else np.broadcast_to(tally.weights, known.T.shape).T[known]
    probabilities = sigmoid(tally.scores[known].astype(np.float64) * (1 if positive else -1))
    hits, guessed = tally.hits[positive], tally.predicted[positive]
    false_rate = 1 - tally.hits[1 - positive] / tally.actual[1 - positive]
    return Curves(
        "all labels" if targets.is_multi_label else visible(targets.names[positive]),
        ranking.share,
        _thinned(ranking.precision_recall()),
        ranking.average_precision(),
        _thinned(ranking.roc()),
        ranking.auc(),
        calibration(probabilities, (tally.truth[known] >= 0.5) == positive, weights),
        (hits / tally.actual[positive], hits / guessed if guessed else np.nan, false_rate),
    )


def calibration(probabilities: Array, happened: Array, weights: Array | None = None) -> Array:
    """(bins, 2): each tenth's mean probability, and how often it came true. A thin bin joins the next."""
    weights = np.ones(len(happened)) if weights is None else weights
    bins = np.minimum(probabilities * _BINS, _BINS - 1).astype(np.int64)
    sums = np.stack(
        [np.bincount(bins, own, _BINS) for own in (None, weights, weights * probabilities, weights * happened)]
    )
    joined = [np.zeros(4)]
    for own in sums.T:
        if joined[-1][0] >= _FEWEST_IN_BIN:
            joined.append(np.zeros(4))
        joined[-1] += own
    if len(joined) > 1 and joined[-1][0] < _FEWEST_IN_BIN:
        joined[-2:] = [joined[-2] + joined[-1]]
    return np.array([own[2:] / own[1] for own in joined if own[1]]).reshape(-1, 2)


def _thinned(curve: Array) -> Array:
    """From (2, points): points at even distances along the curve."""
    if curve.shape[1] <= _MOST_POINTS:
        return curve.T
    length = np.r_[0, np.abs(np.diff(curve)).sum(axis=0).cumsum()]
    return curve.T[np.unique(length.searchsorted(np.linspace(0, length[-1], _MOST_POINTS)))]
