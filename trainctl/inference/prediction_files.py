"""Predictions and vectors as CSV, Parquet or JSON Lines, one row for each example, or as arrays."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.inference.batches import Batch
from trainctl.inference.prediction import (
    Prediction,
    Predictions,
    Vectors,
    arrow_table,
    by_step,
    digits,
    number_form,
    unpadded,
)
from trainctl.inference.targets import Form
from trainctl.store.ownership import result_file

Results = Iterable[tuple[Batch, Predictions | Vectors]]
FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet", ".npz": "npz"}

_GROUP_BYTES = 16 << 20  # of a Parquet file's row groups
_NEEDS_QUOTES = re.compile(r'[",\r\n]')
# Where a spreadsheet may start a cell (some split at semicolons or tabs), followed by what starts a formula.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")
# Cells that compute nothing: digits with one sign before them, and signs with no operand, such as + or +/-.
_INERT = re.compile(r"[+-][\d., ]+([eE][+-]?\d+)?%?|[=+\-@＝＋－＠/| ]+")


def spreadsheet_safe(text: str) -> str:
    """With an apostrophe before anything that a spreadsheet would run as a formula."""
    return text if _INERT.fullmatch(text) else _FORMULA.sub(r"\1'", text)


def write_results(results: Results, form: str, path: Path, overwrite: bool) -> None:
    """In any of the FORMATS but npz."""
    with result_file(path, overwrite) as file:
        if form == "parquet":
            _write_parquet(results, file)
        else:
            file.writelines(text.encode(errors="backslashreplace") for text in as_text(results, form))


def as_text(results: Results, form: str | None) -> Iterator[str]:
    return json_lines(results) if form == "jsonl" else csv_text(results)


def csv_text(results: Results) -> Iterator[str]:
    """A piece of the file for each batch."""
    for batch, prediction in results:
        columns = prediction.columns()
        if isinstance(prediction, Vectors):
            columns = {f"vector_{at}": own for at, own in enumerate(np.transpose(columns.pop("vector")))} | columns
        columns = _with_kept(batch, columns)
        header = "" if batch.first else ",".join(map(_csv_cell, columns)) + "\n"
        width, count = len(columns), len(next(iter(columns.values())))
        forms, cells = list[str](), list[object]([None] * (count * width))
        for place, own in enumerate(columns.values()):
            if isinstance(own, list):
                written = {text: _csv_cell(text) or '""' * (width == 1) for text in set(own)}  # or it is a blank line
                form, cells[place::width] = "%s", map(written.__getitem__, own)
            else:
                form, cells[place::width] = number_form(own), own.tolist()
            forms.append(form)
        yield header + ((",".join(forms) + "\n") * count) % tuple(cells)  # three times as fast as the csv module


def _csv_cell(text: str) -> str:
    text = spreadsheet_safe(text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _write_parquet(results: Results, file: BinaryIO) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    tables = (arrow_table(_with_kept(batch, prediction.columns())) for batch, prediction in results)
    held, size = [first := next(tables)], first.nbytes
    with pq.ParquetWriter(file, first.schema) as writer:
        for table in tables:
            if size >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(held))
                held, size = [], 0
            held.append(table)
            size += table.nbytes
        writer.write_table(pa.concat_tables(held))


def _with_kept(batch: Batch, results: Mapping[str, Any]) -> dict[str, Any]:
    """After the examples' places, if they are a split's, and the cells of --keep's columns."""
    kept, indices = batch.origin.kept if batch.origin else {}, batch.examples.indices
    if taken := kept.keys() & {*results, *batch.places}:
        raise UsageError(f"--keep {min(taken)}: the output already has a column with that name. Rename it in the data.")
    if taken := batch.places.keys() & results.keys():
        raise UsageError(f"The output would have two columns called {min(taken)}. Rename the data's, and train again.")
    places = {
        name: own[indices].tolist() if own.dtype == object else own[indices] for name, own in batch.places.items()
    }
    return {**places, **{name: [cells[index] for index in indices.tolist()] for name, cells in kept.items()}, **results}


def with_kept_columns(batch: Batch, arrays: dict[str, Array]) -> dict[str, Array]:
    return arrays | {name: np.asarray(cells) for name, cells in _with_kept(batch, arrays).items()}


def json_lines(results: Results) -> Iterator[str]:
    """A piece of the file for each batch."""
    for batch, prediction in results:
        yield "".join(json.dumps(row, default=str) + "\n" for row in json_rows(batch, prediction))


def json_rows(batch: Batch, prediction: Predictions | Vectors) -> list[dict[str, Any]]:
    if isinstance(prediction, Vectors):
        values = _with_kept(batch, prediction.columns() | {"vector": list(map(_rounded, prediction.values))})
    else:
        values = _with_kept(batch, prediction.side_by_side(_json_columns))
    columns = (cells if isinstance(cells, list) else cells.tolist() for cells in values.values())
    return [dict(zip(values, row, strict=True)) for row in zip(*columns, strict=True)]


def _json_columns(prediction: Prediction) -> dict[str, list[Any]]:
    """By key, each example's value."""
    form, columns = prediction.form, dict[str, list[Any]]()
    if prediction.lengths is None:
        columns |= {name: _json_values(form, own) for name, own in prediction.numbers().items()}
        if prediction.probabilities is not None:
            columns["probabilities"] = _by_name(form, prediction.probabilities)
    else:
        for name, own in prediction.numbers().items():
            columns[name] = [_json_values(form, values) for values in unpadded(own, prediction)]
        if form.has_classes:
            columns["probability"] = [_rounded(own.max(axis=-1)) for _, own in by_step(prediction)]
    if (entities := prediction.entities) is not None:
        columns |= {"text": prediction.sentences, "entities": entities}
    return columns | {key: cells for key, cells in (("tokens", prediction.tokens), ("file", prediction.files)) if cells}


def _json_values(form: Form, values: Array) -> list[Any]:
    if form.has_classes:
        return values.tolist()
    if form.is_multi_label:
        return [form.chosen(row) for row in values]
    return _rounded(values) if len(form.names) == 1 else _by_name(form, values)


def _by_name(form: Form, rows: Array) -> list[dict[str, float | None]]:
    return [dict(zip(form.names, row, strict=True)) for row in zip(*map(_rounded, rows.T), strict=True)]


def _rounded(values: Array) -> list[float | None]:
    """JSON has no NaN or infinity."""
    return [number if math.isfinite(number) else None for number in map(float, digits(values))]
