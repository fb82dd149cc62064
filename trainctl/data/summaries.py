"""A forecast's `data` without a `history`: for one step after one row, what its series has shown up to that row.

Values are given as their distance from a smoothing forecast, in units of its usual error, so that one network serves
series of any size. Stored models depend on the order and the meaning of these features.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.examples import Column
from trainctl.core.shapes import Shape
from trainctl.core.wording import quoted
from trainctl.data.batch import Batch
from trainctl.data.dates import DAY
from trainctl.data.encoders.base import Remarks
from trainctl.data.encoders.number import NumberEncoder
from trainctl.data.encoders.scale import Scale
from trainctl.data.forecast import LAST_SEASON, SERIES, SMOOTHED, SPREAD, Cycle, Series, StoredForecast, Summary
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Feature, Pipeline, slot
from trainctl.data.time_step import WEEK, YEAR

_ROWS_AT_ONCE, _EXAMPLES_AT_ONCE = 2**17, 2**14
_RECENT = 8  # rows
_FARTHEST = 6  # usual errors, or standard deviations
_LONGEST_FOUND_SEASON = 400


def fitted_summary(pipeline: Pipeline, batch: Batch, training_rows: Array) -> Pipeline:
    forecast, series = pipeline.forecast, batch.columns[SERIES]
    assert forecast and forecast.summary
    lengths = (np.minimum(series.ranges(training_rows)[1], series.lasts + 1) - series.starts[:-1]).clip(0)
    lengths[np.diff(np.searchsorted(training_rows, series.starts)) == 0] = 0
    summary, step, longest = forecast.summary, forecast.step, int(lengths.max())
    seasons = summary.seasons
    if seasons is None:
        seasons = tuple(season for season in (step.seasons if step else ()) if season + max(season / 8, 2) < longest)
        if not (step and (step.seasons or step.in_seconds)):
            seasons = _season_by_correlation(series, lengths)
    cycles: list[Cycle] = ["season"] * bool(step and seasons)
    if step and (first := step.timestamps([own[:1] for own in series.times])) is not None:
        ends = np.r_[series.starts[:-1], series.starts[:-1] + lengths - 1][np.tile(lengths > 0, 2)]
        span = np.ptp(step.timestamps([own[ends] for own in series.times]))  # type: ignore[arg-type]
        size = step.timestamps(step.after([own[:1] for own in series.times], np.ones(1, int))) - first
        size = step.size if step.in_seconds else size[0]
        found: dict[Cycle, bool] = {
            "day": size < DAY and span > 2 * DAY,
            "week": size < WEEK and span > 2 * WEEK,
            "month": DAY <= size <= 2 * WEEK and span > YEAR / 2,
            "year": size < 0.6 * YEAR and span > 1.5 * YEAR,
        }
        cycles = [cycle for cycle, is_found in found.items() if is_found]
    summary = replace(summary, seasons=seasons, cycles=tuple(cycles), reach=max(longest * 9 // 10, 1))
    pipeline = replace(pipeline, forecast=replace(forecast, summary=summary))
    row = series.starts[:1]
    parts, _ = _block(pipeline, batch, slice(0, 1), row, row * 0, Remarks(is_training_file=True))
    widths = {column: sum(len(np.atleast_2d(part.T)) for part in own) for column, own in parts.items()}
    return replace(pipeline, forecast=replace(forecast, summary=replace(summary, widths=widths)))


def _season_by_correlation(series: Series, lengths: Array) -> tuple[int, ...]:
    """For times that do not say: the shortest lag at which the changes are about as alike as at any."""
    most = min(int(lengths.max() / 2.5), _LONGEST_FOUND_SEASON)
    total, count = np.zeros(most + 2), 0
    for own in np.argsort(-lengths, kind="stable")[:200]:
        changes = np.diff(series.values[0][series.starts[own] :][: lengths[own]][-10_000:])
        if np.count_nonzero(changes > 0) and np.count_nonzero(changes < 0):
            changes = np.nan_to_num(changes - np.nanmean(changes))
            power = np.abs(np.fft.rfft(changes / changes.std(), len(changes) + len(total))) ** 2
            total, count = total + np.fft.irfft(power, len(changes) + len(total))[: len(total)], count + len(changes)
    alike = total / max(count, 1)
    peaks = [lag for lag in range(2, most + 1) if alike[lag - 1] < alike[lag] >= alike[lag + 1]]
    least = max(0.08, 4 / max(count, 1) ** 0.5, 0.7 * alike[peaks].max(initial=0))
    return tuple(lag for lag in peaks if alike[lag] >= least)[:1]


def summaries(pipeline: Pipeline, batch: Batch, ends: Array, steps: Array, remarks: Remarks) -> dict[str, Column]:
    """The network's inputs, for so many `steps` after the rows `ends`, which never fall."""
    summary = pipeline.summary
    assert summary is not None
    series: Series = batch.columns[SERIES]
    data = np.empty((len(ends), sum(summary.widths.values())), np.float32)
    others = np.empty((3, len(ends), len(summary.targets)), np.float32)
    blocks = series.starts[series.of(ends)] // _ROWS_AT_ONCE + np.arange(len(ends)) // _EXAMPLES_AT_ONCE
    for first, last in itertools.pairwise([*np.flatnonzero(np.diff(blocks, prepend=-1)), len(ends)]):
        own = slice(first, last)
        low, high = series.of(ends[[first, last - 1]])
        parts, others[:, own] = _block(pipeline, batch, slice(low, high + 1), ends[own], steps[own], remarks)
        data[own] = np.vstack([part.T for parts in parts.values() for part in parts], dtype=np.float32).T
    arrays = {DEFAULT_INPUT: data, **dict(zip((SMOOTHED, SPREAD, LAST_SEASON), others, strict=True))}
    return {name: Column(values, Shape("vector", values.shape[1:])) for name, values in arrays.items()}


class _Asked(NamedTuple):
    """What each example forecasts, with rows counted from the block's first."""

    firsts: Array  # of its series
    ends: Array
    steps: Array
    years: list[Array]  # the lags of its date in earlier years

    def seasons_back(self, season: int) -> Array:
        """The shortest lag of whole seasons that reaches a known row."""
        return -(-self.steps.clip(1) // season) * season


def _block(
    pipeline: Pipeline, batch: Batch, chosen: slice, ends: Array, steps: Array, remarks: Remarks
) -> tuple[dict[str, list[Array]], Array]:
    """For examples of some consecutive series: by column, the parts of `data`; and the other inputs."""
    forecast, summary, series = pipeline.forecast, pipeline.summary, batch.columns[SERIES]
    assert forecast and summary
    starts = series.starts[chosen.start : chosen.stop + 1]
    rows, owners = slice(starts[0], min(starts[-1], ends[-1] + forecast.horizon + 1)), series.of(ends)
    block, starts = _rows_of(batch, rows), starts.clip(max=rows.stop) - rows.start
    times = [own[ends] for own in series.times]
    calendar, years = _calendar(forecast, summary, times, steps)
    asked = _Asked(series.starts[owners] - rows.start, ends - rows.start, steps, years)
    lasts = np.minimum(series.starts[owners + 1] - rows.start - 1, asked.ends + forecast.horizon)
    parts, past, ahead = dict[str, list[Array]](), [np.zeros((block.size, 0))], [np.zeros((len(ends), 0))]
    if "month" in summary.cycles and forecast.step:
        size = 0.25 if forecast.step.size > DAY else 0.07  # so that a series' own monthly cycle needs much evidence
        for found, own in ((past, [own[rows] for own in series.times]), (ahead, forecast.step.after(times, steps))):
            found.append(size * np.column_stack(_waves(_place_in_month(forecast.step.timestamps(own))[0], 2)))
    for feature in pipeline.features:
        if feature.column in forecast.known:
            past.append(table := _encoded(pipeline, feature, block, slice(0, block.size), remarks))
            ahead.append(table[at := asked.ends + steps])
            around = [at - 1, np.minimum(at + 1, lasts), asked.ends]
            around += [at - asked.seasons_back(season) for season in summary.seasons or ()]
            parts[feature.column] = [ahead[-1], *(table[np.maximum(own, asked.firsts)] for own in around)]
        elif feature.column not in summary.targets:
            parts[feature.column] = [now := _encoded(pipeline, feature, block, asked.ends, remarks)]
            for lag in (1, 2, 4) if isinstance(feature, NumberEncoder) else ():
                earlier = np.maximum(asked.ends - lag, asked.firsts)
                parts[feature.column].append(now - _encoded(pipeline, feature, block, earlier, Remarks(True)))
    regressors, others = (np.hstack(past), np.hstack(ahead)), []
    own_past = {own.column: own.scale or Scale() for own in pipeline.features if isinstance(own, NumberEncoder)}
    for column, label in zip(summary.targets, pipeline.target_scales or itertools.repeat(Scale()), strict=False):
        values = block.columns[f"input {column}"]
        own_past[column].watch(f"column {quoted(column)}", values, block.origin, remarks)
        parts[column], (guess, spread, naive) = _of_target(
            forecast, values, own_past[column], starts, asked, regressors
        )
        others.append(np.array([guess - label.mean, spread, naive - label.mean]) / label.std)
    share = steps / forecast.horizon
    time = parts.setdefault(pipeline.order_by[0].column, [])
    time += [2 * share - 1, share**0.5, 1 / steps.clip(1), *calendar]
    return parts, np.stack(others, axis=-1)


def _rows_of(batch: Batch, rows: slice | Array, prefix: str = "input") -> Batch:
    columns = {name: values for name, values in batch.columns.items() if name.startswith(prefix)}
    return Batch(columns, replace(batch.origin, kept={})).take(rows)


def _encoded(pipeline: Pipeline, feature: Feature, block: Batch, rows: slice | Array, remarks: Remarks) -> Array:
    own = _rows_of(block, rows, slot("input", feature))
    return replace(pipeline, features=[feature]).vector(own, remarks).values.clip(-_FARTHEST, _FARTHEST)


def _of_target(
    forecast: StoredForecast, values: Array, scale: Scale, starts: Array, asked: _Asked, regressors: tuple[Array, Array]
) -> tuple[list[Array], list[Array]]:
    """Its features; and the smoothing forecast, the spread and the last season's value."""
    from trainctl.backend.smoothing import smoothed

    summary = forecast.summary
    assert summary is not None
    firsts, ends, steps, _ = asked
    seasons, ahead = summary.seasons or (), ends + steps
    found = smoothed(values, starts, ends, steps, regressors, seasons, forecast.horizon)
    earliest = np.maximum(firsts, ahead - summary.reach)

    def at(array: Array, rows: Array) -> Array:
        return np.where((rows >= earliest) & (rows <= ends), array.take(rows, mode="clip"), np.nan)

    # A series with no value yet is a typical one, and one with few is taken to vary by a fifth.
    seen, typical = found.seen[ends], float(np.clip(scale.typical, *scale.extremes or (0, 0)))
    level = np.where(seen, found.level[ends], typical)
    guess = np.where(seen, found.far, typical)
    spread = found.far_error[ends] + np.minimum(np.abs(level) / 5, scale.std) * 0.5 ** (seen - 1)
    spread = np.maximum(spread, 1e-6 * np.abs(level - scale.mean) + 1e-12 * scale.std)

    def distances() -> Iterator[Array | float]:
        yield from (own - guess for own in (found.near, *found.others.T, level, 0))
        yield found.explained
        yield from (at(found.adjusted, ends - lag) - level for lag in range(_RECENT))
        yield from (at(found.level, ends - lag) - level for lag in (4, 12, 36))
        for season in seasons:
            back = asked.seasons_back(season)
            lags = [at(found.unexplained, ahead - back - n * season) + found.explained - guess for n in range(5)]
            yield from lags[:3]
            ordered, count = np.sort(lags, axis=0), np.isfinite(lags).sum(axis=0)  # NaN comes last
            yield sum(np.take_along_axis(ordered, half[None] // 2, 0)[0] for half in ((count - 1).clip(0), count)) / 2
            then = at(found.level, ends - back)
            yield lags[0] + level - then
            yield at(found.unexplained, ends) - at(found.unexplained, ends - back)
            yield from (at(found.adjusted, ahead - back + shift) - then for shift in (-1, 0, 1))
            yield at(found.level, np.minimum(ahead - back + 3, ends)) - then
            yield from (at(found.surprise, ahead - back - n * season) for n in range(2))
        yield from (at(found.surprise, ahead - lag) for lag in asked.years)

    features = [np.nan_to_num((own / spread).clip(-_FARTHEST, _FARTHEST) / 2, copy=False) for own in distances()]
    recent = np.array([at(values, ends - lag) for lag in range(_RECENT)])
    features += [
        np.log(spread / (np.abs(level) + spread)).clip(-8) / 2 + 1,
        (found.near_error[ends] / spread).clip(max=2),
        2 / seen.clip(1, 12),
        np.isnan(recent[0]),
        np.isnan(recent).mean(axis=0),
        (recent == 0).mean(axis=0),
    ]
    is_known = ~np.isnan(values)
    last = np.maximum.accumulate(np.where(is_known, np.arange(len(values)), -1))
    rows = ahead - asked.seasons_back(forecast.season)
    rows = last[np.where(rows < firsts, ends, rows)]
    return features, [guess, spread, np.where(rows < firsts, guess, values[rows])]


def _calendar(
    forecast: StoredForecast, summary: Summary, times: list[Array], steps: Array
) -> tuple[list[Array], list[Array]]:
    """Each step's places in the cycles; and for days, the lags of its date in the last two years."""
    if not (step := forecast.step) or not summary.cycles:
        return [], []
    times = step.after(times, steps)
    if (timestamps := step.timestamps(times)) is None:
        season = (summary.seasons or (1,))[0]
        return _waves(step.counted(times) / season, min(season // 2, 4)), []
    found, years, days = [], [], (timestamps / DAY + (step.size >= DAY) / 4).astype("M8[D]")
    if "day" in summary.cycles:
        found += _waves(timestamps / DAY, 3)
    if "week" in summary.cycles:
        found += [days.astype(np.int64) % 7 == day for day in range(7)]
    if "month" in summary.cycles:
        place, day, left = _place_in_month(timestamps)
        found += _waves(place, 2) + ([day == 0, day == 14, left == 1] if step.size == DAY else [])
    if "year" in summary.cycles:
        place = days.astype("M8[M]").astype(np.int64) / 12 if step.months else timestamps / YEAR
        found += _waves(place, min(6 // (step.months or 1), 6 if step.months else 3))
    for back in (12, 24) if step.size == DAY and step.in_seconds and len(summary.seasons or ()) > 1 else ():
        month = days.astype("M8[M]")
        earlier = timestamps - (month.astype("M8[D]") - (month - back).astype("M8[D]")).astype(float) * DAY
        years.append((step.counted([timestamps]) - step.counted([earlier])).round().astype(np.int64))
    return found, years


def _place_in_month(timestamps: Array | None) -> tuple[Array, Array, Array]:
    """As a share, as the days since the first, and as the days until the next."""
    assert timestamps is not None
    distinct, places = np.unique((timestamps / DAY + 0.25) // 1, return_inverse=True)
    month = distinct.astype("M8[D]").astype("M8[M]")
    first, after = (own.astype("M8[D]").astype(float) for own in (month, month + 1))
    return ((distinct - first) / (after - first))[places], (distinct - first)[places], (after - distinct)[places]


def _waves(places: Array, count: int) -> list[Array]:
    angles = (2 * np.pi * (places % 1)).astype(np.float32)
    return [wave(n * angles) for n in range(1, count + 1) for wave in (np.sin, np.cos)]
