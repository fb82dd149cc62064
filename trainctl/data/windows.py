"""Cuts a forecast's series into examples: for training and scoring, after every row, or after each series' last."""

from collections.abc import Iterator

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.examples import NO_TARGET, Column, Examples
from trainctl.core.shapes import Shape
from trainctl.core.shuffling import GOLDEN, mix
from trainctl.core.wording import counted, quoted
from trainctl.data.batch import Batch, Origin, Strings
from trainctl.data.encoders.base import Remarks
from trainctl.data.encoders.category import CategoryEncoder
from trainctl.data.encoders.number import NumberEncoder
from trainctl.data.forecast import FIRST_ROW, SERIES, Forecasts, Series, StoredForecast
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Encoded, Pipeline, slot
from trainctl.data.summaries import summaries

MOST_VALUES = 2**25  # in a split's summaries. A larger split has an even sample of its examples
_VALUES_AT_ONCE = 2**23


def split_examples(
    pipeline: Pipeline, batch: Batch, parts: dict[str, Array], remarks: Remarks
) -> tuple[Encoded, dict[str, Array]]:
    """All examples, and each split's: those whose labels lie in its rows, which are a range in each series."""
    forecast, series = _forecast(pipeline), batch.columns[SERIES]
    bounds = {name: series.ranges(rows) for name, rows in parts.items()}
    if not forecast.summary:
        encoded = _histories(pipeline, batch, True, remarks)
        ends = encoded.examples.indices
        owners = series.of(ends)
        return encoded, {
            name: ends[(ends + 1 >= low[owners]) & (ends + forecast.horizon < high[owners])]
            for name, (low, high) in bounds.items()
        }
    most, asked = MOST_VALUES // sum(forecast.summary.widths.values()), []
    for name, (low, high) in bounds.items():
        first = np.maximum(low - 1, series.starts[:-1])
        counts = (np.minimum(high, series.lasts + 1) - 1 - first).clip(0)
        if name == "train":  # single steps, since those after one row say much the same
            places, steps = np.divmod(_sample(int(counts.sum()) * forecast.horizon, most), forecast.horizon)
        else:
            places, steps = _whole_horizons(_sample(int(counts.sum()), most // 4 // forecast.horizon + 1), forecast)
            steps = steps - 1
        owners = np.searchsorted(np.cumsum(counts), places, "right")
        ends = first[owners] + places - (np.cumsum(counts) - counts)[owners]
        asked.append(_labelled(series, ends, steps + 1, high[owners]))
    ends, steps = np.concatenate(asked, axis=1)
    order = np.argsort(ends, kind="stable")
    splits = np.repeat(np.arange(len(asked)), [own.shape[1] for own in asked])[order]
    encoded = _summarised(pipeline, batch, ends[order], steps[order], True, remarks)
    return encoded, {name: np.flatnonzero(splits == place) for place, name in enumerate(bounds)}


def after_each_row(pipeline: Pipeline, batch: Batch, labels: bool, remarks: Remarks) -> Iterator[Encoded]:
    """The examples, in chunks. With columns that are known ahead, the file must have a row's horizon."""
    forecast, series = _forecast(pipeline), batch.columns[SERIES]
    if not forecast.summary:
        yield _histories(pipeline, batch, labels, remarks)
        return
    count, is_empty = _rows_at_once(forecast), True
    for first in range(0, batch.size, count):
        ends = first + np.flatnonzero(series.is_real[first : first + count])
        if forecast.known and not labels:
            ends = ends[ends + forecast.horizon < series.starts[series.of(ends) + 1]]
        ends, steps = _whole_horizons(ends, forecast)
        if labels:
            ends, steps = _labelled(series, ends, steps, series.starts[series.of(ends) + 1])
        if len(ends):
            is_empty = False
            yield _summarised(pipeline, batch, ends, steps, labels, remarks, 1 if labels else forecast.horizon)
    if is_empty:
        needed = "a target value after another" if labels else f"{counted(forecast.horizon, 'row')} of what is known"
        raise DataError(f"{batch.origin.path} gives nothing to forecast. A series needs {needed} ahead.")


def after_last_values(pipeline: Pipeline, batch: Batch, remarks: Remarks) -> Iterator[Encoded]:
    """The examples, in chunks. The `steps` of a series that has no value count from 0, at its first row."""
    forecast, series = _forecast(pipeline), batch.columns[SERIES]
    _check_known(pipeline, batch)
    are_new, firsts = series.lasts < series.starts[:-1], series.starts[:-1]
    if are_new.all():
        raise DataError(f"{batch.origin.path} has no value of the target. A forecast needs its past values.")
    first, what = series.name(int(are_new.argmax())), "with no value yet, forecast from the training data alone"
    remarks.add("", "new", are_new.sum(), lambda n: f"{batch.origin.path}: {n:,} series {what}, such as {first}.")
    lasts = np.maximum(series.lasts, firsts)
    if forecast.history:
        table = _table(pipeline, batch, False, remarks).inputs[DEFAULT_INPUT].values
    for start in range(0, series.size, count := _rows_at_once(forecast)):
        own = slice(start, start + count)
        if not forecast.history:
            ends, steps = _whole_horizons(lasts[own], forecast)
            yield _summarised(pipeline, batch, ends, steps - are_new[own].repeat(forecast.horizon), False, remarks)
            continue
        # A short series' first row stands in for those before it.
        windows = table[np.maximum(lasts[own, None] + np.arange(1 - forecast.history, 1), firsts[own, None])]
        inputs = {DEFAULT_INPUT: Column.from_padded(windows, Shape("sequence", windows.shape[1:]))}
        yield Encoded(Examples(inputs, None, np.arange(len(windows))), _origin(batch, lasts[own]), {})


def _forecast(pipeline: Pipeline) -> StoredForecast:
    assert pipeline.forecast is not None
    return pipeline.forecast


def _rows_at_once(forecast: StoredForecast) -> int:
    width = sum(forecast.summary.widths.values()) * forecast.horizon if forecast.summary else forecast.history
    return max(_VALUES_AT_ONCE // (width or 1), 1)


def _sample(count: int, most: int) -> Array:
    """All numbers below `count`, or one from each of `most` equal ranges."""
    if count <= most:
        return np.arange(count)
    edges = np.arange(most + 1) * count // most
    draws = mix(np.arange(1, most + 1, dtype=np.uint64) * np.uint64(GOLDEN)) >> np.uint64(1)
    return edges[:-1] + draws.astype(np.int64) % np.diff(edges)


def _whole_horizons(ends: Array, forecast: StoredForecast) -> tuple[Array, Array]:
    return ends.repeat(forecast.horizon), np.tile(np.arange(1, forecast.horizon + 1), len(ends))


def _labelled(series: Series, ends: Array, steps: Array, limits: Array) -> Array:
    """(2, n): those that follow a value, and whose own row comes before their limit and has every target."""
    usable = (ends + steps < limits) & series.is_real[ends]
    for values in series.values:
        are_missing = np.isnan(values)
        usable &= ~are_missing.take(ends + steps, mode="clip")
        resumed = np.r_[np.flatnonzero(are_missing[:-1] & ~are_missing[1:]) + 1, len(values)]
        firsts = series.starts[series.of(ends)]
        usable &= ends >= np.where(are_missing[firsts], resumed[np.searchsorted(resumed, firsts)], firsts)
    return np.array([ends[usable], steps[usable]])


def _origin(batch: Batch, ends: Array, steps: Array | None = None, together: int = 1) -> Forecasts:
    own: Origin = Batch({}, batch.origin).take(ends).origin
    about = {"series": batch.columns[SERIES], "ends": ends, "steps": steps, "together": together}
    return Forecasts(own.path, own.lines, own.noun, kept=own.kept, **about)


def _summarised(
    pipeline: Pipeline, batch: Batch, ends: Array, steps: Array, labels: bool, remarks: Remarks, together: int = 1
) -> Encoded:
    inputs, origin, found = (
        summaries(pipeline, batch, ends, steps, remarks),
        _origin(batch, ends, steps, together),
        None,
    )
    if labels:
        columns = [
            own.transform(batch.columns[slot("target", own)][ends + steps], origin, Remarks(is_training_file=True))
            for own in pipeline.target_encoders
        ]
        found = Column(np.stack(columns, axis=1), Shape("vector", (len(columns),)))  # type: ignore[arg-type]
    return Encoded(Examples(inputs, found, np.arange(len(ends))), origin, {})


def _table(pipeline: Pipeline, batch: Batch, labels: bool, remarks: Remarks) -> Examples:
    """An example for each row. A column that is known ahead has its value of a horizon later."""
    forecast, series, columns = _forecast(pipeline), batch.columns[SERIES], dict(batch.columns)
    for feature in (own for own in pipeline.features if own.column in forecast.known):
        rows = np.arange(batch.size)
        later = np.minimum(rows + forecast.horizon, series.starts[series.of(rows) + 1] - 1)
        columns[slot("input", feature)] = columns[slot("input", feature)][later]
    return pipeline.transform(Batch(columns, batch.origin), labels, remarks).examples


def _histories(pipeline: Pipeline, batch: Batch, has_labels: bool, remarks: Remarks) -> Encoded:
    """Example i has the history that ends with row i, and no row is copied for it."""
    forecast, series, rows = _forecast(pipeline), batch.columns[SERIES], _table(pipeline, batch, has_labels, remarks)
    history, horizon = forecast.history or 1, forecast.horizon
    table, ends, labels = rows.inputs[DEFAULT_INPUT].values, rows.indices, rows.labels
    starts, lengths = (ends - history + 1).clip(0), np.full(len(ends), history, np.int64)
    inputs = {DEFAULT_INPUT: Column(table, Shape("sequence", (history, table.shape[1])), starts, lengths)}
    firsts, limits = (own.repeat(np.diff(series.starts)) for own in (series.starts[:-1], series.starts[1:]))
    inputs |= {FIRST_ROW: Column(firsts, Shape("id", ()))} if forecast.series else {}
    usable = (ends - firsts >= history - 1) & series.is_real
    if labels is not None or forecast.known:
        usable &= ends + horizon < limits
    if labels is not None and usable.any():
        ahead = (ends[:, None] + np.arange(1, horizon + 1)).clip(max=len(ends) - 1)
        are_numbers = isinstance(pipeline.target_encoders[0], NumberEncoder)
        usable &= (~np.isnan(series.values).any(axis=0) if are_numbers else labels.values != NO_TARGET)[ahead].all(1)
        values = labels.values[ahead].reshape(len(ends), -1)
        shape = labels.shape if labels.shape.holds_ids else Shape("vector", values.shape[1:])
        labels = Column(values[:, 0] if shape.holds_ids else values, shape)
    if not usable.any():
        what = " with a target value" * has_labels
        after = f", and {counted(horizon, 'row')}{what} after them" * (has_labels or bool(forecast.known))
        longest = np.add.reduceat(series.is_real, series.starts[:-1], dtype=int).max()
        raise DataError(
            f"{batch.origin.path} has {counted(int(longest), 'row')}{' in its longest series' * (series.size > 1)}. "
            f"A forecast needs {counted(history, 'row')} of history{after}."
        )
    return Encoded(Examples(inputs, labels, np.flatnonzero(usable)), _origin(batch, ends), {})


def _check_known(pipeline: Pipeline, batch: Batch) -> None:
    """That each series has every step after its last value. An empty cell may be a category of its own."""
    forecast, series = _forecast(pipeline), batch.columns[SERIES]
    rows = series.lasts[:, None] + np.arange(1, forecast.horizon + 1)
    are_absent = (rows >= series.starts[1:, None]) | ~series.is_real.take(rows, mode="clip")
    for feature in (own for own in pipeline.features if own.column in forecast.known):
        values = batch.columns[slot("input", feature)][rows.clip(max=batch.size - 1)]
        if isinstance(values, Strings) and isinstance(feature, CategoryEncoder):
            are_empty = (values.look_up(bool) == 0) & ("" not in feature.categories)
        else:
            are_empty = np.isnan(values)
        for own, step in np.argwhere(are_absent | are_empty)[:1]:
            end = max(series.lasts[own], series.starts[own])
            times, steps = [time[end : end + 1] for time in series.times], rows[own, step : step + 1] - end
            where = series.place(own, forecast.step.after(times, steps) if forecast.step else times, 0)
            where += f", plus {counted(int(steps[0]), 'row')}" * (not forecast.step)
            raise DataError(
                f"{batch.origin.path} has no value of {quoted(feature.column)}{' for' * bool(series.names)} {where}. "
                f"It is known ahead, so give each series {counted(forecast.horizon, 'further row')} that have it, "
                "with an empty target."
            )
