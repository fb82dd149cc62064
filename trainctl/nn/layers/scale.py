"""A learned factor."""

from collections.abc import Sequence
from typing import ClassVar

from trainctl.core.arrays import Array
from trainctl.core.shapes import Shape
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
    along_features,
)
from trainctl.nn.layers.tensors import TensorSpec


class Scale(Layer, frozen=True, kw_only=True, tag="scale"):
    """Multiplies by one learned number, or by one for each feature."""

    per_feature: bool = False

    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (SEQUENCE,)), *(Sample({"per_feature": True}, (shape,)) for shape in (VECTOR, IMAGE))]

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec((shapes[0].features if self.per_feature else 1,), "ones")}

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(elementwise.Multiply(inputs[0], weights["weight"]))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return inputs[0] * along_features(tensors["weight"], node.shape)
