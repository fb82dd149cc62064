"""A config being written."""

import logging
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainctl.config.dumping import dump_line
from trainctl.core.errors import DataError, UsageError
from trainctl.core.settings.convert import convert
from trainctl.core.system import forward_slashes
from trainctl.core.wording import counted, listed
from trainctl.data.dataset import Dataset
from trainctl.data.encoders.indices import IndexEncoder
from trainctl.data.encoders.text import WORD_FEATURE
from trainctl.data.loading import load_dataset
from trainctl.data.needs import DEFAULT_INPUT, DataNeeds
from trainctl.data.settings import SPLITS, DataSettings
from trainctl.data.sources.base import Reading, Request
from trainctl.nn.layers.wiring import given_or_default_names
from trainctl.pretrained.tokenizer import Tokenizer
from trainctl.starter.estimate import Cost, time_note

_UNSPACED = re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")  # Thai to Chinese
_FEWEST_TO_HOLD_OUT = 10
_METRICS = {"mse": ["rmse", "mae", "r2"], "sigmoid_cross_entropy": ["accuracy", "f1"]}
_CORE_SECONDS = 25  # for all of a run's folds, as far as the fewest epochs allow
_OPTIMIZER_REASONS = {"beta2": "  # adapts quickly", "wd": "  # weight decay, to reduce overfitting"}
_LAYER_REASONS = {
    "quantile_bins": "bins each number: sharp thresholds as in trees, and robust to outliers",
    "scale": "a learned importance for each bin and category",
    "pair": "each word with the one before it",
    "prefix": "prefixes and suffixes help with unknown words",
    "shape": "capitals, digits and punctuation",
    "conv1d": "short phrases",
    "gru": "reads the steps in order",
    "lstm": "reads the steps in order",
    "random_flip": "mirrors; remove it if left and right matter",
    "random_crop": "a different crop in each epoch",
    "dropout": "reduces overfitting",
}
log = logging.getLogger("trainctl")

Layer = dict[str, Any]
Encoder = Callable[[str, str], list[Layer]]


class Reasons(dict[str, str]):
    """A key's list of columns, each with the reason that it is there."""


def lacks_spaces(texts: list[str]) -> bool:
    """Whether they are mostly in a script that puts no spaces between its words."""
    joined = "".join("".join(texts).split())
    return 3 * len(_UNSPACED.findall(joined)) > len(joined)


@dataclass
class Draft:
    title: str
    data: dict[str, Any]
    layers: list[Layer] = field(default_factory=list)  # all but the output layer
    reasons: dict[str, str] = field(default_factory=dict)  # by key
    loss: str = "softmax_cross_entropy"
    optimizer: dict[str, float] = field(default_factory=lambda: {"learning_rate": 0.003})  # AdamW's settings
    rules: list[tuple[Layer, str]] = field(default_factory=list)  # of `params`, each with its reason
    folds: int = 0  # in place of a validation split, if there are examples enough
    batch: int | None = None  # None: by the number of examples
    updates: int = 6000  # about how many to train for
    epoch_range: tuple[int, int] = (5, 200)
    stops_early: bool = True
    refits: bool = False
    per_step: bool = False
    tokenizers: dict[str, Tokenizer] = field(default_factory=dict)
    advice: str = ""
    has_output: bool = False  # among the layers
    # For text: rebuilds the layers, from a function of a text's input and a name that gives its layers to a vector.
    with_encoder: Callable[[Encoder], list[Layer]] | None = None

    def set(self, key: str, value: Any, reason: str) -> None:
        self.data[key], self.reasons[key] = value, reason

    def doubt(self, key: str, doubt: str) -> None:
        """A guess is told in the terminal too."""
        self.reasons[key] = "; ".join(filter(None, (self.reasons.get(key), doubt)))
        log.warning("%s.", doubt[0].upper() + doubt[1:])

    def text(self) -> str:
        """The data is first loaded as the run will load it, so that no config is written that would not train."""
        dataset = self.loaded()
        training, time = self.training_lines(dataset)
        found = [*_findings(dataset), time, *filter(None, [self.advice])]
        for line in [*self.notes(dataset), *found]:
            log.info("%s", line)
        metrics = _METRICS.get(self.loss, ["accuracy"] if self.per_step else ["accuracy", "macro_f1"])
        metrics = ["perplexity", "accuracy"] if dataset.preprocessing.next_token else metrics
        lines = [
            *(f"# {line}" for line in (self.title, *found)),
            "data:",
            *(f"  {line}" for key in self.data for line in self._lines(key, self.data[key])),
            "network:",
            *_layer_lines(self.network()),
            *self._lines("loss", self.loss),
            f"metrics: {dump_line(metrics)}",
            *["params:"] * bool(self.rules),
            *(f"  - {dump_line(rule)}  # {reason}" for rule, reason in self.rules),
            *training,
        ]
        return "\n".join(lines) + "\n"

    def notes(self, dataset: Dataset) -> list[str]:
        return dataset.notes

    def training_lines(self, dataset: Dataset) -> tuple[list[str], str]:
        """Also how long that training will take."""
        members = self.data.get("folds", 1)
        own = dataset if dataset.fold_of is None else dataset.member(0)
        trained, scored = (len(own.splits.get(split, ())) for split in ("train", "validation"))
        batch = self.batch or (16 if trained < 500 else 32 if trained < 20_000 else 128)
        seconds = members * Cost.of(self.network(), dataset).epoch_seconds(trained, scored, batch)
        wanted = min(
            self.updates // math.ceil(trained / batch), int(_CORE_SECONDS / seconds) if members > 1 else self.updates
        )
        epochs = min(max(wanted, self.epoch_range[0]), self.epoch_range[1])
        lines = [
            "optimizer:",
            "  type: adamw",
            *(f"  {key}: {value}" + _OPTIMIZER_REASONS.get(key, "") for key, value in self.optimizer.items()),
            "  lr_scheduler: cosine  # lowers the rate to zero by the last epoch",
            "  clip_global_norm: 5  # limits the effect of an extreme example",
            "train:",
            f"  epochs: {epochs}",
            f"  batch_size: {batch}",
        ]
        if stops_early := self.stops_early and scored > 0 and epochs > 3:
            stopping = dump_line({"metric": "validation_loss", "patience": max(epochs * 2 // 5, 3)})
            lines.append(f"  early_stopping: {stopping}  # keeps the best epoch")
        return lines + self.refit_lines(scored), time_note(epochs * seconds, stops_early)

    def refit_lines(self, scored: int) -> list[str]:
        return ["  refit: true  # after validation, trains again on every row"] * bool(self.refits and scored)

    def _lines(self, key: str, value: Any) -> list[str]:
        if isinstance(value, Reasons):
            return [f"{key}:", *(f"  - {dump_line(column)}  # {reason}" for column, reason in value.items())]
        line = f"{key}: {dump_line(_portable(value) if key in SPLITS else value)}"
        return [f"{line}  # {self.reasons[key]}" if key in self.reasons else line]

    def network(self) -> list[Layer]:
        """No layer may have the name of a column that is an input."""
        layers = [*self.layers, *[{"type": "dense", "name": "output", "units": "auto"}] * (not self.has_output)]
        columns = set(self._needs().inputs)
        names = given_or_default_names((layer["type"], layer.get("name")) for layer in layers)
        for place, name in enumerate(names):
            if name in columns:
                layers[place] = layers[place] | {"name": unused(name, columns)}
        return layers

    def _needs(self) -> DataNeeds:
        reads = [(layer, layer.get("inputs", [] if at else [DEFAULT_INPUT])) for at, layer in enumerate(self.layers)]
        ids = [name for layer, names in reads if layer["type"] == "embedding" for name in names]
        inputs = {*ids, *(DEFAULT_INPUT for _, names in reads if DEFAULT_INPUT in names)}
        is_sigmoid, per_step = self.loss == "sigmoid_cross_entropy", self.per_step
        return DataNeeds(
            inputs, ids, "numbers" if self.loss == "mse" else "classes", is_sigmoid, lambda _: per_step, self.tokenizers
        )

    def settings(self, **more: Any) -> DataSettings:
        data = {key: list(value) if isinstance(value, Reasons) else value for key, value in self.data.items()}
        return convert(data | more, DataSettings, ("data",))

    def request(self) -> Request:
        """To look at the data, as far as it has been described."""
        return Request(Reading.of(self.settings()))

    def loaded(self) -> Dataset:
        def load(**more: Any) -> Dataset:
            return load_dataset(self.settings(**more), self._needs())

        if "validation" in self.data:
            return load()
        try:
            dataset = load(folds=self.folds) if self.folds and not self.refits else load(validation=0.2)
        except UsageError:
            dataset = load()
        examples = sum(dataset.sizes.values()) - dataset.sizes.get("test", 0)
        if "validation" not in dataset.splits or examples < _FEWEST_TO_HOLD_OUT:
            log.warning("There are too few examples to hold some out, so nothing will show how good the model is.")
            return load() if "validation" in dataset.splits else dataset
        if self.folds:
            self.set("folds", self.folds, "cross-validation: the model averages one network per fold")
        if self.refits or not self.folds:
            is_large = examples >= (2000 if "forecast" in self.data else 5000)
            self.set("validation", 0.1 if is_large else 0.2, "the fraction held out to evaluate the model")
        return dataset


def _portable(place: Any) -> Any:
    """A split's path, pair of paths or share."""
    if isinstance(place, dict):
        return {key: _portable(path) for key, path in place.items()}
    return forward_slashes(place) if isinstance(place, str) else place


def _layer_lines(layers: list[Layer]) -> Iterator[str]:
    """The first layer of each purpose says what it is for."""
    told = set[str]()
    for layer in layers:
        feature = WORD_FEATURE.fullmatch(layer.get("inputs", [""])[0]) if layer["type"] == "embedding" else None
        reason = _LAYER_REASONS.get(feature["feature"].rstrip("123456789") if feature else layer["type"], "")
        yield f"  - {dump_line(layer if len(layer) > 1 else layer['type'])}" + f"  # {reason}" * (
            reason not in {*told, ""}
        )
        told.add(reason)


def _findings(dataset: Dataset) -> list[str]:
    stored, training = dataset.preprocessing, dataset.splits["train"]
    names, labels = stored.classes, training.labels
    if labels is not None and any(isinstance(encoder, IndexEncoder) for encoder in stored.target_encoders):
        names = [str(label) for label in np.unique(labels.padded(training.indices, fill=-1)) if label >= 0]
    if names is not None and len(names) < 2:
        raise DataError(
            f"{dataset.origins['train'].path} has {counted(len(names), 'class', 'classes')}: nothing to learn."
        )
    size = counted(sum(dataset.sizes.values()), "example")
    kind = "labels, of which an example may have several" if stored.has_label_sets else "classes"
    return [f"Found {size}" + (f", and {len(names):,} {kind}: {listed(names, 30)}" if names else "") + "."]


def unused(name: str, taken: set[str]) -> str:
    return unused(f"{name}_layer", taken) if name in taken else name
