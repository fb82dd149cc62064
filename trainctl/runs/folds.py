"""What each member of a run trains on. Nothing that it uses is fitted on the labels of the fold that scores it."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trainctl.config import Config
from trainctl.core.arrays import Array
from trainctl.core.examples import Examples
from trainctl.data.dataset import Dataset
from trainctl.data.settings import MOST_FOLDS
from trainctl.nn.checks import real_values
from trainctl.nn.layers.piecewise import Rescale
from trainctl.runs.history import History
from trainctl.store.checkpoints import Checkpoint, Method
from trainctl.store.task import Task, class_weights, in_member_units
from trainctl.store.tensor_file import DamagedFileError

Scale = tuple[list[float], list[float]]  # a factor and an offset for each target


class Member(NamedTuple):
    fold: int | None  # None in a run without folds
    config: Config
    task: Task  # as it trains. It is validated on the run's, so that the members' scores add up
    dataset: Dataset
    origin: Checkpoint
    history: History
    scale: Rescale | None = None  # from the units of its training labels to the run's


def members_of(config: Config, task: Task, dataset: Dataset, origin: Checkpoint) -> list[Member]:
    def history(start: Checkpoint) -> History:
        return History(config, task.metrics, start.parsed_records())

    if not (folds := config.data.folds):
        return [Member(None, config, task, dataset, origin, history(origin))]
    members, scales = [], rescales(origin.method)
    if scales and (len(scales) != folds or task.preprocessing.target_std is None):
        raise DamagedFileError(origin.path, "its member_scales do not fit its folds and targets")
    for fold in range(folds):
        own, data, scale = task, dataset.member(fold), scales[fold] if scales else None
        training = data.splits["train"]
        if origin.method.blind_folds:
            names, outputs = task.preprocessing.class_names, task.network.output.features
            own = replace(own, class_weights=class_weights(task.loss, names, outputs, training))
        if scale:
            own = replace(own, preprocessing=in_member_units(task.preprocessing, scale))
            data = replace(data, splits=data.splits | {"train": _standardised(training, scale)})
        start = origin.member(fold) if origin.members else origin
        seeded = replace(config, seed=(config.seed * MOST_FOLDS + fold) % 2**63)  # no member of another seed's has it
        members.append(Member(fold, seeded, own, data, start, history(start), scale))
    for member in members[: config.train.exempt_folds]:
        member.history.is_exempt = True
    for member in members if origin.method.blind_folds else ():
        member.history.others = [other.history for other in members if other is not member]
    return members


def rescales(method: Method) -> list[Rescale]:
    return [Rescale(factor=tuple(factors), offset=tuple(offsets)) for factors, offsets in method.member_scales]


def fitted_scales(task: Task, dataset: Dataset, folds: int) -> list[Scale]:
    """The run's targets are standardised on every fold. Each member standardises them again, on those it trains on."""
    std = task.preprocessing.target_std
    if std is None or len(std) != task.network.output.features:
        return []
    scales = []
    for fold in range(folds):
        values = _labels(dataset.member(fold).splits["train"])
        varies = np.nanmin(values, axis=0) < np.nanmax(values, axis=0)
        scales.append((np.where(varies, np.nanstd(values, axis=0), 1).tolist(), np.nanmean(values, axis=0).tolist()))
    return scales


def _labels(examples: Examples) -> Array:
    """(targets, outputs)"""
    labels = examples.labels
    assert labels is not None
    rows = np.concatenate([rows for rows, _ in real_values(labels, examples.indices)], dtype=np.float64)
    return rows.reshape(len(rows), -1) * labels.scale


def _standardised(examples: Examples, scale: Rescale) -> Examples:
    labels = examples.labels
    assert labels is not None
    values = (labels.values * labels.scale - np.array(scale.offset)) / np.array(scale.factor)
    return replace(examples, labels=replace(labels, values=values.astype(np.float32), scale=1.0))
