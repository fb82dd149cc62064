"""A forecast's mean absolute error beside its baseline's, for each step ahead and for each series."""

from typing import NamedTuple

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.examples import Examples
from trainctl.data.batch import Origin
from trainctl.data.forecast import Forecasts, Series
from trainctl.data.pipeline import Pipeline
from trainctl.runs.baseline import last_season
from trainctl.training.tally import Tally


class ErrorRow(NamedTuple):
    name: str
    targets: int
    mae: float
    baseline_mae: float


class ForecastErrors:
    """Summed over the pieces of one file. Several target columns are averaged, as the metric `mae` does."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._series: Series | None = None
        self._sums = [np.zeros((3, 0)), np.zeros((3, 0))]  # by step and by series: targets, and both errors
        self.origins = 0  # the rows from which forecasts start

    def add(self, examples: Examples, origin: Origin | None, tally: Tally) -> None:
        pipeline = self._pipeline
        if not (pipeline.forecast and isinstance(origin, Forecasts) and (answer := last_season(pipeline, examples))):
            return
        assert tally.example is not None and tally.truth is not None and tally.guess is not None
        horizon, ends, scale = pipeline.forecast.horizon, origin.ends[tally.example], pipeline.target_std
        steps = np.arange(horizon) if origin.steps is None else origin.steps[tally.example, None] - 1
        steps, series = np.broadcast_arrays(steps, origin.series.of(ends)[:, None])
        errors = [
            (np.abs(guess - tally.truth) * (1 if scale is None else scale)).reshape(steps.size, -1).mean(axis=1)
            for guess in (tally.guess, answer(tally.example))
        ]
        for place, (keys, count) in enumerate(((steps, horizon), (series, origin.series.size))):
            sums = np.array([np.bincount(keys.ravel(), own, count) for own in (None, *errors)])
            self._sums[place] = sums + (self._sums[place] if self._series else 0)
        self._series, self.origins = origin.series, self.origins + len(np.unique(ends))

    @property
    def by_step(self) -> dict[int, ErrorRow]:
        return {step + 1: ErrorRow(str(step + 1), *row) for step, row in _means(self._sums[0]).items()}

    @property
    def by_series(self) -> dict[int, ErrorRow]:
        """By their numbers, with the largest error first. Empty if no column tells series apart."""
        if not (series := self._series) or not series.names:
            return {}
        means = sorted(_means(self._sums[1]).items(), key=lambda item: -item[1][1])
        return {own: ErrorRow(", ".join(map(str, self.cells(own).values())), *row) for own, row in means}

    def cells(self, series: int) -> dict[str, object]:
        assert self._series is not None
        return {column: cells.item(series) for column, cells in self._series.names.items()}


def _means(sums: Array) -> dict[int, tuple[int, float, float]]:
    return {
        place: (int(count), ours / count, theirs / count)
        for place, (count, ours, theirs) in enumerate(sums.T.tolist())
        if count
    }
