"""What one output keeps from its run in order to be scored: the training split's answer, and a threshold or bounds."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.examples import NO_TARGET, Examples
from trainctl.core.settings.base import Settings
from trainctl.nn.losses import Interval, Loss
from trainctl.training.intervals import Widening, quantile
from trainctl.training.ranking import Ranking
from trainctl.training.tally import Tally

Probability = Annotated[float, msgspec.Meta(gt=0, lt=1)]
Threshold = Probability | Literal["f1"]

HALF = 0.5
PARTS = 5  # of the rows that choose a threshold. Each is scored with the threshold that the others choose
_LABELS_PER_PASS = 1 << 20
_LARGEST_CUT = 30.0  # a float64 cannot tell the probability of a much larger logit from 1


class Scoring(Settings, frozen=True, kw_only=True, omit_defaults=True):
    """What a model stores of its training split's labels, and how it decides between yes and no."""

    mean_label: tuple[float, ...] = ()  # each class's share, or each output's mean as the loss sees it
    threshold: Probability = HALF  # the probability of the class `positive` above which it is predicted
    positive: Literal[0, 1] = 1
    usual_outputs: tuple[float, ...] = ()  # for a loss on quantiles: the training labels' own
    share: Probability | None = None  # that an interval is to hold
    widening: Widening | None = None
    is_tuned: bool = False  # the validation split chooses the threshold or the widening, once the run ends

    @property
    def has_threshold(self) -> bool:
        return not self.widening and (self.is_tuned or self.threshold != HALF)

    @property
    def decides(self) -> bool:
        """Whether scoring needs each target's raw outputs."""
        return self.has_threshold or bool(self.widening)

    @property
    def cut(self) -> float:
        return math.log(self.threshold) - math.log1p(-self.threshold)

    def check(self, loss: Loss, width: int) -> None:
        """Refuses a stored one that cannot belong to such an output."""
        if len(self.mean_label) not in (0, width, loss.class_count(width)):
            raise ConfigError(f"has {len(self.mean_label):,} values for {width:,} outputs.", ("scoring", "mean_label"))
        sizes = {width} if isinstance(loss, Interval) and self.share else set()
        if (
            {len(self.widening.factor), len(self.widening.offset), len(self.widening.floor)} if self.widening else set()
        ) != sizes or len(self.usual_outputs) not in (
            0,
            width * loss.outputs_per_label,
        ):
            raise ConfigError("does not fit the loss's levels.", ("scoring",))
        if self.has_threshold and loss.class_count(width, class_labels=False) != 2:
            raise ConfigError("is for two classes or sets of labels.", ("threshold",))

    def says_second(self, margins: Array, cut: Array | np.float64 | None = None) -> Array:
        """Whether each answer is yes, or the second class, from that one's logit."""
        cut = np.float64(self.cut) if cut is None else cut
        return margins > cut if self.positive else margins >= -cut

    def tuned_on(self, tally: Tally) -> "Scoring":
        if self.widening:
            return replace(self, widening=self._widening_on(tally, slice(None)))
        cut = min(max(self._best_cut(tally, slice(None)), -_LARGEST_CUT), _LARGEST_CUT)
        return replace(self, threshold=1 / (1 + math.exp(-cut)))

    def of_split(self, tally: Tally, split: str) -> Tally:
        """While a run trains, and has no tuned threshold yet. An epoch's training scores have their own best one."""
        scoring = self.tuned_on(tally) if self.has_threshold and self.is_tuned and split == "train" else self
        return scoring.decided(tally, split == "validation")

    def decided(self, tally: Tally, is_validation: bool = False) -> Tally:
        """The tally with the counts and guesses that the threshold gives. The kernels' are those of one half.

        The rows that tune a threshold would flatter it, so none of them is decided by one that it helped to choose.
        """
        if not self.decides or tally.scores is None or tally.truth is None:
            return tally
        if self.widening:
            return replace(tally, bounds=self._held_and_width(tally, self.is_tuned and is_validation))
        cuts = None
        if self.is_tuned and is_validation:
            part = np.arange(len(tally.scores)) % PARTS
            cuts = np.array([self._best_cut(tally, part != own) for own in range(PARTS)])[part]
        guess = self.says_second(tally.scores.T, cuts).T
        yes, no = tally.truth >= 0.5, (tally.truth >= 0) & (tally.truth < 0.5)

        def counts(*masks: Array) -> Array:
            weights = tally.weights
            return np.array([np.count_nonzero(m) if weights is None else (m.T * weights).sum() for m in masks])

        kept = None if tally.guess is None else guess.astype(tally.guess.dtype)
        return replace(tally, hits=counts(no & ~guess, yes & guess), predicted=counts(~guess, guess), guess=kept)

    def _held_and_width(self, tally: Tally, in_parts: bool) -> Array:
        assert tally.scores is not None and self.widening
        if not in_parts:
            return self.widening.held_and_width(*_some(tally, slice(None)))
        part = np.arange(len(tally.scores)) % PARTS
        each = (
            self._widening_on(tally, part != own).held_and_width(*_some(tally, part == own)) for own in range(PARTS)
        )
        return np.asarray(sum(each))

    def _widening_on(self, tally: Tally, rows: Array | slice) -> Widening:
        assert self.share and self.widening
        return self.widening.fitted(*_some(tally, rows), self.share)

    def _best_cut(self, tally: Tally, rows: Array | slice) -> float:
        return Ranking(*_some(tally, rows), self.positive).best_cut()


def _some(tally: Tally, rows: Array | slice) -> tuple[Array, Array, Array | None]:
    assert tally.scores is not None and tally.truth is not None
    return tally.scores[rows], tally.truth[rows], None if tally.weights is None else tally.weights[rows]


def fitted_scoring(
    threshold: Threshold, loss: Loss, width: int, training: Examples, zeros: Array | None = None
) -> Scoring:
    """For an output of `width` numbers a target, whose 0 is at `zeros` if they are standardised."""
    labels = training.labels
    has_ids = labels is not None and labels.shape.holds_ids
    if threshold != HALF and (classes := loss.class_count(width, has_ids)) != 2:
        found = f"there are {classes:,} classes" if classes else f"the loss {loss.type_name} predicts no class"
        raise ConfigError(f"is for two classes or sets of labels, but {found}. Remove it.", ("threshold",))
    if threshold != HALF and loss.yes_or_no and has_ids and width > 1:
        raise ConfigError("needs one output for two classes. Give the last layer units: 1.", ("threshold",))
    mean = np.zeros(0)
    if loss.targets == "classes" and has_ids:
        counts = class_counts(training, loss.class_count(width))
        mean = counts / counts.sum() if counts.any() else mean
    elif loss.targets != "none":
        sums, total = np.zeros(width), 0.0
        for rows, own, _ in label_rows(training, width):
            sums, total = sums + (rows.T * own).sum(axis=1), total + own.sum()
        mean = sums / total if total else mean
    is_first_rarer = len(mean) == 2 and has_ids and mean[0] < mean[1]
    is_first_rarer |= len(mean) == 1 and loss.yes_or_no and mean[0] > HALF
    share = loss.share if isinstance(loss, Interval) else None
    return Scoring(
        mean_label=tuple(mean.tolist()),
        threshold=HALF if threshold == "f1" else threshold,
        positive=0 if is_first_rarer and loss.targets == "classes" else 1,
        usual_outputs=_usual_outputs(loss, mean, training),
        share=share,
        widening=Widening.none(_floors(training, width, zeros)) if share else None,
        is_tuned=threshold == "f1" or bool(share),
    )


def _floors(training: Examples, width: int, zeros: Array | None) -> list[float | None]:
    """A price or a count is never negative, so neither is its bound. A 0 must read the same as the labels' own."""
    zeros = np.zeros(width) if zeros is None else zeros.astype(np.float32)
    lowest = np.min([rows.min(axis=0, initial=np.inf) for rows, _, _ in label_rows(training, width)], axis=0)
    return [zero if zero <= low else None for zero, low in zip(zeros.tolist(), lowest, strict=True)]


def _usual_outputs(loss: Loss, mean: Array, training: Examples) -> tuple[float, ...]:
    if not any(loss.quantiles) or not len(mean):
        return ()
    rows, weights, _ = map(np.concatenate, zip(*label_rows(training, len(mean)), strict=True))
    return tuple(np.concatenate([quantile(rows, own, weights) if own else mean for own in loss.quantiles]).tolist())


def class_counts(examples: Examples, classes: int, lowest: int = 0) -> Array:
    """Weighted, of each label from `lowest` on."""
    counts, weights = np.zeros(classes - lowest), examples.weights
    for labels, owners in _label_blocks(examples, NO_TARGET):
        known = ((labels >= lowest) & (labels < classes)).ravel()
        own = None if weights is None else weights[owners].repeat(labels[0].size)[known]
        counts += np.bincount(labels.ravel()[known].astype(np.int64) - lowest, own, len(counts))
    return counts


def label_rows(examples: Examples, width: int) -> Iterator[tuple[Array, Array, Array]]:
    """Numeric labels, block by block: (targets, width) in float64, and each target's weight and example."""
    weights = examples.weights
    for labels, owners in _label_blocks(examples, 0):
        assert examples.labels is not None
        if (lengths := examples.labels.lengths) is not None:
            labels, owners = labels[np.arange(labels.shape[1]) < lengths[owners, None]], owners.repeat(lengths[owners])
        if labels.size == len(owners) * width:  # labels of another width are refused where the loss meets them
            rows = labels.reshape(-1, width).astype(np.float64)
            known = np.isfinite(rows).all(axis=1)
            yield (
                rows[known],
                np.ones(known.sum()) if weights is None else weights[owners[known]].astype(float),
                owners[known],
            )


def _label_blocks(examples: Examples, fill: int) -> Iterator[tuple[Array, Array]]:
    if examples.labels is not None:
        step = max(1, _LABELS_PER_PASS // examples.labels.shape.size)
        for start in range(0, len(examples), step):
            some = examples.indices[start : start + step]
            yield examples.labels.padded(some, fill), some
