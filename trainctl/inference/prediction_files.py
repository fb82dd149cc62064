"""Predictions as CSV or JSON Lines, one row for each example, or as arrays."""

import csv
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.inference.batches import Batch
from trainctl.inference.model import Prediction
from trainctl.inference.targets import Targets

Results = Iterable[tuple[Batch, Prediction]]

# Where a spreadsheet may start a cell (some split at semicolons or tabs), followed by what starts a formula.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")
# Cells that compute nothing: digits with one sign before them, and signs with no operand, such as + or +/-.
_INERT = re.compile(r"[+-][\d., ]+([eE][+-]?\d+)?%?|[=+\-@＝＋－＠/| ]+")


def spreadsheet_safe(text: str) -> str:
    """With an apostrophe before anything that a spreadsheet would run as a formula."""
    return text if _INERT.fullmatch(text) else _FORMULA.sub(r"\1'", text)


def csv_text(targets: Targets, results: Results) -> Iterator[str]:
    """A piece of the file for each batch."""
    for batch, prediction in results:
        columns = _step_columns(targets, prediction) if targets.per_step else _columns(targets, prediction)
        if targets.per_step and batch.tokens:
            columns.append(("tokens", [spreadsheet_safe(_space(targets).join(words)) for words in _tokens(batch)]))
        if batch.names:
            columns.append(("file", list(map(spreadsheet_safe, batch.names))))
        kept = _kept(batch, [name for name, _ in columns])
        columns[:0] = [(name, list(map(spreadsheet_safe, cells))) for name, cells in kept.items()]
        # The csv module quotes a cell with a CR only if rows end in one, so they do until they are joined.
        rows: list[str] = []
        writer = csv.writer(SimpleNamespace(write=rows.append))
        if not batch.first:
            writer.writerow(spreadsheet_safe(name) for name, _ in columns)
        writer.writerows(zip(*(cells for _, cells in columns), strict=True))
        yield "".join(row.removesuffix("\r\n") + "\n" for row in rows)


def _kept(batch: Batch, results: Collection[str]) -> dict[str, list[str]]:
    """The cells of --keep's columns."""
    kept, indices = batch.origin.kept if batch.origin else {}, batch.examples.indices.tolist()
    if taken := kept.keys() & set(results):
        raise UsageError(f"--keep {min(taken)}: the output already has a column with that name. Rename it in the data.")
    return {name: [cells[index] for index in indices] for name, cells in kept.items()}


def _columns(targets: Targets, prediction: Prediction) -> list[tuple[str, list[str]]]:
    """One cell of each column for each example; or, given one example's steps, for each step."""
    values, columns = prediction.predictions, []
    if targets.has_classes:
        safe = {name: spreadsheet_safe(str(name)) for name in set(values.tolist())}
        columns.append(("prediction", [safe[name] for name in values.tolist()]))
    elif targets.is_multi_label:
        columns.append(("prediction", [spreadsheet_safe("|".join(_chosen(targets, row))) for row in values]))
    else:
        columns += zip(_number_headers(targets), map(_digits, values.reshape(len(values), -1).T), strict=True)
    if prediction.probabilities is not None:
        headers = (f"p_{name}" for name in targets.names)
        columns += zip(headers, map(_digits, prediction.probabilities.T), strict=True)
    return columns


def _step_columns(targets: Targets, prediction: Prediction) -> list[tuple[str, list[str]]]:
    """A cell holds all of an example's steps, with spaces between them."""
    rows = list(_by_step(prediction))
    columns: dict[str, list[list[str]]]
    if targets.has_classes:
        columns = {
            "prediction": [[_space(targets).join(map(str, values))] for values, _ in rows],
            "probability": [_digits(probabilities.max(axis=-1)) for _, probabilities in rows],
        }
    elif targets.is_multi_label:
        columns = {"prediction": [["|".join(_chosen(targets, row)) or "_" for row in values] for values, _ in rows]}
    else:
        columns = {
            header: [_digits(values.reshape(len(values), -1)[:, output]) for values, _ in rows]
            for output, header in enumerate(_number_headers(targets))
        }
    return [(header, [spreadsheet_safe(" ".join(steps)) for steps in cells]) for header, cells in columns.items()]


def json_lines(targets: Targets, results: Results) -> Iterator[str]:
    """A piece of the file for each batch."""
    for batch, prediction in results:
        rows = list((_step_objects if targets.per_step else _objects)(targets, prediction))
        if targets.per_step and batch.tokens:
            rows = [row | {"tokens": words} for row, words in zip(rows, _tokens(batch), strict=True)]
        if batch.names:
            rows = [row | {"file": name} for row, name in zip(rows, batch.names, strict=True)]
        kept = _kept(batch, rows[0])
        rows = [{name: cells[at] for name, cells in kept.items()} | row for at, row in enumerate(rows)]
        yield "".join(json.dumps(row) + "\n" for row in rows)


def _objects(targets: Targets, prediction: Prediction) -> Iterator[dict[str, Any]]:
    values = _json_values(targets, prediction.predictions)
    if prediction.probabilities is None:
        return ({"prediction": value} for value in values)
    rows = zip(values, _by_name(targets, prediction.probabilities), strict=True)
    return ({"prediction": value, "probabilities": probabilities} for value, probabilities in rows)


def _step_objects(targets: Targets, prediction: Prediction) -> Iterator[dict[str, Any]]:
    for values, probabilities in _by_step(prediction):
        row = {"prediction": _json_values(targets, values)}
        yield row | ({"probability": _rounded(probabilities.max(axis=-1))} if targets.has_classes else {})


def _json_values(targets: Targets, values: Array) -> list[Any]:
    if targets.has_classes:
        return values.tolist()
    if targets.is_multi_label:
        return [_chosen(targets, row) for row in values]
    return _rounded(values) if targets.width == 1 else _by_name(targets, values)


def _by_name(targets: Targets, rows: Array) -> list[dict[str, float | None]]:
    return [dict(zip(targets.names, row, strict=True)) for row in zip(*map(_rounded, rows.T), strict=True)]


def with_kept_columns(batch: Batch, arrays: dict[str, Array]) -> dict[str, Array]:
    return arrays | {name: np.array(cells) for name, cells in _kept(batch, arrays).items()}


def _by_step(prediction: Prediction) -> Iterator[tuple[Array, Array]]:
    """Each example's predictions and probabilities, without padding. Numbers have no probabilities."""
    assert prediction.lengths is not None
    for position, length in enumerate(prediction.lengths):
        probabilities = np.empty(0) if prediction.probabilities is None else prediction.probabilities[position]
        yield prediction.predictions[position, :length], probabilities[:length]


def _tokens(batch: Batch) -> list[list[str]]:
    return next(iter((batch.tokens or {}).values()))


def _space(targets: Targets) -> str:
    return "" if targets.are_characters else " "


def _chosen(targets: Targets, flags: Array) -> list[str]:
    return [targets.names[output] for output in np.flatnonzero(flags)]


def _number_headers(targets: Targets) -> list[str]:
    return ["prediction"] if targets.width == 1 else [f"prediction_{name}" for name in targets.names]


def _digits(values: Array) -> list[str]:
    """The network computes about seven digits; a float64 has a target's mean added, and gets room for that too."""
    return list(map(("{:.7g}" if values.dtype == np.float32 else "{:.10g}").format, values.tolist()))


def _rounded(values: Array) -> list[float | None]:
    """JSON has no NaN or infinity."""
    return [number if math.isfinite(number) else None for number in map(float, _digits(values))]
