"""From the `data` section of a config to a run's splits: read, fit on the training split, encode."""

import logging
from collections.abc import Callable, Collection

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError, DataError
from trainctl.core.examples import Examples
from trainctl.core.wording import counted, listed, quoted
from trainctl.data import limits
from trainctl.data.catalog import Progress
from trainctl.data.catalog.sources import Resolved, resolve
from trainctl.data.dataset import Dataset
from trainctl.data.formats import reader_of
from trainctl.data.layout import DataNeeds, Layout, Request
from trainctl.data.order import deal_folds, hold_out
from trainctl.data.pieces import in_pieces, longest_input
from trainctl.data.preprocess.encode import Encoder
from trainctl.data.preprocess.fit import NOTHING_KEPT, fit
from trainctl.data.preprocess.inherit import inheritance_notes, inherited_layout, inherited_settings
from trainctl.data.preprocess.labels import example_classes, fit_classes, settle_spellings, warn_of_lost_classes
from trainctl.data.preprocess.lengths import choose_buckets, cut
from trainctl.data.preprocess.notes import column_notes, vocabulary_notes
from trainctl.data.preprocess.preprocessing import Preprocessing
from trainctl.data.raw import Coded, Raw, join
from trainctl.data.series import forecasting, in_time_order
from trainctl.data.settings import SPLITS, DataSettings
from trainctl.data.word_features import split_needs, with_word_features

log = logging.getLogger("trainctl")


def load_dataset(
    settings: DataSettings,
    needs: DataNeeds,
    preprocessing: Preprocessing | None = None,
    splits: Collection[str] = SPLITS,
    progress: Progress | None = None,
    inherited: Preprocessing | None = None,
) -> Dataset:
    """Those of `splits` that the data has. Given a `preprocessing`, nothing is fitted, and only they are read.

    The parts that `inherited` has are not fitted either.
    """
    source = resolve(replace(settings, folds=None) if settings.validation else settings, progress)
    settings, notes, files = source.settings, list[str](), {}
    cuts = list[str]()
    if preprocessing is not None and preprocessing.layout.format != settings.format:
        raise ConfigError(f"the model was trained on {preprocessing.layout.format} data", ("data", "source"))
    if preprocessing is None:
        preprocessing, raw, parts, notes = _fitted(source, needs, inherited, cuts)
        files["train"] = raw, parts
    elif "train" in splits or ((_fraction(settings) or settings.folds) and "validation" in splits):
        raw = _limited(_read(source, "train", preprocessing.layout), source, "train", preprocessing.layout, cuts)
        files["train"] = raw, _divide(raw, preprocessing.layout, settings)
    for name in SPLITS[1:]:
        if name in splits and source.has_files(name):
            raw = _limited(_read(source, name, preprocessing.layout), source, name, preprocessing.layout, cuts)
            files[name] = raw, {name: np.arange(raw.count)}

    found: dict[str, Examples] = {}
    origins, checksums, layout, fold_of = {}, {}, preprocessing.layout, None
    for file, (raw, parts) in files.items():
        sets_the_ranges = file == "train" and not notes  # with a note, they are init_from's
        encoder = Encoder(preprocessing, preprocessing.layout.targets != "none", sets_the_ranges)
        examples = encoder.encode(raw)
        encoder.finish(raw.origin.path)
        for name in filter(splits.__contains__, parts):
            found[name] = examples.subset(forecasting(examples, parts[name], layout) if layout.history else parts[name])
            if not len(found[name]):
                raise DataError(
                    f"{raw.origin.path}: the {counted(len(parts[name]), 'row')} of the {name} split give nothing to "
                    "forecast. Give more rows, shorten `forecast`, or change `validation`."
                )
            if name == "validation" and settings.folds:
                fold_of = _folds(raw, layout, settings.folds, settings.split_seed)
            origins[name], checksums[name] = raw.origin, source.checksum(file)
    notes += column_notes(preprocessing) + vocabulary_notes(preprocessing, found) + cuts
    for name, examples in found.items():
        found[name], shortened = cut(examples, most := preprocessing.layout.max_length)
        if shortened:
            notes.append(
                f"max_length cut {shortened:,} of {counted(len(examples), name + ' sequence')} to {most} steps"
            )
    return Dataset(found, preprocessing, notes, choose_buckets(settings, found, origins), origins, checksums, fold_of)


def _fitted(
    source: Resolved, needs: DataNeeds, inherited: Preprocessing | None, cuts: list[str]
) -> tuple[Preprocessing, Raw, dict[str, Array], list[str]]:
    """Also the training file's examples, those of each split in it, and notes on what was inherited."""
    settings = inherited_settings(source.settings, inherited) if inherited else source.settings
    needs, word_features = split_needs(needs, settings)
    layout, kept = reader_of(settings.format).survey(source.place("train"), settings, needs), NOTHING_KEPT
    layout = replace(layout, word_features=word_features)
    if inherited:
        layout, kept = inherited_layout(layout, settings, inherited)

    def check_distinct(column: str, count: int) -> None:
        if column and count > limits.CATEGORIES:
            raise DataError(
                f"{source.place('train')}: column {quoted(column)} has more than {limits.CATEGORIES:,} categories, the "
                "limit for one-hot columns. List it under `ignore`, `id_columns` or `text_columns`."
            )
        if not column and count > limits.CLASSES and not layout.label_separator:
            raise DataError(
                f"{source.place('train')} has more than {limits.CLASSES:,} distinct labels, the limit for named "
                "classes. To predict a number, use `loss: mse`."
            )

    whole = _read(source, "train", layout, check_distinct)
    layout = replace(layout, label_map=settle_spellings(whole, layout, kept.classes or ()))
    raw = _limited(whole, source, "train", layout, cuts)
    parts, notes = _divide(raw, layout, settings), inheritance_notes(kept)
    if needs.classes and not kept.classes and isinstance(raw.labels, Coded):
        if set(fit_classes(raw.labels, parts["train"], layout)) <= set(needs.classes):
            kept = replace(kept, classes=list(needs.classes))
        else:
            log.warning(
                "The pretrained head's outputs are %s, but the labels have other names, so they are paired with "
                "these outputs in sorted order. To pair them yourself, use `label_map`.",
                listed(needs.classes),
            )
    fitted = fit(raw, parts["train"], layout, settings, whole.labels, kept)
    if source.class_names and fitted.output_size == len(source.class_names) and not settings.label_map:
        fitted = replace(fitted, classes=source.class_names)
    return fitted, raw, parts, notes


def _read(source: Resolved, split: str, layout: Layout, watch: Callable[[str, int], None] | None = None) -> Raw:
    place, request = source.place(split), Request(layout, layout.targets != "none", rows=source.limit(split))
    if (raw := join(reader_of(layout.format).read(place, request), watch)) is None:
        raise DataError(f"{getattr(place, 'images', place)} contains no examples.")
    return in_time_order(raw, layout)


def _limited(raw: Raw, source: Resolved, split: str, layout: Layout, cuts: list[str]) -> Raw:
    """To `limit` examples, and each text to what a pretrained model reads, which adds a note to `cuts`."""
    if (limit := source.limit(split)) is not None and limit < raw.count:
        warn_of_lost_classes(raw, layout, limit, "limit" if split == "train" else "test_limit")
        raw = raw.part(0, limit)
    raw, shortened = in_pieces(raw, layout)
    for name in filter(shortened.get, shortened):
        found = f"{shortened[name]:,} of the {split} file's {counted(raw.count, 'text')}"
        cuts.append(f"Cut {found} to {longest_input(layout, name):,} tokens")
    return with_word_features(raw, layout)


def _fraction(settings: DataSettings) -> float:
    return settings.validation if isinstance(settings.validation, int | float) else 0.0


def _folds(raw: Raw, layout: Layout, folds: int, seed: int) -> Array:
    """Those of a text are its consecutive parts."""
    if raw.count < folds:
        found = f"{raw.origin.path} has {counted(raw.count, 'example')}"
        raise ConfigError(f"{found}, too few for {folds} folds. Use fewer, or none.", ("data", "folds"))
    if layout.format == "text":
        return (np.arange(raw.count) * folds // raw.count).astype(np.uint8)
    return deal_folds(raw.count, folds, seed, example_classes(raw.labels, layout))


def _divide(raw: Raw, layout: Layout, settings: DataSettings) -> dict[str, Array]:
    everything = np.arange(raw.count, dtype=np.int64)
    if settings.folds:
        return {"train": everything, "validation": everything}
    if not (fraction := _fraction(settings)):
        return {"train": everything}
    if layout.format == "text" or layout.order_by:
        training, held = np.split(everything, [max(raw.count - max(round(raw.count * fraction), 1), 1)])
    else:
        training, held = hold_out(raw.count, fraction, settings.split_seed, example_classes(raw.labels, layout))
    if not len(held):
        raise ConfigError(
            f"{raw.origin.path} has {counted(raw.count, 'example')}, too few to hold some out and still train on "
            "every class. Give more data, or remove `validation`.",
            ("data", "validation"),
        )
    return {"train": training, "validation": held}
