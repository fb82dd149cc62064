"""Runs side by side: their results, and only the settings in which they differ."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import fields

from trainctl.config import Config
from trainctl.core.errors import UsageError
from trainctl.core.settings.base import Choice, Settings
from trainctl.core.settings.convert import to_plain
from trainctl.data.settings import SPLITS
from trainctl.nn.layers.wiring import layer_names
from trainctl.runs.history import is_score
from trainctl.runs.outcome import compared_settings, outcome, unlike_scores
from trainctl.runs.resuming import differences
from trainctl.runs.sweep.record import SweepRecord
from trainctl.store.folder import RUNS, RunFolder, find_run
from trainctl.training.metrics import Coverage, metric_named


@dataclass(frozen=True)
class Comparison:
    """Each list has one entry per run, which is None where a run lacks it."""

    runs: list[str]
    settings: dict[str, list[Any]]
    results: dict[str, list[Any]]
    data: dict[str, list[int | None]]  # by each split whose content differs: which version of it, from 1

    def best(self, key: str) -> float | None:
        """The best of a row of scores; None if they are equal, or were taken on different data or by another loss."""
        values = [value for value in self.results[key] if isinstance(value, float)]
        if not is_score(key) or len(set(values)) < 2 or unlike_scores(self.settings, key):
            return None
        if key.partition("_")[0] in self.data:
            return None
        if (metric := metric_named(key)) is Coverage:  # it should be near its share
            return None
        return max(values) if metric and metric.higher_is_better else min(values)


def compare_runs(paths: Sequence[Path]) -> Comparison:
    """With no paths, every run under ./runs."""
    folders = [find_run(run) for path in paths for run in _trials(path) or [path]]
    if not folders and RUNS.is_dir():
        folders = [folder for path in sorted(RUNS.iterdir()) if (folder := RunFolder(path)).holds_run()]
    if not folders:
        raise UsageError("There is no run under ./runs. Name the folders of the runs to compare.")
    outcomes = [outcome(folder) for folder in folders]
    keys = dict.fromkeys(key for found in outcomes for key in found)
    ordered = sorted(keys, key=lambda key: SPLITS.index(key.partition("_")[0]) if is_score(key) else -1)
    results = {key: [found.get(key) for found in outcomes] for key in ordered}
    settings = _settings([folder.config() for folder in folders])
    fingerprints = [folder.fingerprint() for folder in folders]
    data = _data_versions(fingerprints, any(key.startswith("data.") for key in settings))
    return Comparison([str(folder.path) for folder in folders], settings, results, data)


def _data_versions(fingerprints: list[dict[str, str]], is_read_differently: bool) -> dict[str, list[int | None]]:
    """Runs that choose or encode their inputs differently can still be ranked, if their labels are the same."""
    rows = {}
    for split in SPLITS:
        versions: dict[object, int] = {}
        row: list[int | None] = []
        for run, fingerprint in enumerate(fingerprints):
            parts = {part: digest for part, digest in fingerprint.items() if part.startswith(split)}
            if is_read_differently and f"{split} labels" in parts:
                parts.pop(f"{split} inputs", None)
            content = frozenset(parts.items()) if fingerprint else run  # unknown, and so like no other
            row.append(None if fingerprint and not parts else versions.setdefault(content, len(versions) + 1))
        if len(versions) > 1:
            rows[split] = row
    return rows


def _trials(path: Path) -> list[Path]:
    """The runs in a sweep's folder, the best first."""
    record = SweepRecord.read(path) if path.is_dir() else None
    return (
        [path / trial.name for trial in record.ranked() if RunFolder(path / trial.name).holds_run()] if record else []
    )


def _settings(configs: list[Config]) -> dict[str, list[Any]]:
    """Networks of the same layers are compared key by key, and others as wholes."""
    outlines = [[*zip(layer_names(c.network), (layer.type_name for layer in c.network), strict=True)] for c in configs]
    alike = all(outline == outlines[0] for outline in outlines)

    def arranged(config: Config, plain: dict[str, Any]) -> dict[str, Any]:
        layers = dict(zip(layer_names(config.network), plain["network"], strict=True))
        network = layers if alike else "\n".join(map(_choice_text, config.network))
        return plain | {"network": network, "metrics": ", ".join(map(_choice_text, config.metrics or ())) or None}

    plains = [arranged(config, compared_settings(config)) for config in configs]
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
