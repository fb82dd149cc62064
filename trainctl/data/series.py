"""Puts a forecast's rows in step: series by series, with a row for each step."""

import re

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.wording import counted
from trainctl.data.batch import Batch, Origin, Strings
from trainctl.data.dates import DAY
from trainctl.data.encoders.classes import NO_LABEL, ClassEncoder
from trainctl.data.encoders.number import DateEncoder, NumberEncoder
from trainctl.data.forecast import SERIES, Clock, Series
from trainctl.data.pipeline import Pipeline, slot
from trainctl.data.reading import times_of
from trainctl.data.sources.base import Source
from trainctl.data.time_step import Step

_BY_ROW = "To take the rows as consecutive whatever their times, train with `step: row` in `forecast`."
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{,17}")
_MOST_ABSENT = 10  # steps for each row
_FEWEST_GAPS = 8  # that show one series of several to have another step
_ROWS_AT_ONCE = 2**20


def with_step(pipeline: Pipeline, batch: Batch) -> Pipeline:
    """The pipeline, with the time step of the sorted training file."""
    assert pipeline.forecast is not None
    series = _series_in(batch, pipeline)
    step = Step.of(series.times, series.starts, series.clocks[0].kind == "date", series.clocks[-1].kind == "clock")
    return replace(pipeline, forecast=replace(pipeline.forecast, step=step))


def _series_in(batch: Batch, pipeline: Pipeline) -> Series:
    names: dict[str, Strings] = {own.column: batch.columns[slot("series", own)] for own in pipeline.series_encoders}
    changes = [np.flatnonzero(own.codes[1:] != own.codes[:-1]) + 1 for own in names.values()]
    starts = np.unique(np.concatenate([[0, batch.size], *changes]))
    cells = {column: _typed(own.names)[own.codes[starts[:-1]]] for column, own in names.items()}
    clocks = [
        Clock(own.column, "date", own.style.clock)
        if isinstance(own, DateEncoder)
        else Clock(own.column, "clock" if own.style.clock else "number")
        for own in pipeline.order_by
    ]
    return Series(starts, cells, clocks, times_of(batch, pipeline))


def _typed(names: list[str]) -> Array:
    return np.array(names).astype(np.int64) if all(map(_WHOLE_NUMBER.fullmatch, names)) else np.array(names, object)


def as_series(batch: Batch, pipeline: Pipeline, source: Source) -> Batch:
    """From sorted rows, which it takes over. An absent step has missing values; a missing input is the last known."""
    forecast = pipeline.forecast
    assert forecast is not None
    series, step = _series_in(batch, pipeline), forecast.step
    for encoder in pipeline.series_encoders:
        del batch.columns[slot("series", encoder)]
    # With no step to go by, the series end together.
    firsts = step.counted([own[series.starts[:-1]] for own in series.times]) if step else -np.diff(series.starts)
    series = series._replace(firsts=(firsts - firsts.min()).round().astype(np.int64), is_real=np.ones(batch.size, bool))
    if step and (steps := _steps(step, series, batch.origin)).max() > 1:
        source.tell(f"{source.path}: {counted(int(steps.sum()) - batch.size, 'absent step')}, read as missing values.")
        series = series._replace(times=[], starts=np.r_[0, np.cumsum(np.add.reduceat(steps, series.starts[:-1]))])
        batch, is_real = _with_absent_steps(batch, pipeline, steps)
        series = series._replace(is_real=is_real, times=times_of(batch, pipeline))
    history, request, columns = forecast.history, source.request, batch.columns
    is_one_new_history = history and not forecast.series and request.new_file and not request.labels
    if history and is_one_new_history and 2 * (absent := np.count_nonzero(~series.is_real[-history:])) > history:
        raise DataError(f"{source.path} lacks {absent:,} of the last {history:,} steps, which the forecast reads.")
    targets = [columns[slot("input", own)] for own in pipeline.features if own.column in pipeline.forecast_columns]
    are_known = [own.look_up(bool) > 0 if isinstance(own, Strings) else ~np.isnan(own) for own in targets]
    has_value = series.is_real & np.any(are_known, axis=0) if targets else series.is_real
    values = {name: columns[f"input {name}"] for name in pipeline.forecast_columns}
    series = series._replace(
        lasts=_last_rows(has_value, series.starts),
        values=[own for own in values.values() if not isinstance(own, Strings)],
    )
    for target in pipeline.target_encoders if forecast.summary else ():
        columns[slot("target", target)] = values[target.column]
    stay_missing = (*forecast.known, *forecast.summary.targets) if forecast.summary else forecast.known
    for own in pipeline.features:
        if isinstance(own, NumberEncoder | DateEncoder) and not own.keep_missing and own.column not in stay_missing:
            columns[slot("input", own)] = _carried_on(columns[slot("input", own)], series.starts)
    return Batch(columns | {SERIES: series}, batch.origin)


def _steps(step: Step, series: Series, origin: Origin) -> Array:
    """From each row to the next of its series, and 1 for a series' last."""
    count, lasts = len(origin.lines), series.starts[1:] - 1
    steps = np.ones(count, np.int32)
    for first in range(0, count - 1, _ROWS_AT_ONCE):
        gaps = np.diff(step.counted([own[first : first + _ROWS_AT_ONCE + 1] for own in series.times]))
        steps[first : first + len(gaps)] = gaps.round().clip(0, 2**31 - 1)
    steps[lasts] = 1

    def after(row: int) -> str:
        return f"{origin[row + 1]} ({series.place(int(series.of(np.array(row))), series.times, row + 1)})"

    def refuse_step(row: int) -> None:
        if gap := np.diff(step.line([own[row : row + 2] for own in series.times]))[0]:
            raise DataError(
                f"{after(row)} is {step.spelled(gap)} after the row before, but the series' step is {step}. "
                f"Give one row for each step. {_BY_ROW}"
            )
        raise DataError(
            f"{after(row)} has the same time as {origin[row]}. A series has one row for each time: remove one, or "
            f"add the column that tells them apart to `forecast.series` or `order_by`. {_BY_ROW}"
        )

    if not steps.all():
        refuse_step(int(steps.argmin()))
    # Gaps do not make a series regular at another pace.
    sizes, inner = np.diff(series.starts) - 1, steps.copy()
    inner[lasts] = steps[lasts - 1]
    least, most = (extreme.reduceat(inner, series.starts[:-1]) for extreme in (np.minimum, np.maximum))
    spans = [step.counted([own[rows] for own in series.times]) for rows in (series.starts[:-1], lasts)]
    is_other = (most <= 1.15 * least) & (np.abs((spans[1] - spans[0]) / sizes.clip(1) - 1) > 0.2)
    are_all_other = sizes.sum() > 2 and (is_other | (least > 1))[sizes > 0].all()
    is_other = sizes > 0 if are_all_other else is_other & (sizes >= _FEWEST_GAPS)
    if is_other.any():
        refuse_step(int(series.starts[is_other.argmax()]))
    if steps.sum() > _MOST_ABSENT * count:
        row = int(steps.argmax())
        raise DataError(f"{after(row)} follows a gap of {steps[row]:,} steps, more than the file has rows. {_BY_ROW}")
    return steps


def _with_absent_steps(batch: Batch, pipeline: Pipeline, steps: Array) -> tuple[Batch, Array]:
    """The batch with a row for each step, and which are real. New rows keep the categories and times before them."""
    columns, positions = batch.columns, np.cumsum(steps) - steps
    is_real = np.zeros(steps.sum(), bool)
    is_real[positions] = True
    filled = dict[str, Array]()
    if (name := slot("input", time := pipeline.order_by[0])) in columns and isinstance(time, DateEncoder):
        unit = DAY if not (columns[name] % DAY).any() else 1
        filled[name] = np.round(np.interp(np.arange(len(is_real)), positions, columns[name]) / unit) * unit
    del positions
    batch = batch.rearranged(np.repeat(np.arange(batch.size, dtype=np.int32), steps))
    for name, encoder in pipeline.slots().items():
        if name not in columns or name.startswith("order"):
            continue
        if isinstance(encoder, ClassEncoder):
            names = [*columns[name].names, NO_LABEL]
            codes = np.where(is_real, columns[name].codes, len(names) - 1)
            columns[name] = Strings(names, codes.astype(np.int32)).renamed(str)
        elif isinstance(encoder, NumberEncoder | DateEncoder):
            np.copyto(columns[name], filled.get(name, np.nan), where=~is_real)
    return batch, is_real


def _last_rows(flags: Array, starts: Array) -> Array:
    """In each series, the last that is set, or else the row before its first."""
    ends = np.r_[-1, np.flatnonzero(flags[:-1] & ~flags[1:])]
    before = ends[np.searchsorted(ends, starts[1:]) - 1]
    return np.where(flags[starts[1:] - 1], starts[1:] - 1, np.maximum(before, starts[:-1] - 1))


def _carried_on(values: Array, starts: Array) -> Array:
    """A missing number becomes the last known one of its series."""
    if not (are_missing := np.isnan(values)).any():
        return values
    are_missing[starts[:-1]] = False
    rows = np.arange(len(values))
    rows[are_missing] = 0
    return values[np.maximum.accumulate(rows, out=rows)]
