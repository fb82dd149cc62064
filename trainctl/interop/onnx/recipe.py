"""A pipeline as the metadata that tells an ONNX file's user how to prepare its inputs. The manual has its keys."""

from typing import Any

import msgspec

from trainctl.data.encoders.array import ArrayEncoder
from trainctl.data.encoders.category import CategoryEncoder, IdEncoder
from trainctl.data.encoders.image import ImageEncoder
from trainctl.data.encoders.number import DateEncoder
from trainctl.data.encoders.scale import Scale
from trainctl.data.encoders.subwords import SubwordEncoder
from trainctl.data.encoders.text import TextEncoder
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Feature, Pipeline, TokenEncoder


def recipe(pipeline: Pipeline) -> str:
    arrays = {name: found for name, found in pipeline.encoders.items() if isinstance(found, ArrayEncoder)}
    layout: dict[str, Any] = {
        "keep_missing": any(getattr(feature, "keep_missing", False) for feature in pipeline.features),
        "history": pipeline.forecast and pipeline.forecast.history,
        "max_length": pipeline.max_length,
        "word_features": pipeline.word_features,
        "text_pair": {name: e.columns for name, e in pipeline.encoders.items() if len(e.columns) > 1},
        "tokenizers": {name: e.tokenizer for name, e in pipeline.encoders.items() if isinstance(e, SubwordEncoder)},
    }
    images = (found for found in arrays.values() if isinstance(found, ImageEncoder))
    if x := arrays.get(DEFAULT_INPUT) or next(images, None):
        layout |= {"framing": x.framing, "scale": x.factor}
        layout |= {"pixel_range": x.style.range} if isinstance(x, ImageEncoder) else {}
    background = {"background": x.style.background} if isinstance(x, ImageEncoder) else {}
    return msgspec.json.encode(
        {
            "layout": {key: value for key, value in layout.items() if value} | background,
            "features": list(map(_feature, pipeline.features)),
            "vocabularies": {name: _vocabulary(found) for name, found in pipeline.tokens.items()},
            "array_scales": {
                name: [_scale(str(at), s) for at, s in enumerate(e.scales)] for name, e in arrays.items() if e.scales
            },
            **target_recipe(pipeline),
        }
    ).decode()


def target_recipe(pipeline: Pipeline) -> dict[str, Any]:
    columns = [encoder.column for encoder in pipeline.target_encoders] * len(pipeline.target_scales)
    return {"target_scales": list(map(_scale, columns, pipeline.target_scales)) or None, "classes": pipeline.classes}


def _scale(column: str, scale: Scale) -> dict[str, Any]:
    return {"column": column, "mean": scale.mean, "std": scale.std}


def _feature(feature: Feature) -> dict[str, Any]:
    if isinstance(feature, CategoryEncoder):
        return {"column": feature.column, "categories": feature.categories}
    fields = _scale(feature.column, feature.scale or Scale())
    if isinstance(feature, DateEncoder):
        fields |= {"cycles": feature.cycles, "offset": feature.style.clock or 0}
    return fields


def _vocabulary(encoder: TokenEncoder) -> dict[str, Any]:
    if isinstance(encoder, TextEncoder):
        return {"kind": encoder.tokens, "lowercase": encoder.lowercase, "tokens": encoder.vocabulary}
    return {
        "kind": "id" if isinstance(encoder, IdEncoder) else "piece",
        "lowercase": False,
        "tokens": encoder.vocabulary,
    }
