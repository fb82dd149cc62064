"""Fits a Preprocessing on the training split."""

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import DataError
from trainctl.core.examples import Array, Column
from trainctl.core.shapes import Shape
from trainctl.data import limits
from trainctl.data.features import fit_features, fit_numbers
from trainctl.data.labels import fit_classes
from trainctl.data.layout import DEFAULT_INPUT, Layout
from trainctl.data.lengths import cut_shape
from trainctl.data.preprocessing import Preprocessing
from trainctl.data.raw import Coded, Raw, Values
from trainctl.data.settings import DataSettings
from trainctl.data.tokens import Vocabulary, VocabularyKind


def fit(raw: Raw, training: Array, layout: Layout, settings: DataSettings, every_label: Values | None) -> Preprocessing:
    """`every_label` is the training file's labels before `limit`, which bare class indices take their range from."""
    features = fit_features(raw, training)
    dropped = set(raw.cells) - {feature.column for feature in features}
    layout = replace(layout, roles=[role for role in layout.roles if role.column not in dropped])
    inputs = {DEFAULT_INPUT: Shape("vector", (sum(feature.width for feature in features),))} if features else {}
    vocabularies = {}
    for name, values in raw.inputs.items():
        if isinstance(values, Coded):
            vocabularies[name] = _fit_vocabulary(values, training, layout, settings)
            inputs[name] = coded_shape(values, vocabularies[name])
        else:
            inputs[name] = values.shape
    if not inputs:
        raise DataError(f"{raw.origin.path} has no column to learn from.")
    inputs = {name: cut_shape(shape, layout.max_length) for name, shape in inputs.items()}
    fitted = Preprocessing(layout=layout, inputs=inputs, vocabularies=vocabularies, features=features)

    if layout.format == "text":
        return replace(fitted, output_size=inputs[DEFAULT_INPUT].vocabulary)
    if isinstance(raw.labels, Coded):
        classes = fit_classes(raw.labels, training, layout, raw.origin.path)
        return replace(fitted, classes=classes, output_size=1 if layout.sigmoid else len(classes))
    if raw.labels is None or not isinstance(every_label, Column):
        return fitted
    if layout.targets == "classes":
        return replace(fitted, output_size=1 if layout.sigmoid else _count_indices(every_label, raw.origin.path))
    scales = None
    if fitted.target_names and settings.standardize_target and not layout.sigmoid:
        scales = [fit_numbers(name, raw.labels.values[training, k]) for k, name in enumerate(fitted.target_names)]
    return replace(fitted, output_size=raw.labels.shape.features, target_scales=scales)


def coded_shape(values: Coded, vocabulary: Vocabulary) -> Shape:
    if values.lengths is None:
        return Shape("id", (), vocabulary=len(vocabulary.tokens))
    return Shape("tokens", (int(values.lengths.max()),), ragged=True, vocabulary=len(vocabulary.tokens))


def _fit_vocabulary(values: Coded, training: Array, layout: Layout, settings: DataSettings) -> Vocabulary:
    kind: VocabularyKind = "id" if values.lengths is None else layout.tokens
    min_count = settings.min_count or (2 if kind in ("word", "whitespace") else 1)
    lowercase = settings.lowercase and kind != "id"
    return Vocabulary.fit(values, training, kind, lowercase, min_count, settings.max_vocabulary)


def _count_indices(labels: Column, path: str) -> int:
    values = labels.values
    if labels.lengths is not None:  # padded, so each example has as many rows
        steps = len(values) // len(labels)
        values = values.reshape(-1, steps)[np.arange(steps) < labels.lengths[:, None]]
    count = max(int(values.max()) + 1, 1)
    if count > limits.CLASS_INDICES:
        raise DataError(f"{path} has the label {count - 1:,}. Labels are class indices from 0; see `label_map`.")
    return count
