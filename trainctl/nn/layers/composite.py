"""Layers that only stand for others. A network puts their parts in their place, so nothing below it knows of them."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Protocol, Self, get_args

import msgspec
from msgspec.structs import replace

from trainctl.core.errors import ConfigError
from trainctl.core.settings.convert import Key
from trainctl.core.shapes import Kind, Shape
from trainctl.nn.layers.base import IMAGE, SEQUENCE, Layer, Sample
from trainctl.nn.layers.combine import Add
from trainctl.nn.layers.tensors import TensorSpec
from trainctl.nn.layers.wiring import BLOCK_INPUT, check_wiring, data_inputs, layer_names

if TYPE_CHECKING:
    from trainctl.backend.tensor import Tensor

Repeats = Annotated[int, msgspec.Meta(ge=1, le=1000)]


class SavedWeights(Protocol):
    names: Collection[str]  # of the network's tensors that it has
    in_bfloat16: Collection[str]  # those that it gives in that type

    def load(self, tensors: Mapping[str, "Tensor"]) -> None:
        """Into those that it has."""


class Composite(Layer, frozen=True, kw_only=True):
    is_composite: ClassVar[bool] = True
    accepts: ClassVar[tuple[Kind, ...]] = get_args(Kind)

    def parts(self, shape: Shape) -> Sequence[Layer]:
        """For an input of this shape, which they read as `input`. The last one gives the output.

        Their names are local, and may hold dots: the part `a.b` of the layer `x` is the node `x.a.b`.
        """
        raise NotImplementedError

    def settled(self, parts: Sequence[Layer]) -> Self:
        """The layer as a model file stores it, given its parts with their settings from the data filled in."""
        return self

    def key_of(self, part: int) -> Key | None:
        """Where a part is written among this layer's settings. None if the user did not write it."""
        return None

    def saved_weights(self, specs: Mapping[str, TensorSpec]) -> SavedWeights | None:
        """The values that its parts start from, if it brings any. `specs` are of all the network's tensors."""
        return None

    @property
    def reads_ids(self) -> bool:
        return False


class Group(Composite, frozen=True, kw_only=True):
    """Layers under one name. It has no tag, so only other composites make it."""

    layers: tuple[Layer, ...]
    residual: bool = False  # its input is added to its output

    def parts(self, shape: Shape) -> Sequence[Layer]:
        if not self.residual:
            return self.layers
        names, name = layer_names(self.layers), "residual"
        while name in names:
            name += "_"
        return *self.layers, Add(name=name, inputs=(BLOCK_INPUT, names[-1]))

    def settled(self, parts: Sequence[Layer]) -> Self:
        return replace(self, layers=tuple(parts[: len(self.layers)]))

    def key_of(self, part: int) -> Key | None:
        return ("layers", part) if part < len(self.layers) else None

    @property
    def reads_ids(self) -> bool:
        return bool(data_inputs(self.layers, BLOCK_INPUT)[1])


class Block(Group, frozen=True, kw_only=True, tag="block"):
    """Runs its layers `repeat` times, each time with their own weights. `residual` adds each repeat's input."""

    repeat: Repeats = 1

    def __post_init__(self) -> None:
        check_wiring(self.layers, ("layers",), BLOCK_INPUT)
        for index, layer in enumerate(self.layers):
            if layer.type_name == "pretrained":
                raise ConfigError("A pretrained model cannot be inside a block. Move it out.", ("layers", index))

    @classmethod
    def samples(cls) -> list[Sample]:
        gate = [{"type": "activation", "function": "tanh"}, {"type": "multiply", "inputs": ["input", "activation1"]}]
        inner = {"type": "block", "residual": True, "layers": ["scale", {"type": "dropout", "rate": 0.3}]}
        return [
            Sample({"layers": [*gate, inner], "repeat": 2}, (SEQUENCE,)),
            Sample({"layers": ["scale"], "residual": True}, (IMAGE,)),
        ]

    def parts(self, shape: Shape) -> Sequence[Layer]:
        return [Group(name=str(index), layers=self.layers, residual=self.residual) for index in range(self.repeat)]

    def settled(self, parts: Sequence[Layer]) -> Self:
        assert isinstance(parts[0], Group)
        return replace(self, layers=parts[0].layers)

    def key_of(self, part: int) -> Key | None:
        return ()
