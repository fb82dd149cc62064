"""Layers that only move values about: flatten, reshape and transpose."""

import math
from collections.abc import Sequence

from trainctl.core.errors import ConfigError
from trainctl.core.examples import Array
from trainctl.core.settings.base import Count, Natural
from trainctl.core.shapes import Shape
from trainctl.kernels.memory import Buffer
from trainctl.nn.layers.base import IMAGE, Arrays, Layer, Mode, Node, Sample, Tensors, require_fixed_length
from trainctl.nn.layers.plan import Backward, Plan, Stage, Value

_FIXED_SEQUENCE = Shape("sequence", (6, 4))
CHANNELS_LAST, CHANNELS_FIRST = (1, 2, 0), (2, 0, 1)


def moves_values(dims: Sequence[int], axes: Sequence[int]) -> bool:
    longer = [axis for axis in axes if dims[axis] > 1]
    return longer != sorted(longer)


def plan_permutation(
    stage: Stage, plan: Plan, out: Buffer, source: Buffer, dims: Sequence[int], axes: Sequence[int]
) -> None:
    """Each example of `out` becomes that of `source`, of shape `dims`, transposed by `axes`. Nothing if none moves."""
    ones = 3 - len(dims)
    sizes = [1] * ones + [dims[axis] for axis in axes]
    strides = [0] * ones + [math.prod(dims[axis + 1 :]) for axis in axes]
    stage.call_if(moves_values(dims, axes), "elementwise.permute", out, source, plan.count, *sizes, *strides)


def _rearrange(plan: Plan, x: Value, dims: Sequence[int], axes: Sequence[int], shape: Shape) -> Value:
    """`x`'s memory, seen as `dims` and transposed by `axes`, is the memory of a value of `shape`."""
    moves = moves_values(dims, axes)
    layout = plan.even_layout(shape)
    y = plan.new_value(shape, layout) if moves else Value(x.buffer, shape, layout)
    plan_permutation(plan, plan, y.buffer, x.buffer, dims, axes)

    def backward(back: Backward, dy: Buffer) -> None:
        dx = back.temporary(x.capacity) if moves else dy
        undo = [list(axes).index(axis) for axis in range(len(axes))]
        plan_permutation(back, plan, dx, dy, [dims[axis] for axis in axes], undo)
        back.give(x, dx)

    return plan.record(y, [x], [], backward)


def reshape(plan: Plan, x: Value, shape: Shape) -> Value:
    """Row-major in the users' axes, in which an image's channels come first."""
    flat = Shape("vector", (shape.size,))
    if x.shape.kind == "image":
        x = _rearrange(plan, x, [x.shape.dims[axis] for axis in CHANNELS_LAST], CHANNELS_FIRST, flat)
    if shape.kind == "image":
        return _rearrange(plan, x, shape.dims, CHANNELS_LAST, shape)
    return _rearrange(plan, x, flat.dims, (0,), shape)


class Flatten(Layer, frozen=True, kw_only=True, tag="flatten"):
    """Makes a vector of an image, or of a sequence of fixed length."""

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (IMAGE,)), Sample({}, (_FIXED_SEQUENCE,))]

    @property
    def looks_ahead(self) -> bool:
        return True

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        require_fixed_length(shapes[0])
        return Shape("vector", (shapes[0].size,))

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        return reshape(plan, inputs[0], node.shape)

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
                f"cannot make {self.shape}, which holds {math.prod(self.shape)} values, "
                f"of a {shapes[0]}, which holds {shapes[0].size}.",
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

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        x = inputs[0]
        if x.shape.kind != "image":
            return _rearrange(plan, x, x.shape.dims, self.axes, node.shape)
        axes_in_memory = [CHANNELS_FIRST[self.axes[axis]] for axis in CHANNELS_LAST]
        return _rearrange(plan, x, [x.shape.dims[axis] for axis in CHANNELS_LAST], axes_in_memory, node.shape)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return inputs[0].transpose(self.axes)
