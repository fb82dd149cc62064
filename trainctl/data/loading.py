"""From the `data` section of a config to a run's splits."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import ConfigError, DataError
from trainctl.core.examples import Array, Examples
from trainctl.core.wording import counted, quoted
from trainctl.data import limits
from trainctl.data.catalog import Progress, Resolved, resolve
from trainctl.data.dataset import Dataset
from trainctl.data.encoding import Encoder
from trainctl.data.fitting import fit
from trainctl.data.formats import reader_of
from trainctl.data.labels import example_classes, settle_spellings, warn_of_lost_classes
from trainctl.data.layout import DataNeeds, Layout, Request
from trainctl.data.lengths import choose_buckets, cut
from trainctl.data.notes import column_notes, vocabulary_notes
from trainctl.data.order import hold_out
from trainctl.data.preprocessing import Preprocessing
from trainctl.data.raw import Origin, Raw, Values, join
from trainctl.data.settings import DataSettings

__all__ = ["DataNeeds", "Dataset", "Preprocessing", "load_dataset"]

SPLITS = ("train", "validation", "test")


def load_dataset(
    settings: DataSettings,
    needs: DataNeeds,
    preprocessing: Preprocessing | None = None,
    splits: Collection[str] = SPLITS,
    progress: Progress | None = None,
) -> Dataset:
    """Those of `splits` that the data has. Given a `preprocessing`, nothing is fitted, and only they are read.

    `progress(file name, bytes so far, total or None)` is called during downloads.
    """
    source = resolve(settings, progress)
    settings = source.settings
    if preprocessing is not None and preprocessing.layout.format != settings.format:
        raise ConfigError(f"the model was trained on {preprocessing.layout.format} data", ("data", "source"))
    fraction = settings.validation if isinstance(settings.validation, int | float) else 0.0
    found: dict[str, Examples] = {}
    origins: dict[str, Origin] = {}
    checksums: dict[str, str] = {}
    if preprocessing is None or "train" in splits or (fraction and "validation" in splits):
        preprocessing, parts, origin = _load_training(source, needs, preprocessing, fraction)
        for name in [name for name in parts if name in splits]:
            found[name], origins[name], checksums[name] = parts[name], origin, source.checksum("train")
    for name in SPLITS[1:]:
        if name in splits and source.has_files(name):
            raw = _read(source, name, preprocessing.layout).raw
            encoder = Encoder(preprocessing, preprocessing.layout.targets != "none")
            found[name], origins[name], checksums[name] = encoder.encode(raw), raw.origin, source.checksum(name)
            encoder.finish(raw.origin.path)

    notes = column_notes(preprocessing) + vocabulary_notes(preprocessing, found)
    most = preprocessing.layout.max_length
    for name, examples in found.items():
        found[name], shortened = cut(examples, most)
        if shortened:
            notes.append(
                f"max_length cut {shortened:,} of {counted(len(examples), name + ' sequence')} to {most} steps"
            )
    return Dataset(found, preprocessing, notes, choose_buckets(settings, found, origins), origins, checksums)


@dataclass(frozen=True)
class _File:
    raw: Raw  # within the limit
    every_label: Values | None
    layout: Layout


def _load_training(
    source: Resolved, needs: DataNeeds, preprocessing: Preprocessing | None, fraction: float
) -> tuple[Preprocessing, dict[str, Examples], Origin]:
    settings = source.settings
    if preprocessing is None:
        layout = reader_of(settings.format).survey(source.place("train"), settings, needs)
    else:
        layout = preprocessing.layout
    file = _read(source, "train", layout, fitting=preprocessing is None)
    indices = _divide(file.raw, file.layout, fraction, settings.split_seed)
    if preprocessing is None:
        preprocessing = fit(file.raw, indices["train"], file.layout, settings, file.every_label)
        if source.class_names and preprocessing.output_size == len(source.class_names) and not settings.label_map:
            preprocessing = replace(preprocessing, classes=source.class_names)
    encoder = Encoder(preprocessing, layout.targets != "none")
    examples = encoder.encode(file.raw)
    encoder.finish(file.raw.origin.path)
    return preprocessing, {name: examples.subset(chosen) for name, chosen in indices.items()}, file.raw.origin


def _read(source: Resolved, split: str, layout: Layout, fitting: bool = False) -> _File:
    key = {"train": "limit", "test": "test_limit"}.get(split, "")
    limit: int | None = getattr(source.settings, key, None)
    place = source.place(split)
    path = getattr(place, "images", place)

    def watch(column: str, distinct: int) -> None:
        if column and distinct > limits.CATEGORIES:
            raise DataError(
                f"{path}: column {quoted(column)} has more than {limits.CATEGORIES:,} categories, the limit for "
                "one-hot columns. List it under `ignore`, `id_columns` or `text_columns`."
            )
        if not column and distinct > limits.CLASSES:
            raise DataError(
                f"{path} has more than {limits.CLASSES:,} distinct labels, the limit for named classes. "
                "If the target is a quantity, use `loss: mse`."
            )

    request = Request(layout, labels=layout.targets != "none", rows=limit)
    raw = join(reader_of(layout.format).read(place, request), watch if fitting else None)
    if raw is None:
        raise DataError(f"{path} holds no examples.")
    if fitting:
        layout = replace(layout, label_map=settle_spellings(raw, layout.label_map))
    if limit is None or limit >= raw.count:
        return _File(raw, raw.labels, layout)
    warn_of_lost_classes(raw, layout, limit, key)
    return _File(raw.part(0, limit), raw.labels, layout)


def _divide(raw: Raw, layout: Layout, fraction: float, seed: int) -> dict[str, Array]:
    everything = np.arange(raw.count, dtype=np.int64)
    if not fraction:
        return {"train": everything}
    if layout.format == "text":
        kept = max(raw.count - max(round(raw.count * fraction), 1), 1)
        training, held = everything[:kept], everything[kept:]
    else:
        training, held = hold_out(raw.count, fraction, seed, example_classes(raw.labels, layout))
    if not len(held):
        raise ConfigError(
            f"{raw.origin.path} has {counted(raw.count, 'example')}, too few to hold some out and still train on "
            "every class. Give more data, or remove `validation`.",
            ("data", "validation"),
        )
    return {"train": training, "validation": held}
