"""Activation functions, alone or as the last part of another layer."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import numpy as np

from trainctl.core.examples import Array
from trainctl.kernels.constants import LEAKY_SLOPE
from trainctl.kernels.loader import Kernel
from trainctl.kernels.memory import Buffer
from trainctl.nn.layers.base import IMAGE, SEQUENCE, VECTOR, Arrays, Layer, Mode, Node, Sample, Tensors, feature_axis
from trainctl.nn.layers.plan import NO_FLOOR, Backward, Plan, Value, Winners

Function = Literal["relu", "sigmoid", "tanh", "softplus", "leaky_relu", "gelu", "silu", "softmax"]
OptionalFunction = Literal["none", Function] | None
_SLOPE_FROM_OUTPUT = ("relu", "leaky_relu", "sigmoid", "tanh")


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


_ELEMENTWISE: dict[str, Callable[[Array], Array]] = {
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "softplus": lambda x: np.logaddexp(0, x),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "silu": lambda x: x * sigmoid(x),
}


def reference_activation(function: OptionalFunction, x: Array, axis: int, mode: Mode) -> Array:
    if function is None or function == "none":
        return x
    if function == "softmax":
        return np.asarray(np.exp(x - np.logaddexp.reduce(x, axis, keepdims=True)))
    if function in ("relu", "leaky_relu"):
        return np.where(mode.is_positive(x), x, x * (LEAKY_SLOPE if function == "leaky_relu" else 0))
    return _ELEMENTWISE[function](x)


def fused_floor(function: OptionalFunction) -> float:
    """ReLU is applied by the matrix product, in its registers."""
    return 0.0 if function == "relu" else NO_FLOOR


def activate(plan: Plan, x: Value, function: OptionalFunction, after_floor: bool = False) -> Value:
    """`after_floor` says that `x` comes from a product that was given `fused_floor(function)`."""
    if function is None or function == "none":
        return x
    if after_floor and function == "relu":
        y = Value(x.buffer, x.shape, x.layout)
    else:
        y = plan.new_value(x.shape, x.layout)
        plan.call(Kernel("activations.forward", (function,)), y.buffer, x.buffer, x.rows, x.width)

    def backward(back: Backward, dy: Buffer) -> None:
        back.call(Kernel("activations.backward", (function,)), dy, x.buffer, y.buffer, x.rows, x.width)
        back.give(x, dy)

    def from_winners(back: Backward, dy: Winners) -> None:
        outputs = dy.maxima.buffer
        back.call(Kernel("activations.backward", (function,)), dy.values, outputs, outputs, dy.maxima.rows, x.width)
        back.give_winners(x, dy)

    return plan.record(y, [x], [], backward, from_winners if function in _SLOPE_FROM_OUTPUT else None)


class Activation(Layer, frozen=True, kw_only=True, tag="activation"):
    """Applies a function to each element, or softmax over the features."""

    function: Function

    @classmethod
    def samples(cls) -> list[Sample]:
        each = [Sample({"function": function}, (VECTOR,)) for function in get_args(Function)]
        return [*each, Sample({"function": "softmax"}, (IMAGE,)), Sample({"function": "gelu"}, (SEQUENCE,))]

    def gives_both_directions(self, after_bidirectional: bool) -> bool:
        return after_bidirectional

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        return activate(plan, inputs[0], self.function)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return reference_activation(self.function, inputs[0], feature_axis(node.shape), mode)
