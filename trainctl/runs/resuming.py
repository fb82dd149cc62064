"""What resuming a run means: under which config, with which changes, and whether anything is left to do."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, get_args

import msgspec

from trainctl.config import Config, LoadedConfig, load_config
from trainctl.core.errors import ConfigError, DataError, UsageError
from trainctl.core.settings.convert import to_plain
from trainctl.core.wording import counted, listed
from trainctl.runs.history import watched_metric
from trainctl.runs.observer import OPTIONAL_KEYS, Status
from trainctl.runs.refit import first_config
from trainctl.store.checkpoints import Checkpoint, Checkpoints
from trainctl.store.folder import BEFORE_REFIT, CONFIG, METRICS, MODELS, Record, RunFolder
from trainctl.store.tensor_file import DamagedFileError, read_tensors

# A file may move: its content is checked instead.
DATA_PLACES = ("data.train", "data.validation", "data.test", "data.*.images", "data.*.labels")
FREE = (
    "train.epochs", "train.threads", "train.max_updates", "train.checkpoint_*", "train.tensorboard",
    "train.grad_req", "train.ignore_stale_grad", "train.batch_size", "train.accumulation_steps",
    "train.precision", "train.recompute", "train.device", "train.early_stopping.*", "optimizer.*", "params.*",
    "kvstore.type", "kvstore.contexts", "kvstore.update_on_kvstore", "init_from.path", *DATA_PLACES,
)  # fmt: skip
FIXED = ("optimizer.type", "optimizer.name", "params.*.init.*", "params.*.lora.*", "*.from_start")
PROLONGING = ("train.epochs", "train.max_updates", "train.early_stopping.*", "train.tensorboard")
START_NEW_RUN = "To start a new run from these weights, use init_from."


class Change(msgspec.Struct, frozen=True):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = ("unset" if value is None else json.dumps(value) for value in (self.before, self.after))
        return f"{self.key} from {before} to {after}"

    def is_one_of(self, globs: tuple[str, ...]) -> bool:
        return any(fnmatchcase(self.key, glob) for glob in globs)

    def moves_a_model(self) -> bool:
        """Resuming does not read a pretrained model's folder, whose path may be one of another system."""
        paths = str(self.before), str(self.after)
        is_folder = self.is_one_of(("network.*.model", "network.*.adapter")) and any(map(os.path.isabs, paths))
        return is_folder and os.path.basename(paths[0]) == os.path.basename(paths[1])


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[Change]:
    """Between two configs as plain values, by dotted key."""
    old, new = _flattened(before), _flattened(after)
    return [Change(key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]


def resumed_config(
    folder: RunFolder, checkpoint: Checkpoint, overrides: Sequence[str]
) -> tuple[LoadedConfig, list[Change]]:
    """The folder's config with the overrides, and how that differs from the checkpoint's."""
    try:
        stored = load_config({key: value for key, value in checkpoint.config.items() if key != "extends"}).config
    except UsageError as problem:
        raise DamagedFileError(checkpoint.path, f"its config is invalid ({problem})") from None
    if len(checkpoint.members) != (first_config(stored).data.folds or 0):
        raise DamagedFileError(checkpoint.path, "its number of networks does not match data.folds")
    source = folder.path / CONFIG if (folder.path / CONFIG).exists() else stored
    loaded, result = load_config(source, overrides), folder.result()
    train = loaded.config.train
    # A max_updates at which the run has stopped has done its work, unless it is asked for again.
    reached = (result or {}).get("updates") if train.refit else checkpoint.position.updates
    spent = train.max_updates == reached and not any("max_updates" in text for text in overrides)
    if spent and result and (result.get("status") == "max_updates" or train.epochs > stored.train.epochs):
        loaded = load_config(source, [*overrides, "train.max_updates=null"])
    with loaded.locating():
        return loaded, _honoured_changes(checkpoint, stored, loaded.config)


def refit_checkpoint(config: Config, checkpoints: Checkpoints) -> Checkpoint | None:
    """None if the refit starts afresh, which it always can: it follows from the first training."""
    with suppress(DataError, KeyError, TypeError):
        stored = checkpoints.load()
        if (stored.config["train"]["epochs"], len(stored.members)) == (config.train.epochs, config.data.folds or 0):
            return stored
    return None


def earlier_result(folder: RunFolder, checkpoint: Checkpoint, changes: list[Change]) -> Record | None:
    """The run's result, if it has ended, its files are whole, and no change gives it more to do."""
    result, position = folder.result() or {}, checkpoint.position
    if result.get("status") not in get_args(Status) or any(change.is_one_of(PROLONGING) for change in changes):
        return None
    if result["status"] == "stopped":  # a callback's word held for that turn only
        return None
    records, refit = checkpoint.parsed_records() or [{}], result.get("refit", {"updates": 0})
    if not isinstance(refit, dict) or not all(
        isinstance(value, int) for value in (refit.get("updates"), *refit.values())
    ):
        return None
    try:
        msgspec.convert(
            (result.get("baseline", {}), result.get("threshold", 0)),
            tuple[dict[str, float | None], float | dict[str, float]],
        )
    except msgspec.ValidationError:
        return None
    kept = records[-1]
    if checkpoint.config.get("train", {}).get("early_stopping"):
        candidates = [checkpoint.method.start, *records]
        kept = next(
            (record for record in candidates if record and record.get("epoch") == result.get("best_epoch")), kept
        )
    expected = {**kept, "updates": position.updates + refit["updates"]}
    figures = {key: value for key, value in result.items() if key not in ("run", "status", *OPTIONAL_KEYS)}
    scored_last = ("test_", "validation_") if position.windows or checkpoint.method.filled_tables else "test_"
    scores = {key: value for key, value in figures.items() if key.startswith(scored_last)}
    if checkpoint.members:  # an ensemble's result is no record of an epoch
        expected = {"updates": max(member.updates for member in checkpoint.members)}
        scores = {key: value for key, value in figures.items() if key != "updates"}
    kinds = float | int | None if checkpoint.members else float | None
    if figures != expected | scores or not all(isinstance(value, kinds) for value in scores.values()):
        return None
    try:
        for name in (MODELS["final"], *[BEFORE_REFIT] * ("refit" in result)):
            read_tensors(folder.path / name, "model")
        best = folder.path / MODELS["best"]
        has_best = "best_epoch" in result or best.exists()
        if has_best and read_tensors(best, "model").metadata.get("epoch") != repr(result.get("best_epoch")):
            return None
        return result if (folder.path / METRICS).read_bytes() == checkpoint.records else None
    except (DataError, OSError):
        return None


def _honoured_changes(checkpoint: Checkpoint, stored: Config, config: Config) -> list[Change]:
    changes = [change for change in differences(to_plain(stored), to_plain(config)) if not change.moves_a_model()]
    if refused := [str(change) for change in changes if change.is_one_of(FIXED) or not change.is_one_of(FREE)]:
        raise UsageError(f"Cannot resume with a change of {listed(refused, quotes=False)}. {START_NEW_RUN}")
    position, train = checkpoint.position, config.train
    if train.window != stored.train.window:
        raise UsageError(
            f"Cannot resume with a change of train.batch_size × train.accumulation_steps from {stored.train.window} "
            f"to {train.window}: it sets the examples' order and the schedule. Keep the product the same. "
            f"{START_NEW_RUN}"
        )
    if watched_metric(config) != watched_metric(stored):
        raise UsageError(
            f"Cannot resume with a change of train.early_stopping.metric from {watched_metric(stored)} to "
            f"{watched_metric(config)}: the weights of only one best epoch are kept. {START_NEW_RUN}"
        )
    if train.exempt_folds != stored.train.exempt_folds:
        raise UsageError(f"Cannot resume with a change of train.early_stopping.exempt_folds. {START_NEW_RUN}")
    if train.epochs < (begun := position.epochs + bool(position.windows)):
        raise ConfigError(f"cannot be {train.epochs}: the run has already reached epoch {begun}.", ("train", "epochs"))
    if train.max_updates is not None and train.max_updates < position.updates:
        raise ConfigError(
            f"cannot be {train.max_updates}: the run has already made {position.updates:,}.", ("train", "max_updates")
        )
    return changes


def check_same_data(checkpoint: Checkpoint, fingerprint: dict[str, str]) -> None:
    # The preprocessing is the checkpoint's own, whatever a later trainctl adds to its text.
    parts = (checkpoint.fingerprint.keys() | fingerprint.keys()) - {"preprocessing"}
    if changed := sorted(part for part in parts if checkpoint.fingerprint.get(part) != fingerprint.get(part)):
        raise DataError(
            f"Cannot resume: the data has changed since the run began ({listed(changed, quotes=False)}). "
            f"Restore it, or if it has moved, give its new path, as in --set data.train=PATH. {START_NEW_RUN}"
        )


def check_same_replicas(checkpoint: Checkpoint, config: Config, replicas: int) -> None:
    if config.kvstore.compression and replicas != checkpoint.replicas:
        raise UsageError(
            f"Cannot resume on {counted(replicas, 'replica')}: with compression each replica has its own "
            f"residual, and the run had {checkpoint.replicas}. Make ranks × kvstore.contexts the same as before."
        )


def _flattened(value: Any, key: str = "") -> dict[str, Any]:
    if isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        # Layers go by name as well, as --set spells them, but a change of their order must show too.
        parts = [(item.get("name") or str(index), item) for index, item in enumerate(value)]
        if any("name" in item for item in value):
            parts.append(("order", [name for name, _ in parts]))
    else:
        return {key: value}
    return {k: v for name, item in parts for k, v in _flattened(item, f"{key}.{name}" if key else name).items()}
