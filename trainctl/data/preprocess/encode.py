"""Applies a Preprocessing to one file's examples."""

import logging
from collections import Counter

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.examples import NO_TARGET, Column, Examples
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, quoted
from trainctl.data.layout import DEFAULT_INPUT
from trainctl.data.preprocess.arrays import sampled, standardized_array
from trainctl.data.preprocess.features import Feature, encode_features, standardized
from trainctl.data.preprocess.labels import ClassEncoder, real_labels
from trainctl.data.preprocess.preprocessing import ARRAY_FORMATS, Preprocessing
from trainctl.data.preprocess.ranges import RangeWatch
from trainctl.data.raw import Coded, Raw
from trainctl.data.series import forecasts

log = logging.getLogger("trainctl")


class Encoder:
    """Encodes a file whole or block by block. `finish` then reports how it differs from the training data."""

    def __init__(self, preprocessing: Preprocessing, labels: bool, is_training_file: bool = False) -> None:
        self._stored, self._wants_labels = preprocessing, labels
        self._classes = ClassEncoder(preprocessing.classes or [], preprocessing.layout)
        self._ranges = None if is_training_file else RangeWatch()
        self._unseen_categories: dict[str, tuple[int, str]] = {}
        self._label_counts = Counter[str]()

    def encode(self, raw: Raw) -> Examples:
        stored, inputs, everyone = self._stored, {}, np.arange(raw.count, dtype=np.int64)
        if stored.features:
            matrix = encode_features(raw, stored.features, self._unseen_categories, stored.layout.keep_missing)
            inputs[DEFAULT_INPUT] = Column(matrix, Shape("vector", matrix.shape[1:]))
        for feature in stored.features:
            if isinstance(cells := raw.cells[feature.column], Column) and feature.kind == "number":
                self._watch(feature, cells.values, raw)
        for name, values in raw.inputs.items():
            if isinstance(values, Coded):
                vocabulary = stored.vocabularies[name]
                inputs[name] = values.as_column(vocabulary.encode(values), vocabulary.shape_of(values))
                continue
            if self._ranges and name in stored.array_ranges:
                chosen, sample = sampled(values, everyone[: len(values)])
                self._ranges.see(f"input {quoted(name)}", stored.array_ranges[name], sample, raw.origin, chosen)
            scales = stored.array_scales.get(name)
            inputs[name] = standardized_array(values, scales, raw.origin.path) if scales else values
        labels = self._labels(raw, inputs)
        if labels is not None and labels.shape.holds_ids and not stored.next_token:
            real = real_labels(labels)
            if raw.words:  # only a word's first piece has a tag
                real = real[raw.words.look_up(bool).astype(bool)]
            self._label_counts.update(all=real.size, ignored=int(np.count_nonzero(real == NO_TARGET)))
        examples = Examples(inputs, labels, everyone)
        return forecasts(examples, raw, stored.layout) if stored.layout.history else examples

    def finish(self, path: str) -> None:
        for column, (count, first) in self._unseen_categories.items():
            log.warning(
                "%s, column %s: %s with a category not seen in training, such as %s, read as all zeros.",
                *(path, quoted(column), counted(count, "row"), quoted(first) if first else "a missing value"),
            )
        if self._ranges:
            self._ranges.report(path)
        if ignored := self._label_counts["ignored"]:
            mark = {"conll": "_", "npz": "-1", "idx": "-1"}.get(self._stored.layout.format, "empty")
            advice = (
                ' If -1 is a class, name the classes, as in label_map: {-1: "no", 1: "yes"}.' if mark == "-1" else ""
            )
            found = f"{ignored:,} of {counted(self._label_counts['all'], 'label')}"
            log.warning("%s: %s are %s, which means unlabelled, so they are ignored.%s", path, found, mark, advice)
        self._classes.report()

    def _watch(self, feature: Feature, values: Array, raw: Raw) -> None:
        if self._ranges:
            self._ranges.see(f"column {quoted(feature.column)}", feature, values, raw.origin)

    def _labels(self, raw: Raw, inputs: dict[str, Column]) -> Column | None:
        stored, labels = self._stored, raw.labels
        if stored.next_token and self._wants_labels:
            text = inputs[DEFAULT_INPUT]
            return Column(text.values[1:], text.shape, text.starts, text.lengths)
        if not isinstance(labels, Column):
            return None if labels is None else self._classes.encode(labels, raw.origin)
        if stored.layout.targets == "numbers" and labels.shape.features * stored.layout.horizon != stored.output_size:
            raise DataError(
                f"{raw.origin.path} has {counted(labels.shape.features, 'number')} per label, "
                f"but the training data had {stored.output_size}."
            )
        if stored.layout.format in ARRAY_FORMATS:
            return standardized_array(labels, stored.target_scales, "y") if stored.target_scales else labels
        for scale, values in zip(stored.target_scales or (), labels.values.T, strict=False):
            if not stored.layout.history:  # or else they were watched as features
                self._watch(scale, values, raw)
        scales = stored.target_scales or [Feature(name) for name in stored.target_names or ["label"]]
        columns = [standardized(values, scale, raw) for scale, values in zip(scales, labels.values.T, strict=False)]
        return Column(np.stack(columns, axis=1), labels.shape)
