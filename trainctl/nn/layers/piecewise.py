"""Functions of each element that are straight lines, or made of them: prelu, clip and rescale."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.shapes import Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.elementwise import Map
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


class _Elementwise(Layer, frozen=True, kw_only=True):
    streams: ClassVar[bool] = True

    def gives_both_directions(self, after_bidirectional: bool) -> bool:
        return after_bidirectional


class PReLU(_Elementwise, frozen=True, kw_only=True, tag="prelu"):
    """Multiplies negative values by a learned slope for each feature, or by one for all."""

    per_feature: bool = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (IMAGE,)), Sample({"per_feature": False}, (SEQUENCE,))]

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec((shapes[0].features if self.per_feature else 1,), "slope")}

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(Map.of("prelu", inputs[0], weights["weight"]))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        x = inputs[0]
        return np.where(mode.is_positive(x), x, x * along_features(tensors["weight"], node.shape))


class Clip(_Elementwise, frozen=True, kw_only=True, tag="clip"):
    """Keeps each value between `min` and `max`. ReLU6 is min: 0, max: 6."""

    min: float | None = None
    max: float | None = None

    def __post_init__(self) -> None:
        if self.min is None and self.max is None:
            raise ConfigError("clip needs min, max or both, as in {type: clip, min: 0, max: 6}.")
        if self.bounds[0] > self.bounds[1]:
            raise ConfigError(f"min ({self.min:g}) is above max ({self.max:g}). Swap them.", ("min",))

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({"min": -0.5, "max": 1}, (IMAGE,)), Sample({"max": 0}, (VECTOR,))]

    @property
    def bounds(self) -> tuple[float, float]:
        return -math.inf if self.min is None else float(self.min), math.inf if self.max is None else float(self.max)

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(Map.of("clip", inputs[0], *self.bounds))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        x = y = inputs[0]
        for bound, side in ((self.min, 1), (self.max, -1)):
            if bound is not None:
                y = np.where(mode.is_positive(side * (x - bound)), y, bound)
        return y


def _numbers(setting: float | tuple[float, ...]) -> tuple[float, ...]:
    return setting if isinstance(setting, tuple) else (setting,)


class Rescale(_Elementwise, frozen=True, kw_only=True, tag="rescale"):
    """x·factor + offset. Neither is learned; each is a number, or a list with one for each feature."""

    factor: float | tuple[float, ...] = 1.0
    offset: float | tuple[float, ...] = 0.0

    @classmethod
    def samples(cls) -> list[Sample]:
        each = {"factor": [2, -0.5, 0.25], "offset": [0.5, 0, -1]}
        return [Sample({"factor": -1.5, "offset": 0.25}, (SEQUENCE,)), Sample(each, (IMAGE,))]

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        for key, setting in (("factor", self.factor), ("offset", self.offset)):
            if len(_numbers(setting)) not in (1, shapes[0].features):
                raise ConfigError(
                    f"has {len(_numbers(setting))} numbers for {key}, but gets a {shapes[0]}. "
                    f"Give one, or one for each of its {shapes[0].features} features.",
                    (key,),
                )
        return shapes[0]

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        terms = inputs[0], _numbers(self.factor), _numbers(self.offset)
        return graph.add(Map.of(lambda x, factor, offset: x * factor + offset, *terms))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        factor, offset = (along_features(np.array(_numbers(each)), node.shape) for each in (self.factor, self.offset))
        return inputs[0] * factor + offset
