"""Layer normalisation."""

from collections.abc import Sequence

import numpy as np

from trainctl.core.examples import Array
from trainctl.core.settings.base import Positive
from trainctl.core.shapes import Shape
from trainctl.kernels.memory import Buffer
from trainctl.nn.layers.base import (
    IMAGE,
    SEQUENCE,
    VECTOR,
    Arrays,
    Layer,
    Mode,
    Node,
    Sample,
    Tensors,
    along_features,
    feature_axis,
)
from trainctl.nn.layers.plan import Backward, Plan, Value
from trainctl.nn.layers.tensors import TensorSpec


class LayerNorm(Layer, frozen=True, kw_only=True, tag="layer_norm"):
    """Standardises the features of each vector, step or pixel."""

    epsilon: Positive = 1e-5

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (VECTOR,)), Sample({"epsilon": 0.1}, (IMAGE,)), Sample({}, (SEQUENCE,))]

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        size = (shapes[0].features,)
        return {"weight": TensorSpec(size, "ones"), "bias": TensorSpec(size, "zeros")}

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        x, weight, bias = inputs[0], tensors["weight"], tensors["bias"]
        y, moments = plan.new_value(x.shape, x.layout), plan.keep(2 * x.layout.max_rows)
        common = x.buffer, moments, weight.storage, x.rows, x.width
        plan.call("layer_norm.forward", y.buffer, *common, bias.storage, self.epsilon)

        def backward(back: Backward, dy: Buffer) -> None:
            back.add_bias_gradient(bias, dy, x.rows)
            back.call("layer_norm.backward", dy, *common, back.sink(weight))
            back.give(x, dy)

        return plan.record(y, [x], [weight, bias], backward)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        x, axis = inputs[0], feature_axis(node.shape)
        standard = (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + self.epsilon)
        weight, bias = (along_features(tensors[name], node.shape) for name in ("weight", "bias"))
        return np.asarray(standard * weight + bias)
