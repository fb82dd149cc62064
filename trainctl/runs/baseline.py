"""What a model has to beat: always giving the training split's answer, or for a forecast the last season's values."""

from collections.abc import Callable, Mapping

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.examples import UNSEEN_CLASS, Examples
from trainctl.core.wording import listed, quoted
from trainctl.data.encoders.number import NumberEncoder
from trainctl.data.encoders.scale import Scale
from trainctl.data.forecast import FIRST_ROW, LAST_SEASON
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Pipeline
from trainctl.nn.layers.base import Mode
from trainctl.nn.losses import SoftmaxCrossEntropy
from trainctl.store.task import Task
from trainctl.training.intervals import Widening
from trainctl.training.metrics import Coverage, EntityF1, Precision, Recall, TopKAccuracy, Width, metric_named
from trainctl.training.scoring import class_counts, label_rows
from trainctl.training.tally import Tally

Scores = dict[str, float | None]

_LEAST_SHARE = 1e-7  # so that an answer which training never had costs much, but not infinitely much
_NARROW_WIN = 0.02  # of the way from the baseline to a perfect score


def baseline_tally(task: Task, examples: Examples) -> Tally | None:
    """For checked examples. None if the model does not know its training labels, or an output has none."""
    tallies = []
    for name, own in task.each_scored().items():
        labelled = examples.of_output(name)
        if (tally := _weighted_tally(own, labelled)) is None:
            return None
        if labelled.weights is not None and (plain := _weighted_tally(own, replace(labelled, weights=None))):
            tally.targets, tally.weight_sum = plain.targets, tally.targets  # a loss is divided by the targets' number
        tallies.append(tally)
    return Tally.of_outputs(tallies)


def _weighted_tally(task: Task, examples: Examples) -> Tally | None:
    if task.scoring is None or not task.scoring.mean_label or examples.labels is None:
        return None
    mean = np.array(task.scoring.mean_label)
    if task.loss.targets == "numbers":
        return _of_numbers(task, examples, last_season(task.preprocessing, examples) or (lambda _: mean))
    if examples.labels.shape.holds_ids:
        counts = class_counts(examples, len(mean), lowest=UNSEEN_CLASS)
        return _of_classes(task, mean, counts[-UNSEEN_CLASS:], counts[0])
    return _of_flags(task, mean[-task.output_width :], examples)


def baseline_scores(task: Task, tally: Tally | None, prefix: str = "") -> Scores:
    scores = task.scores(tally, prefix) if tally else {}
    if any(own.scoring and own.scoring.widening and own.scoring.widening.is_relative for own in task.outputs):
        # One width for series of all sizes would be too easy to beat.
        return scores | {key: None for key in scores if metric_named(key) in (None, Coverage, Width)}
    return scores


def baseline_name(task: Task) -> str:
    """What the baseline answers, in words."""
    if len(task.outputs) > 1:
        return "each output's mean or commonest class in training"
    if task.loss.targets == "numbers":
        if not (forecast := task.preprocessing.forecast) or not _target_features(task.preprocessing):
            return "always the training mean"
        steps = forecast.season
        return f"the value {steps:,} steps earlier" if steps > 1 else "the last known value"
    mean = task.scoring.mean_label if task.scoring else ()
    if task.loss.yes_or_no and task.output_width > 1:
        return "always the labels that most examples have" if max(mean, default=0) > 0.5 else "never any label"
    return f"always {quoted(task.class_names[int(np.argmax(mean) if len(mean) > 1 else sum(mean) > 0.5)])}"


def verdict(scores: Mapping[str, float | None], baseline: Mapping[str, float | None]) -> str:
    """A sentence if the model does not clearly beat the baseline, else "". Names may have a prefix."""
    lost, narrow = [], []
    for key, theirs in baseline.items():
        metric = metric_named(key)
        if (ours := scores.get(key)) is None or theirs is None or metric in (Precision, Recall, Coverage):
            continue  # a constant answer can have all of one, at the other's cost
        perfect = int(bool(metric and metric.higher_is_better))
        gain = ours - theirs if perfect else theirs - ours
        if gain <= 0 and ours != perfect:
            lost.append(key)
        elif gain < _NARROW_WIN * (perfect - theirs if perfect else theirs):  # a negative loss has no known best
            narrow.append(key)
    found = {"does not beat": lost, "barely beats": narrow}
    claims = [f"{verb} the baseline on {listed(keys, 20, quotes=False)}" for verb, keys in found.items() if keys]
    return f"The model {', and '.join(claims)}." if claims else ""


def _logits(shares: Array) -> Array:
    shares = shares.clip(_LEAST_SHARE, 1 - _LEAST_SHARE)
    return np.log(shares / (1 - shares))


def _of_classes(task: Task, shares: Array, actual: Array, unseen: float) -> Tally:
    """From each class's count alone, since a language model has too many classes for a row of outputs a target."""
    surprise, classes = -np.log(shares.clip(_LEAST_SHARE)), np.arange(len(shares))
    if isinstance(task.loss, SoftmaxCrossEntropy):
        losses = surprise + task.loss.label_smoothing * (surprise.mean() - surprise)
        losses *= task.output.class_weights or 1
    else:
        outputs = np.tile(_logits(shares[-task.output_width :]), (len(shares), 1))
        losses = task.loss.reference(outputs, classes, Mode())
    order = np.argsort(-shares, kind="stable")
    is_given = classes == order[0]
    tally = Tally(actual.sum(), (actual * losses).sum(), (actual * surprise).sum(), actual * is_given)
    tally.predicted, tally.actual, tally.unseen = (actual.sum() + unseen) * is_given, actual, unseen  # type: ignore[assignment]
    tally.top_k_hits = {m.k: actual[order[: m.k]].sum() for m in task.metrics if isinstance(m, TopKAccuracy)}
    if EntityF1() in task.metrics and task.class_names[order[0]] == "O":
        tally.entities = np.array([0, 0, 1])  # it finds none, however many there are
    if len(shares) == 2:
        tally.scores, tally.truth, tally.weights = np.zeros(2), classes, actual
    return tally


def _of_flags(task: Task, shares: Array, examples: Examples) -> Tally:
    """Each label's yeses are one weighted target, and so are its noes."""
    logits, total, loss, yes = _logits(shares), 0.0, 0.0, np.zeros(len(shares))
    for rows, own, _ in label_rows(examples, len(shares)):
        loss += (own * task.loss.reference(np.broadcast_to(logits, rows.shape), rows, Mode())).sum()
        total, yes = total + own.sum(), yes + ((rows.T >= 0.5) * own).sum(axis=1)
    counts, says = np.stack([total - yes, yes]), np.stack([logits <= 0, logits > 0])  # (no or yes, labels)
    tally = Tally(total, loss, loss, (counts * says).sum(axis=1), total * says.sum(axis=1), counts.sum(axis=1))  # type: ignore[arg-type]
    tally.scores, tally.truth, tally.weights = np.tile(logits, 2), np.repeat([0, 1], len(shares)), counts.ravel()
    return tally


def _of_numbers(task: Task, examples: Examples, answer: Callable[[Array], Array]) -> Tally:
    """`answer` gives the predictions for some examples' indices."""
    tally = Tally(column_sums=np.zeros((4, task.label_width)))
    assert task.scoring is not None
    # Each level lies as far from the answer as training's quantile does from its mean.
    usual, mean = map(np.array, (task.scoring.usual_outputs, task.scoring.mean_label))
    spread = usual - task.loss.outputs_for(mean) if len(usual) else 0
    for rows, own, indices in label_rows(examples, task.label_width):
        answers = np.broadcast_to(answer(indices), rows.shape)
        tally.targets += own.sum()
        outputs = task.loss.outputs_for(answers) + spread
        tally.loss_sum += (own * task.loss.reference(outputs, rows, Mode())).sum()
        if task.scoring.widening:
            held = Widening.none(task.scoring.widening.floor).held_and_width(outputs, rows, own)
            tally.bounds = held if tally.bounds is None else tally.bounds + held
        errors = np.abs(answers - rows)
        tally.column_sums += [(values.T * own).sum(axis=1) for values in (errors**2, errors, rows, rows**2)]
    return tally


def last_season(pipeline: Pipeline, examples: Examples) -> Callable[[Array], Array] | None:
    """From examples' indices to their values a season earlier. Where a series is shorter, its last row stands in."""
    if not pipeline.forecast or not (found := _target_features(pipeline)):
        return None
    if pipeline.summary:
        return lambda indices: examples.inputs[LAST_SEASON].values[indices].astype(float)
    table, season = examples.inputs[DEFAULT_INPUT].values, pipeline.forecast.season
    ahead = np.arange(pipeline.forecast.horizon) % season + 1 - season
    places, factors, offsets = map(np.array, zip(*found, strict=True))

    def answer(ends: Array) -> Array:
        """Example i's history ends with row i."""
        firsts = examples.inputs[FIRST_ROW].values[ends, None] if FIRST_ROW in examples.inputs else 0
        rows = np.where(ends[:, None] + ahead < firsts, ends[:, None], ends[:, None] + ahead)  # (examples, horizon)
        return (np.nan_to_num(table[rows[..., None], places]) * factors + offsets).reshape(len(ends), -1)

    return answer


def _target_features(pipeline: Pipeline) -> list[tuple[int, float, float]]:
    """Each forecast target's place in a row of history, and the factor and offset from there to its label."""
    places = np.cumsum([0, *(feature.width for feature in pipeline.features)]).tolist()
    features = zip(places, pipeline.features if pipeline.forecast else (), strict=False)
    numbers = {own.column: (place, own.scale or Scale()) for place, own in features if isinstance(own, NumberEncoder)}
    found = []
    for target in pipeline.target_encoders:
        if not isinstance(target, NumberEncoder) or target.column not in numbers:
            return []
        (place, read), label = numbers[target.column], target.scale or Scale()
        found.append((place, read.std / label.std, (read.mean - label.mean) / label.std))
    return found
