"""The data that a trained model is given: its run's own splits, held to what training saw, or a new file."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from trainctl.config import load_config
from trainctl.config.loading import load_data_overrides
from trainctl.core.errors import DataError, UsageError
from trainctl.core.wording import quoted
from trainctl.data.catalog.sources import resolve
from trainctl.data.dataset import Dataset
from trainctl.data.encoders.classes import ClassEncoder
from trainctl.data.encoders.indices import IndexEncoder
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.new_data import Chunk, read_examples
from trainctl.data.pipeline import Pipeline, Target
from trainctl.data.settings import SPLITS, DataSettings, as_names
from trainctl.data.sources.base import Reading
from trainctl.runs.data_size import within_memory
from trainctl.runs.refit import refit_data
from trainctl.runs.sources import advising_on_moved_data
from trainctl.store.folder import CONFIG, RunFolder
from trainctl.store.migrate import load_as_stored
from trainctl.store.model_file import StoredModel
from trainctl.store.task import data_needs

if TYPE_CHECKING:
    from trainctl.core.checksums import Progress

_SPLIT_KEYS = (*SPLITS, "limit", "test_limit")
_READING_KEYS = Reading.__struct_fields__[1 : Reading.__struct_fields__.index("usual_delimiter")]
logger = logging.getLogger("trainctl")


@dataclass(frozen=True)
class StoredSplit:
    name: str
    dataset: Dataset
    settings: DataSettings
    notice: str = ""  # that its data is not what the run had

    @property
    def file(self) -> str:
        """To read again. A stored data frame's origin is not its path."""
        files = resolve(self.settings)
        return str(files.place(self.name if files.has_files(self.name) else "train"))


def read_new_file(
    path: Path | str,
    stored: Pipeline,
    labels: bool,
    overrides: Sequence[str] = (),
    keep: Sequence[str] = (),
    is_whole: bool = False,
    is_future: bool = False,
) -> Iterator[Chunk]:
    preprocessing, given = _overridden(stored, overrides, ())
    try:
        yield from read_examples(path, preprocessing, labels, given, keep, is_whole, is_future)
    except DataError as error:
        if named := [key for key in _file_keys(preprocessing) if f"`{key}" in str(error)]:
            error.add_note(f"For this file, that is --set data.{named[0]}=VALUE.")
        elif (weight := preprocessing.weight) and f"{quoted(weight.column)}" in str(error).partition(". ")[0]:
            error.add_note("To score without weights, add --set data.weight=null.")
        elif labels and " has no column" in str(error) and preprocessing.target_kind == "several":
            error.add_note("Every output needs its target column, which may be empty.")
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
    loaded = load_config(path, overrides)
    needs = data_needs(model.member(0).network.layers, loaded.config.all_outputs)
    paths = loaded.config.data.paths
    if paths and not any(map(os.path.exists, paths)) and RunFolder(path.parent).is_imported():
        raise UsageError(f"{path.parent} was imported, so it has no data of its own. Give a file with --data.")
    data = refit_data(loaded.config.data) if model.refit else loaded.config.data
    for split in [wanted] if wanted else reversed(SPLITS):
        with loaded.locating(), advising_on_moved_data(loaded), within_memory(data, (split,)):
            dataset = load_as_stored(data, needs, preprocessing, (split,), progress)
        if split in dataset.splits:
            is_share = split == "validation" and (bool(model.folds) or isinstance(loaded.config.data.validation, float))
            return StoredSplit(split, dataset, data, _change_notice(model, dataset, split, is_share))
    raise UsageError(f"{path.parent} has no {wanted} split. Choose another --split.")


def _change_notice(model: StoredModel, dataset: Dataset, split: str, is_share: bool) -> str:
    """A share is chosen by position, so in a file that has changed it would hold examples that were trained on."""
    then, path = model.fingerprint or RunFolder(model.path.parent).fingerprint(), dataset.origins[split].path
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


def _file_keys(stored: Pipeline) -> list[str]:
    """The settings that say how a file is written. The others are fixed with the weights."""
    keys = [
        *_READING_KEYS,
        "label_map",
        *["target"] * (not stored.forecast),
        "max_length",
        "scale",
        *["weight"] * bool(stored.weight),
    ]
    return [*keys, "label_separator"] if any(getattr(e, "separator", None) for e in stored.target_encoders) else keys


def _overridden(stored: Pipeline, overrides: Sequence[str], also: Sequence[str]) -> tuple[Pipeline, list[str]]:
    """The pipeline with --set applied, and the keys that were set."""
    if not overrides:
        return stored, []
    settings, keys = load_data_overrides(stored.format, overrides, [*_file_keys(stored), *also])
    given, targets, encoders = Reading.of(settings), stored.target_encoders, dict(stored.encoders)
    if "target" in keys:
        if len(names := as_names(settings.target)) != len(targets):
            raise UsageError(f"--set data.target: name as many columns as the model has targets, {len(targets)}.")
        targets = [replace(found, column=name) for found, name in zip(targets, names, strict=True)]
    targets, weight = [_relabelled(found, settings) for found in targets], stored.weight
    if weight and "weight" in keys:
        weight = replace(weight, column=settings.weight) if settings.weight else None
    if "scale" in keys and DEFAULT_INPUT in encoders:
        encoders[DEFAULT_INPUT] = replace(
            encoders[DEFAULT_INPUT], factor=1.0 if settings.scale is None else settings.scale
        )
    return replace(
        stored,
        reading=replace(stored.reading, **{key: getattr(given, key) for key in keys if key in _READING_KEYS}),
        encoders=encoders,
        targets={name: [targets.pop(0) for _ in own] for name, own in stored.targets.items()},
        weight=weight,
        max_length=settings.max_length if "max_length" in keys else stored.max_length,
    ), keys


def _relabelled(labels: Target, settings: DataSettings) -> Target:
    if not isinstance(labels, ClassEncoder | IndexEncoder):
        return labels
    label_map = labels.label_map | (settings.label_map or {})
    if isinstance(labels, IndexEncoder) and not labels.are_indices(label_map):
        raise UsageError("--set data.label_map: the model's classes are indices, so map labels to numbers.")
    separator = (
        {"separator": settings.label_separator}
        if settings.label_separator and getattr(labels, "separator", None)
        else {}
    )
    return replace(labels, label_map=label_map, **separator)
