"""Learned positions."""

from collections.abc import Sequence
from typing import ClassVar

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.elementwise import Add
from trainctl.ir.operations.lookup import Lookup, StepNumbers
from trainctl.nn.layers.base import SEQUENCE, Arrays, Layer, LayerWeights, Mode, Node, Sample
from trainctl.nn.layers.tensors import TensorSpec


class Position(Layer, frozen=True, kw_only=True, tag="position"):
    """Adds a learned vector for each step's position in its sequence."""

    max_length: Count

    accepts: ClassVar[tuple[Kind, ...]] = ("sequence",)
    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({"max_length": 600}, (SEQUENCE,)), Sample({"max_length": 4}, (Shape("sequence", (4, 19)),))]

    @property
    def first_row(self) -> int:
        """The table's row for step 0."""
        return 0

    @property
    def most_steps(self) -> int:
        return self.max_length - self.first_row

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        if not shapes[0].ragged and shapes[0].dims[0] > self.most_steps:
            raise ConfigError(
                f"has positions for {self.most_steps} steps, but gets a {shapes[0]}. Raise max_length.", ("max_length",)
            )
        return shapes[0]

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec((self.max_length, shapes[0].features), "embedding")}

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        steps = graph.add(StepNumbers(inputs[0], self.first_row))
        return graph.add(Add(inputs[0], graph.add(Lookup(steps, weights["weight"]))))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return inputs[0] + tensors["weight"][self.first_row :][: len(inputs[0])]
