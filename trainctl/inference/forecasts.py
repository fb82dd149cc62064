"""A forecast's predictions in either shape: a row with all the steps after a row of data, or a dated row for each."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import OUTPUT, UsageError
from trainctl.core.examples import Examples
from trainctl.data.forecast import Forecasts, step_names
from trainctl.inference.batches import Batch
from trainctl.inference.prediction import Columns, Prediction, Predictions, Table
from trainctl.inference.targets import level_names
from trainctl.store.task import Task

Results = Iterator[tuple[Batch, Predictions]]


class Future(Table):
    """A row for each series and each step after its last value."""

    def __init__(self, results: Iterable[tuple[Batch, Predictions]]) -> None:
        parts = [batch.places | found.columns() for batch, found in results]
        self._columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def columns(self) -> Columns:
        return {name: cells.tolist() if cells.dtype.kind in "OU" else cells for name, cells in self._columns.items()}

    def __repr__(self) -> str:
        return f"Future({self._columns})"


def check_forecasts(task: Task) -> None:
    if not task.preprocessing.forecast:
        raise UsageError("This model is no forecast, so it has no future to predict. See `trainctl init --forecast`.")


def steps_in_a_row(batch: Batch) -> int:
    """How many consecutive examples make one row of predictions."""
    return batch.origin.together if isinstance(batch.origin, Forecasts) else 1


def first_steps(batch: Batch) -> Batch:
    """With one example for each row of predictions."""
    if (steps := steps_in_a_row(batch)) == 1:
        return batch
    examples = batch.examples.subset(batch.examples.indices[::steps])
    return dataclasses.replace(batch, examples=examples, first=batch.first // steps)


def joined_steps(task: Task, values: Array, steps: int, levels: int | None = None) -> Array:
    """As a network that predicts them at once would give them: by level, then by step, then by target."""
    by_level = values.reshape(len(values) // steps, steps, levels or task.loss.outputs_per_label, -1)
    return by_level.swapaxes(1, 2).reshape(len(by_level), -1)


def names_in_a_row(task: Task) -> list[str]:
    """The names of the predictions for all the steps after a row."""
    pipeline = task.preprocessing
    assert pipeline.forecast is not None
    return level_names(step_names(list(pipeline.forecast_columns), pipeline.forecast.horizon), _levels(task))


def in_rows(task: Task, found: Prediction, steps: int) -> Prediction:
    if steps == 1:
        return found
    outputs, levels = joined_steps(task, found.outputs, steps), len(_levels(task)) or 1
    return _reshaped(found, names_in_a_row(task), outputs, lambda own: joined_steps(task, own, steps, levels))


def dated(task: Task, results: Results) -> Results:
    """For examples that follow each series' last value."""
    forecast = task.preprocessing.forecast
    assert forecast is not None
    for batch, by_output in results:
        origin, examples, found = batch.origin, batch.examples.indices, by_output[OUTPUT]
        assert isinstance(origin, Forecasts)
        if origin.steps is None:
            examples, found = examples.repeat(forecast.horizon), _by_step(task, found, forecast.horizon)
            ends, ahead = origin.ends[examples], np.arange(len(examples)) % forecast.horizon + 1
            steps = origin.series.lasts[origin.series.of(ends)] + ahead - ends
        else:
            steps = origin.steps[examples]
        places = origin.places(forecast.step, examples, steps) | ({} if forecast.step else {"step": steps})
        rows = Examples({}, None, np.arange(len(examples)))
        yield Batch(rows, None, None, None, places, batch.first), Predictions({OUTPUT: found})


def _by_step(task: Task, found: Prediction, steps: int) -> Prediction:
    """The reverse of `in_rows`, but for the raw outputs."""
    if steps == 1:
        return found
    levels, columns = _levels(task), list(task.preprocessing.forecast_columns)

    def apart(values: Array) -> Array:
        rows = values.reshape(len(values), len(levels) or 1, steps, -1).swapaxes(1, 2).reshape(len(values) * steps, -1)
        return rows[:, 0] if rows.shape[1] == 1 else rows

    return _reshaped(found, level_names(columns, levels), found.outputs, apart)


def _reshaped(found: Prediction, names: list[str], outputs: Array, change: Callable[[Array], Array]) -> Prediction:
    lower, upper = (None if own is None else change(own) for own in (found.lower, found.upper))
    form = found.form._replace(names=names)
    return Prediction(change(found.predictions), None, outputs, None, form, lower=lower, upper=upper)


def _levels(task: Task) -> list[str]:
    """The levels that the predictions have. An interval's bounds are apart from them."""
    return [] if task.scoring and task.scoring.widening else task.loss.level_names
