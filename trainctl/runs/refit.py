"""`train.refit`: the configs of a run's two trainings, and the result that they make together."""

from dataclasses import replace as with_fields

import numpy as np
from msgspec.structs import replace

from trainctl.config import Config
from trainctl.data.settings import DataSettings
from trainctl.runs.observer import RunResult, Status
from trainctl.store.task import Task


def first_config(config: Config) -> Config:
    """Beside `refit`, folds are the refit's alone."""
    return replace(config, data=replace(config.data, folds=None)) if config.train.refit else config


def is_refit_due(config: Config, status: Status | None, updates: int) -> bool:
    """A refit is due once the first training has come to its own end, with updates to spare."""
    has_updates = config.train.max_updates is None or updates < config.train.max_updates
    return bool(config.train.refit) and status in ("finished", "early_stopped") and has_updates


def refit_data(data: DataSettings) -> DataSettings:
    """Without folds, None would bring back a named data set's own validation split."""
    return replace(data, validation=None if data.folds else 0.0)


def refit_config(config: Config, first: RunResult) -> Config:
    """One network trains for as many epochs as the first one's model had. An ensemble finds its own."""
    train = replace(config.train, refit=None)
    if train.max_updates is not None:
        train = replace(train, max_updates=train.max_updates - first.updates)
    if not config.data.folds:
        train = replace(train, epochs=first.record.get("epoch", 0), early_stopping=None)
    return replace(config, data=refit_data(config.data), train=train)


def refit_task(task: Task, first: Task | None) -> Task:
    """It has the thresholds and widenings that the `first` training's validation split chose, if there was one."""
    outputs = list(task.outputs)
    for place, (name, earlier) in enumerate(first.by_name.items() if first else ()):
        if first and (chosen := earlier.scoring) and chosen.is_tuned and (own := outputs[place].scoring):
            own = replace(own, threshold=chosen.threshold, positive=chosen.positive, is_tuned=False)
            if chosen.widening and own.widening:  # the refit standardises its targets again
                then, now = (each.preprocessing.of_output(name).target_std for each in (first, task))
                offset = np.array(chosen.widening.offset) * (1 if then is None or now is None else then / now)
                own = replace(
                    own, widening=replace(chosen.widening, offset=tuple(offset.tolist()), floor=own.widening.floor)
                )
            outputs[place] = replace(outputs[place], scoring=own)
    return replace(task, outputs=tuple(outputs))


def combined(first: RunResult, refit: RunResult) -> RunResult:
    """An ensemble's out-of-fold scores are left out: its folds ignore `order_by`."""
    about = {key: refit.record[key] for key in ("epoch", "examples", "folds") if key in refit.record}
    return with_fields(
        first,
        status=refit.status if refit.status in ("max_updates", "stopped") else first.status,
        updates=first.updates + refit.updates,
        test=refit.test,
        baseline=first.baseline | {key: value for key, value in refit.baseline.items() if key in refit.test},
        refit=about | {"updates": refit.updates},
    )
