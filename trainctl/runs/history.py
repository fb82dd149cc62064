"""The finished epochs' records, and what early stopping makes of them."""

import itertools
import math
from collections.abc import Sequence

from trainctl.config import Config
from trainctl.core.errors import ConfigError
from trainctl.core.settings.suggestions import meant_choice
from trainctl.core.wording import quoted
from trainctl.store.folder import Record
from trainctl.training.metrics import Metric, by_name

DEFAULT_WATCHED = "validation_loss"
KEY = ("train", "early_stopping", "metric")


class History:
    """Only the `records` are saved. The rest follows from them."""

    def __init__(self, config: Config, metrics: Sequence[Metric]) -> None:
        self.records: list[Record] = []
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

    def add(self, record: Record) -> None:
        """A tie is no improvement."""
        self.last = record
        self.records.append(record)
        value = record.get(self._watched)
        if value is not None and (not self.best or self._sign * value > self._sign * self.best[self._watched]):
            self.best = record


def mean_by_epoch(records: Sequence[Record], first: int = 1) -> list[Record]:
    """Over the folds, from the epoch `first` on. One that has stopped goes on counting with its last scores."""
    latest, means = dict[int, Record](), []
    for epoch, group in itertools.groupby(sorted(records, key=lambda r: r["epoch"]), lambda r: r["epoch"]):
        going = list(group)
        latest |= {record.get("fold", 0): record for record in going}
        if epoch >= first:
            mean = {key: value for key, value in going[0].items() if key != "fold"}
            for key in filter(is_score, mean):
                known = [record[key] for record in latest.values() if record.get(key) is not None]
                mean[key] = math.fsum(known) / len(known) if known else None
            means.append(
                mean | {key: sum(r[key] for r in going) for key in ("examples", "train_seconds") if key in mean}
            )
    return means


def is_score(key: str) -> bool:
    return key.startswith(("train_", "validation_", "test_")) and key != "train_seconds"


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
        first, _, rest = watched.partition("_")  # each on its own, or a long split would make all metrics look alike
        split = meant_choice(first, ("validation", "train"))
        name = meant_choice(rest if split else watched, signs)
        advice = f"Did you mean '{split or 'validation'}_{name}'?" if name else ""
    raise ConfigError(f"The run records no {quoted(watched)}, only {', '.join(known)}. {advice}".strip(), KEY)
