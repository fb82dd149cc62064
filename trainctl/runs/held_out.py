"""Whether the validation split can settle what a run leaves to it: thresholds, bounds and the best epoch."""

import math

import numpy as np

from trainctl.config import Config
from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.examples import Examples
from trainctl.nn.outputs import score_name
from trainctl.runs.history import KEY, watched_metric
from trainctl.store.task import Task
from trainctl.training.intervals import effective_count
from trainctl.training.metrics import by_name
from trainctl.training.scoring import class_counts, label_rows

_ADVICE = "Hold out more, with data.validation or data.folds"


def check_held_out(config: Config, task: Task, held_out: Examples | None) -> None:
    watched = watched_metric(config) if config.train.early_stopping else ""
    if watched.startswith("validation_") and held_out is None:
        problem = f"monitors {watched}, but there is no validation split. Add one, as in data.validation: 0.1."
        raise ConfigError(problem, KEY[:2])
    if task.is_contrastive and held_out is not None and len(held_out) < 2:
        raise ConfigError("has one example, which a contrastive loss cannot score.", ("data", "validation"))
    for (name, _, locating), own in zip(config.about_outputs(), task.each_scored().values(), strict=True):
        examples = None if held_out is None else held_out.of_output(name)
        scores = {f"validation_{score_name(name, score)}" for score in ("loss", *by_name(own.metrics))}
        if watched in scores and own.loss.targets != "none" and not _weights_by_answer(own, examples).any():
            raise ConfigError(f"monitors {watched}, but no held-out example has that target. {_ADVICE}.", KEY[:2])
        if own.output.is_tuned:
            with locating:
                _check_tuning(own, examples)


def _check_tuning(task: Task, examples: Examples | None) -> None:
    assert task.scoring is not None
    if share := task.scoring.share:
        weights = [own for _, own, _ in label_rows(examples, task.label_width)] if examples else []
        count = round(effective_count(np.concatenate([[], *weights])))
        if count < (fewest := math.ceil(round(share / (1 - share), 9))):
            found = f"needs {fewest:,} held-out targets to calibrate its bounds, but there are {count:,}"
            weighted = ", going by their weights" * bool(examples and examples.weights is not None)
            raise ConfigError(f"{found}{weighted}. {_ADVICE}, or lower `share`.", ("loss",))
    elif not _weights_by_answer(task, examples).all():
        found = "there are none" if examples is None else "they lack one of the two answers"
        raise ConfigError(f"f1 is chosen on held-out rows, but {found}. {_ADVICE}, or give a number.", ("threshold",))


def _weights_by_answer(task: Task, examples: Examples | None) -> Array:
    """Summed for each class. Numbers count as no up to one half, and as yes from there."""
    if examples is None or examples.labels is None:
        return np.zeros(2)
    if examples.labels.shape.holds_ids and task.loss.targets == "classes":
        return class_counts(examples, task.loss.class_count(task.output_width))
    pieces = label_rows(examples, task.label_width)
    return sum((own @ np.c_[(rows < 0.5).sum(1), (rows >= 0.5).sum(1)] for rows, own, _ in pieces), np.zeros(2))
