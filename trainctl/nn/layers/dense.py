"""The fully connected layer."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count
from trainctl.core.shapes import Shape
from trainctl.ir.graph import Graph, Value, Weight
from trainctl.ir.operations.elementwise import Add, Multiply
from trainctl.ir.operations.product import Product
from trainctl.ir.operations.shapes import Reshape
from trainctl.nn.layers.activation import OptionalFunction, activate, reference_activation
from trainctl.nn.layers.base import IMAGE, SEQUENCE, VECTOR, Arrays, Layer, LayerWeights, Mode, Node, Sample, by_rows
from trainctl.nn.layers.tensors import ADAPTER_FACTOR, ADAPTER_SUFFIXES, TensorSpec


def _flat(shape: Shape) -> Shape:
    return Shape("vector", (shape.size,)) if shape.kind == "image" else shape


def matrix_spec(units: int, inputs: int) -> TensorSpec:
    return TensorSpec((units, inputs), "weight", axes=(1, 0), takes_any_order=True, adaptable=True)


def project(graph: Graph, x: Value, weight: Weight, bias: Weight | None) -> Value:
    """An adapter goes through its narrow middle, so no matrix of the weight's size is made."""
    y, adapter = graph.add(Product(x, weight, bias)), weight.adapter
    if adapter is None:
        return y
    narrow = graph.add(Multiply(graph.add(Product(x, adapter.a)), adapter.factor))
    return graph.add(Add(y, graph.add(Product(narrow, adapter.b))))


def reference_project(x: Array, tensors: Arrays, weight: str, bias: str, mode: Mode) -> Array:
    y = mode.multiply(x, tensors[weight]) + tensors.get(bias, 0)
    a, b = (tensors.get(weight + suffix) for suffix in ADAPTER_SUFFIXES)
    return y if a is None else y + mode.multiply(mode.multiply(x, a) * tensors[weight + ADAPTER_FACTOR], b)


class Dense(Layer, frozen=True, kw_only=True, tag="dense"):
    """A fully connected layer. It flattens an image, and acts on each step of a sequence."""

    units: Count | Literal["auto"]
    activation: OptionalFunction = None
    use_bias: bool = True

    weight_is_matrix: ClassVar[bool] = True
    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [
            Sample({"units": 7}, (VECTOR,)),
            Sample({"units": 37, "activation": "relu"}, (VECTOR,)),
            Sample({"units": 5, "activation": "tanh", "use_bias": False}, (IMAGE,)),
            Sample({"units": 19, "activation": "softmax"}, (SEQUENCE,)),
        ]

    def resolved(self, shapes: Sequence[Shape], auto_units: int | None) -> Self:
        if self.units != "auto":
            return self
        if auto_units is None:
            raise ConfigError(
                "has units: auto, but no labels of one output settle its size. Give a number.", ("units",)
            )
        return replace(self, units=auto_units)

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return _flat(shapes[0]).with_features(int(self.units))

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        specs = {"weight": matrix_spec(int(self.units), _flat(shapes[0]).features)}
        return specs | ({"bias": TensorSpec((int(self.units),), "zeros")} if self.use_bias else {})

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        x = inputs[0]
        if x.shape.kind == "image":
            x = graph.add(Reshape(x, y=Value(_flat(x.shape))))
        return activate(graph, project(graph, x, weights["weight"], weights.get("bias")), self.activation)

    def reference(self, node: Node, batch: Sequence[Sequence[Array]], tensors: Arrays, mode: Mode) -> list[Array]:
        def layer(x: Array) -> Array:
            return reference_activation(
                self.activation, reference_project(x, tensors, "weight", "bias", mode), -1, mode
            )

        return by_rows([x.reshape(-1) if node.input_shapes[0].kind == "image" else x for (x,) in batch], layer)
