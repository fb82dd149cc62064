"""The only code that knows the format's versions. It turns what older releases stored into today's objects.

Formats 1 and 2 stored a `layout` and lists of fitted parts in place of a pipeline. Their fingerprints are digests of
the transformed examples, so a run that began in one of them goes on reading its own files by the rules of that time.
"""

import functools
import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.checksums import Progress
from trainctl.core.errors import OUTPUT, DataError
from trainctl.core.examples import Column
from trainctl.data.batch import Batch
from trainctl.data.catalog.sources import resolve
from trainctl.data.dataset import Dataset
from trainctl.data.encoders.number import NumberEncoder
from trainctl.data.loading import load_dataset
from trainctl.data.needs import DEFAULT_INPUT, DataNeeds
from trainctl.data.pipeline import Pipeline
from trainctl.data.settings import ARRAY_FORMATS, SPLITS, DataSettings
from trainctl.data.sources.base import ARRAY, LABELS, TEXT, Source
from trainctl.data.spelling import Missing, tidy
from trainctl.store.pipeline_checks import check_pipeline

FORMAT_VERSION = 3
_LACKING = {
    1: ["linked folders", "comments above"],
    2: ["merged cells", "summed totals", "prefixed labels", "doubts", "copies"],
}
_LONG_NUMBER = r"^ ?[-+]?(?P<whole>\d*)(?P<mark>[.,]?)(?P<decimals>\d*)(?:[eE]\+?(?P<exponent>-?\d\d?))?$"

Fields = dict[str, Any]


def check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise DataError(
            f"{path} has format version {version}, but this trainctl reads up to version {FORMAT_VERSION}. "
            "Upgrade trainctl."
        )


def read_pipeline(text: str | bytes) -> Pipeline:
    try:
        stored = msgspec.json.decode(text, type=Fields)
        pipeline = msgspec.convert(_as_pipeline(stored) if "layout" in stored else stored, Pipeline)
        check_pipeline(pipeline)
    except (msgspec.DecodeError, ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise DataError(f"The model's stored preprocessing is damaged: {error}.") from None
    return pipeline


def load_as_stored(
    settings: DataSettings,
    needs: DataNeeds,
    pipeline: Pipeline,
    splits: Collection[str] = SPLITS,
    progress: Progress | None = None,
) -> Dataset:
    """A run's own data, with digests of the kind that the run stored."""
    if pipeline.begun_in is None:
        return load_dataset(settings, needs, pipeline, splits, progress)
    adapt = functools.partial(_round_as_then, pipeline) if pipeline.format == "table" else None
    dataset = load_dataset(settings, needs, pipeline, splits, progress, adapt=adapt)
    files, digests = resolve(settings), {}
    for name, split in dataset.splits.items():
        checksum = files.checksum(name if files.has_files(name) else "train")
        digests[f"{name} inputs"] = _digest_of_columns(split.inputs, split.indices, checksum)
        if split.labels is not None:
            digests[f"{name} labels"] = _digest_of_columns({"": split.labels}, split.indices, "")
    return replace(dataset, digests=digests)


def _as_pipeline(old: Fields) -> Fields:
    """A struct ignores the fields that it lacks: the layout serves as the reading options, and a role as a style."""
    layout, version = old["layout"], old["layout"].get("version", 1)
    roles = layout.get("roles", [])
    lacking = [rule for since, rules in _LACKING.items() if version <= since for rule in rules]
    by_column = {role["column"]: role for role in roles}
    features = [_feature(by_column[fitted["column"]], fitted, layout) for fitted in old.get("features", [])]
    targets = _targets(old, [role for role in roles if role["kind"] in ("class", "target")], version)
    history = {"history": layout.get("history"), "horizon": layout.get("horizon", 1)}
    return {
        "reading": layout | {"without": lacking},
        "features": features,
        "encoders": {
            name: _input(name, old, version) for name in old["inputs"] if name != DEFAULT_INPUT or not features
        },
        "targets": {OUTPUT: targets} if targets else {},
        "target_kind": layout["targets"],
        "order_by": [_feature(role, {}, layout) for role in layout.get("order_by", [])],
        "forecast": history if history["history"] else None,
        "begun_in": version,
        **{key: layout[key] for key in ("sequence_length", "max_length") if key in layout},
        **{key: old[key] for key in ("inputs", "published", "layer_settings") if key in old},
    }


def _feature(role: Fields, fitted: Fields, layout: Fields) -> Fields:
    if fitted.get("categories") is not None:
        return {"kind": "category", **fitted}
    fields = {"column": role["column"], "scale": fitted, "keep_missing": layout.get("keep_missing", False)}
    if role["kind"] == "date":
        return {"kind": "date", "style": role | {"first_year": 1969}, "cycles": fitted.get("cycles", []), **fields}
    return {"kind": "number", "style": {key: value for key, value in role.items() if key != "clock"}, **fields}


def _input(name: str, old: Fields, version: int) -> Fields:
    layout = old["layout"]
    if layout["format"] in ARRAY_FORMATS:
        return _array(name, old, version)
    text = layout.get("word_features", {}).get(name, name)
    reading = (
        role["column"]
        for role in layout.get("roles", [])
        if role["kind"] in ("text", "id") and role.get("input", DEFAULT_INPUT) == text
    )
    column, vocabulary = next(reading, TEXT), old["vocabularies"][name]
    if tokenizer := layout.get("tokenizers", {}).get(name):
        form = {"conll": "words", "text": "running"}.get(layout["format"], "texts")
        return {"kind": "subwords", "column": column, "tokenizer": tokenizer, "form": form}
    if vocabulary["kind"] == "id":
        return {"kind": "id", "column": column, "vocabulary": vocabulary["tokens"]}
    words = {"tokens": vocabulary["kind"], "lowercase": vocabulary["lowercase"], "vocabulary": vocabulary["tokens"]}
    return {"kind": "text", "column": column, "feature": name[len(text) + 1 :], **words}


def _array(name: str, old: Fields, version: int) -> Fields:
    layout, shape, is_x = old["layout"], old["layout"]["arrays"][name], name == DEFAULT_INPUT
    of_x = {key: layout[key] for key in ("file_shape", "pixel_bytes", "framing") if key in layout and is_x}
    return {
        "kind": "array" if layout["format"] == "npz" else "image",
        "column": ARRAY if is_x else name,
        "shape": shape,
        "takes_lengths": shape["kind"] in ("tokens", "sequence") and shape["dims"][0] == _steps(layout),
        "factor": layout.get("scale", 1.0) if is_x else 1.0,
        "scales": old.get("array_scales", {}).get(name),
        "range": old.get("array_ranges", {}).get(name),
        "style": {"range": layout.get("pixel_range"), "high_bytes": version == 1},
        **of_x,
    }


def _steps(layout: Fields) -> int:
    return next((shape["dims"][0] for shape in layout["arrays"].values() if shape["kind"] in ("tokens", "sequence")), 1)


def _targets(old: Fields, roles: list[Fields], version: int) -> list[Fields]:
    layout, scales = old["layout"], old.get("target_scales")
    if layout["targets"] == "none" or layout["format"] == "text":
        return []
    common: Fields = {"column": LABELS} | {
        key: layout[key] for key in ("sigmoid", "per_step", "label_map") if key in layout
    }
    if layout["targets"] == "classes" and layout.get("index_labels"):
        return [{"kind": "indices", "width": old["output_size"], "classes": old.get("classes"), **common}]
    if layout["targets"] == "classes":
        is_missing = Missing(layout.get("missing_values", [])).among_words  # in format 1, whatever label_map says
        renames = {
            key: new for key, new in common.pop("label_map", {}).items() if version > 1 or not is_missing(tidy(key))
        }
        common["column"] = roles[0]["column"] if roles else LABELS
        common |= {"separator": layout.get("label_separator"), "label_map": renames}
        return [{"kind": "classes", "classes": old["classes"], **common}]
    if layout["format"] in ARRAY_FORMATS:
        steps = [_steps(layout)] if layout.get("per_step") else []
        shape = {"kind": "sequence" if steps else "vector", "dims": [*steps, old["output_size"]]}
        return [{"kind": "target array", "shape": shape, "takes_lengths": bool(steps), "scales": scales, **common}]
    is_share = layout.get("sigmoid", False)
    return [
        _feature(role | {"holds": "flags"} if is_share else role, {}, {})
        | {"scale": scales and scales[place], "is_share": is_share}
        for place, role in enumerate(roles or [{"column": LABELS, "kind": "target"}])
    ]


def _digest_of_columns(columns: dict[str, Column], indices: Array, checksum: str) -> str:
    """A named data set's published `checksum` stood in for its values."""

    def digest(array: Array) -> bytes:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return hashlib.sha256(content.data).digest() + f"{array.dtype.str}{array.shape}".encode()

    total = hashlib.sha256(digest(indices))
    for name, column in sorted(columns.items()):
        total.update(f"{name!a} {column.scale}".encode())
        total.update(checksum.encode() or digest(column.values))
        total.update(b"" if column.lengths is None else digest(column.lengths))
    return total.hexdigest()[:32]


def _round_as_then(pipeline: Pipeline, source: Source) -> None:
    """A float32 cell was read as its shortest decimal, and format 1 rounded numbers of over 15 digits."""
    import pyarrow as pa

    from trainctl.data.cells import as_written, is_text

    marks = {
        found.column: found.style.decimal for found in pipeline.slots().values() if isinstance(found, NumberEncoder)
    }
    as_today = source.batches

    def rounded(column: str, cells: Any) -> Any:
        if column in marks and getattr(cells, "type", None) == pa.float32():
            return cells.cast(pa.string()).cast(pa.float64())
        if column in marks and pipeline.begun_in == 1 and is_text(cells):
            return _in_eight_digit_steps(cells, marks[column] or ".")
        return cells

    def batches(columns: Sequence[str]) -> Iterator[Batch]:
        for found, origin in as_today(columns):
            yield Batch({column: rounded(column, as_written(cells)) for column, cells in found.items()}, origin)

    source.batches = batches  # type: ignore[method-assign]


def _in_eight_digit_steps(cells: Any, mark: str) -> list[Any]:
    """The cells, with a float in place of each plain number of over 15 characters."""

    def number(parts: re.Match[str]) -> float:
        digits, total = (parts["whole"] + "0" * len(parts["mark"]) + parts["decimals"]).rjust(32, "0"), 0.0
        for start in range(0, 32, 8):  # with a 0 in the mark's place
            total = total * 1e8 + int(digits[start : start + 8])
        scale, power = 10.0 ** len(parts["decimals"]), int(parts["exponent"] or 0)
        total = (total - np.rint(total / (10 * scale)) * scale * (9 * len(parts["mark"]))) / scale
        return float(
            np.copysign(total / 10.0**-power if power < 0 else total * 10.0**power, -1 if "-" in parts[0][:2] else 1)
        )

    found = [(cell, re.match(_LONG_NUMBER, cell)) for cell in cells.tolist()]
    takes_exponents = sum(bool(parts and parts["exponent"]) for _, parts in found) > 16  # a few were read exactly

    def was_rounded(parts: re.Match[str]) -> bool:
        length = len(parts["whole"] + parts["mark"] + parts["decimals"])
        return parts["mark"] in ("", mark) and length <= 32 and (takes_exponents if parts["exponent"] else length > 15)

    return [number(parts) if parts and was_rounded(parts) else cell for cell, parts in found]
