"""What `inference.targets` makes of a raw output, as ONNX operators."""

import math

import numpy as np

from trainctl.core.shapes import Shape
from trainctl.inference.targets import Targets
from trainctl.interop.onnx.builder import Builder, Dims, Padded
from trainctl.interop.onnx.operations import EXPORTERS
from trainctl.ir.expression import as_map, parse
from trainctl.ir.graph import Value
from trainctl.nn.losses import Formula, Poisson, Quantile
from trainctl.nn.outputs import score_name
from trainctl.store.task import Task
from trainctl.training.intervals import Widening


def add_predictions(graph: Builder, task: Task, output: str, raw: str) -> None:
    """For a task with one output. The graph's outputs have the shapes of a `Prediction`'s arrays."""
    graph.scope, targets = score_name(output, "prediction"), Targets(task)
    z = raw if task.network.output.kind == "vector" else graph.op("Flatten", raw)
    if not targets.has_probabilities:
        count = len(targets.form.names)
        for name, values in _numbers(graph, task, targets, z).items():
            values = values if count > 1 else graph.op("Squeeze", values, graph.integers([1]))
            graph.output(score_name(output, name), values, np.float64, ["batch", count] if count > 1 else ["batch"])
        return
    chosen = _chosen(graph, targets, z)
    dims: Dims = ["batch", targets.width] if targets.is_multi_label else ["batch"]
    if has_names := targets.has_classes and task.preprocessing.class_names is not None:
        chosen = graph.op("Gather", graph.constant(f"{graph.scope}/classes", np.array(targets.names, object)), chosen)
    graph.output(score_name(output, "prediction"), chosen, object if has_names else np.int64, dims)
    z = graph.op("Concat", graph.op("Neg", z), z, axis=1) if targets.is_sigmoid and targets.width == 1 else z
    probabilities = graph.op("Sigmoid" if targets.is_sigmoid else "Softmax", z)
    graph.output(score_name(output, "probabilities"), probabilities, np.float32, ["batch", len(targets.names)])


def _chosen(graph: Builder, targets: Targets, z: str) -> str:
    """Each example's class, or 0 or 1 for each label."""
    scoring = targets.scoring
    if not (targets.is_sigmoid or scoring.has_threshold):
        return graph.op("ArgMax", z, axis=1, keepdims=0)
    margins = z if targets.is_multi_label else graph.op("Gather", z, graph.integers(-1), axis=1)
    if not targets.is_sigmoid:
        margins = graph.op("Sub", margins, graph.op("Gather", z, graph.integers(0), axis=1))
    compare, cut = ("Greater", scoring.cut) if scoring.positive else ("GreaterOrEqual", -scoring.cut)
    return graph.cast(graph.op(compare, graph.cast(margins, np.float64), graph.doubles(cut)), np.int64)


def _numbers(graph: Builder, task: Task, targets: Targets, z: str) -> dict[str, str]:
    """Float64 (N, names), in the target's own units."""
    loss, mean, count = task.loss, task.preprocessing.target_mean, len(targets.form.names)

    def in_own_units(values: str) -> str:
        if mean is None:
            return values
        scaled = graph.op("Mul", values, graph.doubles(targets.scales[:count]))
        return graph.op("Add", scaled, graph.doubles(np.resize(mean, count)))

    if isinstance(loss, Formula | Poisson) and loss.prediction != "z":
        graph.values[row := Value(Shape("vector", (targets.width,)))] = Padded(z)
        formula = as_map(parse(loss.prediction), {"z": row}, row.width)
        z = EXPORTERS[type(formula)](graph, formula).name
    elif isinstance(loss, Quantile):
        by_level = graph.op("Reshape", z, graph.integers([0, len(loss.levels), task.label_width]))
        z = graph.op(
            "Flatten", graph.op("TopK", by_level, graph.integers([len(loss.levels)]), others=1, axis=1, largest=0)
        )
    z = graph.cast(z, np.float64)
    if not (widening := targets.scoring.widening):
        return {"prediction": in_own_units(z)}
    prediction, lower, upper, floor = _bounds(graph, widening, z)
    lower = graph.op("Where", graph.op("Equal", lower, floor), graph.doubles(0), in_own_units(lower))
    return {"prediction": in_own_units(prediction), "lower": lower, "upper": in_own_units(upper)}


def _bounds(graph: Builder, widening: Widening, z: str) -> tuple[str, str, str, str]:
    """The mean, the two `Widening.bounds`, and the lower one's floor."""
    width, halve = len(widening.factor), graph.doubles(0.5)
    mean, low, high = (
        graph.op("Slice", z, *map(graph.integers, ([start], [start + width], [1]))) for start in (0, width, 2 * width)
    )
    middle = graph.op("Mul", graph.op("Add", low, high), halve)
    half = graph.op("Mul", graph.op("Abs", graph.op("Sub", high, low)), halve)
    half = graph.op("Add", graph.op("Mul", half, graph.doubles(widening.factor)), graph.doubles(widening.offset))
    half = graph.op("Max", half, graph.doubles(0))
    floor = graph.doubles([-math.inf if own is None else own for own in widening.floor])
    lower = graph.op("Min", graph.op("Max", graph.op("Sub", middle, half), floor), mean)
    return mean, lower, graph.op("Max", graph.op("Add", middle, half), mean), floor
