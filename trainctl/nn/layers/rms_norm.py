"""Root-mean-square normalisation."""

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


class RMSNorm(Layer, frozen=True, kw_only=True, tag="rms_norm"):
    """Divides the features of each vector, step or pixel by their root mean square."""

    epsilon: Positive = 1e-6

    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (VECTOR,)), Sample({"epsilon": 0.1}, (IMAGE,)), Sample({}, (SEQUENCE,))]

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec((shapes[0].features,), "ones")}

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(norms.RMSNorm(inputs[0], weights["weight"], self.epsilon))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        squares = np.square(inputs[0]).mean(feature_axis(node.shape), keepdims=True)
        return inputs[0] / np.sqrt(squares + self.epsilon) * along_features(tensors["weight"], node.shape)
