"""Applies a Preprocessing to one file's examples."""

import logging
from collections import Counter

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.examples import NO_TARGET, UNSEEN_CLASS, Array, Column, Examples
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, quoted
from trainctl.data.features import Feature, encode_features, standardized
from trainctl.data.fitting import coded_shape
from trainctl.data.labels import renamer, report_unseen
from trainctl.data.layout import DEFAULT_INPUT
from trainctl.data.preprocessing import ARRAY_FORMATS, Preprocessing
from trainctl.data.raw import Coded, Raw, starts_of

log = logging.getLogger("trainctl")


class Encoder:
    """Encodes a file whole or block by block. `finish` then reports what the training data did not have."""

    def __init__(self, preprocessing: Preprocessing, labels: bool) -> None:
        self._preprocessing = preprocessing
        self._wants_labels = labels
        self._class_numbers = {name: number for number, name in enumerate(preprocessing.classes or ())}
        self._class_numbers[""] = NO_TARGET
        self._unseen_categories: dict[str, tuple[int, str]] = {}
        self._unseen_labels: Counter[str] = Counter()
        self._first_unseen = ""
        self._label_count = 0

    def encode(self, raw: Raw) -> Examples:
        stored, inputs = self._preprocessing, {}
        if stored.features:
            matrix = encode_features(raw, stored.features, self._unseen_categories)
            inputs[DEFAULT_INPUT] = Column(matrix, stored.inputs[DEFAULT_INPUT])
        for name, values in raw.inputs.items():
            if isinstance(values, Coded):
                vocabulary = stored.vocabularies[name]
                inputs[name] = _packed(vocabulary.encode(values), coded_shape(values, vocabulary), values.lengths)
            else:
                inputs[name] = values
        return Examples(inputs, self._labels(raw, inputs), np.arange(raw.count, dtype=np.int64))

    def finish(self, path: str) -> None:
        for column, (count, first) in self._unseen_categories.items():
            log.warning(
                "%s, column %s: %s with a category that training lacks, such as %s, read as all zeros.",
                *(path, quoted(column), counted(count, "row"), quoted(first) if first else "a missing value"),
            )
        if self._unseen_labels:
            report_unseen(self._unseen_labels, self._label_count, self._preprocessing.classes or (), self._first_unseen)

    def _labels(self, raw: Raw, inputs: dict[str, Column]) -> Column | None:
        stored = self._preprocessing
        if stored.next_token and self._wants_labels:
            text = inputs[DEFAULT_INPUT]
            return Column(text.values[1:], text.shape, text.starts, text.lengths)
        if raw.labels is None:
            return None
        if isinstance(raw.labels, Coded):
            return self._classes(raw, raw.labels)
        if stored.layout.targets == "numbers" and raw.labels.shape.features != stored.output_size:
            raise DataError(
                f"{raw.origin.path} has {counted(raw.labels.shape.features, 'number')} per label, "
                f"and the training data had {stored.output_size}."
            )
        if stored.layout.format in ARRAY_FORMATS:
            return raw.labels
        scales = stored.target_scales or [Feature(name) for name in stored.target_names or ["label"]]
        columns = [standardized(raw.labels.values[:, k], scale, raw) for k, scale in enumerate(scales)]
        return Column(np.stack(columns, axis=1), raw.labels.shape)

    def _classes(self, raw: Raw, labels: Coded) -> Column:
        labels = labels.renamed(renamer(self._preprocessing.layout.label_map))
        numbers = labels.look_up(lambda name: self._class_numbers.get(name, UNSEEN_CLASS))
        self._label_count += int((numbers != NO_TARGET).sum())
        unseen = labels.codes[numbers == UNSEEN_CLASS]
        if len(unseen):
            self._first_unseen = self._first_unseen or raw.origin[labels.first_example_with(unseen[0])]
            self._unseen_labels.update(labels.names[code] for code in unseen.tolist())
        if labels.lengths is None:
            return Column(numbers, Shape("id", ()))
        return _packed(numbers, Shape("tokens", (int(labels.lengths.max()),), ragged=True), labels.lengths)


def _packed(values: Array, shape: Shape, lengths: Array | None) -> Column:
    return Column(values, shape, None if lengths is None else starts_of(lengths), lengths)
