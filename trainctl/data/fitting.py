"""Fits a pipeline's encoders on the training split."""

import logging
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from trainctl.core.arrays import thinned
from trainctl.core.errors import ConfigError, DataError
from trainctl.core.wording import listed, quoted
from trainctl.data.batch import Batch
from trainctl.data.encoders.base import Encoder, Fitting
from trainctl.data.encoders.classes import ClassEncoder
from trainctl.data.encoders.indices import IndexEncoder
from trainctl.data.encoders.number import DateEncoder, NumberEncoder
from trainctl.data.encoders.scale import Scale
from trainctl.data.inherit import REFIT
from trainctl.data.pipeline import Pipeline, slot
from trainctl.data.spelling import by_value, loose

_SAMPLED_TIMES = 2**18
_FARTHEST_ZERO = 100  # ranges
log = logging.getLogger("trainctl")


def with_spellings(pipeline: Pipeline, whole: Batch, head: Sequence[str]) -> Pipeline:
    """Settles which labels are one class, before any are held out. `head` has a published head's classes."""
    targets = {
        name: [_spelled(found, whole, head) if isinstance(found, ClassEncoder) else found for found in own]
        for name, own in pipeline.targets.items()
    }
    return replace(pipeline, targets=targets)


def _spelled(encoder: ClassEncoder, whole: Batch, head: Sequence[str]) -> ClassEncoder:
    values = whole.columns[slot("target", encoder)]
    encoder = encoder.with_spellings(values, whole.origin, encoder.classes or head)
    if head and not encoder.classes:
        names = encoder.classes_in(values)
        by_name = {by_value(loose(name)): name for name in head} | {str(place): name for place, name in enumerate(head)}
        if unknown := [name for name in names if name not in head and by_value(loose(name)) not in by_name]:
            raise ConfigError(
                f"The pretrained head's outputs are {listed(head)}, but the data has the labels {listed(unknown)}. "
                f"Pair them, as in label_map: {{{quoted(unknown[0])}: {quoted(head[0])}}}, or remove `head`.",
                ("data",),
            )
        pairs = {name: by_name[by_value(loose(name))] for name in names if name not in head}
        label_map = pairs | {old: pairs.get(new, new) for old, new in encoder.label_map.items()}
        encoder = replace(encoder, classes=list(head), label_map=label_map)
    return encoder


def fit(pipeline: Pipeline, batch: Batch, whole: Batch, fitting: Fitting, kept: Sequence[Encoder]) -> Pipeline:
    """`whole` is the file before its `limit`. Encoders that are `kept`, and known classes, stay as they are."""
    path, kept_ids = batch.origin.path, set(map(id, kept))
    weight = pipeline.weight and pipeline.weight.fit(batch.columns[slot("weight", pipeline.weight)], fitting)
    if weight:  # a row that is weighted down for its wild values must not set their scale
        fitting = fitting._replace(weights=fitting.chosen(batch.columns[slot("weight", weight)]) / weight.mean)

    def fitted(use: str, encoder: Any) -> Any:
        values = (whole if isinstance(encoder, IndexEncoder) else batch).columns[slot(use, encoder)]
        if isinstance(encoder, ClassEncoder) and encoder.classes:
            if new := [name for name in encoder.classes_in(values, fitting.rows) if name not in encoder.classes]:
                found = (
                    f"its output layer is for the classes {listed(encoder.classes)}, but this data has {listed(new)}"
                )
                raise ConfigError(
                    f"{found}. Leave that layer out with `match`, or use `label_map`. {REFIT}", ("init_from",)
                )
            return encoder
        return encoder if id(encoder) in kept_ids else encoder.fit(values, fitting)

    features = {found.column: fitted("input", found) for found in pipeline.features}
    targets = [fitted("target", found) for found in pipeline.target_encoders]
    if pipeline.forecast and (empty := [name for name in pipeline.forecast.known if not features.get(name)]):
        raise DataError(f"{path}: the training rows have no value of {listed(empty)}, which `known` lists.")
    for column in (column for column, found in features.items() if found is None):
        log.warning("%s: column %s has no value to train on, and is left out.", path, quoted(column))
    pairs = zip(pipeline.target_encoders, targets, strict=True)
    if empty := [old.column for old, new in pairs if not new or not features.get(old.column, new)]:
        raise DataError(f"{path}: the training rows have no value of {listed(empty)} to learn from.")
    if not any(features.values()) and not pipeline.encoders:
        raise DataError(f"{path} has no column to learn from.")
    for column in pipeline.summary.targets if pipeline.summary else ():
        if id(features[column]) not in kept_ids:
            features[column] = replace(features[column], scale=_near_zero(features[column].scale))
    if pipeline.forecast:  # its targets are scaled as their own past is
        targets = [
            replace(e, scale=features[e.column].scale) if isinstance(e, NumberEncoder) and e.scale else e
            for e in targets
        ]
    fitting = (
        fitting._replace(rows=thinned(fitting.rows, _SAMPLED_TIMES), weights=None) if pipeline.summary else fitting
    )
    return replace(
        pipeline,
        features=list(filter(None, features.values())),
        encoders={name: fitted("input", found) for name, found in pipeline.encoders.items()},
        targets={name: [targets.pop(0) for _ in own] for name, own in pipeline.targets.items()},
        weight=weight,
        order_by=[fitted("order", found) if isinstance(found, DateEncoder) else found for found in pipeline.order_by],
    )


def _near_zero(scale: Scale) -> Scale:
    """Not centred, since a small series would lose its digits; but a value is never far larger than the range."""
    low, high = scale.extremes or (0, 0)
    return replace(scale, mean=min(max(0, low - _FARTHEST_ZERO * (high - low)), high + _FARTHEST_ZERO * (high - low)))
