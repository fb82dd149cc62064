"""The data that a trained model is given: its run's own splits, held to what training saw, or a new file."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from trainctl.config import load_config
from trainctl.config.loading import load_data_overrides
from trainctl.core.errors import DataError, UsageError
from trainctl.data.dataset import Dataset
from trainctl.data.layout import reading_options
from trainctl.data.loading import load_dataset
from trainctl.data.new_data import Chunk, read_examples
from trainctl.data.preprocess.preprocessing import Preprocessing
from trainctl.data.settings import SPLITS, as_names
from trainctl.runs.refit import refit_data
from trainctl.runs.sources import advising_on_moved_data
from trainctl.store.folder import CONFIG, RunFolder
from trainctl.store.model_file import StoredModel
from trainctl.store.task import data_needs
from trainctl.store.tensor_file import read_metadata

if TYPE_CHECKING:
    from trainctl.data.catalog import Progress

_SPLIT_KEYS = (*SPLITS, "limit", "test_limit")
logger = logging.getLogger("trainctl")


@dataclass(frozen=True)
class StoredSplit:
    name: str
    dataset: Dataset
    notice: str = ""  # that its data is not what the run had


def read_new_file(
    path: Path | str, model: StoredModel, labels: bool, overrides: Sequence[str] = (), keep: Sequence[str] = ()
) -> Iterator[Chunk]:
    preprocessing, given = _overridden(model.preprocessing, overrides, ())
    try:
        yield from read_examples(path, preprocessing, labels, given, keep)
    except DataError as error:
        if named := [key for key in _file_keys(preprocessing) if f"`{key}" in str(error)]:
            error.add_note(f"For this file, that is --set data.{named[0]}=VALUE.")
        elif labels and " has no column" in str(error):
            error.add_note("If the labels are under another name, give it with --set data.target=NAME.")
        raise


def load_split(
    model: StoredModel, wanted: str | None, progress: Progress | None, overrides: Sequence[str] = ()
) -> StoredSplit:
    """By default the test split, else validation, else train."""
    path = model.path.parent / CONFIG
    if not path.is_file():
        raise UsageError(f"{model.path} has no {CONFIG} next to it, so its data is unknown. Give a file with --data.")
    preprocessing, _ = _overridden(model.preprocessing, overrides, _SPLIT_KEYS)
    loaded, needs = load_config(path, overrides), data_needs(model.member(0).network.layers, model.loss)
    paths = loaded.config.data.paths
    if paths and not any(map(os.path.exists, paths)) and RunFolder(path.parent).is_imported():
        raise UsageError(f"{path.parent} was imported, so it has no data of its own. Give a file with --data.")
    data = refit_data(loaded.config.data) if model.refit else loaded.config.data
    for split in [wanted] if wanted else reversed(SPLITS):
        with loaded.locating(), advising_on_moved_data(loaded):
            dataset = load_dataset(data, needs, preprocessing, (split,), progress)
        if split in dataset.splits:
            is_share = split == "validation" and (bool(model.folds) or isinstance(loaded.config.data.validation, float))
            return StoredSplit(split, dataset, _change_notice(model, dataset, split, is_share))
    raise UsageError(f"{path.parent} has no {wanted} split. Choose another --split.")


def _change_notice(model: StoredModel, dataset: Dataset, split: str, is_share: bool) -> str:
    """A share is chosen by position, so in a file that has changed it would hold examples that were trained on."""
    then, path = model.fingerprint or _checkpoints_fingerprint(model), dataset.origins[split].path
    now = {part: digest for part, digest in dataset.fingerprint().items() if part.startswith(split)}
    is_cut_alike = split != "validation" or (dataset.fold_of is not None) == bool(model.folds)
    if (now.items() <= then.items() and is_cut_alike) or not (then or is_share):
        return ""
    if not then:
        notice = f"The run has no checkpoint left to show whether {path} has changed since training."
    elif is_share:
        raise DataError(
            f"{path}, or the way it is split, has changed since training, so the examples that were held out cannot "
            "be told apart from those that were trained on. Restore it, give its old content with --set "
            "data.train=PATH, or give another file with --data."
        )
    else:
        notice = f"The {split} split, {path}, has changed since training: this is not the data that the run had."
    logger.warning("%s", notice)
    return notice


def _checkpoints_fingerprint(model: StoredModel) -> dict[str, str]:
    """Models of format 1 have none of their own."""
    for path in RunFolder(model.path.parent).checkpoints().values():
        with suppress(DataError, KeyError, msgspec.DecodeError):
            return msgspec.json.decode(read_metadata(path)["fingerprint"], type=dict[str, str])
    return {}


def _file_keys(stored: Preprocessing) -> list[str]:
    """The settings that say how a file is written. The others are fixed with the weights."""
    keys = ["label_map", "encoding", "comment", "delimiter", "decimal", "columns", "missing_values", "sheet"]
    keys += [] if stored.layout.history else ["target"]
    keys += ["tag_column", "max_length", "scale", "day_first"]
    return [*keys, "label_separator"] if stored.layout.label_separator else keys


def _overridden(
    stored: Preprocessing, overrides: Sequence[str], also: Sequence[str]
) -> tuple[Preprocessing, list[str]]:
    """Also the keys that were set."""
    if not overrides:
        return stored, []
    layout, allowed = stored.layout, [*_file_keys(stored), *also]
    settings, keys = load_data_overrides(layout.format, overrides, allowed)
    changes = {key: value for key, value in reading_options(settings).items() if key in keys}
    if "label_map" in changes:
        changes["label_map"] = layout.label_map | changes["label_map"]
    if "label_separator" in changes:
        changes["label_separator"] = settings.label_separator or layout.label_separator
    if "scale" in keys:
        changes["scale"] = 1.0 if settings.scale is None else settings.scale
    if "tag_column" in keys:
        from trainctl.data.formats.conll import tag_number

        changes["tag_column"] = tag_number(settings.tag_column)
    if "target" in keys:
        old, new = [role.column for role in layout.roles if role.is_label], as_names(settings.target)
        if len(new) != len(old):
            raise UsageError(f"--set data.target: name as many columns as the model has targets, {len(old)}.")
        names = dict(zip(old, new, strict=True))
        changes["roles"] = [replace(role, column=names.get(role.column, role.column)) for role in layout.roles]
    return replace(stored, layout=replace(layout, **changes)), keys
