"""Fits a Preprocessing on the training split."""

from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError, DataError
from trainctl.core.examples import Column
from trainctl.core.wording import listed
from trainctl.data import limits
from trainctl.data.layout import DEFAULT_INPUT, Layout
from trainctl.data.preprocess.arrays import fit_scales, sampled
from trainctl.data.preprocess.features import fit_features, fit_numbers
from trainctl.data.preprocess.inherit import REFIT
from trainctl.data.preprocess.labels import check_classes, fit_classes, real_labels
from trainctl.data.preprocess.lengths import cut_shape
from trainctl.data.preprocess.preprocessing import Preprocessing, table_shape
from trainctl.data.preprocess.vocabulary import Vocabulary, VocabularyKind
from trainctl.data.raw import Coded, Raw, Values
from trainctl.data.settings import DataSettings

NOTHING_KEPT = Preprocessing(layout=Layout(format="table", targets="none"), inputs={})


def fit(
    raw: Raw, training: Array, layout: Layout, settings: DataSettings, every_label: Values | None, kept: Preprocessing
) -> Preprocessing:
    """`every_label` is the training file's labels before `limit`, which bare class indices take their range from.

    What `kept` has is taken as it is.
    """
    dates = [role.column for role in layout.roles if role.kind == "date"]
    features = kept.features or fit_features(raw, training, dates)
    if absent := [feature.column for feature in features if feature.column not in raw.cells]:
        raise ConfigError(
            f"that model reads past values of {listed(absent)}, but this config does not forecast them. {REFIT}",
            ("init_from",),
        )
    dropped = set(raw.cells) - {feature.column for feature in features}
    if empty := [role.column for role in layout.roles if role.is_label and role.column in dropped]:
        raise DataError(f"{raw.origin.path}: the model would have no past values of {listed(empty)} to forecast from.")
    layout = replace(layout, roles=[role for role in layout.roles if role.column not in dropped])
    inputs = {DEFAULT_INPUT: table_shape(features, layout)} if features else {}
    vocabularies, scales, ranges = {}, dict(kept.array_scales), {}
    for name, values in raw.inputs.items():
        if isinstance(values, Coded):
            old = kept.vocabularies.get(name)
            if name in layout.tokenizers:
                old = Vocabulary("piece", False, layout.tokenizers[name].pieces())
            suits = old is not None and (old.kind == "id") == (values.lengths is None)
            vocabularies[name] = old if old and suits else _fit_vocabulary(values, training, layout, settings)
            inputs[name] = vocabularies[name].shape_of(values)
            continue
        inputs[name] = values.shape
        if layout.format == "npz" and not values.shape.holds_ids:
            ranges[name] = fit_numbers(name, sampled(values, training)[1].ravel())
            if settings.standardize and name not in kept.inputs:
                scales[name] = fit_scales(values, training)
    if not inputs:
        raise DataError(f"{raw.origin.path} has no column to learn from.")
    fitted = Preprocessing(
        layout=layout,
        inputs={name: cut_shape(shape, layout.max_length) for name, shape in inputs.items()},
        vocabularies=vocabularies,
        features=features,
        array_scales=scales,
        array_ranges=ranges,
    )

    if layout.format == "text":
        return replace(fitted, output_size=inputs[DEFAULT_INPUT].vocabulary)
    if isinstance(raw.labels, Coded):
        classes = fit_classes(raw.labels, training, layout)
        if not kept.classes:
            check_classes(classes, len(training), layout, raw.origin.path)
        elif new := [name for name in classes if name not in kept.classes]:
            found = f"its output layer is for the classes {listed(kept.classes)}, but this data has {listed(new)}"
            raise ConfigError(
                f"{found}. Leave that layer out with `match`, or use `label_map`. {REFIT}", ("init_from",)
            )
        classes = kept.classes or classes
        one_output = layout.sigmoid and not layout.label_separator
        return replace(fitted, classes=classes, output_size=1 if one_output else len(classes))
    if raw.labels is None or not isinstance(every_label, Column):
        return fitted
    if layout.targets == "classes":
        count = 1 if layout.sigmoid else _count_indices(every_label, raw.origin.path)
        return replace(fitted, output_size=max(count, kept.output_size or 0))
    fitted = replace(fitted, output_size=raw.labels.shape.features * layout.horizon)
    if kept.output_size == fitted.output_size:
        return replace(fitted, target_scales=kept.target_scales)
    if layout.sigmoid or not (settings.standardize or (fitted.target_names and settings.standardize_target)):
        return fitted
    if layout.history:  # as their own past is
        targets = [
            feature for role in layout.roles for feature in features if role.is_label and feature.column == role.column
        ]
        return replace(fitted, target_scales=targets * layout.horizon)
    if fitted.target_names is None:
        return replace(fitted, target_scales=fit_scales(raw.labels, training))
    columns = zip(fitted.target_names, raw.labels.values.T, strict=True)
    return replace(fitted, target_scales=[fit_numbers(name, values[training]) for name, values in columns])


def _fit_vocabulary(values: Coded, training: Array, layout: Layout, settings: DataSettings) -> Vocabulary:
    kind: VocabularyKind = "id" if values.lengths is None else layout.tokens
    min_count = settings.min_count or (2 if kind in ("word", "whitespace") else 1)
    lowercase = settings.lowercase and kind != "id"
    return Vocabulary.fit(values, training, kind, lowercase, min_count, settings.max_vocabulary)


def _count_indices(labels: Column, path: str) -> int:
    count = max(int(real_labels(labels).max()) + 1, 1)
    if count > limits.CLASS_INDICES:
        raise DataError(f"{path} has the label {count - 1:,}. Labels are class indices from 0; see `label_map`.")
    return count
