"""Enlarging an image by repeating its pixels."""

from trainctl.core.shapes import Shape
from trainctl.ir.graph import Gradients, Graph, Operation, Value
from trainctl.ir.sliding_window import Pair


def enlarged(image: Shape, scale: Pair) -> Shape:
    channels, height, width = image.dims
    return Shape("image", (channels, height * scale[0], width * scale[1]))


class Upsample(Operation):
    x: Value
    scale: Pair

    def result(self) -> Value:
        return Value(enlarged(self.x.shape, self.scale))

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.x, graph.add(UpsampleGradient(dy, self.scale, y=self.x.like()))


class UpsampleGradient(Operation):
    """Each pixel gets the sum over its copies."""

    dy: Value
    scale: Pair
