"""What every layer provides: settings, a shape rule, tensors, its operations, and a plain NumPy version."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Choice
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.graph import Graph, Value, Weight
from trainctl.nn.layers.tensors import TensorSpec

LayerWeights = Mapping[str, Weight]  # by the layer's own names for its tensors
Arrays = Mapping[str, Array]
NUMBERS: tuple[Kind, ...] = ("vector", "image", "sequence")

# Small inputs for `Layer.samples`, of sizes that fill no vector or tile evenly.
VECTOR = Shape("vector", (11,))
IMAGE = Shape("image", (3, 7, 6))
SEQUENCE = Shape("sequence", (7, 5), ragged=True)


class Node(msgspec.Struct, frozen=True):
    """A layer at its place in a network."""

    name: str
    layer: "Layer"
    inputs: tuple[str, ...]
    input_shapes: tuple[Shape, ...]
    shape: Shape
    tensors: dict[str, str]  # the layer's name for a tensor → the stored name, which is the owner's
    live: bool = True  # the network's output depends on it
    after_bidirectional: bool = False  # its input's second half was read backwards
    key: tuple[str | int, ...] = ()  # where it is written in a config, or else the layer that it is a part of


class Sample(msgspec.Struct, frozen=True):
    """Settings and input shapes on which `grad-check` and the tests try a layer."""

    settings: dict[str, Any]
    inputs: tuple[Shape, ...]


def _times_transposed(x: Array, weight: Array, stepwise: bool = False) -> Array:
    return x @ weight.swapaxes(-1, -2)


@dataclass
class Mode:
    """What a plain forward pass depends on, beyond inputs and tensors."""

    train: bool = False
    seed: int = 0
    epoch: int = 0
    examples: Sequence[int] = ()  # each example's index, on which its dropout masks depend
    frozen: frozenset[str] = frozenset()  # stored names
    initial_state: Mapping[str, tuple[Array, ...]] = field(default_factory=dict)
    # Every kink goes through one of these two, so that `grad-check` can hold its branch while it takes differences.
    is_positive: Callable[[Array], Array] = lambda x: x > 0
    argmax: Callable[[Array], Array] = lambda candidates: candidates.argmax(0)
    # x · weightᵀ, which bfloat16 rounds. Of a recurrent state's product, `stepwise`, it rounds the weight's gradient.
    multiply: Callable[..., Array] = _times_transposed
    # Calls a function of arrays, whose temporaries are too large to keep for a backward pass.
    recomputed: Callable[..., Array] = operator.call


class Layer(Choice, frozen=True, kw_only=True):
    """A layer of the network.

    A subclass with a `tag` is a layer type: in configs, the schema, `grad-check` and the property tests.
    """

    name: str | None = None
    inputs: tuple[str, ...] | None = None
    share: str | None = None

    accepts: ClassVar[tuple[Kind, ...]] = NUMBERS
    is_composite: ClassVar[bool] = False  # it only stands for other layers: see `composite.Composite`
    joins_inputs: ClassVar[bool] = False  # takes two inputs or more, in place of one
    streams: ClassVar[bool] = False  # a sequence may come in pieces, if its state, where it has one, is carried over
    takes_missing: ClassVar[bool] = False  # a NaN in its input is a missing number, and gives none in its output
    uses_batch_statistics: ClassVar[bool] = False  # in training, unless it is frozen
    weight_is_matrix: ClassVar[bool] = False  # so that a layer of another such type can share it

    @classmethod
    def samples(cls) -> list[Sample]:
        raise NotImplementedError

    @property
    def needs_fitting(self) -> bool:
        return False

    def fit(self, rows: Array) -> dict[str, Any]:
        """The settings that it takes from training's values, (rows, features), if it reads an input of the data."""
        raise NotImplementedError

    def reading(self, inputs: Sequence[str]) -> Self:
        """The same layer, told what the config calls its inputs. Raises ConfigError if it cannot take those."""
        if self.joins_inputs and len(inputs) < 2:
            raise ConfigError("joins two layers or more: list them, as in inputs: [a, b].", ("inputs",))
        if not self.joins_inputs and len(inputs) != 1:
            raise ConfigError("takes one input. To join several, use add, multiply or concat.", ("inputs",))
        return self

    def resolved(self, shapes: Sequence[Shape], auto_units: int | None) -> Self:
        """The same layer, with the settings that come from the data filled in."""
        return self

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        """Raises ConfigError for inputs that do not fit. The network adds the layer's name."""
        return shapes[0]

    def output_lengths(self, lengths: Array) -> Array:
        """For a layer from sequences to sequences."""
        return lengths

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        return {}

    def state_shapes(self, examples: int) -> tuple[tuple[int, int, int], ...]:
        """For each part of the state that it carries from step to step: (levels × directions, examples, size)."""
        return ()

    @property
    def reads_ids(self) -> bool:
        return "id" in self.accepts

    @property
    def id_count(self) -> int:
        """For a resolved layer that reads ids: they run from 0 to one less than this."""
        raise NotImplementedError

    @property
    def most_steps(self) -> int | None:
        """The longest sequence that it can take."""
        return None

    @property
    def looks_ahead(self) -> bool:
        """Whether a step's output depends on later steps."""
        return False

    def gives_both_directions(self, after_bidirectional: bool) -> bool:
        return False

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        """Adds the forward pass's operations to the graph. Their gradients follow from them."""
        raise NotImplementedError

    def reference(self, node: Node, batch: Sequence[Sequence[Array]], tensors: Arrays, mode: Mode) -> list[Array]:
        """The forward pass in plain float64 NumPy. `batch[i]` is example i's inputs, unpadded."""
        return [self.reference_example(node, inputs, tensors, mode) for inputs in batch]

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        raise NotImplementedError

    def reference_statistics(self, node: Node, batch: Sequence[Sequence[Array]], tensors: Arrays, mode: Mode) -> Arrays:
        """The running statistics that this pass moves, after it."""
        return {}


def by_rows(examples: Sequence[Array], function: Callable[[Array], Array]) -> list[Array]:
    """Applies a function of (rows, features) to all the vectors or steps at once, which is quicker than one by one."""
    if examples[0].ndim == 1:
        return list(function(np.stack(examples)))
    return np.split(function(np.concatenate(examples)), np.cumsum([len(x) for x in examples[:-1]], dtype=int))


def feature_axis(shape: Shape) -> int:
    return 0 if shape.kind == "image" else -1


def along_features(values: Array, shape: Shape) -> Array:
    """One number per feature, shaped to broadcast over an example."""
    return values[:, None, None] if shape.kind == "image" else values


def require_fixed_length(shape: Shape) -> None:
    if shape.ragged:
        raise ConfigError(
            f"needs inputs of a fixed length, but gets a {shape} whose length varies. "
            "Put global_max_pool, global_avg_pool or last_step first."
        )
