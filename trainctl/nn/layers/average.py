"""The mean of several models' outputs."""

import functools
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.shapes import Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.average import MeanProbability
from trainctl.ir.operations.elementwise import Add, Multiply
from trainctl.ir.operations.shapes import Concat
from trainctl.nn.layers.activation import log_sum_exp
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
from trainctl.nn.layers.combine import common_shape


class Average(Layer, frozen=True, kw_only=True, tag="average"):
    """The mean of its inputs; or of their softmax or sigmoid, given as its logarithm or its logit."""

    of: Literal["numbers", "softmax", "sigmoid"] = "numbers"

    joins_inputs: ClassVar[bool] = True
    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [
            Sample({}, (IMAGE,) * 2),
            Sample({"of": "softmax"}, (SEQUENCE,) * 3),
            Sample({"of": "sigmoid"}, (VECTOR,) * 2),
        ]

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return common_shape(shapes, same_features=True)

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        if self.of != "numbers":
            return graph.add(MeanProbability(graph.add(Concat(tuple(inputs))), len(inputs), self.of))
        total = functools.reduce(lambda left, right: graph.add(Add(left, right)), inputs)
        return graph.add(Multiply(total, 1 / len(inputs)))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        x = np.stack(inputs)
        if self.of == "softmax":
            logarithms = np.stack([each - log_sum_exp(each, feature_axis(node.shape)) for each in inputs])
            return log_sum_exp(logarithms, 0)[0] - np.log(len(x))
        if self.of == "sigmoid":
            return (log_sum_exp(-np.logaddexp(0, -x), 0) - log_sum_exp(-np.logaddexp(0, x), 0))[0]
        return x.mean(axis=0)
