"""The operations of a table's usual model as ONNX operators: bins at its start, and the folds' mean at its end."""

import math
from dataclasses import replace

import numpy as np

from trainctl.interop.onnx.builder import Builder, Padded
from trainctl.interop.onnx.operations import exports, feature_axis
from trainctl.ir.constants import SOFT_LIMIT
from trainctl.ir.operations.average import MeanProbability
from trainctl.ir.operations.bins import Bins


@exports(MeanProbability)
def _mean_probability(graph: Builder, operation: MeanProbability) -> Padded:
    x, axis, width = graph[operation.x], feature_axis(operation.x), operation.y.width
    members = [
        graph.op("Slice", x.name, *map(graph.integers, ([start], [start + width], [axis])))
        for start in range(0, operation.x.width, width)
    ]

    def log_sum(logarithms: list[str]) -> str:
        stacked = graph.op("Concat", *(graph.op("Unsqueeze", term, graph.integers([0])) for term in logarithms), axis=0)
        return graph.op("ReduceLogSumExp", stacked, axes=[0], keepdims=0)

    def log_sum_of_sigmoids(negated: list[str]) -> str:
        return log_sum([graph.op("Neg", graph.op("Softplus", scores)) for scores in negated])

    if operation.function == "softmax":
        total = log_sum([graph.op("LogSoftmax", scores, axis=axis) for scores in members])
        return replace(x, name=graph.op("Sub", total, graph.number(math.log(len(members)))))
    yes, no = log_sum_of_sigmoids([graph.op("Neg", scores) for scores in members]), log_sum_of_sigmoids(members)
    return replace(x, name=graph.op("Sub", yes, no))


@exports(Bins)
def _bins(graph: Builder, operation: Bins) -> Padded:
    table, x, parts = operation.table, graph[operation.x], []
    cuts = np.split(np.arange(len(table.sources)), [table.ramps, table.ramps + table.copies])
    for kind, outputs in zip(("ramps", "copies", "flags"), cuts, strict=True):
        if not len(outputs):
            continue
        sources, lows, highs, centres, gains = (
            graph.constant(f"{graph.scope}/{kind}/{name}", getattr(table, name)[outputs])
            for name in ("sources", "lows", "highs", "centres", "gains")
        )
        values = graph.op("Gather", x.name, sources, axis=-1)
        missing = graph.op("IsNaN", values)
        if kind == "flags":
            parts.append(graph.cast(missing, np.float32))
            continue
        values = graph.op("Min", graph.op("Max", values, lows), highs) if kind == "ramps" else values
        z = graph.op("Mul", graph.op("Sub", values, centres), gains)
        if kind == "copies":
            z = graph.op("Clip", z, graph.number(-1e9), graph.number(1e9))  # so that its square is finite
            squares = graph.op("Mul", graph.op("Mul", z, z), graph.number(SOFT_LIMIT**-2))
            z = graph.op("Div", z, graph.op("Sqrt", graph.op("Add", squares, graph.number(1.0))))
        parts.append(graph.op("Where", missing, graph.number(0.0), z))
    return replace(x, name=graph.op("Concat", *parts, axis=-1))
