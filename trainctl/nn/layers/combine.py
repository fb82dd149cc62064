"""Layers that join several values: add, multiply and concat."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.shapes import Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations import elementwise
from trainctl.ir.operations.shapes import Concat as ConcatOperation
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


def common_shape(shapes: Sequence[Shape], same_features: bool) -> Shape:
    """The lengths of ragged sequences are compared later, example by example."""
    first = next((shape for shape in shapes if not shape.ragged), shapes[0])
    for other in shapes:
        fits = other.kind == first.kind and (other.features == first.features or not same_features)
        if not fits or not (other.ragged or other.with_features(1).dims == first.with_features(1).dims):
            rule = "They must have the same shape." if same_features else "They may differ only in their features."
            raise ConfigError(f"cannot join a {first} and a {other}. {rule}", ("inputs",))
    return first


class _Elementwise(Layer, frozen=True, kw_only=True):
    joins_inputs: ClassVar[bool] = True
    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (VECTOR,) * 3), Sample({}, (IMAGE,) * 2), Sample({}, (SEQUENCE,) * 2)]

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return common_shape(shapes, same_features=True)


class Add(_Elementwise, frozen=True, kw_only=True, tag="add"):
    """Sums its inputs, element by element."""

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return functools.reduce(lambda left, right: graph.add(elementwise.Add(left, right)), inputs)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return functools.reduce(np.add, inputs)


class Multiply(_Elementwise, frozen=True, kw_only=True, tag="multiply"):
    """Multiplies its inputs, element by element."""

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return functools.reduce(lambda left, right: graph.add(elementwise.Multiply(left, right)), inputs)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return functools.reduce(np.multiply, inputs)


class Concat(Layer, frozen=True, kw_only=True, tag="concat"):
    """Joins its inputs' features, or images' channels."""

    joins_inputs: ClassVar[bool] = True
    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (shape, shape.with_features(2))) for shape in (VECTOR, IMAGE, SEQUENCE)]

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return common_shape(shapes, same_features=False).with_features(sum(shape.features for shape in shapes))

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(ConcatOperation(tuple(inputs)))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return np.concatenate(inputs, feature_axis(node.shape))
