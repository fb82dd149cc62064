"""The encoders that a run takes over with another run's tensors. They are not fitted again."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from trainctl.core.errors import ConfigError
from trainctl.core.wording import listed
from trainctl.data.encoders.array import ArrayEncoder, TargetArrayEncoder
from trainctl.data.encoders.base import Encoder
from trainctl.data.encoders.classes import ClassEncoder
from trainctl.data.encoders.image import ImageColumnEncoder, ImageEncoder
from trainctl.data.encoders.indices import IndexEncoder
from trainctl.data.encoders.number import NumberEncoder
from trainctl.data.encoders.subwords import SegmentEncoder, SubwordEncoder
from trainctl.data.encoders.text import TextEncoder
from trainctl.data.forecast import StoredForecast
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Input, Pipeline, Target
from trainctl.data.settings import DataSettings
from trainctl.data.spelling import column_keys

REFIT = "To fit the preprocessing to this data instead, write init_from: {path: PATH, preprocessing: refit}"


def narrowed(source: Pipeline, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> Pipeline:
    """The pipeline for some inputs and outputs alone. Both map new names to old ones."""
    return replace(
        source,
        features=source.features * (DEFAULT_INPUT in inputs.values()),
        encoders={new: source.encoders[old] for new, old in inputs.items() if old in source.encoders},
        inputs={new: source.inputs[old] for new, old in inputs.items()},
        targets={new: source.targets[old] for new, old in outputs.items() if old in source.targets},
    )


def inherited_settings(settings: DataSettings, old: Pipeline) -> DataSettings:
    """Images keep their size, unless a pretrained model crops them."""
    columns = (found for found in old.encoders.values() if isinstance(found, ImageColumnEncoder))
    images = next(columns, old.encoders.get(DEFAULT_INPUT))
    if not (settings.format == "images" or settings.image_columns) or settings.shape:
        return settings
    if not isinstance(images, ArrayEncoder) or images.shape.kind != "image":
        return settings
    is_cropped = images.framing and images.framing.resized != images.shape.dims[1:]
    return settings if is_cropped else replace(settings, shape=images.shape.dims)


def inherit(new: Pipeline, old: Pipeline, settings: DataSettings) -> tuple[Pipeline, list[Encoder], list[str]]:
    """The new pipeline with the old one's encoders; those encoders; and a note on them."""
    features = _same_columns(new.features, old.features) if old.features and new.format == "table" else []
    encoders = {
        name: taken_over
        for name, own in new.encoders.items()
        if name in old.encoders and (taken_over := _input(own, old.encoders[name], settings))
    }
    by_output = {name: _targets(own, old.targets.get(name, [])) for name, own in new.targets.items()}
    targets = [encoder for own in by_output.values() for encoder in own]
    parts = {
        "the columns, their order and scaling": features,
        "the vocabulary": any(not isinstance(found, ArrayEncoder) for found in encoders.values()),
        "the inputs' scaling": any(isinstance(found, ArrayEncoder) for found in encoders.values()),
        "the classes": any(isinstance(found, ClassEncoder) for found in targets),
        "the targets' scaling": any(isinstance(found, NumberEncoder | TargetArrayEncoder) for found in targets),
    }
    taken = "; ".join(name for name, part in parts.items() if part)
    merged = replace(
        new,
        features=features or new.features,
        forecast=_forecast(new.forecast, old.forecast) if features else new.forecast,
        encoders=new.encoders | encoders,
        targets={name: by_output[name] or own for name, own in new.targets.items()},
    )
    kept: list[Encoder] = [
        found for found in (*features, *encoders.values(), *targets) if not isinstance(found, IndexEncoder)
    ]
    return merged, kept, [f"Preprocessing from init_from: {taken}"] if taken else []


def _forecast(new: StoredForecast | None, old: StoredForecast | None) -> StoredForecast | None:
    """A summary keeps its features."""
    if not (new and old and new.summary and old.summary):
        return new
    if (new.summary.targets, set(new.known)) != (old.summary.targets, set(old.known)):
        raise ConfigError(f"that model has another `target`, or other `known` columns. {REFIT}", ("init_from",))
    return replace(new, summary=old.summary)


def _input(new: Input, old: Input, settings: DataSettings) -> Input | None:
    is_alike = type(new) is type(old) or (isinstance(new, ImageEncoder) and isinstance(old, ImageEncoder))
    if not is_alike or isinstance(old, SubwordEncoder | SegmentEncoder):  # they come with their layer
        return None
    if isinstance(old, TextEncoder) and settings.tokens not in (None, old.tokens):
        raise ConfigError(f"init_from's vocabulary has {old.tokens} tokens. {REFIT}", ("data", "tokens"))
    if not isinstance(old, ArrayEncoder) or not isinstance(new, ArrayEncoder):
        return replace(old, column=new.column)
    if new.shape.features != old.shape.features:
        return None
    new = replace(
        new, scales=old.scales, range=old.range, factor=old.factor if new.pixel_bytes == old.pixel_bytes else new.factor
    )
    if isinstance(old, ImageEncoder) and isinstance(new, ImageEncoder):
        style = old.style if old.style.high_bytes else replace(old.style, range=old.style.range or new.style.range)
        return replace(new, style=style)
    return new


def _targets(new: list[Target], old: list[Target]) -> list[Target]:
    """Empty unless the labels are of the same kind."""
    if not new or not old or type(own := new[0]) is not type(kept := old[0]):
        return []
    if isinstance(own, ClassEncoder) and isinstance(kept, ClassEncoder):
        is_same = (own.sigmoid, bool(own.separator)) == (kept.sigmoid, bool(kept.separator))
        label_map, keeps_digits = kept.label_map | own.label_map, kept.keeps_digits or own.keeps_digits
        return [replace(own, classes=kept.classes, label_map=label_map, keeps_digits=keeps_digits)] if is_same else []
    if isinstance(own, IndexEncoder):
        return [replace(own, width=kept.width)]
    if isinstance(own, TargetArrayEncoder) and isinstance(kept, TargetArrayEncoder):
        return [replace(own, scales=kept.scales)] if own.width == kept.width else []
    return _same_columns(new, old) if _by_column(new).keys() == _by_column(old).keys() else []


def _by_column(encoders: Sequence[Any]) -> dict[str, Any]:
    return {column_keys(encoder.column)[1]: encoder for encoder in encoders}


def _same_columns(new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """The old table's columns, in its order, in place of the new one's."""
    have, wanted = _by_column(new), _by_column(old)
    if absent := [encoder.column for key, encoder in wanted.items() if key not in have]:
        problem = f"that model reads the columns {listed(absent)}, which this config does not give it"
        raise ConfigError(f"{problem}. {REFIT}", ("init_from",))
    if extra := [encoder.column for key, encoder in have.items() if key not in wanted]:
        logging.getLogger("trainctl").warning(
            "init_from's model does not read the columns %s, so they are left out.", listed(extra)
        )
    return [
        replace(found, keep_missing=have[key].keep_missing)
        if hasattr(found, "keep_missing") and hasattr(have[key], "keep_missing")
        else found
        for key, found in wanted.items()
    ]
