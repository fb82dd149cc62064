"""Layers that only move values about: flatten, reshape and transpose."""

import math
from collections.abc import Sequence

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count, Natural
from trainctl.core.shapes import Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.shapes import Reshape as ReshapeOperation
from trainctl.ir.operations.shapes import Transpose as TransposeOperation
from trainctl.nn.layers.base import IMAGE, Arrays, Layer, LayerWeights, Mode, Node, Sample, require_fixed_length

_FIXED_SEQUENCE = Shape("sequence", (6, 4))


class Flatten(Layer, frozen=True, kw_only=True, tag="flatten"):
    """Flattens an image, or a sequence of fixed length, into a vector."""

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (IMAGE,)), Sample({}, (_FIXED_SEQUENCE,))]

    @property
    def looks_ahead(self) -> bool:
        return True

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        require_fixed_length(shapes[0])
        return Shape("vector", (shapes[0].size,))

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(ReshapeOperation(inputs[0], y=Value(node.shape)))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return inputs[0].reshape(node.shape.dims)


class Reshape(Flatten, frozen=True, kw_only=True, tag="reshape"):
    """Gives each example a new shape: (F) is a vector, (T, F) a sequence and (C, H, W) an image."""

    shape: tuple[Count, ...]

    def __post_init__(self) -> None:
        if not 1 <= len(self.shape) <= 3:
            raise ConfigError("A shape is per example: [F], [T, F] or [C, H, W].", ("shape",))

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({"shape": [2, 3, 4]}, (_FIXED_SEQUENCE,)), Sample({"shape": [9, 14]}, (IMAGE,))]

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        require_fixed_length(shapes[0])
        if math.prod(self.shape) != shapes[0].size:
            raise ConfigError(
                f"cannot reshape a {shapes[0]}, which has {shapes[0].size} values, "
                f"to {self.shape}, which has {math.prod(self.shape)}.",
                ("shape",),
            )
        return Shape.of_numbers(self.shape)


class Transpose(Layer, frozen=True, kw_only=True, tag="transpose"):
    """Reorders each example's axes, which count from 0."""

    axes: tuple[Natural, ...]

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({"axes": [2, 0, 1]}, (IMAGE,)), Sample({"axes": [1, 0]}, (_FIXED_SEQUENCE,))]

    @property
    def looks_ahead(self) -> bool:
        return list(self.axes) != sorted(self.axes)

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        require_fixed_length(shapes[0])
        dims = shapes[0].dims
        if sorted(self.axes) != list(range(len(dims))):
            raise ConfigError(
                f"has axes {list(self.axes)}, but gets a {shapes[0]}. Name each of {list(range(len(dims)))} once.",
                ("axes",),
            )
        return Shape.of_numbers(tuple(dims[axis] for axis in self.axes))

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(TransposeOperation(inputs[0], self.axes))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return inputs[0].transpose(self.axes)
