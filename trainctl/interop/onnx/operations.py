"""Each operation of an eval-mode forward pass as ONNX operators. A layer that is built from them needs nothing here."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trainctl.core.arrays import Array
from trainctl.interop.onnx.builder import Builder, Padded
from trainctl.ir.graph import Operation, Value, Weight
from trainctl.ir.operations.broadcast import Broadcast
from trainctl.ir.operations.convolution import Convolution
from trainctl.ir.operations.lookup import Lookup, ResizedPositions, StepNumbers
from trainctl.ir.operations.norms import BatchNorm, LayerNorm, RMSNorm
from trainctl.ir.operations.pooling import LastStep, Pool
from trainctl.ir.operations.product import Product
from trainctl.ir.operations.recurrent import Recurrence
from trainctl.ir.operations.shapes import Columns, Concat, Reshape, Transpose
from trainctl.ir.operations.upsample import Upsample
from trainctl.ir.sliding_window import Pair, SlidingWindow

Exporter = Callable[[Builder, Any], Padded]
EXPORTERS: dict[type[Operation], Exporter] = {}

# Where each of ONNX's gates (i, o, f, c and z, r, h) lies among ours (i, f, g, o and r, z, n).
_GATE_ORDER = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}
_SWAP_STEPS_AND_FEATURES, _SWAP_EXAMPLES_AND_STEPS = [0, 2, 1], [1, 0, 2]


def exports(*kinds: type[Operation]) -> Callable[[Exporter], Exporter]:
    def register(exporter: Exporter) -> Exporter:
        EXPORTERS.update(dict.fromkeys(kinds, exporter))
        return exporter

    return register


def feature_axis(value: Value) -> int:
    return 1 if value.shape.kind == "image" else -1


def along_features(graph: Builder, numbers: str, value: Value) -> str:
    """One number, or one for each feature, shaped to broadcast over the value."""
    return graph.op("Unsqueeze", numbers, graph.integers([1, 2])) if value.shape.kind == "image" else numbers


@exports(Product)
def _product(graph: Builder, operation: Product) -> Padded:
    x, (weight, *bias) = graph[operation.x], graph.tensors(operation.weight, operation.bias)
    if not operation.x.shape.has_steps:
        return Padded(graph.op("Gemm", x.name, weight, *bias, transB=1))
    # Transposed in the graph, so that a weight tied to an embedding is stored once.
    y = graph.op("MatMul", x.name, graph.op("Transpose", weight, perm=[1, 0]))
    return replace(x, name=graph.op("Add", y, *bias) if bias else y)


@exports(Lookup)
def _lookup(graph: Builder, operation: Lookup) -> Padded:
    ids = graph.masked(graph[operation.ids], graph.integers(0), rank=2)
    return replace(graph[operation.ids], name=graph.op("Gather", *graph.tensors(operation.table), ids))


@exports(Broadcast)
def _broadcast(graph: Builder, operation: Broadcast) -> Padded:
    rows_of, row = graph[operation.rows_of], graph.op("Gather", *graph.tensors(operation.table), graph.integers(0))
    dims = graph.op("Concat", graph.op("Shape", rows_of.name, end=-1), graph.integers([1]), axis=0)
    return replace(rows_of, name=graph.op("Expand", row, dims))


@exports(StepNumbers)
def _step_numbers(graph: Builder, operation: StepNumbers) -> Padded:
    x = graph[operation.x]
    numbers = graph.op("Add", graph.steps(x.name), graph.integers(operation.first))
    return replace(x, name=graph.op("Expand", numbers, graph.op("Shape", x.name, end=2)))


@exports(ResizedPositions)
def _resized_positions(graph: Builder, operation: ResizedPositions) -> Padded:
    (rows, shares), table = operation.blend, operation.table
    blended = np.einsum("sn,snf->sf", shares, graph.stored[table.name][rows])
    positions = graph.derived(table, "resized.{}x{}".format(*operation.new_sides), lambda: blended)
    return Padded(graph.op("Expand", positions, graph.op("Shape", graph[operation.rows_of].name)))


@exports(BatchNorm)
def _batch_norm(graph: Builder, operation: BatchNorm) -> Padded:
    tensors = graph.tensors(operation.weight, operation.bias, operation.running_mean, operation.running_var)
    return Padded(graph.op("BatchNormalization", graph[operation.x].name, *tensors, epsilon=float(operation.epsilon)))


@exports(LayerNorm)
def _layer_norm(graph: Builder, operation: LayerNorm) -> Padded:
    is_image, x = operation.x.shape.kind == "image", graph[operation.x].name
    x = graph.op("Transpose", x, perm=[0, 2, 3, 1]) if is_image else x
    tensors = graph.tensors(operation.weight, operation.bias)
    y = graph.op("LayerNormalization", x, *tensors, epsilon=float(operation.epsilon))
    return replace(graph[operation.x], name=graph.op("Transpose", y, perm=[0, 3, 1, 2]) if is_image else y)


def rms_normalised(graph: Builder, x: str, weight: str, axis: int, epsilon: float) -> str:
    squares = graph.op("ReduceMean", graph.op("Mul", x, x), axes=[axis])
    root = graph.op("Sqrt", graph.op("Add", squares, graph.number(float(epsilon))))
    return graph.op("Div", graph.op("Mul", x, weight), root)


@exports(RMSNorm)
def _rms_norm(graph: Builder, operation: RMSNorm) -> Padded:
    x, weight = graph[operation.x], along_features(graph, graph.tensors(operation.weight)[0], operation.x)
    return replace(x, name=rms_normalised(graph, x.name, weight, feature_axis(operation.x), operation.epsilon))


def aligned(graph: Builder, values: Sequence[Value]) -> tuple[list[str], str | None]:
    """The names of values that are to be joined, and their lengths."""
    names = [graph[value].name for value in values]
    if len({value.lengths for value in values}) > 1:
        # The examples are equally long in every input, but the inputs may be padded to different widths.
        widths = (graph.op("Shape", name, start=1, end=2) for name in names)
        bounds = graph.integers([0]), graph.op("Min", *widths), graph.integers([1])
        names = [graph.op("Slice", name, *bounds) for name in names]
    return names, next((graph[value].lengths for value in values if graph[value].lengths), None)


@exports(Concat)
def _concat(graph: Builder, operation: Concat) -> Padded:
    names, lengths = aligned(graph, operation.parts)
    return Padded(graph.op("Concat", *names, axis=feature_axis(operation.y)), lengths)


@exports(Columns)
def _columns(graph: Builder, operation: Columns) -> Padded:
    x, bounds = graph[operation.x], (operation.first, operation.first + operation.y.width, feature_axis(operation.x))
    return replace(x, name=graph.op("Slice", x.name, *(graph.integers([number]) for number in bounds)))


@exports(Upsample)
def _upsample(graph: Builder, operation: Upsample) -> Padded:
    scales = graph.constant(f"scales/{operation.scale}", np.array([1, 1, *operation.scale], np.float32))
    return Padded(graph.op("Resize", graph[operation.x].name, "", scales, mode="nearest"))


@exports(Reshape)
def _reshape(graph: Builder, operation: Reshape) -> Padded:
    dims = graph.integers([0, *operation.y.shape.dims])  # 0 keeps the batch
    return Padded(graph.op("Reshape", graph[operation.x].name, dims))


@exports(Transpose)
def _transpose(graph: Builder, operation: Transpose) -> Padded:
    return Padded(graph.op("Transpose", graph[operation.x].name, perm=[0, *(axis + 1 for axis in operation.axes)]))


def _slide(graph: Builder, value: Value, window: SlidingWindow, filler: float, apply: Callable[..., str]) -> Padded:
    """Applies an operator with a window. To a sequence, its padding must look like the border that lies there alone."""
    x, dimensions = graph[value], len(value.shape.dims) - 1
    geometry = {
        "kernel_shape": window.size[:dimensions],
        "strides": window.stride[:dimensions],
        "pads": window.before[:dimensions] + window.after[:dimensions],
    }
    if dimensions == 2:
        return Padded(apply(x.name, **geometry))
    channels_first = graph.op("Transpose", graph.masked(x, graph.number(filler)), perm=_SWAP_STEPS_AND_FEATURES)
    y = graph.op("Transpose", apply(channels_first, **geometry), perm=_SWAP_STEPS_AND_FEATURES)
    margin, stride = window.margin(0), window.stride[0]
    if x.lengths is None or (margin, stride) == (-1, 1):
        return Padded(y, x.lengths)
    return Padded(
        y, graph.op("Div", graph.op("Add", x.lengths, graph.integers(margin + stride)), graph.integers(stride))
    )


@exports(Convolution)
def _convolution(graph: Builder, operation: Convolution) -> Padded:
    def convolve(x: str, **geometry: Any) -> str:
        dilations = operation.window.dilation[: len(geometry["strides"])]
        tensors = graph.tensors(operation.weight, operation.bias)
        return graph.op("Conv", x, *tensors, dilations=dilations, group=operation.groups, **geometry)

    return _slide(graph, operation.x, operation.window, 0.0, convolve)


def _recounted(graph: Builder, means: Padded, x: Value, window: SlidingWindow, counted: Pair) -> Padded:
    """Turns means over whole windows into means over the places that count. ONNX can count only all padding or none."""
    y, is_image = means.name, x.shape.kind == "image"
    for axis in range(1 + is_image):
        size, length = window.size[axis], x.shape.dims[axis + is_image]
        if lengths := graph[x].lengths:
            end = graph.op("Add", graph.column(lengths), graph.integers(counted[axis]))
            positions = graph.steps(means.name)
        else:
            end = graph.integers(length + counted[axis])
            positions = graph.integers(list(range(window.positions(length, axis))))
        starts = graph.op("Mul", positions, graph.integers(window.stride[axis]))
        starts = graph.op("Sub", starts, graph.integers(window.before[axis]))
        last = graph.op("Min", graph.op("Add", starts, graph.integers(size)), end)
        places = graph.op("Sub", last, graph.op("Max", starts, graph.integers(-counted[axis])))
        factors = graph.op("Div", graph.number(float(size)), graph.cast(places, np.float32))
        y = graph.op("Mul", y, factors if axis else graph.op("Unsqueeze", factors, graph.integers([-1])))
    return replace(means, name=y)


@exports(Pool)
def _pool(graph: Builder, operation: Pool) -> Padded:
    x, takes_max = graph[operation.x], operation.reduction == "max"
    if operation.window and takes_max:
        return _slide(graph, operation.x, operation.window, -math.inf, functools.partial(graph.op, "MaxPool"))
    if operation.window:
        average = functools.partial(graph.op, "AveragePool", count_include_pad=1)
        y = _slide(graph, operation.x, operation.window, 0.0, average)
        return _recounted(graph, y, operation.x, operation.window, operation.counted) if operation.counted else y
    axes = [2, 3] if operation.x.shape.kind == "image" else [1]
    if takes_max:
        return Padded(graph.op("ReduceMax", graph.masked(x, graph.number(-math.inf)), axes=axes, keepdims=0))
    if x.lengths is None:
        return Padded(graph.op("ReduceMean", x.name, axes=axes, keepdims=0))
    total = graph.op("ReduceSum", graph.masked(x, graph.number(0.0)), graph.integers([1]), keepdims=0)
    return Padded(graph.op("Div", total, graph.column(graph.cast(x.lengths, np.float32))))


@exports(LastStep)
def _last_step(graph: Builder, operation: LastStep) -> Padded:
    x = graph[operation.x]
    if operation.split == 0:
        return Padded(graph.op("Gather", x.name, graph.integers(0), axis=1))
    if x.lengths is None:
        last = graph.op("Gather", x.name, graph.integers(-1), axis=1)
    else:
        steps = graph.column(graph.op("Sub", x.lengths, graph.integers(1)))
        last = graph.op("GatherND", x.name, steps, batch_dims=1)
    if operation.split == operation.x.width:
        return Padded(last)
    first = graph.op("Gather", x.name, graph.integers(0), axis=1)
    start, split, end, axis = (graph.integers([n]) for n in (0, operation.split, operation.x.width, 1))
    halves = graph.op("Slice", last, start, split, axis), graph.op("Slice", first, split, end, axis)
    return Padded(graph.op("Concat", *halves, axis=1))


@exports(Recurrence)
def _recurrence(graph: Builder, operation: Recurrence) -> Padded:
    x, kind = graph[operation.x], operation.cell.upper() if operation.cell in ("lstm", "gru") else "RNN"
    options: dict[str, Any] = {
        "hidden_size": operation.y.width,
        "direction": "reverse" if operation.reverse else "forward",
    }
    if kind == "GRU":
        options["linear_before_reset"] = 1  # the reset gate applies after the state's product, as in PyTorch
    if kind == "RNN":
        options["activations"] = [operation.cell.capitalize()]

    def packed(*weights: Weight) -> str:
        """(1, gates × hidden, …), with the two biases end to end."""

        def make() -> Array:
            by_gate = (np.split(graph.stored[weight.name], len(_GATE_ORDER[kind])) for weight in weights)
            return np.concatenate([gates[gate] for gates in by_gate for gate in _GATE_ORDER[kind]])[None]

        return graph.derived(weights[0], "packed", make)

    tensors = packed(operation.input_weight), packed(operation.state_weight)
    biases = packed(operation.input_bias, operation.state_bias)
    # ONNX Runtime takes only (T, N, F). With the lengths, the reverse direction starts at each last real step.
    by_step = graph.op("Transpose", x.name, perm=_SWAP_EXAMPLES_AND_STEPS)
    steps = [] if x.lengths is None else [graph.cast(x.lengths, np.int32)]
    y = graph.op("Squeeze", graph.op(kind, by_step, *tensors, biases, *steps, **options), graph.integers([1]))
    return replace(x, name=graph.op("Transpose", y, perm=_SWAP_EXAMPLES_AND_STEPS))
