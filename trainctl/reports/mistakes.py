"""The examples that a model gets most wrong, and its predictions against the truth."""

import os
from dataclasses import dataclass

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import OUTPUT
from trainctl.core.examples import NO_TARGET, UNSEEN_CLASS
from trainctl.data.forecast import Forecasts
from trainctl.data.new_data import Chunk
from trainctl.inference.model import Model, stream_predictions
from trainctl.inference.prediction import Prediction
from trainctl.inference.targets import Targets, visible
from trainctl.runs.evaluate import Evaluation, scorers

_MOST_WRONG_STEPS = 4
_MOST_POINTS = 1500
_MOST_CONFIDENCES = 5000


@dataclass(frozen=True)
class Mistake:
    origin: str  # the file's name, and the place in it
    example: str
    image: Array | None  # (C, H, W)
    truth: str
    guess: str
    loss: float


class Reviewer:
    """Looks again at single examples of an evaluated split, which must have labels."""

    def __init__(self, evaluation: Evaluation, threads: int | None = None) -> None:
        assert evaluation.dataset is not None and evaluation.split is not None
        self._dataset, self._split, self._tally = evaluation.dataset, evaluation.split, evaluation.tally
        self._examples = self._dataset.splits[self._split]
        self._models = [
            (Model(model, threads), own) for model, own in scorers(evaluation.model, self._dataset, self._split)
        ]
        self._targets = Targets(evaluation.model)

    def worst(self, most: int) -> list[Mistake]:
        """By the sum of their targets' losses. An example whose classes were all guessed is no mistake."""
        tally = self._tally
        assert tally.example is not None
        examples, places = np.unique(tally.example, return_inverse=True)
        losses = np.bincount(places, tally.losses, len(examples))
        if self._targets.has_classes:
            wrong = np.unique(places[(tally.truth != tally.guess) & (tally.truth != UNSEEN_CLASS)])
            examples, losses = examples[wrong], losses[wrong]
        if not len(examples):
            return []
        order, origins = np.argsort(-losses, kind="stable"), self._dataset.origins[self._split]
        if isinstance(origins, Forecasts) and origins.steps is not None:  # one row's worst step stands for all
            rows = (origins.ends + origins.steps)[examples[order]]
            order = order[np.sort(np.unique(rows, return_index=True)[1])]
        images = [column for column in self._examples.inputs.values() if column.shape.kind == "image"]
        mistakes = []
        for place in order[:most]:
            index = int(examples[place])
            truth, guess = self._verdict(index, *self._run(index))
            if truth != guess:
                image = images[0].padded(np.array([index]))[0] if images else None
                origin, text = origins[index], self._dataset.describe(self._split, index)
                name = os.path.basename(origin)
                mistakes.append(
                    Mistake(name, name if text == origin else text, image, truth, guess, float(losses[place]))
                )
        return mistakes

    def actual_and_predicted(self) -> Array:
        """(outputs, points, 2), for numeric targets, in their own units: of targets spread evenly over the split."""
        assert self._tally.truth is not None and self._tally.guess is not None
        pairs = np.stack([self._tally.truth, self._tally.guess])[:, :: -(-self._tally.targets // _MOST_POINTS)]
        return self._targets.in_own_units(pairs).T

    def confidences(self) -> tuple[Array, Array]:
        """For classes, of examples spread evenly over the split: each guess's probability, and whether it is right."""
        assert self._examples.labels is not None
        steps = -(-self._tally.targets // _MOST_CONFIDENCES)
        probabilities, are_right = [], []
        for model, own in self._models:
            chunk = Chunk(own.subset(own.indices[:: int(steps)]), None, None, None)
            for batch, by_output in stream_predictions(model, iter([chunk])):
                found = by_output[OUTPUT]
                assert found.probabilities is not None
                guesses = found.probabilities.argmax(axis=-1)
                labels = self._examples.labels.padded(batch.examples.indices, NO_TARGET).reshape(guesses.shape)
                probabilities.append(found.probabilities.max(axis=-1)[labels != NO_TARGET])
                are_right.append((guesses == labels)[labels != NO_TARGET])
        return np.concatenate(probabilities), np.concatenate(are_right)

    def _run(self, index: int) -> tuple[Array, Prediction]:
        """An example's labels and prediction, without padding."""
        assert self._examples.labels is not None
        model, alone = next(model for model, own in self._models if index in own.indices), np.array([index])
        ((_, by_output),) = stream_predictions(model, iter([Chunk(self._examples.subset(alone), None, None, None)]))
        whole = by_output[OUTPUT]
        part = 0 if whole.lengths is None else (0, slice(whole.lengths[0]))
        probabilities = None if whole.probabilities is None else whole.probabilities[part]
        own = Prediction(np.asarray(whole.predictions[part]), probabilities, whole.outputs[part], None, whole.form)
        return self._examples.labels.padded(alone)[0], own

    def _verdict(self, index: int, labels: Array, prediction: Prediction) -> tuple[str, str]:
        """What is true and what was predicted, as text."""
        targets = self._targets
        if targets.is_multi_label:
            flags = (values.reshape(-1, targets.width) > 0.5 for values in (labels, prediction.predictions))
            truth, guess = (
                _shortened(["|".join(np.array(targets.names)[row]) or "none" for row in rows]) for rows in flags
            )
            return truth, guess
        if prediction.probabilities is None:
            actual = targets.in_own_units(labels.reshape(-1, len(targets.label_names)))
            truth, guess = (
                _shortened([f"{n:.5g}" for n in values.flat]) for values in (actual, prediction.predictions)
            )
            return truth, guess
        guesses = targets.class_indices(prediction.outputs)
        classes = np.rint(labels).astype(np.int64).reshape(guesses.shape)
        if not targets.per_step:
            return targets.names[classes], f"{targets.names[guesses]} ({prediction.probabilities[guesses]:.1%})"
        steps = np.flatnonzero((classes != guesses) & (classes >= 0))
        words = self._words(index, len(classes))
        truth, guess = (
            _shortened([f"{words[step]} → {visible(targets.names[found[step]])}" for step in steps], "\n")
            for found in (classes, guesses)
        )
        return truth, guess

    def _words(self, index: int, steps: int) -> list[str]:
        """The token at each step; or, failing that, the step's number."""
        for name, column in self._examples.inputs.items():
            tokens, ids = self._dataset.preprocessing.token_names(name), column.padded(np.array([index]))[0]
            if tokens and ids.shape == (steps,):
                return [visible(tokens[number]) for number in ids]
        return [f"step {step}" for step in range(steps)]


def _shortened(parts: list[str], separator: str = ", ") -> str:
    more = [f"and {len(parts) - _MOST_WRONG_STEPS:,} more"] * (len(parts) > _MOST_WRONG_STEPS)
    return separator.join(parts[:_MOST_WRONG_STEPS] + more)
