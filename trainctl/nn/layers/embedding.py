"""A table of vectors, looked up by id."""

from collections.abc import Sequence
from typing import ClassVar, Self

from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.lookup import Lookup
from trainctl.nn.layers.base import Arrays, Layer, LayerWeights, Mode, Node, Sample
from trainctl.nn.layers.tensors import TensorSpec


class Embedding(Layer, frozen=True, kw_only=True, tag="embedding"):
    """Turns an id into a vector, and tokens into a sequence. `sparse_grad` keeps only the touched rows' gradient."""

    input_dim: Count | None = None
    output_dim: Count
    sparse_grad: bool = False

    accepts: ClassVar[tuple[Kind, ...]] = ("id", "tokens")
    weight_is_matrix: ClassVar[bool] = True
    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [
            Sample({"output_dim": 11, "sparse_grad": sparse}, (shape,))
            for shape in (Shape("id", (), vocabulary=4), Shape("tokens", (7,), ragged=True, vocabulary=13))
            for sparse in (False, True)
        ]

    def resolved(self, shapes: Sequence[Shape], auto_units: int | None) -> Self:
        vocabulary = shapes[0].vocabulary
        if self.input_dim is None:
            if vocabulary is None:
                raise ConfigError("needs input_dim, the number of ids, since this data has no vocabulary.")
            return replace(self, input_dim=vocabulary)
        if vocabulary is not None and self.input_dim < vocabulary:
            raise ConfigError(
                f"has input_dim {self.input_dim}, but the vocabulary has {vocabulary} entries. Leave input_dim out.",
                ("input_dim",),
            )
        return self

    @property
    def id_count(self) -> int:
        assert self.input_dim is not None
        return self.input_dim

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return Shape.of_numbers((*shapes[0].dims, self.output_dim), shapes[0].ragged)

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec((self.id_count, self.output_dim), "embedding", sparse_grad=self.sparse_grad)}

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(Lookup(inputs[0], weights["weight"]))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return tensors["weight"][inputs[0]]
