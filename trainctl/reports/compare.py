"""Runs side by side: their results, and only the settings in which they differ."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import fields

from trainctl.config import Config
from trainctl.core.errors import UsageError
from trainctl.core.settings.base import Choice, Settings
from trainctl.core.settings.convert import to_plain
from trainctl.nn.layers.wiring import layer_names
from trainctl.runs.folder import RUNS, Record, RunFolder, find_run
from trainctl.runs.history import is_score, mean_by_epoch
from trainctl.runs.resuming import differences
from trainctl.training.metrics import Metric

# The settings that decide what a split's scores are scores of.
_EVERY_SPLIT = (
    "data.source",
    "data.target",
    "data.label_map",
    "data.tokens",
    "data.tag_column",
    "data.forecast.horizon",
)
_HELD_OUT = ("data.train", "data.validation", "data.folds", "data.order_by", "data.split_seed", "data.limit")
_SCORED = {"train": _HELD_OUT, "validation": _HELD_OUT, "test": ("data.test", "data.test_limit")}


@dataclass(frozen=True)
class Comparison:
    """Each list has one entry per run, which is None where a run lacks it."""

    runs: list[str]
    settings: dict[str, list[Any]]
    results: dict[str, list[Any]]

    def best(self, key: str) -> float | None:
        """The best of a row of scores; None if they are equal, or were taken on different data or by another loss."""
        values = [value for value in self.results[key] if isinstance(value, float)]
        if not is_score(key) or len(set(values)) < 2 or not self._is_like_for_like(key):
            return None
        metric = Metric.members().get(key.partition("_")[2])
        higher_is_better = metric.higher_is_better if metric else key.endswith("accuracy")
        return max(values) if higher_is_better else min(values)

    def _is_like_for_like(self, key: str) -> bool:
        split, _, name = key.partition("_")
        deciding = (*_EVERY_SPLIT, *_SCORED[split], *(["loss", "data.standardize_target"] if name == "loss" else []))
        return not any(f"{setting}.".startswith(f"{start}.") for setting in self.settings for start in deciding)


def outcome(folder: RunFolder) -> Record:
    """How far a run has come, and its scores: those of the model that it kept, where early stopping chose one."""
    records, result, config = mean_by_epoch(folder.records()), folder.result() or {}, folder.config()
    last = records[-1] if records else {}
    best_epoch = result.get("best_epoch") if config.train.early_stopping and not config.data.folds else None
    kept = next((record for record in records if record["epoch"] == best_epoch), last)
    progress = {
        "status": str(result.get("status", "unfinished")),
        "epochs": last.get("epoch", 0),
        **({} if kept is last else {"kept_epoch": kept["epoch"]}),
        "updates": last.get("updates", 0),
        "train_seconds": math.fsum(record.get("train_seconds") or 0 for record in records),
    }
    final = ("test_", "validation_") if config.data.folds else "test_"
    scores = {key: value for key, value in result.items() if key.startswith(final) and isinstance(value, int | float)}
    return progress | {key: value for key, value in (kept | scores).items() if is_score(key)}


def compare_runs(paths: Sequence[Path]) -> Comparison:
    """With no paths, every run under ./runs."""
    folders = [find_run(path) for path in paths]
    if not folders and RUNS.is_dir():
        folders = [folder for path in sorted(RUNS.iterdir()) if (folder := RunFolder(path)).holds_run()]
    if not folders:
        raise UsageError("There is no run under ./runs. Name the folders of the runs to compare.")
    outcomes = [outcome(folder) for folder in folders]
    keys = dict.fromkeys(key for found in outcomes for key in found)
    parts = ("train", "validation", "test")
    ordered = sorted(keys, key=lambda key: parts.index(key.partition("_")[0]) if is_score(key) else -1)
    results = {key: [found.get(key) for found in outcomes] for key in ordered}
    return Comparison([str(folder.path) for folder in folders], _settings([f.config() for f in folders]), results)


def _settings(configs: list[Config]) -> dict[str, list[Any]]:
    """Networks of the same layers are compared key by key, and others as wholes."""
    outlines = [[*zip(layer_names(c.network), (layer.type_name for layer in c.network), strict=True)] for c in configs]
    alike = all(outline == outlines[0] for outline in outlines)

    def arranged(config: Config, plain: dict[str, Any]) -> dict[str, Any]:
        layers = dict(zip(layer_names(config.network), plain["network"], strict=True))
        network = layers if alike else "\n".join(map(_choice_text, config.network))
        return plain | {"network": network, "metrics": ", ".join(map(_choice_text, config.metrics or ())) or None}

    plains = [arranged(config, to_plain(config)) for config in configs]
    rows: dict[str, list[Any]] = {}
    for position, plain in enumerate(plains):
        for change in differences(plains[0], plain):
            rows.setdefault(change.key, [change.before] * len(plains))[position] = change.after
    # A default that some runs lack only because their type has no such key says no more than the type's own row.
    chosen = {change.key for c in configs for change in differences({}, arranged(c, _without_defaults(c)))}
    telling = [key for key, row in rows.items() if key in chosen or len({repr(v) for v in row if v is not None}) > 1]
    sections = [field.name for field in fields(Config)]
    return {key: rows[key] for key in sorted(telling, key=lambda key: sections.index(key.partition(".")[0]))}


def _without_defaults(settings: Any) -> Any:
    if isinstance(settings, tuple):
        return list(map(_without_defaults, settings))
    if not isinstance(settings, Settings):
        return to_plain(settings)
    values = ((field, getattr(settings, field.name)) for field in fields(settings))
    changed = {field.encode_name: _without_defaults(value) for field, value in values if value != field.default}
    return ({"type": settings.type_name} if isinstance(settings, Choice) else {}) | changed


def _choice_text(choice: Choice) -> str:
    """A layer's or metric's type, and the settings that are not at their defaults."""
    changed = ((key, value) for key, value in _without_defaults(choice).items() if key not in ("type", "name"))
    return " ".join([choice.type_name, *(f"{key}={setting_text(value)}" for key, value in changed)])


def setting_text(value: Any) -> str:
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
