"""Layers that join several values: add, multiply and concat."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from trainctl.core.errors import ConfigError
from trainctl.core.examples import Array
from trainctl.core.shapes import Shape
from trainctl.kernels.memory import Buffer
from trainctl.nn.layers.base import IMAGE, SEQUENCE, VECTOR, Arrays, Layer, Mode, Node, Sample, Tensors, feature_axis
from trainctl.nn.layers.plan import Backward, Plan, Value


def _common_shape(shapes: Sequence[Shape], same_features: bool) -> Shape:
    """The lengths of ragged sequences are compared later, example by example."""
    first = next((shape for shape in shapes if not shape.ragged), shapes[0])
    for other in shapes:
        fits = other.kind == first.kind and (other.features == first.features or not same_features)
        if not fits or not (other.ragged or other.with_features(1).dims == first.with_features(1).dims):
            rule = "They must be alike." if same_features else "They may differ only in their features."
            raise ConfigError(f"cannot join a {first} and a {other}. {rule}", ("inputs",))
    return first


def _add(plan: Plan, left: Value, right: Value) -> Value:
    y = plan.new_value(left.shape, left.layout)
    plan.call("elementwise.add", y.buffer, left.buffer, right.buffer, y.rows, y.width)

    def backward(back: Backward, dy: Buffer) -> None:
        if back.wants(left):
            copy = back.temporary(y.capacity)
            back.call("elementwise.copy_columns", copy, y.width, dy, y.width, y.rows, y.width)
            back.give(left, copy)
        back.give(right, dy)

    return plan.record(y, [left, right], [], backward)


def _multiply(plan: Plan, left: Value, right: Value) -> Value:
    y = plan.new_value(left.shape, left.layout)
    plan.call("elementwise.multiply", y.buffer, left.buffer, right.buffer, y.rows, y.width)

    def backward(back: Backward, dy: Buffer) -> None:
        for factor, other in ((left, right), (right, left)):
            if back.wants(factor):
                gradient = back.temporary(factor.capacity)
                back.call("elementwise.multiply", gradient, dy, other.buffer, y.rows, y.width)
                back.give(factor, gradient)

    return plan.record(y, [left, right], [], backward)


def concatenate(plan: Plan, parts: Sequence[Value]) -> Value:
    *offsets, width = np.cumsum([0, *(part.width for part in parts)]).tolist()
    y = plan.new_value(parts[0].shape.with_features(width), parts[0].layout)
    for part, offset in zip(parts, offsets, strict=True):
        plan.call("elementwise.copy_columns", y.buffer + offset, width, part.buffer, part.width, y.rows, part.width)

    def backward(back: Backward, dy: Buffer) -> None:
        for part, offset in zip(parts, offsets, strict=True):
            if back.wants(part):
                gradient = back.temporary(part.capacity)
                back.call("elementwise.copy_columns", gradient, part.width, dy + offset, width, y.rows, part.width)
                back.give(part, gradient)

    return plan.record(y, parts, [], backward)


class _Elementwise(Layer, frozen=True, kw_only=True):
    joins_inputs: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (VECTOR,) * 3), Sample({}, (IMAGE,) * 2), Sample({}, (SEQUENCE,) * 2)]

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return _common_shape(shapes, same_features=True)


class Add(_Elementwise, frozen=True, kw_only=True, tag="add"):
    """Sums its inputs, element by element."""

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        return functools.reduce(functools.partial(_add, plan), inputs)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return np.asarray(np.sum(inputs, axis=0))


class Multiply(_Elementwise, frozen=True, kw_only=True, tag="multiply"):
    """Multiplies its inputs, element by element."""

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        return functools.reduce(functools.partial(_multiply, plan), inputs)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return np.asarray(np.prod(inputs, axis=0))


class Concat(Layer, frozen=True, kw_only=True, tag="concat"):
    """Joins its inputs' features, or images' channels."""

    joins_inputs: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (shape, shape.with_features(2))) for shape in (VECTOR, IMAGE, SEQUENCE)]

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return _common_shape(shapes, same_features=False).with_features(sum(shape.features for shape in shapes))

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        return concatenate(plan, inputs)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return np.concatenate(inputs, feature_axis(node.shape))
