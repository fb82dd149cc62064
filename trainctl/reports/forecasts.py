"""Some series of an evaluated forecast, each with its history and what was forecast from its latest rows."""

from typing import NamedTuple

import numpy as np

from trainctl.core.arrays import Array
from trainctl.data.forecast import Forecasts
from trainctl.inference.targets import Targets
from trainctl.runs.baseline import last_season
from trainctl.runs.evaluate import Evaluation

_MOST_SERIES = 6
_MOST_ROWS = 400


class ShownSeries(NamedTuple):
    """A series' first target. Each line is (points, 2): the steps after the forecast's start, and values or NaN."""

    title: str
    start: str
    lines: dict[str, Array]
    band: Array | None  # (points, 3): with an interval's lower and upper bound


def shown_series(evaluation: Evaluation) -> list[ShownSeries]:
    """From the series with the largest error to the one with the smallest."""
    errors, dataset, tally, pipeline = (
        evaluation.forecast,
        evaluation.dataset,
        evaluation.tally,
        evaluation.model.preprocessing,
    )
    if not (errors and errors.origins and dataset and evaluation.split and pipeline.forecast):
        return []
    origin, answer = dataset.origins[evaluation.split], last_season(pipeline, dataset.splits[evaluation.split])
    assert isinstance(origin, Forecasts) and answer and tally.example is not None and tally.guess is not None
    series, ends, horizon = origin.series, origin.ends[tally.example], pipeline.forecast.horizon
    ranked, targets, owners, charts = list(errors.by_series) or [0], Targets(evaluation.model), series.of(ends), []
    for own in (ranked[n] for n in np.unique(np.linspace(0, len(ranked) - 1, _MOST_SERIES).round().astype(int))):
        rows, counts = np.unique(ends[owners == own], return_counts=True)
        end = rows[counts == counts.max()][-1]  # the latest with a whole horizon
        chosen = np.flatnonzero(ends == end)
        steps = np.arange(1, horizon + 1) if origin.steps is None else origin.steps[tally.example[chosen]]
        past = min(max(3 * horizon, pipeline.forecast.season + horizon, 30), _MOST_ROWS)
        shown = np.arange(max(end - past, series.starts[own]), end + steps.max() + 1)
        guesses = {"forecast": tally.guess[chosen], "baseline": answer(tally.example[chosen])}
        lines = {"actual": np.c_[shown - end, series.values[0][shown]]}
        lines |= {name: np.c_[steps, _first(targets.in_own_units(found), steps)] for name, found in guesses.items()}
        bounds = None if tally.scores is None else targets.bounds(tally.scores[chosen])
        band = np.column_stack([steps, *(_first(bound, steps) for bound in bounds)]) if bounds else None
        title = ": ".join(filter(None, [series.name(own), pipeline.forecast_columns[0]]))
        charts.append(ShownSeries(title, series.time(series.times, end), lines, band))
    return charts


def _first(values: Array, steps: Array) -> Array:
    return values.reshape(len(steps), -1)[:, 0]
