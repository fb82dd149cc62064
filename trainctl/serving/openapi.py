"""The OpenAPI description of one model's endpoints."""

from typing import Any

import msgspec

from trainctl.data.encoders.array import ArrayEncoder
from trainctl.data.encoders.base import Encoder
from trainctl.data.encoders.category import CategoryEncoder, IdEncoder, SeriesEncoder
from trainctl.data.encoders.image import ImageColumnEncoder
from trainctl.data.encoders.number import DateEncoder, NumberEncoder
from trainctl.data.pipeline import Pipeline
from trainctl.data.settings import ARRAY_FORMATS
from trainctl.inference.forecasts import names_in_a_row
from trainctl.inference.targets import Targets
from trainctl.nn.outputs import score_name
from trainctl.serving.chat import ChatRequest
from trainctl.serving.rows import most_rows
from trainctl.store.model_file import StoredModel

Schema = dict[str, Any]
_MOST_EXAMPLES = 20
_REFERENCE = "#/components/schemas/{name}"
_NUMBER, _TEXT = {"type": ["number", "null"]}, {"type": "string"}
_IMAGE = {"type": "string", "contentEncoding": "base64", "description": "The content of an image's file."}


def description(stored: StoredModel, name: str, is_chat: bool) -> Schema:
    schemas = {"Row": _row(stored.preprocessing), "Prediction": _prediction(stored)}
    rows, answers = (_list_of({"$ref": _REFERENCE.format(name=key)}) for key in schemas)
    rows["maxItems"] = most_rows(stored)
    paths = {
        "/predict": {"post": _operation("Predict for each row.", answers, rows)},
        "/health": {"get": _operation("Whether the server is ready.", {"type": "object"})},
    }
    if stored.preprocessing.forecast:
        summary = "A dated row for each series and each step after its last value."
        paths["/forecast"] = {"post": _operation(summary, _list_of({"type": "object"}), rows)}
    if is_chat:
        (asked,), parts = msgspec.json.schema_components([ChatRequest], ref_template=_REFERENCE)
        schemas |= parts
        paths["/v1/chat/completions"] = {"post": _operation("Answer, as OpenAI's does.", {"type": "object"}, asked)}
        paths["/v1/models"] = {"get": _operation("The model's name.", {"type": "object"})}
    info = {"title": name, "version": "1"}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas}}


def _operation(summary: str, answer: Schema, asked: Schema | None = None) -> Schema:
    def content(schema: Schema) -> Schema:
        return {"content": {"application/json": {"schema": schema}}}

    error = _object({"error": _object({"message": _TEXT})})
    responses = {"200": {"description": "The answer.", **content(answer)}}
    responses["4XX"] = {"description": "What is wrong with the request.", **content(error)}
    body = {"requestBody": {"required": True, **content(asked)}} if asked else {}
    return {"summary": summary, "responses": responses, **body}


def _object(properties: dict[str, Any]) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list_of(items: Any) -> Schema:
    return {"type": "array", "items": items}


def _row(pipeline: Pipeline) -> Schema:
    if pipeline.format == "chat":
        return _object({"messages": _list_of(_object({"role": _TEXT, "content": _TEXT}))})
    read = pipeline.slots(labels=False).values() if pipeline.forecast else pipeline.input_encoders
    cells = {found.column: _cell(found) for found in read}
    if pipeline.format == "table":
        return _object(cells)
    if pipeline.format not in ARRAY_FORMATS:
        return {"anyOf": [_TEXT, _list_of(_TEXT)], "description": "A text, or its tokens."}
    if len(cells) > 1:
        return _object(cells)
    (array,), (shape,) = cells.values(), pipeline.inputs.values()
    return {"anyOf": [_IMAGE, array]} if shape.kind == "image" else array


def _cell(encoder: Encoder) -> Schema:
    match encoder:
        case NumberEncoder():
            return _NUMBER | ({"description": f"In {encoder.style.unit}."} if encoder.style.unit else {})
        case DateEncoder():
            return {"type": ["string", "null"], "description": "A date, such as 2024-01-31 or 2024-01-31 14:30."}
        case CategoryEncoder():
            examples = [name for name in encoder.categories if name][:_MOST_EXAMPLES]
            return {"type": ["string", "number", "boolean", "null"], "description": "A category.", "examples": examples}
        case IdEncoder() | SeriesEncoder():
            return {"type": ["string", "integer", "null"], "description": "An id."}
        case ImageColumnEncoder():
            return _IMAGE | {"type": ["string", "null"]}
        case ArrayEncoder(shape=shape):
            schema: Schema = {"type": "integer" if shape.holds_ids else "number"}
            for axis, size in reversed(list(enumerate(shape.dims))):
                schema = _list_of(schema) | (
                    {} if shape.has_steps and not axis else {"minItems": size, "maxItems": size}
                )
            return schema
    return {"type": ["string", "null"], "description": "A text."}


def _prediction(stored: StoredModel) -> Schema:
    keys = dict[str, Any]()
    for output, task in stored.each_output().items():
        targets = Targets(task)
        names = names_in_a_row(task) if task.preprocessing.summary else targets.form.names
        by_name = _object(dict.fromkeys(names, _NUMBER))
        value: Schema = _NUMBER if len(names) == 1 else by_name
        if targets.has_probabilities:
            value = _list_of(_TEXT) if targets.is_multi_label else {"type": ["string", "integer"]}
        own = dict.fromkeys(["prediction", *["lower", "upper"] * bool(targets.scoring.widening)], value)
        if targets.per_step:
            own = {
                key: _list_of(one)
                for key, one in (own | {"probability": _NUMBER} if targets.has_classes else own).items()
            }
        elif targets.has_probabilities:
            own["probabilities"] = by_name
        keys |= {score_name(output, key): schema for key, schema in own.items()}
    return _object(keys)
