"""Scoring a stored model on one of its run's splits, or on a new file."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trainctl.config import load_config
from trainctl.core.errors import DataError, UsageError, naming_examples
from trainctl.core.examples import Array
from trainctl.data.loading import SPLITS, Dataset, load_dataset
from trainctl.runs.folder import CONFIG
from trainctl.runs.model_file import StoredModel, load_model
from trainctl.runs.task import data_needs
from trainctl.training.metrics import class_scores
from trainctl.training.tally import Tally

if TYPE_CHECKING:
    from trainctl.data.catalog import Progress


class ClassRow(NamedTuple):
    name: str
    targets: int
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Evaluation:
    """`tally` has each counted target's `example`, `truth`, `guess` and `losses`."""

    model: StoredModel
    split: str | None  # None for a file
    dataset: Dataset | None
    examples: int
    tally: Tally

    @property
    def metrics(self) -> dict[str, float | None]:
        """The loss first."""
        return self.model.measure(self.tally)

    @property
    def classes(self) -> list[ClassRow]:
        """One row per class, in the outputs' order; none when the targets are numbers."""
        if self.model.loss.targets != "classes":
            return []
        columns = [self.tally.actual, *class_scores(self.tally).values()]
        return [ClassRow(*row) for row in zip(self.model.class_names, *(c.tolist() for c in columns), strict=True)]

    def confusions(self) -> tuple[Array, Array, Array]:
        """The true class, the guessed class and the count of each pair that occurs: a matrix may be too big."""
        tally = self.tally
        classes = len(tally.actual)
        if classes == 2:  # which also covers several yes-or-no outputs, pooled
            misses = tally.actual - tally.hits
            return np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]), np.r_[tally.hits[0], misses, tally.hits[1]]
        assert tally.truth is not None and tally.guess is not None
        known = tally.truth >= 0
        pairs, counts = np.unique(
            tally.truth[known].astype(np.int64) * classes + tally.guess[known], return_counts=True
        )
        return pairs // classes, pairs % classes, counts

    def confusion_matrix(self) -> Array:
        """Rows are true classes, and columns guesses."""
        truth, guess, counts = self.confusions()
        matrix = np.zeros((len(self.tally.actual),) * 2, np.int64)
        matrix[truth, guess] = counts
        return matrix


def evaluate_run(
    run: str | os.PathLike[str] | None = None,
    split: str | None = None,
    data: str | os.PathLike[str] | None = None,
    weights: str = "final",
    threads: int | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """With neither `split` nor `data`: the test split, else validation, else train."""
    if split is not None and data is not None:
        raise UsageError("Give --split or --data, not both.")
    if split not in (None, *SPLITS):
        raise UsageError(f"The splits are {', '.join(SPLITS)}, not {split!r}.")
    model = load_model(run, weights)
    if data is not None:
        return _evaluate_file(model, os.fspath(data), threads)
    split, dataset = load_split(model, split, progress)

    from trainctl.training.evaluation import Evaluator

    examples = dataset.splits[split]
    with naming_examples(dataset.origins[split].__getitem__):
        tally = Evaluator(model.module(threads), model.objective(), examples, details=True).run()
    return Evaluation(model, split, dataset, len(examples), tally)


def load_split(model: StoredModel, wanted: str | None, progress: Progress | None) -> tuple[str, Dataset]:
    path = model.path.parent / CONFIG
    if not path.is_file():
        raise UsageError(f"{model.path} has no {CONFIG} beside it to name its data. Give a file with --data.")
    loaded, needs = load_config(path), data_needs(model.network.layers, model.loss)
    for split in [wanted] if wanted else reversed(SPLITS):
        with loaded.locating():
            dataset = load_dataset(loaded.config.data, needs, model.preprocessing, (split,), progress)
        if split in dataset.splits:
            return split, dataset
    raise UsageError(f"{path.parent} has no {wanted} split. Choose another --split.")


def _evaluate_file(model: StoredModel, path: str, threads: int | None) -> Evaluation:
    from trainctl.data.reading import read_examples
    from trainctl.training.evaluation import Evaluator

    module, objective, tallies, count = model.module(threads), model.objective(), [], 0
    for chunk in read_examples(path, model.preprocessing, labels=model.loss.targets != "none"):
        with chunk.naming_examples():
            tallies.append(Evaluator(module, objective, chunk.examples, details=True).run())
        count += len(chunk.examples)
    if not count:
        raise DataError(f"{path} holds no examples.")
    return Evaluation(model, None, None, count, Tally.total(tallies))
