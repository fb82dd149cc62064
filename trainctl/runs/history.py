"""The finished epochs' records, and what early stopping makes of them."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from trainctl.config import Config
from trainctl.core.errors import ConfigError
from trainctl.core.settings.suggestions import meant_choice
from trainctl.core.wording import quoted
from trainctl.nn.outputs import score_name
from trainctl.store.folder import Record, record_lines
from trainctl.training.metrics import Coverage, Metric, by_name, metric_named

DEFAULT_WATCHED = "validation_loss"
KEY = ("train", "early_stopping", "metric")
_WORSE_EPOCHS = 3


class History:
    """Only the `records` and `start` are saved. The rest follows from them, and from those of the `others`.

    Given others, an epoch is judged by their mean score, once all have ended it, and all run out of patience together.
    A member that chose by its own fold would pick the epoch at which that fold was lucky, and then report the luck.
    """

    def __init__(self, config: Config, records: Sequence[Record], start: Record) -> None:
        self.records = list(records)
        self.best: Record = {}
        self.others: list[History] = []
        self.is_exempt = False  # its latest epoch counts as its best
        self._judged, self._best_score = 0, -math.inf
        self._worse = 0  # epochs in a row, by `worse_by`
        self._lines, self._lined = b"", 0
        self._stopping = config.train.early_stopping
        self._watched = watched_metric(config)
        self._sign = improvement_sign(self._watched, config.metrics_by_output)
        self.begin(start)

    def begin(self, start: Record) -> None:
        """The epochs must beat this record of the starting weights, unless it is empty."""
        self.start = start
        if (score := start.get(self._watched)) is not None:
            self.best, self._best_score = start, self._sign * score

    @property
    def last(self) -> Record:
        return self.records[-1] if self.records else {}

    @property
    def out_of_patience(self) -> bool:
        if self._stopping is None:
            return False
        patience = max(self._stopping.patience, 1)
        return all(
            each._judged - each.best.get("epoch", 0) >= patience or each._worse >= _WORSE_EPOCHS
            for each in (self, *self.others)
        )

    def lines(self) -> bytes:
        """The records as metrics.jsonl has them. Each record is encoded once."""
        self._lines, self._lined = self._lines + record_lines(self.records[self._lined :]), len(self.records)
        return self._lines

    def judge(self) -> bool:
        """Whether there is a new best epoch among those not yet judged. A tie is no improvement."""
        before, ended = self.best, min(len(each.records) for each in (self, *self.others))
        margin = (self._stopping and self._stopping.worse_by) or math.inf
        for index in range(self._judged, ended):
            mean = self._mean([each.records[index] for each in self.others or [self]])
            if self.is_exempt:
                self.best = self.records[index]
            elif mean is not None and self._sign * mean > self._best_score:
                self.best, self._best_score = self.records[index], self._sign * mean
            is_worse = mean is not None and self._sign * mean < self._best_score - margin
            self._worse = self._worse + 1 if is_worse else 0
        self._judged = ended
        return self.best is not before

    def _mean(self, records: list[Record]) -> float | None:
        """The mean of errors is geometric, or else one fold with an outlier would decide for all."""
        values = [value for record in records if (value := record.get(self._watched)) is not None]
        if self._sign < 0 and len(values) > 1 and min(values) > 0:
            return math.exp(math.fsum(map(math.log, values)) / len(values))
        return mean_score(records, self._watched)


def mean_score(records: Iterable[Record], key: str) -> float | None:
    known = [record[key] for record in records if record.get(key) is not None]
    return math.fsum(known) / len(known) if known else None


def mean_by_epoch(records: Sequence[Record], first: int = 1) -> list[Record]:
    """Over the folds, from the epoch `first` on. One that has stopped goes on counting with its last scores."""
    latest, means = dict[int, Record](), []
    for epoch, group in itertools.groupby(sorted(records, key=lambda r: r["epoch"]), lambda r: r["epoch"]):
        going = list(group)
        latest |= {record.get("fold", 0): record for record in going}
        if epoch >= first:
            mean = {key: value for key, value in going[0].items() if key != "fold"}
            mean |= {key: mean_score(latest.values(), key) for key in filter(is_score, mean)}
            means.append(
                mean | {key: sum(r[key] for r in going) for key in ("examples", "train_seconds") if key in mean}
            )
    return means


def is_score(key: str) -> bool:
    return key.startswith(("train_", "validation_", "test_")) and key != "train_seconds"


def watched_metric(config: Config) -> str:
    return config.train.early_stopping.metric if config.train.early_stopping else DEFAULT_WATCHED


def improvement_sign(watched: str, metrics: Mapping[str, Sequence[Metric]]) -> int:
    """1 if higher is better, else -1. `metrics` go by output. Refuses one that the run does not record."""
    signs = {"loss": -1}
    for output, own in metrics.items():
        signs[score_name(output, "loss")] = -1
        signs |= {score_name(output, name): 1 if m.higher_is_better else -1 for name, m in by_name(own).items()}
    known = {f"{split}_{name}": sign for split in ("validation", "train") for name, sign in signs.items()}
    if watched in known and metric_named(watched) is Coverage:
        raise ConfigError(f"{watched} should be near `share`, and neither high nor low. Use the loss or `width`.", KEY)
    if watched in known and watched.startswith("train_top_") and watched.endswith("_recall"):
        raise ConfigError("Recall is not counted while training. Watch that of the validation split.", KEY)
    if watched in known:
        return known[watched]
    bare = watched.removeprefix("validation_").removeprefix("train_").removeprefix("val_")
    if bare in signs:
        advice = f"Did you mean 'validation_{bare}'?"
    elif bare in Metric.by_tag() and len(metrics) == 1:
        advice = f"Add {bare} to the metrics, and watch validation_{bare}."
    else:
        first, _, rest = watched.partition("_")  # each on its own, or a long split would make all metrics look alike
        split = meant_choice(first, ("validation", "train"))
        name = meant_choice(rest if split else watched, signs)
        advice = f"Did you mean '{split or 'validation'}_{name}'?" if name else ""
    raise ConfigError(f"The run records no {quoted(watched)}, only {', '.join(known)}. {advice}".strip(), KEY)
