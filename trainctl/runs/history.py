"""The finished epochs' records, and what early stopping makes of them."""

import json
from collections.abc import Sequence

from trainctl.config import Config
from trainctl.core.errors import ConfigError
from trainctl.core.settings.suggestions import quote, suggest
from trainctl.runs.folder import Record
from trainctl.training.metrics import Metric, by_name

DEFAULT_WATCHED = "validation_loss"
KEY = ("train", "early_stopping", "metric")


class History:
    """Only `lines`, the text of metrics.jsonl, is saved. The rest follows from it."""

    def __init__(self, config: Config, metrics: Sequence[Metric]) -> None:
        self.lines = bytearray()
        self.last: Record = {}
        self.best: Record = {}
        self._stopping = config.train.early_stopping
        self._watched = watched_metric(config)
        self._sign = improvement_sign(self._watched, metrics)

    @property
    def epochs(self) -> int:
        return self.last.get("epoch", 0)

    @property
    def out_of_patience(self) -> bool:
        waited = self.epochs - self.best.get("epoch", 0)
        return self._stopping is not None and waited >= max(self._stopping.patience, 1)

    def add(self, record: Record) -> bytes:
        """Returns the record's line. A tie is no improvement."""
        self.last, line = record, json.dumps(record).encode() + b"\n"
        self.lines += line
        value = record.get(self._watched)
        if value is not None and (not self.best or self._sign * value > self._sign * self.best[self._watched]):
            self.best = record
        return line


def watched_metric(config: Config) -> str:
    return config.train.early_stopping.metric if config.train.early_stopping else DEFAULT_WATCHED


def improvement_sign(watched: str, metrics: Sequence[Metric]) -> int:
    """1 if higher is better, else -1. Refuses a metric that the run does not record."""
    signs = {"loss": -1} | {name: 1 if metric.higher_is_better else -1 for name, metric in by_name(metrics).items()}
    known = {f"{split}_{name}": sign for split in ("validation", "train") for name, sign in signs.items()}
    if watched in known:
        return known[watched]
    bare = watched.removeprefix("validation_").removeprefix("train_").removeprefix("val_")
    if bare in signs:
        advice = f"Did you mean 'validation_{bare}'?"
    elif bare in Metric.members():
        advice = f"Add {bare} to the metrics, and watch validation_{bare}."
    else:
        advice = suggest(watched, known)
    raise ConfigError(f"The run records no {quote(watched)}, only {', '.join(known)}. {advice}".strip(), KEY)
