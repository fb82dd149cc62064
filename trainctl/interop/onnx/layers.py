"""Each layer type, in eval mode, as ONNX operators."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trainctl.interop.onnx.builder import Builder, Value
from trainctl.kernels.constants import LEAKY_SLOPE
from trainctl.nn.layers.base import Node
from trainctl.nn.layers.windows import Window

# Given the graph, the layer's settings, its place in the network and its inputs.
Exporter = Callable[[Builder, Any, Node, Sequence[Value]], Value]
EXPORTERS: dict[str, Exporter] = {}

_ONE_OPERATOR = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "softplus": "Softplus"}
# Where each of ONNX's gates (i, o, f, c and z, r, h) lies among ours (i, f, g, o and r, z, n).
_GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn": [0]}
_SWAP_STEPS_AND_FEATURES, _SWAP_EXAMPLES_AND_STEPS = [0, 2, 1], [1, 0, 2]


def exports(*types: str) -> Callable[[Exporter], Exporter]:
    def register(exporter: Exporter) -> Exporter:
        EXPORTERS.update(dict.fromkeys(types, exporter))
        return exporter

    return register


def _feature_axis(node: Node) -> int:
    return 1 if node.shape.kind == "image" else -1


def _activate(graph: Builder, node: Node, x: str, function: str | None) -> str:
    match function:
        case None | "none":
            return x
        case "leaky_relu":
            return graph.op("LeakyRelu", x, alpha=LEAKY_SLOPE)
        case "softmax":
            return graph.op("Softmax", x, axis=_feature_axis(node))
        case "silu":
            return graph.op("Mul", x, graph.op("Sigmoid", x))
        case "gelu":
            erf = graph.op("Erf", graph.op("Div", x, graph.number(math.sqrt(2))))
            return graph.op("Mul", graph.op("Mul", x, graph.op("Add", erf, graph.number(1.0))), graph.number(0.5))
        case _:
            return graph.op(_ONE_OPERATOR[function], x)


def _tensors(graph: Builder, node: Node, *names: str) -> list[str]:
    return [graph.tensor(node, name) for name in names if name in node.tensors]


@exports("activation")
def _activation(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    return replace(inputs[0], name=_activate(graph, node, inputs[0].name, layer.function))


@exports("dropout")
def _dropout(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    return inputs[0]


@exports("dense")
def _dense(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    x = inputs[0].name
    weight, *bias = _tensors(graph, node, "weight", "bias")
    if node.shape.has_steps:
        # Transposed in the graph, so that a weight tied to an embedding is stored once.
        y = graph.op("MatMul", x, graph.op("Transpose", weight, perm=[1, 0]))
        y = graph.op("Add", y, *bias) if bias else y
    else:
        x = graph.op("Flatten", x) if node.input_shapes[0].kind == "image" else x
        y = graph.op("Gemm", x, weight, *bias, transB=1)
    return replace(inputs[0], name=_activate(graph, node, y, layer.activation))


@exports("embedding")
def _embedding(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    ids = graph.masked(inputs[0], graph.integers(0), rank=2)
    return replace(inputs[0], name=graph.op("Gather", graph.tensor(node, "weight"), ids))


@exports("scale")
def _scale(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    weight = graph.tensor(node, "weight")
    if node.shape.kind == "image":
        weight = graph.op("Unsqueeze", weight, graph.integers([1, 2]))
    return replace(inputs[0], name=graph.op("Mul", inputs[0].name, weight))


@exports("batch_norm")
def _batch_norm(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    tensors = _tensors(graph, node, "weight", "bias", "running_mean", "running_var")
    return Value(graph.op("BatchNormalization", inputs[0].name, *tensors, epsilon=float(layer.epsilon)))


@exports("layer_norm")
def _layer_norm(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    is_image, x = node.shape.kind == "image", inputs[0].name
    x = graph.op("Transpose", x, perm=[0, 2, 3, 1]) if is_image else x
    y = graph.op("LayerNormalization", x, *_tensors(graph, node, "weight", "bias"), epsilon=float(layer.epsilon))
    return replace(inputs[0], name=graph.op("Transpose", y, perm=[0, 3, 1, 2]) if is_image else y)


@exports("add", "multiply", "concat")
def _join(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    names = [value.name for value in inputs]
    ragged = [value for value in inputs if value.lengths is not None]
    if ragged:
        # The examples are equally long in every input, but the inputs may be padded to different widths.
        widths = (graph.op("Shape", name, start=1, end=2) for name in names)
        bounds = graph.integers([0]), graph.op("Min", *widths), graph.integers([1])
        names = [graph.op("Slice", name, *bounds) for name in names]
    if layer.type_name == "concat":
        joined = graph.op("Concat", *names, axis=_feature_axis(node))
    else:
        joined = functools.reduce(functools.partial(graph.op, "Add" if layer.type_name == "add" else "Mul"), names)
    return Value(joined, ragged[0].lengths if ragged else None)


@exports("flatten", "reshape")
def _reshape(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    return Value(graph.op("Reshape", inputs[0].name, graph.integers([0, *node.shape.dims])))  # 0 keeps the batch


@exports("transpose")
def _transpose(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    return Value(graph.op("Transpose", inputs[0].name, perm=[0, *(axis + 1 for axis in layer.axes)]))


def _slide(
    graph: Builder, x: Value, window: Window, dimensions: int, filler: float, operation: Callable[..., str]
) -> Value:
    """Applies an operator with a window. To a sequence, its padding must look like the border that lies there alone."""
    geometry = {
        "kernel_shape": window.size[:dimensions],
        "strides": window.stride[:dimensions],
        "pads": window.before[:dimensions] + window.after[:dimensions],
    }
    if dimensions == 2:
        return Value(operation(x.name, **geometry))
    channels_first = graph.op("Transpose", graph.masked(x, graph.number(filler)), perm=_SWAP_STEPS_AND_FEATURES)
    y = graph.op("Transpose", operation(channels_first, **geometry), perm=_SWAP_STEPS_AND_FEATURES)
    margin, stride = window.margin(0), window.stride[0]
    if x.lengths is None or (margin, stride) == (-1, 1):
        return Value(y, x.lengths)
    return Value(
        y, graph.op("Div", graph.op("Add", x.lengths, graph.integers(margin + stride)), graph.integers(stride))
    )


@exports("conv1d", "conv2d")
def _convolution(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    def convolve(x: str, **geometry: Any) -> str:
        dilations = layer.window.dilation[: layer.dimensions]
        return graph.op(
            "Conv", x, *_tensors(graph, node, "weight", "bias"), dilations=dilations, group=layer.groups, **geometry
        )

    y = _slide(graph, inputs[0], layer.window, layer.dimensions, 0.0, convolve)
    return replace(y, name=_activate(graph, node, y.name, layer.activation))


@exports("max_pool1d", "max_pool2d")
def _max_pool(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    return _slide(graph, inputs[0], layer.window, layer.dimensions, -math.inf, functools.partial(graph.op, "MaxPool"))


@exports("avg_pool1d", "avg_pool2d")
def _average_pool(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    average = functools.partial(graph.op, "AveragePool", count_include_pad=1)
    return _slide(graph, inputs[0], layer.window, layer.dimensions, 0.0, average)


def _pooled_axes(node: Node) -> list[int]:
    return [2, 3] if node.input_shapes[0].kind == "image" else [1]


@exports("global_max_pool")
def _global_max_pool(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    x = graph.masked(inputs[0], graph.number(-math.inf))
    return Value(graph.op("ReduceMax", x, axes=_pooled_axes(node), keepdims=0))


@exports("global_avg_pool")
def _global_average_pool(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    x = inputs[0]
    if x.lengths is None:
        return Value(graph.op("ReduceMean", x.name, axes=_pooled_axes(node), keepdims=0))
    total = graph.op("ReduceSum", graph.masked(x, graph.number(0.0)), graph.integers([1]), keepdims=0)
    return Value(graph.op("Div", total, graph.op("Unsqueeze", graph.cast(x.lengths, np.float32), graph.integers([1]))))


@exports("last_step")
def _last_step(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    x = inputs[0]
    if x.lengths is None:
        last = graph.op("Gather", x.name, graph.integers(-1), axis=1)
    else:
        steps = graph.op("Unsqueeze", graph.op("Sub", x.lengths, graph.integers(1)), graph.integers([1]))
        last = graph.op("GatherND", x.name, steps, batch_dims=1)
    if not node.after_bidirectional:
        return Value(last)
    first = graph.op("Gather", x.name, graph.integers(0), axis=1)
    start, half, end, axis = (graph.integers([n]) for n in (0, node.shape.features // 2, node.shape.features, 1))
    halves = graph.op("Slice", last, start, half, axis), graph.op("Slice", first, half, end, axis)
    return Value(graph.op("Concat", *halves, axis=1))


@exports("lstm", "gru", "rnn")
def _recurrent(graph: Builder, layer: Any, node: Node, inputs: Sequence[Value]) -> Value:
    kind, lengths = layer.type_name, inputs[0].lengths
    options = {"hidden_size": layer.hidden_size, "direction": "bidirectional" if layer.bidirectional else "forward"}
    if kind == "gru":
        options["linear_before_reset"] = 1  # the reset gate applies after the state's product, as in PyTorch
    if kind == "rnn":
        options["activations"] = [_ONE_OPERATOR[layer.activation]] * len(layer.directions)

    def packed(*names: str) -> str:
        """(directions, gates × hidden, …), with the two biases end to end."""

        def reordered(name: str) -> Any:
            gates = np.split(graph.stored(node, name), layer.gates)
            return np.concatenate([gates[gate] for gate in _GATE_ORDER[kind]])

        def make() -> Any:
            return np.stack([np.concatenate([reordered(name + end) for name in names]) for end in layer.directions])

        return graph.derived(node, names[0], "packed", make)

    # ONNX Runtime takes only (T, N, F). With the lengths, the reverse direction starts at each last real step.
    x = graph.op("Transpose", inputs[0].name, perm=_SWAP_EXAMPLES_AND_STEPS)
    steps = [] if lengths is None else [graph.cast(lengths, np.int32)]
    for level in range(layer.num_layers):
        weights = packed(f"weight_ih_l{level}"), packed(f"weight_hh_l{level}")
        y = graph.op(kind.upper(), x, *weights, packed(f"bias_ih_l{level}", f"bias_hh_l{level}"), *steps, **options)
        by_example = graph.op("Transpose", y, perm=[0, 2, 1, 3])  # from (T, directions, N, hidden)
        x = graph.op("Reshape", by_example, graph.integers([0, 0, node.shape.features]))
    return Value(graph.op("Transpose", x, perm=_SWAP_EXAMPLES_AND_STEPS), lengths)
