"""From the `data` section of a config to a run's splits: read, hold out, fit on the training split, transform."""

import logging
import zlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError, DataError
from trainctl.core.examples import NO_TARGET, Examples
from trainctl.core.wording import counted, listed, quoted
from trainctl.data import limits
from trainctl.data.batch import Batch, Origin, Strings, join
from trainctl.data.catalog import Progress
from trainctl.data.catalog.sources import Resolved, resolve
from trainctl.data.dataset import Dataset, digest
from trainctl.data.encoders.base import Encoder, Fitting, Remarks
from trainctl.data.encoders.category import CategoryEncoder, IdEncoder
from trainctl.data.encoders.classes import ClassEncoder
from trainctl.data.encoders.indices import IndexEncoder
from trainctl.data.encoders.number import DateEncoder
from trainctl.data.encoders.subwords import SubwordEncoder
from trainctl.data.fitting import fit, with_spellings
from trainctl.data.forecast import Step
from trainctl.data.identity import FEW_REPEATS, TrainedRows, copies, first_rows, row_keys
from trainctl.data.inherit import inherit, inherited_settings
from trainctl.data.lengths import choose_buckets, cut
from trainctl.data.needs import DataNeeds
from trainctl.data.notes import column_notes, vocabulary_notes
from trainctl.data.pipeline import OUTPUT, Pipeline, slot
from trainctl.data.reading import as_series, in_time_order, read_batches, times_of
from trainctl.data.settings import SPLITS, DataSettings
from trainctl.data.sources import open_source
from trainctl.data.sources.base import Reading, Request, Source
from trainctl.data.splits import TRAINING, assign, joined_groups

_GROUP = "group"
log = logging.getLogger("trainctl")


def load_dataset(
    settings: DataSettings,
    needs: DataNeeds,
    preprocessing: Pipeline | None = None,
    splits: Collection[str] = SPLITS,
    progress: Progress | None = None,
    inherited: Pipeline | None = None,
    trained: TrainedRows | None = None,
    adapt: Callable[[Source], None] | None = None,
) -> Dataset:
    """Those of `splits` that the data has. Given a `preprocessing`, nothing is fitted, and only they are read.

    The encoders that `inherited` has are not fitted either. Rows that are `trained` are not held out. `adapt` may
    change each source before it is read.
    """
    if preprocessing is not None and preprocessing.format != settings.format:
        raise ConfigError(f"the model was trained on {preprocessing.format} data", ("data", "source"))
    files = resolve(replace(settings, folds=None) if settings.validation else settings, progress)
    loader, settings = _Loader(files, splits, adapt), files.settings
    if preprocessing is None:
        preprocessing = loader.fit(needs, inherited, trained)
    elif "train" in splits or ((loader.fraction or settings.folds) and "validation" in splits):
        loader.add("train", preprocessing)
    for name in SPLITS[1:]:
        if name in splits and files.has_files(name):
            loader.add(name, preprocessing)
    found, most = loader.found, preprocessing.max_length
    notes = [*loader.notes, *column_notes(preprocessing), *vocabulary_notes(preprocessing, found), *loader.cuts]
    for name, examples in found.items():
        found[name], shortened = cut(examples, most)
        if shortened.any():
            notes.append(
                f"max_length cut {shortened.sum():,} of {counted(len(examples), name + ' sequence')} to {most} steps"
            )
    buckets = choose_buckets(settings, found, loader.origins)
    return Dataset(found, preprocessing, notes, buckets, loader.origins, loader.digests, loader.fold_of, loader.trained)


class _Loader:
    def __init__(self, files: Resolved, splits: Collection[str], adapt: Callable[[Source], None] | None) -> None:
        self._files, self._settings, self._splits, self._adapt = files, files.settings, splits, adapt
        self.fraction = files.settings.validation if isinstance(files.settings.validation, int | float) else 0.0
        self.found, self.origins, self.digests = dict[str, Examples](), dict[str, Origin](), dict[str, str]()
        self.notes, self.cuts = list[str](), list[str]()
        self.fold_of: Array | None = None
        self.trained: TrainedRows | None = None

    def fit(self, needs: DataNeeds, inherited: Pipeline | None, trained: TrainedRows | None) -> Pipeline:
        """Also adds the training file's splits."""
        from trainctl.data.infer import infer

        settings = inherited_settings(self._settings, inherited) if inherited else self._settings
        wanted, kept = list[str](), list[Encoder]()
        if settings.format == "table":
            from trainctl.data.infer_table import named_columns

            wanted = named_columns(settings)
        source = self._open("train", Request(Reading.of(settings), needs.targets != "none"), wanted)
        pipeline = infer(source, settings, needs)
        source.request = replace(source.request, reading=pipeline.reading)
        if inherited:
            pipeline, kept, self.notes = inherit(pipeline, inherited, settings)
        whole = self._read(source, pipeline, "train", _distinct_watch(pipeline, source.path))
        pipeline = with_spellings(pipeline, whole, needs.classes)
        if pipeline.forecast and settings.forecast and settings.forecast.step == "time" and len(pipeline.order_by) <= 2:
            has_clock = getattr(pipeline.order_by[-1].style, "clock", None) is True
            step = Step.of(times_of(whole, pipeline), isinstance(pipeline.order_by[0], DateEncoder), has_clock)
            pipeline = replace(pipeline, forecast=replace(pipeline.forecast, step=step))
        batch = self._limited(whole, pipeline, "train")
        keys = _keys(batch)
        assignment = self._assign(batch, keys, pipeline, trained)
        if trained is not None and self.trained is not None and np.isin(keys[0] + keys[1], trained.keys).any():
            pipeline = replace(pipeline, assignment=zlib.compress(assignment.tobytes()))
        parts = self._parts(assignment, batch.origin.path)
        pipeline = fit(pipeline, batch, whole, Fitting(parts["train"], settings, source), kept)
        names, target = self._files.class_names, next(iter(pipeline.target_encoders), None)
        if names and isinstance(target, IndexEncoder) and target.width == len(names) and not settings.label_map:
            pipeline = replace(pipeline, targets={OUTPUT: [replace(target, classes=names)]})
        examples = self._transform("train", batch, keys, parts, pipeline, Remarks(is_training_file=not inherited))
        return replace(
            pipeline,
            inputs={name: column.shape for name, column in cut(examples, pipeline.max_length)[0].inputs.items()},
        )

    def add(self, file: str, pipeline: Pipeline) -> None:
        request = Request(pipeline.reading, pipeline.target_kind != "none")
        source = self._open(file, request, [found.column for found in pipeline.slots().values()])
        keys = _keys(batch := self._limited(self._read(source, pipeline, file), pipeline, file))
        parts = {file: np.arange(batch.size)}
        if file == "train":
            parts = self._parts(self._assign(batch, keys, pipeline, None), batch.origin.path)
        self._transform(file, batch, keys, parts, pipeline, Remarks(is_training_file=file == "train"))

    def _open(self, file: str, request: Request, wanted: list[str]) -> Source:
        request = replace(request, rows=self._files.limit(file))
        source = open_source(request.reading.format, self._files.place(file), request, wanted)
        if self._adapt:
            self._adapt(source)
        return source

    def _read(
        self, source: Source, pipeline: Pipeline, file: str, watch: Callable[[str, int], None] | None = None
    ) -> Batch:
        group = {_GROUP: IdEncoder(column=self._settings.group)} if self._settings.group and file == "train" else {}
        if (batch := join(read_batches(pipeline, source, pipeline.slots() | group), watch)) is None:
            raise DataError(f"{source.path} contains no examples.")
        return in_time_order(batch, pipeline, source) if pipeline.order_by else batch

    def _limited(self, batch: Batch, pipeline: Pipeline, file: str) -> Batch:
        if (limit := self._files.limit(file)) is not None and limit < batch.size:
            if lost := _lost_classes(batch, pipeline, limit):
                log.warning(
                    "`%s: %d` keeps the first examples of %s, and so loses %s: %s.",
                    *("limit" if file == "train" else "test_limit", limit, batch.origin.path),
                    *(counted(len(lost), "class", "classes"), listed(lost)),
                )
            batch = batch.take(slice(0, limit))
        return as_series(batch, pipeline) if pipeline.forecast else batch

    def _assign(
        self, batch: Batch, keys: tuple[Array, Array], pipeline: Pipeline, trained: TrainedRows | None
    ) -> Array:
        """Each example's fold, as `splits.assign` gives it."""
        count, folds, both = batch.size, self._settings.folds or 0, keys[0] + keys[1]
        keeps_copies, rows = "copies" not in pipeline.reading.without, np.arange(batch.size)
        if folds > count:
            found = f"{batch.origin.path} has {counted(count, 'example')}"
            raise ConfigError(f"{found}, too few for {folds} folds. Use fewer, or none.", ("data", "folds"))
        if (
            pipeline.assignment
            and len(stored := np.frombuffer(zlib.decompress(pipeline.assignment), np.uint8)) == count
        ):
            return stored
        known = None if trained is None else _folds_trained(both, trained, folds)
        if not folds and not self.fraction:
            assignment = np.full(count, TRAINING, np.uint8)
        elif pipeline.next_token or (pipeline.order_by and not folds):  # consecutive parts, or the end
            first = max(count - max(round(count * self.fraction), 1), 1)
            if (
                pipeline.order_by and keeps_copies and first < count and not pipeline.forecast
            ):  # one time stays on one side
                times = np.array(times_of(batch, pipeline))
                first = int((times == times[:, first, None]).all(axis=0).argmax()) or first
            if known is not None and not folds and (known >= 0).any():
                first = max(first, int(np.flatnonzero(known >= 0)[-1]) + 1)
            assignment = (rows * folds // count if folds else np.where(rows < first, TRAINING, 0)).astype(np.uint8)
        else:
            groups = self._groups(batch, keys) if keeps_copies else None
            assignment = assign(
                count, self.fraction, folds, self._settings.split_seed, _classes(batch, pipeline), groups, known
            )
        if (folds or self.fraction) and len(np.setdiff1d(np.arange(folds or 1), assignment)):
            raise ConfigError(self._why_too_few(batch, known), ("data", "folds" if folds else "validation"))
        learnt = rows if folds else np.flatnonzero(assignment == TRAINING)
        before = trained or TrainedRows(both[:0], assignment[:0])
        earlier = ~np.isin(before.keys, both[learnt]) if trained else slice(0)
        self.trained = TrainedRows(
            np.r_[both[learnt], before.keys[earlier]],
            np.r_[assignment[learnt], np.full(len(before.keys[earlier]), TRAINING, np.uint8)],
        )
        return assignment

    def _groups(self, batch: Batch, keys: tuple[Array, Array]) -> Array | None:
        groups = copies(*keys, [values for name, values in batch.columns.items() if name.startswith("input")])
        if groups is not None:
            repeats = counted(int(np.count_nonzero(groups != np.arange(batch.size))), "example")
            self.notes.append(f"Copies: {repeats} of others, each kept in the same split as those")
        if (named := batch.columns.get(_GROUP)) is None:
            return groups
        members = np.where(named.look_up(bool), first_rows(named.codes)[0], np.arange(batch.size))
        self.notes.append(f"Groups: {len(np.unique(members)):,} by {self._settings.group!r}, each kept in one split")
        return members if groups is None else joined_groups(groups, members)

    def _why_too_few(self, batch: Batch, known: Array | None) -> str:
        path, key = batch.origin.path, "`folds`" if self._settings.folds else "`validation`"
        if known is not None and (count := np.count_nonzero(known >= 0)):
            return (
                f"init_from's model has trained on {count:,} of the {batch.size:,} examples of {path}, which leaves "
                f"too few to validate on. Give a `validation` file of other examples, or remove {key}."
            )
        kinds = "groups" if self._settings.group else "different examples"
        return f"{path} has too few {kinds} to hold some out and still train on every class. Remove {key}."

    def _parts(self, assignment: Array, path: str) -> dict[str, Array]:
        held = np.flatnonzero(assignment != TRAINING)
        if self._settings.folds:
            self.fold_of = assignment if "validation" in self._splits else None
            return {"train": np.arange(len(assignment)), "validation": held}
        return {"train": np.flatnonzero(assignment == TRAINING)} | ({"validation": held} if self.fraction else {})

    def _transform(
        self,
        file: str,
        batch: Batch,
        keys: tuple[Array, Array],
        parts: dict[str, Array],
        pipeline: Pipeline,
        remarks: Remarks,
    ) -> Examples:
        examples, origin, subwords = pipeline.transform(batch, pipeline.target_kind != "none", remarks)
        remarks.tell()
        for name, found in subwords.items():
            if found.cut.any() and isinstance(encoder := pipeline.encoders[name], SubwordEncoder):
                texts = f"{found.cut.sum():,} of the {file} file's {counted(batch.size, 'text')}"
                self.cuts.append(f"Cut {texts} to {encoder.longest(pipeline.max_length):,} tokens")
        for name in filter(self._splits.__contains__, parts):
            rows = parts[name]
            self.found[name] = examples.subset(pipeline.forecast.within(examples, rows) if pipeline.forecast else rows)
            if not len(self.found[name]):
                raise DataError(
                    f"{origin.path}: the {counted(len(rows), 'row')} of the {name} split give nothing to forecast. "
                    "Give more rows, shorten `forecast`, or change `validation`."
                )
            self.origins[name] = origin
            for part, own in zip(("inputs", "labels"), keys[: 1 + (examples.labels is not None)], strict=False):
                self.digests[f"{name} {part}"] = digest(own[rows] + rows.astype(np.uint64))
        return examples


def _keys(batch: Batch) -> tuple[Array, Array]:
    """Of each row's inputs, and of its targets."""
    inputs, targets = ({n: own for n, own in batch.columns.items() if n.startswith(use)} for use in ("input", "target"))
    return row_keys(inputs, batch.size), row_keys(targets, batch.size)


def _folds_trained(keys: Array, trained: TrainedRows, folds: int) -> Array:
    """For `splits.assign`. A kind of row that is common may be equal to a trained one by chance."""
    order = np.argsort(trained.keys)
    places = order[np.searchsorted(trained.keys, keys, sorter=order).clip(max=len(order) - 1)]
    counts = first_rows(keys)[1]
    is_trained = (trained.keys[places] == keys) & (counts <= max(len(keys) / 100, FEW_REPEATS))
    held_in = trained.folds[trained.folds != TRAINING]
    # With as many folds, each member starts from the matching one. Otherwise all start from the first.
    own = trained.folds[places].astype(np.int64)
    if folds and held_in.max(initial=0) + 1 == folds:
        return np.where(is_trained, own, -1)
    return np.where(is_trained & (own != 0), TRAINING, -1)


def _classes(batch: Batch, pipeline: Pipeline) -> Array | None:
    """A number for each example's class; None unless an example has one class."""
    for encoder in pipeline.target_encoders:
        if isinstance(encoder, ClassEncoder | IndexEncoder) and not encoder.per_step and not pipeline.has_label_sets:
            values = batch.columns[slot("target", encoder)]
            return encoder.named(values).codes if isinstance(encoder, ClassEncoder) else values.values
    return None


def _lost_classes(batch: Batch, pipeline: Pipeline, limit: int) -> list[str]:
    if encoder := pipeline.class_encoder:
        values: Strings = batch.columns[slot("target", encoder)]
        kept = set(encoder.classes_in(values[0:limit]))
        return [name for name in encoder.classes_in(values) if name not in kept]
    classes: Any = _classes(batch, pipeline)
    return (
        []
        if classes is None
        else [str(label) for label in np.setdiff1d(classes, classes[:limit]) if label != NO_TARGET]
    )


def _distinct_watch(pipeline: Pipeline, path: str) -> Callable[[str, int], None]:
    """Refuses a column with too many values as soon as it has them."""
    slots = pipeline.slots()

    def watch(name: str, count: int) -> None:
        encoder = slots.get(name)
        if isinstance(encoder, CategoryEncoder) and count > limits.CATEGORIES:
            raise DataError(
                f"{path}: column {quoted(encoder.column)} has more than {limits.CATEGORIES:,} categories, the limit "
                "for one-hot columns. List it under `ignore`, `id_columns` or `text_columns`."
            )
        if isinstance(encoder, ClassEncoder) and count > limits.CLASSES and not encoder.separator:
            raise DataError(
                f"{path} has more than {limits.CLASSES:,} distinct labels, the limit for named classes. To predict a "
                "number, use `loss: mse`."
            )

    return watch
