"""Rows in order of time: sorting them, and cutting them into the examples of a forecast."""

import logging

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.examples import NO_TARGET, Column, Examples
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, quoted
from trainctl.data.clock import written
from trainctl.data.layout import DEFAULT_INPUT, Layout
from trainctl.data.raw import Raw, Values

_GAP = 1.5  # times the usual step: months and summer time stay below it
log = logging.getLogger("trainctl")


def in_time_order(raw: Raw, layout: Layout) -> Raw:
    """Rows of one time keep the file's order. For a forecast, a missing number then becomes the last known one."""
    if not raw.times:
        return raw
    for name, column in raw.times.items():
        if (unknown := np.isnan(column.values)).any():
            raise DataError(
                f"{raw.origin[int(unknown.argmax())]}, column {quoted(name)} is empty, so `order_by` cannot place the "
                "row. Fill it in, or remove the row."
            )
    order = np.lexsort([column.values for column in reversed(raw.times.values())])
    if (np.diff(order) < 0).any():
        raw = raw.take(order)
        if layout.history and raw.labels is None:
            log.warning(
                "%s is not sorted by time, but the forecasts are. Add the time column to them with --keep.",
                raw.origin.path,
            )
    if not layout.history:
        return raw
    _report_steps(raw, layout)
    return raw if layout.keep_missing else replace(raw, cells={name: _carried_on(v) for name, v in raw.cells.items()})


def _report_steps(raw: Raw, layout: Layout) -> None:
    steps, role = np.array([np.diff(column.values) for column in raw.times.values()]), layout.order_by[0]
    if len(repeats := np.flatnonzero(~steps.any(axis=0))):
        log.warning(
            "%s: %s with the same time as the row before. A forecast reads the file as one series: put each series "
            "in its own file.",
            *(raw.origin[int(repeats[0]) + 1], counted(len(repeats), "row")),
        )
    if len(steps) == 1 and steps.any() and len(gaps := np.flatnonzero(steps[0] > _GAP * np.median(steps[steps > 0]))):
        before, after = map(
            written if role.kind == "date" else "{:g}".format, raw.times[role.column].values[gaps[0] :][:2]
        )
        log.warning(
            "%s: %s in %s, the first from %s to %s. Rows on both sides of a gap are read as consecutive; to mark a "
            "gap, add rows with empty cells.",
            *(raw.origin[int(gaps[0]) + 1], counted(len(gaps), "gap"), quoted(role.column), before, after),
        )


def _carried_on(cells: Values) -> Values:
    if not isinstance(cells, Column):
        return cells
    latest = np.maximum.accumulate(np.where(np.isnan(cells.values), 0, np.arange(len(cells))))
    return replace(cells, values=cells.values[latest])


def forecasts(rows: Examples, raw: Raw, layout: Layout) -> Examples:
    """From an example for each row. Example i has the history that ends with row i, and no row is copied for it."""
    history, horizon, table = layout.history, layout.horizon, rows.inputs[DEFAULT_INPUT].values
    ends = np.arange(raw.count, dtype=np.int64)
    shape = Shape("sequence", (history, table.shape[1]))
    inputs = {DEFAULT_INPUT: Column(table, shape, (ends - history + 1).clip(0), np.full(raw.count, history, np.int64))}
    usable, labels = ends >= history - 1, rows.labels
    if labels is not None:
        ahead = ends[:, None] + np.arange(1, horizon + 1)
        is_known = (
            ~np.isnan(raw.labels.values).any(axis=1) if isinstance(raw.labels, Column) else labels.values != NO_TARGET
        )
        usable &= np.r_[is_known, np.zeros(horizon, bool)][ahead].all(axis=1)
        values = labels.values[ahead.clip(max=raw.count - 1)].reshape(raw.count, -1)
        labels = (
            Column(values[:, 0], labels.shape)
            if labels.shape.holds_ids
            else Column(values, Shape("vector", values.shape[1:]))
        )
    if not usable.any():
        after = f", and {counted(horizon, 'row')} with a target value after them" * (labels is not None)
        raise DataError(
            f"{raw.origin.path} has {counted(raw.count, 'row')}. A forecast needs {counted(history, 'row')} of "
            f"history{after}."
        )
    return Examples(inputs, labels, np.flatnonzero(usable))


def forecasting(examples: Examples, rows: Array, layout: Layout) -> Array:
    """Those of the examples whose labels all lie among these consecutive rows."""
    ends = examples.indices
    return ends[(ends + 1 >= rows[0]) & (ends + layout.horizon <= rows[-1])]
