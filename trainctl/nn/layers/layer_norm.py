"""Layer normalisation."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.settings.base import Positive
from trainctl.core.shapes import Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations import norms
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
    along_features,
    feature_axis,
)
from trainctl.nn.layers.tensors import TensorSpec


class LayerNorm(Layer, frozen=True, kw_only=True, tag="layer_norm"):
    """Standardises the features of each vector, step or pixel."""

    epsilon: Positive = 1e-5
    use_bias: bool | None = None  # None: true

    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        samples = [Sample({}, (VECTOR,)), Sample({"epsilon": 0.1}, (IMAGE,)), Sample({}, (SEQUENCE,))]
        return [*samples, Sample({"use_bias": False}, (SEQUENCE,))]

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        size = (shapes[0].features,)
        bias = {} if self.use_bias is False else {"bias": TensorSpec(size, "zeros")}
        return {"weight": TensorSpec(size, "ones")} | bias

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(norms.LayerNorm(inputs[0], weights["weight"], weights.get("bias"), self.epsilon))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        x, axis = inputs[0], feature_axis(node.shape)
        standard = (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + self.epsilon)
        scaled = standard * along_features(tensors["weight"], node.shape)
        return scaled + along_features(tensors["bias"], node.shape) if "bias" in tensors else scaled
