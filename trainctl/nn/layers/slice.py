"""Taking some of the features."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count, Natural
from trainctl.core.shapes import Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.shapes import Columns
from trainctl.nn.layers.base import IMAGE, SEQUENCE, Arrays, Layer, LayerWeights, Mode, Node, Sample, feature_axis


class Slice(Layer, frozen=True, kw_only=True, tag="slice"):
    """The features from `start`, counting from 0, up to but not including `stop`."""

    start: Natural = 0
    stop: Count | None = None

    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({"start": 1}, (IMAGE,)), Sample({"start": 1, "stop": 3}, (SEQUENCE,))]

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        features = shapes[0].features
        if not self.start < (stop := self.stop or features) <= features:
            raise ConfigError(
                f"cannot take the features from {self.start} up to {stop} of a {shapes[0]}. "
                f"`start` must be below `stop`, and `stop` at most {features}."
            )
        return shapes[0].with_features(stop - self.start)

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(Columns(inputs[0], self.start, y=inputs[0].like(node.shape)))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return np.take(inputs[0], range(self.start, self.start + node.shape.features), feature_axis(node.shape))
