"""The tensors that a new run works out from its training split, in place of drawing them."""

from collections.abc import Collection

import numpy as np

from trainctl.core.arrays import Array, thinned
from trainctl.core.errors import OUTPUT, ConfigError
from trainctl.core.examples import Examples
from trainctl.data.dataset import Dataset
from trainctl.data.pipeline import Pipeline
from trainctl.nn.layers.base import Mode, Node
from trainctl.nn.network import Network
from trainctl.runs.rules import Rules
from trainctl.store.task import Task
from trainctl.training.scoring import HALF, fitted_scoring

MOST_INPUTS = 2000
_SAMPLED_VALUES = 2**23
_PENALTIES = np.logspace(-10, 0, 21)  # as shares of the largest squared singular value


def tensors_from_data(task: Task, rules: Rules, dataset: Dataset) -> dict[str, Array]:
    """The `least_squares` layers; and for counts the last bias, so that predictions start at the mean and not at 1."""
    by_least_squares, found = rules.started_from_data(), dict[str, Array]()
    for name, output in task.by_name.items():
        if not output.loss.takes_counts:
            continue
        own = task.of_output(name)
        if any(tensor in by_least_squares for node in own.network.live_nodes for tensor in node.tensors.values()):
            raise ConfigError("least_squares cannot fit poisson's outputs, which are logs. Remove it.", ("params",))
        node, training = own.network.output_node, dataset.splits["train"].of_output(name)
        is_linear = node.layer.type_name == "dense" and getattr(node.layer, "activation", None) in (None, "none")
        if is_linear and (bias := node.tensors.get("bias")) and bias not in rules.initializers():
            mean = np.array(fitted_scoring(HALF, output.loss, own.label_width, training).mean_label)
            found |= {bias: output.loss.outputs_for(mean).astype(np.float32)} if mean.size else {}
    return found | _least_squares(task.network, by_least_squares, dataset)


def _least_squares(network: Network, names: Collection[str], dataset: Dataset) -> dict[str, Array]:
    """`init: least_squares` starts a dense layer as the best linear model.

    In a forecast it reads only the targets' own past: with a date's trend, say, it would not extrapolate well.
    """
    found = dict[str, Array]()
    for node in (node for node in network.nodes if not set(names).isdisjoint(node.tensors.values())):
        served = (name for name in network.output_nodes if node in network.of_output(name).live_nodes)
        own = dataset.of_output(next(served, OUTPUT))
        examples = own.splits["train"]
        labels, width = examples.labels, node.input_shapes[0].size
        matrix = node.shape.size, width
        is_dense = "weight" in node.tensors and network.tensors[node.tensors["weight"]].shape == matrix
        levels = node.shape.features // labels.shape.features if labels else 0  # as a quantile loss has
        fits = labels and labels.shape.with_features(levels * labels.shape.features) == node.shape
        if not (is_dense and labels and fits and own.preprocessing.target_kind == "numbers"):
            raise ConfigError(
                f"least_squares needs a dense layer with one output per numeric target, but {node.name} is not one.",
                ("params",),
            )
        used = np.flatnonzero(np.resize(_is_read(dataset.preprocessing), width))
        if len(used) > MOST_INPUTS:
            raise ConfigError(
                f"least_squares takes up to {MOST_INPUTS:,} inputs, but {node.name} has {len(used):,}.", ("params",)
            )
        rows = thinned(examples.indices, _SAMPLED_VALUES, width)
        counts = ~np.isnan(labels.padded(rows).reshape(len(rows), -1)[:, 0])
        chosen = examples.subset(rows[counts if examples.weights is None else counts & (examples.weights[rows] > 0)])
        x = np.array(_values(network, node.inputs[0], node, chosen), np.float64).reshape(len(chosen), -1)
        weight, y = np.zeros(matrix, np.float32), labels.padded(chosen.indices).astype(np.float64)
        weights = np.ones(len(x)) if examples.weights is None else examples.weights[chosen.indices].astype(np.float64)
        weight[:, used], bias = _ridge(x[:, used], np.tile(y, levels), weights, "bias" in node.tensors)
        found |= {node.tensors["weight"]: weight, node.tensors.get("bias", ""): bias.astype(np.float32)}
    return {name: found[name] for name in names if name in found}


def _is_read(stored: Pipeline) -> list[bool]:
    widths = stored.widths.items() if stored.forecast else ()
    return [column in stored.forecast_columns for column, width in widths for _ in range(width)] or [True]


def _values(network: Network, name: str, reader: Node, examples: Examples) -> list[Array]:
    if name in network.inputs:
        column = examples.inputs[name]
        rows = column.padded(examples.indices)
        return (
            list(rows)
            if column.lengths is None
            else [r[:n] for r, n in zip(rows, column.lengths[examples.indices], strict=True)]
        )
    node = next(node for node in network.nodes if node.name == name)
    if node.tensors:
        raise ConfigError(
            f"least_squares allows no layer with weights before it, but {reader.name} reads the data through {name}, "
            "which has weights.",
            ("params",),
        )
    batch = list(zip(*(_values(network, source, reader, examples) for source in node.inputs), strict=True))
    return node.layer.reference(node, batch, {}, Mode())


def _ridge(x: Array, y: Array, weights: Array, has_bias: bool) -> tuple[Array, Array]:
    """The weight and the bias, under the penalty with the least error by generalised cross-validation."""
    x_mean, y_mean = (np.average(values, 0, weights) * has_bias for values in (x, y))
    x, y = (values * np.sqrt(weights)[:, None] for values in (x - x_mean, y - y_mean))
    left, singular, right = np.linalg.svd(x, full_matrices=False)
    along, total = left.T @ y, np.square(y).sum()
    penalties = _PENALTIES[:, None] * max(singular[0] ** 2, 1e-30)
    kept = singular**2 / (singular**2 + penalties)
    errors = total - ((2 - kept) * kept) @ np.square(along).sum(axis=1)
    penalty = penalties[np.argmin(errors / (len(x) - has_bias - kept.sum(axis=1)).clip(1e-9) ** 2)]
    weight = (along.T * singular / (singular**2 + penalty)) @ right
    return weight, y_mean - weight @ x_mean
