"""What each member of a run trains on. Nothing that it uses is fitted on the labels of the fold that scores it."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trainctl.config import Config
from trainctl.core.examples import Column, Examples
from trainctl.data.dataset import Dataset
from trainctl.data.encoders.scale import Scale
from trainctl.data.settings import MOST_FOLDS
from trainctl.nn.checks import real_values
from trainctl.nn.layers.piecewise import Rescale
from trainctl.runs.history import History
from trainctl.store.checkpoints import Checkpoint, Method
from trainctl.store.task import Task, in_member_units, scales_by_output
from trainctl.store.tensor_file import DamagedFileError

MemberScale = tuple[list[float], list[float]]  # a factor and an offset for each target
_SMALL_BATCH_WORK = 100_000_000  # multiply-adds, below which a member gains little from more threads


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
        return History(config, start.parsed_records(), start.method.start)

    if not (folds := config.data.folds):
        return [Member(None, config, task, dataset, origin, history(origin))]
    members, scales = [], rescales(origin.method)
    if scales and (len(scales) != folds or task.preprocessing.target_std is None):
        raise DamagedFileError(origin.path, "its member_scales do not fit its folds and targets")
    for fold in range(folds):
        own, data, scale = task, dataset.member(fold), scales[fold] if scales else None
        training = data.splits["train"]
        if origin.method.blind_folds:
            own = own.with_class_weights(training)
        if scale:
            own = replace(own, preprocessing=in_member_units(task.preprocessing, scale))
            data = replace(
                data,
                splits=data.splits | {"train": _standardised(training, scales_by_output(task.preprocessing, scale))},
            )
        start = origin.member(fold) if origin.members else origin
        seeded = replace(config, seed=(config.seed * MOST_FOLDS + fold) % 2**63)  # no member of another seed's has it
        members.append(Member(fold, seeded, own, data, start, history(start), scale))
    for member in members[: config.train.exempt_folds]:
        member.history.is_exempt = True
    for member in members if origin.method.blind_folds else ():
        member.history.others = [other.history for other in members if other is not member]
    return members


def side_by_side(members: int, threads: int, batch_work: int) -> int:
    """How many members should train at a time, sharing the threads."""
    gain = 0.5 if batch_work < _SMALL_BATCH_WORK else 0.85  # n threads make a member n ** gain times as fast
    return min(range(1, min(members, threads) + 1), key=lambda n: -(-members // n) / (threads // n) ** gain)


def rescales(method: Method) -> list[Rescale]:
    return [Rescale(factor=tuple(factors), offset=tuple(offsets)) for factors, offsets in method.member_scales]


def fitted_scales(task: Task, dataset: Dataset, folds: int) -> list[MemberScale]:
    """The run's targets are standardised on every fold. Each member standardises them again, on those it trains on."""
    counts = {name: len(task.preprocessing.of_output(name).target_scales) for name in task.preprocessing.targets}
    scaled = [name for name, count in counts.items() if count]
    if not scaled or any(task.network.output_nodes[name].shape.features % counts[name] for name in scaled):
        return []
    scales = []
    for fold in range(folds):
        training = dataset.member(fold).splits["train"]
        columns = [own for name in scaled for own in _scales(training.of_output(name))]
        scales.append(([own.std for own in columns], [own.mean for own in columns]))
    return scales


def _scales(examples: Examples) -> list[Scale]:
    """Of each column of the labels."""
    labels = examples.labels
    assert labels is not None
    rows, owners = map(np.concatenate, zip(*real_values(labels, examples.indices), strict=True))
    weights = None if examples.weights is None else examples.weights[owners]
    return [Scale.of(column * labels.scale, weights) for column in rows.reshape(len(rows), -1).astype(np.float64).T]


def _standardised(examples: Examples, scales: dict[str, Rescale]) -> Examples:
    def standardised(name: str, labels: Column) -> Column:
        if name not in scales:
            return labels
        values = (labels.values * labels.scale - np.array(scales[name].offset)) / np.array(scales[name].factor)
        return replace(labels, values=values.astype(np.float32), scale=1.0)

    return examples.with_labels(standardised)
