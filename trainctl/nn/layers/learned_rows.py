"""Learned vectors that published transformers put into their sequences: BERT's token types, and ViT's class token."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.settings.base import Count
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.broadcast import Broadcast
from trainctl.ir.operations.elementwise import Add
from trainctl.ir.operations.lookup import ResizedPositions
from trainctl.ir.operations.shapes import CHANNELS_LAST, Concat, Reshape, Transpose
from trainctl.nn.layers.base import IMAGE, SEQUENCE, Arrays, Layer, LayerWeights, Mode, Node, Sample
from trainctl.nn.layers.tensors import TensorSpec


class TokenType(Layer, frozen=True, kw_only=True, tag="token_type"):
    """Adds row 0 of a table to every step, as BERT does for a text that is not one of a pair."""

    types: Count = 1

    accepts: ClassVar[tuple[Kind, ...]] = ("sequence",)
    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (SEQUENCE,)), Sample({"types": 2}, (SEQUENCE.with_features(19),))]

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec((self.types, shapes[0].features), "embedding")}

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(Add(inputs[0], graph.add(Broadcast(inputs[0], weights["weight"], y=inputs[0].like()))))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return inputs[0] + tensors["weight"][0]


class ClassToken(Layer, frozen=True, kw_only=True, tag="class_token"):
    """Turns an image into a sequence: a learned class token, and then a step for each pixel, row by row."""

    position_grid: Count | None = None  # the side of a square of learned positions, which is resized to the image

    accepts: ClassVar[tuple[Kind, ...]] = ("image",)

    @classmethod
    def samples(cls) -> list[Sample]:
        plain = [Sample({}, (IMAGE,)), Sample({}, (Shape("image", (19, 1, 2)),))]
        return [*plain, Sample({"position_grid": 3}, (Shape("image", (19, 2, 5)),))]

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        channels, height, width = shapes[0].dims
        return Shape("sequence", (1 + height * width, channels))

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        rows = {"weight": 1} | ({"positions": 1 + self.position_grid**2} if self.position_grid else {})
        return {name: TensorSpec((count, shapes[0].features), "embedding") for name, count in rows.items()}

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        x = inputs[0]
        pixels = graph.add(Reshape(graph.add(Transpose(x, CHANNELS_LAST)), y=Value(Shape("vector", (x.shape.size,)))))
        token = graph.add(Broadcast(pixels, weights["weight"], y=pixels.with_width(x.width)))
        steps = graph.add(Reshape(graph.add(Concat((token, pixels))), y=Value(node.shape)))
        if not (side := self.position_grid):
            return steps
        _, height, width = x.shape.dims
        positions = graph.add(ResizedPositions(steps, weights["positions"], (side, side), (height, width)))
        return graph.add(Add(steps, positions))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        token, image = tensors["weight"], inputs[0]
        if side := self.position_grid:
            down, across = (_resizing(side, new_side) for new_side in image.shape[1:])
            token = token + tensors["positions"][:1]
            image = image + down @ tensors["positions"][1:].T.reshape(-1, side, side) @ across.T
        return np.concatenate([token, image.reshape(len(image), -1).T])


def _resizing(side: int, new_side: int) -> Array:
    """The matrix (new_side, side) of bicubic interpolation, in which the border's pixels repeat outwards."""
    places = np.arange(-2, side + 2)
    x = np.abs((np.arange(new_side)[:, None] + 0.5) * side / new_side - 0.5 - places)
    shares = np.where(x <= 1, 1.25 * x**3 - 2.25 * x**2 + 1, -0.75 * (x**3 - 5 * x**2 + 8 * x - 4) * (x < 2))
    return np.asarray(shares @ np.eye(side)[np.clip(places, 0, side - 1)])
