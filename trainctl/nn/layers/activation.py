"""Activation functions, alone or as the last part of another layer."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, get_args

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.ir.functions import Function
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations import elementwise
from trainctl.nn.layers.base import (
    IMAGE,
    SEQUENCE,
    VECTOR,
    Arrays,
    Layer,
    LayerWeights,
    Mode,
    Node,
    Sample,
    feature_axis,
)

OptionalFunction = Literal["none", Function] | None
_ERF_GRID, _ERF_END = 256, 6  # points for each unit, up to where erf is 1 in float64


def sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def reference_sigmoid(x: Array) -> Array:
    """Its slope comes from its result, as the kernels' does, so that rounding shows alike."""
    return (1 + np.tanh(x / 2)) / 2


def log_sum_exp(x: Array, axis: int) -> Array:
    """It keeps the axis. Any shift gives the same sum, so this one is rounded, and has no gradient."""
    shift = np.ceil(x).max(axis, keepdims=True)
    return np.log(np.exp(x - shift).sum(axis, keepdims=True)) + shift


def softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - np.ceil(x).max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@functools.cache
def _erf_table() -> Array:
    return np.array([math.erf(place / _ERF_GRID) for place in range(_ERF_END * _ERF_GRID + 1)])


def erf(x: Array) -> Array:
    """Within 1e-14, by Taylor's series from the nearest point of a table. math.erf on each element is far slower."""
    places = np.rint(x * _ERF_GRID)
    a = places / _ERF_GRID
    h, known = x - a, np.sign(a) * _erf_table()[np.fmin(abs(places), _ERF_END * _ERF_GRID).astype(int)]
    slope = 2 / math.sqrt(math.pi) * np.exp(-a * a)
    return known + slope * h * (1 + h * (-a + h * ((2 * a * a - 1) / 3 + h * (a * (3 - 2 * a * a) / 6))))


_ELEMENTWISE: dict[str, Callable[[Array], Array]] = {
    "sigmoid": reference_sigmoid,
    "tanh": np.tanh,
    "softplus": lambda x: np.logaddexp(0, x),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
    "silu": lambda x: x * reference_sigmoid(x),
}


def reference_activation(function: OptionalFunction, x: Array, axis: int, mode: Mode) -> Array:
    if function is None or function == "none":
        return x
    if function == "softmax":
        return softmax(x, axis)
    if function in ("relu", "leaky_relu"):
        return np.where(mode.is_positive(x), x, x * (0.01 if function == "leaky_relu" else 0))
    return _ELEMENTWISE[function](x)


def activate(graph: Graph, x: Value, function: OptionalFunction) -> Value:
    return x if function is None or function == "none" else graph.add(elementwise.Activation(x, function))


class Activation(Layer, frozen=True, kw_only=True, tag="activation"):
    """Applies a function to each element, or softmax over the features."""

    function: Function
    slope: float | None = None  # of leaky_relu, below zero

    streams: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.slope is not None and self.function != "leaky_relu":
            raise ConfigError(f"only leaky_relu has a slope, but this is {self.function}. Remove it.", ("slope",))

    @classmethod
    def samples(cls) -> list[Sample]:
        each = [Sample({"function": function}, (VECTOR,)) for function in get_args(Function)]
        each.append(Sample({"function": "leaky_relu", "slope": -0.3}, (VECTOR,)))
        return [*each, Sample({"function": "softmax"}, (IMAGE,)), Sample({"function": "gelu"}, (SEQUENCE,))]

    def gives_both_directions(self, after_bidirectional: bool) -> bool:
        return after_bidirectional

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        if self.slope is not None:
            return graph.add(elementwise.Map.of("prelu", inputs[0], float(self.slope)))
        return activate(graph, inputs[0], self.function)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        if self.slope is not None:
            return np.where(mode.is_positive(inputs[0]), inputs[0], inputs[0] * self.slope)
        return reference_activation(self.function, inputs[0], feature_axis(node.shape), mode)
