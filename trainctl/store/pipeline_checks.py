"""Whether the parts of a stored pipeline agree, as a damaged file's may not. Each encoder checks its own fields."""

from trainctl.core.errors import OUTPUT
from trainctl.data.encoders.array import ArrayEncoder, TargetArrayEncoder, is_sound
from trainctl.data.encoders.base import require_sound
from trainctl.data.encoders.category import IdEncoder
from trainctl.data.encoders.chat import ChatEncoder
from trainctl.data.encoders.classes import ClassEncoder
from trainctl.data.encoders.image import ImageColumnEncoder
from trainctl.data.encoders.indices import IndexEncoder
from trainctl.data.encoders.number import NumberEncoder
from trainctl.data.encoders.subwords import SegmentEncoder, SubwordEncoder
from trainctl.data.encoders.text import TextEncoder
from trainctl.data.forecast import LAST_SEASON, SMOOTHED, SPREAD
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Input, Pipeline
from trainctl.data.settings import ARRAY_FORMATS
from trainctl.data.sources.base import LABELS, TEXT


def check_pipeline(pipeline: Pipeline) -> None:
    """Raises a ValueError. Each check may rely on the ones before it."""
    shapes, names = pipeline.inputs, [*[DEFAULT_INPUT] * bool(pipeline.features), *pipeline.encoders]
    names += [SMOOTHED, SPREAD, LAST_SEASON] * bool(pipeline.summary)
    require_sound(bool(shapes) and list(shapes) == names, "inputs")
    require_sound(all(map(is_sound, shapes.values())), "shapes")
    require_sound(pipeline.is_running_text == bool(pipeline.sequence_length), "shapes")
    require_sound(
        (pipeline.format == "chat") == isinstance(pipeline.encoders.get(DEFAULT_INPUT), ChatEncoder), "inputs"
    )
    _check_columns(pipeline)
    for name, encoder in pipeline.encoders.items():
        _check_input(pipeline, name, encoder)
    for name, text in pipeline.word_features.items():
        words = pipeline.encoders.get(text)
        are_segments = isinstance(pipeline.encoders[name], SegmentEncoder)
        is_source = bool(getattr(words, "second", None)) if are_segments else isinstance(words, TextEncoder)
        require_sound(is_source and pipeline.encoders[text].column == pipeline.encoders[name].column, "inputs")
        require_sound(names.index(text) < names.index(name) or not are_segments, "inputs")
    require_sound(set(pipeline.reconstructs.values()) <= set(shapes) and all(pipeline.targets.values()), "targets")
    names = [*pipeline.targets, *pipeline.reconstructs]
    require_sound(pipeline.target_kind == "several" or names in ([], [OUTPUT]), "targets")
    for name in names or [OUTPUT]:
        _check_targets(pipeline.of_output(name))


def _check_columns(pipeline: Pipeline) -> None:
    features, forecast = pipeline.features, pipeline.forecast
    require_sound(all(feature.width for feature in features), "vocabularies")
    require_sound(pipeline.format == "table" or not (features or pipeline.order_by or forecast), "columns")
    require_sound(not forecast or bool(pipeline.order_by and features and not pipeline.encoders), "columns")
    if features:
        history = (forecast.history,) if forecast and forecast.history else ()
        require_sound(pipeline.inputs[DEFAULT_INPUT].dims == (*history, sum(pipeline.widths.values())), "columns")
    if forecast:
        numbers = {own.column for own in features if isinstance(own, NumberEncoder)}
        require_sound(bool(forecast.history) != bool(forecast.summary), "columns")
        require_sound({*forecast.known, *pipeline.forecast_columns} <= {own.column for own in features}, "columns")
        require_sound(not forecast.summary or numbers >= set(forecast.summary.targets), "columns")
    columns = [encoder.column for encoder in pipeline.input_encoders]
    require_sound(len(set(columns)) == len(columns), "columns")


def _check_input(pipeline: Pipeline, name: str, encoder: Input) -> None:
    shape, are_arrays, is_id = pipeline.inputs[name], pipeline.format in ARRAY_FORMATS, isinstance(encoder, IdEncoder)
    if isinstance(encoder, ArrayEncoder):
        is_alike = (shape.kind, shape.features) == (encoder.shape.kind, encoder.shape.features)
        is_column = isinstance(encoder, ImageColumnEncoder) and shape.kind == "image"
        require_sound((pipeline.format == "table" if is_column else are_arrays) and is_alike, "shapes")
        return
    size = encoder.tokenizer.size if isinstance(encoder, SubwordEncoder) else len(encoder.vocabulary)
    require_sound(size > 0 and (shape.kind, shape.vocabulary) == ("id" if is_id else "tokens", size), "vocabularies")
    require_sound(
        pipeline.format == "table" or (encoder.columns == (TEXT,) and not are_arrays and not is_id), "columns"
    )


def _check_targets(pipeline: Pipeline) -> None:
    encoders, are_arrays = pipeline.target_encoders, pipeline.format in ARRAY_FORMATS
    if pipeline.next_token or pipeline.target_kind == "none" or pipeline.reconstructs:
        require_sound(not encoders, "targets")
        return
    kinds = set(map(type, encoders))
    if pipeline.target_kind == "numbers":
        require_sound(kinds == {TargetArrayEncoder if are_arrays else NumberEncoder}, "targets")
    else:
        require_sound(kinds == {ClassEncoder} or (are_arrays and kinds == {IndexEncoder}), "targets")
    require_sound(all(encoder.width for encoder in encoders), "targets")
    columns = [encoder.column for encoder in encoders]
    require_sound(pipeline.format == "table" or len(columns) == 1, "targets")
    require_sound(pipeline.format in ("table", "npz") or columns == [LABELS], "targets")
    if len(encoders) > 1:
        require_sound(kinds == {NumberEncoder} and len(pipeline.target_scales) in (0, pipeline.output_size), "targets")
