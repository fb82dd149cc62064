"""Every metric: its settings, the losses that it suits, and its value from a Tally."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Choice, Count
from trainctl.nn.losses import Contrastive, Interval, Loss, Targets
from trainctl.training.ranking import Ranking

if TYPE_CHECKING:
    from trainctl.core.arrays import Array
    from trainctl.training.tally import Tally

LARGEST_EXPONENT = 700  # exp() of more overflows a float64
TINY = 1e-300  # stands in for a count of 0, which only ever divides 0
ROUNDING = 1e-12  # of a float64 sum of squares, below which a spread is no spread


class Metric(Choice, frozen=True, kw_only=True):
    """A score to report besides the loss."""

    targets: ClassVar[Targets] = "classes"
    needs_one_class: ClassVar[bool] = False  # for each target, as softmax gives
    higher_is_better: ClassVar[bool] = True
    two_classes: ClassVar[bool] = False
    per_class: ClassVar[bool] = False

    @classmethod
    def suits(cls, loss: Loss) -> bool:
        return loss.targets == cls.targets and (loss.one_class or not cls.needs_one_class)

    def value(self, tally: Tally, scale: Array | float) -> float:
        """NaN where it is undefined. `scale` takes each numeric target from the loss's units to the user's."""
        raise NotImplementedError


class Accuracy(Metric, frozen=True, kw_only=True, tag="accuracy"):
    """The fraction of labels that are predicted correctly."""

    def value(self, tally: Tally, scale: Array | float) -> float:
        return _ratio(tally.hits.sum(), tally.actual.sum() + tally.unseen)


class TopKAccuracy(Metric, frozen=True, kw_only=True, tag="top_k_accuracy"):
    """The fraction of labels that are among the k most likely classes."""

    needs_one_class: ClassVar[bool] = True
    k: Count = 5

    def value(self, tally: Tally, scale: Array | float) -> float:
        return _ratio(tally.top_k_hits[self.k], tally.actual.sum() + tally.unseen)


class TopKRecall(Metric, frozen=True, kw_only=True, tag="top_k_recall"):
    """The fraction of pairs whose second side is among the k nearest to their first, of all in the split."""

    k: Count = 10

    @classmethod
    def suits(cls, loss: Loss) -> bool:
        return isinstance(loss, Contrastive)

    def value(self, tally: Tally, scale: Array | float) -> float:
        return _ratio(tally.top_k_hits[self.k], tally.total_weight)


class ClassScore(Metric, frozen=True, kw_only=True):
    """Precision, recall or F1: of the second class, or averaged over the classes that occur or are guessed."""

    def value(self, tally: Tally, scale: Array | float) -> float:
        scores = class_scores(tally)[self.type_name.removeprefix("macro_")]
        if self.two_classes:
            return float(scores[1])
        # Labels that training lacks count as one more class, which scores 0.
        return _ratio(scores.sum(), (tally.actual + tally.predicted > 0).sum() + (tally.unseen > 0))


class MacroPrecision(ClassScore, frozen=True, kw_only=True, tag="macro_precision"):
    """The classes' mean precision."""

    per_class: ClassVar[bool] = True


class MacroRecall(ClassScore, frozen=True, kw_only=True, tag="macro_recall"):
    """The classes' mean recall."""

    per_class: ClassVar[bool] = True


class MacroF1(ClassScore, frozen=True, kw_only=True, tag="macro_f1"):
    """The classes' mean F1."""

    per_class: ClassVar[bool] = True


class Precision(ClassScore, frozen=True, kw_only=True, tag="precision"):
    """The precision of the second of two classes."""

    two_classes: ClassVar[bool] = True


class Recall(ClassScore, frozen=True, kw_only=True, tag="recall"):
    """The recall of the second of two classes."""

    two_classes: ClassVar[bool] = True


class F1(ClassScore, frozen=True, kw_only=True, tag="f1"):
    """The F1 of the second of two classes."""

    two_classes: ClassVar[bool] = True


class RankScore(Metric, frozen=True, kw_only=True):
    """Depends on the order of all the targets' scores, so the tally must keep them."""

    two_classes: ClassVar[bool] = True


class AUC(RankScore, frozen=True, kw_only=True, tag="auc"):
    """The area under the ROC curve, with the second of two classes positive."""

    def value(self, tally: Tally, scale: Array | float) -> float:
        return ranking_of(tally).auc()


class AveragePrecision(RankScore, frozen=True, kw_only=True, tag="average_precision"):
    """The area under the precision-recall curve, with the second of two classes positive."""

    def value(self, tally: Tally, scale: Array | float) -> float:
        return ranking_of(tally).average_precision()


class EntityF1(Metric, frozen=True, kw_only=True, tag="entity_f1"):
    """The F1 of whole entities, for tags such as B-PER and I-PER."""

    needs_one_class: ClassVar[bool] = True

    def value(self, tally: Tally, scale: Array | float) -> float:
        return math.nan if tally.entities is None else _ratio(2 * tally.entities[0], tally.entities[1:].sum())


class Perplexity(Metric, frozen=True, kw_only=True, tag="perplexity"):
    """The exponential of the mean cross-entropy, without class weights or smoothing."""

    needs_one_class: ClassVar[bool] = True
    higher_is_better: ClassVar[bool] = False

    def value(self, tally: Tally, scale: Array | float) -> float:
        return math.exp(min(_ratio(tally.log_loss_sum, tally.total_weight), LARGEST_EXPONENT))


class RMSE(Metric, frozen=True, kw_only=True, tag="rmse"):
    """The root of the mean squared error, in the target's own units."""

    targets: ClassVar[Targets] = "numbers"
    higher_is_better: ClassVar[bool] = False

    def value(self, tally: Tally, scale: Array | float) -> float:
        return float(((tally.column_sums[0] / tally.total_weight) ** 0.5 * scale).mean())


class MAE(Metric, frozen=True, kw_only=True, tag="mae"):
    """The mean absolute error, in the target's own units."""

    targets: ClassVar[Targets] = "numbers"
    higher_is_better: ClassVar[bool] = False

    def value(self, tally: Tally, scale: Array | float) -> float:
        return float((tally.column_sums[1] / tally.total_weight * scale).mean())


class R2(Metric, frozen=True, kw_only=True, tag="r2"):
    """The fraction of the target's variance that the model explains."""

    targets: ClassVar[Targets] = "numbers"

    def value(self, tally: Tally, scale: Array | float) -> float:
        scores = []
        for error, _, total, squares in tally.column_sums.T.tolist():
            spread = squares - total * total / tally.total_weight
            scores.append(1 - error / spread if spread > ROUNDING * squares else float(error == 0))
        mean = _ratio(sum(scores), len(scores))
        return 0.0 if abs(mean) < ROUNDING else mean  # as the baseline's is, on its own labels


class IntervalScore(Metric, frozen=True, kw_only=True):
    """Of the bounds of the loss `interval`."""

    @classmethod
    def suits(cls, loss: Loss) -> bool:
        return isinstance(loss, Interval)


class Coverage(IntervalScore, frozen=True, kw_only=True, tag="coverage"):
    """The fraction of labels that lie between their bounds."""

    def value(self, tally: Tally, scale: Array | float) -> float:
        return math.nan if tally.bounds is None else float(tally.bounds[0].mean() / tally.total_weight)


class Width(IntervalScore, frozen=True, kw_only=True, tag="width"):
    """The mean distance between the bounds, in the target's own units."""

    higher_is_better: ClassVar[bool] = False

    def value(self, tally: Tally, scale: Array | float) -> float:
        return math.nan if tally.bounds is None else float((tally.bounds[1] * scale).mean() / tally.total_weight)


def ranking_of(tally: Tally, positive: int = 1) -> Ranking:
    assert tally.scores is not None and tally.truth is not None
    return Ranking(tally.scores, tally.truth, tally.weights, positive)


def class_scores(tally: Tally) -> dict[str, Array]:
    """Each class's precision, recall and F1; 0 where nothing was counted."""
    return {
        "precision": tally.hits / tally.predicted.clip(TINY),
        "recall": tally.hits / tally.actual.clip(TINY),
        "f1": 2 * tally.hits / (tally.predicted + tally.actual).clip(TINY),
    }


def default_metrics(loss: Loss, next_token: bool = False) -> tuple[Metric, ...]:
    if loss.targets == "numbers":
        return RMSE(), MAE(), R2(), *((Coverage(), Width()) if isinstance(loss, Interval) else ())
    if isinstance(loss, Contrastive):
        return TopKRecall(k=1), TopKRecall(k=10)
    if loss.one_class and next_token:
        return Accuracy(), Perplexity()
    return (Accuracy(),) if loss.targets == "classes" else ()


def by_name(metrics: Sequence[Metric]) -> dict[str, Metric]:
    """A metric goes by its type; only several values of k need telling apart, as in `top_3_accuracy`."""
    ks = top_ks(metrics)
    return {
        own.type_name.replace("_k_", f"_{own.k}_") if len(ks) > 1 and hasattr(own, "k") else own.type_name: own
        for own in metrics
    }


def top_ks(metrics: Sequence[Metric]) -> tuple[int, ...]:
    return tuple(sorted({metric.k for metric in metrics if isinstance(metric, TopKAccuracy | TopKRecall)}))


def metric_named(score: str) -> type[Metric] | None:
    """From a name such as validation_kind_macro_f1. None for a loss."""
    tags = [tag for tag in Metric.by_tag() if f"_{score}".endswith(f"_{tag}")]
    return Metric.by_tag()[max(tags, key=len)] if tags else None


def check_metrics(metrics: Sequence[Metric], loss: Loss, outputs: int | None = None) -> None:
    """Refuse a metric that cannot be used with the loss or, once it is known, the number of outputs."""
    for index, metric in enumerate(metrics):
        name, key = metric.type_name, ("metrics", index)
        if not metric.suits(loss):
            suitable = [tag for tag, choice in Metric.by_tag().items() if choice.suits(loss)]
            advice = f"Choose from {', '.join(suitable)}" if suitable else "That loss has no metrics: remove it"
            raise ConfigError(f"The metric {name} cannot be used with the loss {loss.type_name}. {advice}.", key)
        if outputs is None:
            continue
        if metric.two_classes and loss.one_class and outputs != 2:
            other = "accuracy or macro_f1" if isinstance(metric, RankScore) else f"macro_{name}"
            raise ConfigError(f"The metric {name} is for two classes, but there are {outputs}. Use {other}.", key)
        if metric.per_class and not loss.one_class and outputs > 1:
            pooled = name.removeprefix("macro_")
            raise ConfigError(
                f"The metric {name} needs a single class per prediction, but there are {outputs} yes-or-no outputs. "
                f"Use {pooled}, which pools them.",
                key,
            )


def measure(metrics: Sequence[Metric], tally: Tally, scale: Array | None = None) -> dict[str, float | None]:
    """The loss per target and each metric, by name. What is undefined, as over no targets, is None."""
    values = {"loss": _ratio(tally.loss_sum, tally.targets)}
    for name, metric in by_name(metrics).items():
        if isinstance(metric, TopKRecall) and not tally.top_k_hits:  # training counts none
            continue
        values[name] = metric.value(tally, 1.0 if scale is None else scale) if tally.total_weight else math.nan
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def _ratio(part: float, whole: float) -> float:
    return float(part) / float(whole) if whole else math.nan
