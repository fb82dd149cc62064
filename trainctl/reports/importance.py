"""How much a model relies on each column of its table: the rise in its loss when that column is shuffled."""

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.examples import Column, Examples, longest_lengths
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Pipeline
from trainctl.runs.evaluate import Evaluation, scorers

Parts = list[tuple[str, slice | None]]  # of a column: inputs, each with the features that are the column's, or whole

_MOST_ROWS, _FEWEST_ROWS = 5000, 100
_MOST_WORK = 200_000_000_000  # multiply-adds: a few seconds
_MOST_VALUES = 1 << 24  # in the sample
_WORK_TO_COPY = 100  # a value, in multiply-adds
_MOST_PASSES = 2000


def column_importance(evaluation: Evaluation, threads: int | None = None) -> dict[str, float]:
    """The largest first. Empty without two columns of a table, or if even a few rows would take long."""
    from trainctl.training.evaluation import Evaluator

    model, dataset, split = evaluation.model, evaluation.dataset, evaluation.split
    assert dataset is not None and split is not None
    if model.preprocessing.format != "table" or len(columns := _columns(model.preprocessing)) < 2:
        return {}
    members = scorers(model, dataset, split)[: max(1, _MOST_PASSES // len(columns))]
    network, lengths = members[0][0].network, longest_lengths(dataset.splits[split])
    values = sum(shape.size for shape in network.inputs.values())
    work = network.work * (1 if lengths is None else lengths.mean() / lengths.max()) + _WORK_TO_COPY * values
    if (count := min(_MOST_ROWS, _MOST_VALUES // values, int(_MOST_WORK / work / len(columns)))) < _FEWEST_ROWS:
        return {}
    random, rises, targets = np.random.default_rng(0), np.zeros(len(columns)), 0.0
    for member, own in members:
        # A small split's rows come several times, each with another row's value.
        rows = np.resize(random.permutation(own.indices), -(-count // len(members)))
        assert own.labels is not None
        inputs, donors = {name: _taken(column, rows) for name, column in own.inputs.items()}, random.permutation(rows)
        others = {name: _taken(column, donors) for name, column in own.inputs.items()}
        sample = Examples(
            inputs,
            _taken(own.labels, rows),
            np.arange(len(rows)),
            weights=None if own.weights is None else own.weights[rows],
        )
        evaluator = Evaluator(member.module(threads), [replace(member.objectives()[0], keep_scores=False)], sample)
        targets += (intact := evaluator.run()).targets
        for place, parts in enumerate(columns.values()):
            shuffled = {name: _mixed(inputs[name], others[name], features) for name, features in parts}
            evaluator.take(replace(sample, inputs=inputs | shuffled))
            rises[place] += evaluator.run().loss_sum - intact.loss_sum
    if not targets or not np.isfinite(rises).all():
        return {}
    return dict(sorted(zip(columns, (rises / targets).tolist(), strict=True), key=lambda item: -item[1]))


def _columns(pipeline: Pipeline) -> dict[str, Parts]:
    columns, start = dict[str, Parts](), 0
    for column, width in pipeline.widths.items():
        columns[column] = [(DEFAULT_INPUT, slice(start, start := start + width))]
    if pipeline.summary:  # a target's past also comes through the other inputs, which no shuffle could keep in step
        columns = {column: parts for column, parts in columns.items() if column not in pipeline.summary.targets}
    for name in pipeline.encoders:
        columns.setdefault(" + ".join(pipeline.encoders[pipeline.word_features.get(name, name)].columns), []).append(
            (name, None)
        )
    return columns


def _taken(column: Column, rows: Array) -> Column:
    values = column.padded(rows)
    if column.lengths is None:
        return Column(values, column.shape)
    return Column.from_padded(values, column.shape, column.lengths[rows])


def _mixed(own: Column, other: Column, features: slice | None) -> Column:
    if features is None:
        return other
    values = own.values.copy()
    values[..., features] = other.values[..., features]
    return replace(own, values=values)
