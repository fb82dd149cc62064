"""Unit vectors, such as the embeddings of a face model."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.settings.base import Positive
from trainctl.ir.functions import total
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.elementwise import Map
from trainctl.nn.layers.base import IMAGE, VECTOR, Arrays, Layer, LayerWeights, Mode, Node, Sample, feature_axis


class L2Normalize(Layer, frozen=True, kw_only=True, tag="l2_normalize"):
    """Divides the features of each vector, step or pixel by their Euclidean length."""

    epsilon: Positive = 1e-10

    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        # A row of zeros bends within √ε, which must be longer than the step of finite differences.
        return [Sample({"epsilon": 1e-5}, (VECTOR,)), Sample({"epsilon": 0.1}, (IMAGE,))]

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(Map.of(lambda x, epsilon: x * (1 / (total(x * x) + epsilon) ** 0.5), inputs[0], self.epsilon))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        squares = np.square(inputs[0]).sum(feature_axis(node.shape), keepdims=True)
        return inputs[0] / np.sqrt(squares + self.epsilon)
