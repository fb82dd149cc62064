"""Enlarging an image."""

from collections.abc import Sequence
from typing import ClassVar

from trainctl.core.arrays import Array
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations import upsample
from trainctl.nn.layers.base import IMAGE, Arrays, Layer, LayerWeights, Mode, Node, Sample
from trainctl.nn.layers.sliding import Sizes, pair


class Upsample(Layer, frozen=True, kw_only=True, tag="upsample"):
    """Repeats each pixel of an image `scale` times down and across, or [down, across] times."""

    scale: Sizes

    accepts: ClassVar[tuple[Kind, ...]] = ("image",)

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({"scale": [2, 3]}, (IMAGE,))]

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return upsample.enlarged(shapes[0], pair(self.scale, 2, 1))

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(upsample.Upsample(inputs[0], pair(self.scale, 2, 1)))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        down, across = pair(self.scale, 2, 1)
        return inputs[0].repeat(down, 1).repeat(across, 2)
