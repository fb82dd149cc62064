"""What a node of MXNet's graph gives, while it is translated.

MXNet's operators see a whole batch, with its axes in any order. Layers see one example, with its features in a fixed
place. So a reshape or a transpose at first only changes how a layer's output is looked at. Layers that move values are
added when an operator needs another order than the one that they lie in. A time-first graph thus needs none.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainctl.core.arrays import Array
from trainctl.core.shapes import Shape
from trainctl.nn.renaming import Dims

BATCH = 2**61 - 1  # stands for the batch size. It is prime, so it shows in whichever size it is a factor of
MOST_AXES = 3  # of an example in a layer

Settings = dict[str, Any]  # a layer, as a config has it


class Refusal(Exception):
    """A node cannot be translated. The text goes on from the node's name."""


@dataclass(frozen=True, eq=False)
class Constant:
    """A stored array, or one made of stored arrays alone."""

    name: str
    array: Array


@dataclass(frozen=True)
class Absent:
    """A variable that is neither the input nor stored."""

    name: str


class Zeros:
    """Zeros of any shape: a recurrent operator's first state."""


@dataclass(frozen=True)
class Flow:
    """A layer's output, as MXNet sees it."""

    layer: str
    shape: Shape  # the layer's own, for one example
    order: Dims  # the layer's axes, in the order in which MXNet's rows run through them
    dims: Dims  # MXNet's shape, in which one size is a multiple of BATCH
    spacing: int = 1  # from one example to the next, along that axis: T, where (N, T, F) has become (N·T, F)

    @property
    def batch_axis(self) -> int:
        return next(axis for axis, size in enumerate(self.dims) if size % BATCH == 0)

    @property
    def sizes(self) -> Dims:
        """One example's part of `dims`."""
        return tuple(size if size % BATCH else size // BATCH for size in self.dims)

    @property
    def example_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.dims) if size != BATCH]

    @property
    def long_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.sizes) if size > 1]

    def __str__(self) -> str:
        return shown(self.dims)

    def axis(self, axis: int) -> int:
        """One for an operator to work along, counted from 0."""
        axis = checked_axis(axis, len(self.dims))
        if axis == self.batch_axis:
            raise Refusal(f"works along axis {axis} of {self}, the batch axis. A layer cannot mix examples.")
        return axis

    def reshaped(self, dims: Sequence[int]) -> "Flow":
        if math.prod(dims) != math.prod(self.dims) or min(dims) < 1:
            raise Refusal(f"cannot reshape {self} to {shown(dims)}. Check --input-shape.")
        result = replace(self, dims=tuple(dims))
        stride = self.spacing * math.prod(self.dims[self.batch_axis + 1 :])
        spacing, rest = divmod(stride, math.prod(dims[result.batch_axis + 1 :]))
        if rest or result.sizes[result.batch_axis] % spacing:
            raise Refusal(f"reshapes {self} to {result}, which mixes the examples. No layer can do that.")
        return replace(result, spacing=spacing)

    def padded(self, count: int) -> "Flow":
        """With so many more axes of size one at the end."""
        return replace(self, dims=(*self.dims, *[1] * count))


Value = Flow | Constant | Absent | Zeros


def shown(dims: Sequence[int]) -> str:
    """The batch size is N."""
    sizes = (str(size) if size % BATCH or not size else f"{size // BATCH}·N".removeprefix("1·") for size in dims)
    return f"({', '.join(sizes)})"


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Refusal(f"names axis {axis}, but gets a value of rank {rank}. Check --input-shape.")
    return axis % rank


def own_axes(x: Flow) -> dict[int, int] | None:
    """Which of the layer's axes each of MXNet's long ones is. None if a reshape has merged or split some."""
    ours = [axis for axis in x.order if x.shape.dims[axis] > 1]
    if [x.shape.dims[axis] for axis in ours] != [x.sizes[axis] for axis in x.long_axes]:
        return None
    return dict(zip(x.long_axes, ours, strict=True))


def moves(x: Flow, axes: Sequence[int]) -> list[Settings]:
    """The layers that give an example these of MXNet's axes, in this order. Only axes of size one may be left out."""
    if not set(x.long_axes) <= set(axes):
        raise Refusal(f"gets {x}, with parts of an example folded into the batch, which is not supported.")
    if len(axes) > MOST_AXES:
        raise Refusal(f"needs {len(axes)} axes of an example of {x}, but a layer supports at most {MOST_AXES}.")
    layers: list[Settings] = []
    dims, wanted = x.shape.dims, tuple(x.sizes[axis] for axis in axes) or (1,)

    def transpose(long_axes: list[int], like: Dims) -> None:
        """Axes of size one go where `like` has them, if that saves a reshape."""
        nonlocal dims
        if long_axes != sorted(long_axes):
            long, short = iter(long_axes), (axis for axis, size in enumerate(dims) if size == 1)
            order = [next(long if size > 1 else short) for size in (like if len(like) == len(dims) else dims)]
            layers.append({"type": "transpose", "axes": order})
            dims = tuple(dims[axis] for axis in order)

    def reshape(to: Dims) -> None:
        nonlocal dims
        if to != dims:
            layers.append({"type": "flatten"} if len(to) == 1 else {"type": "reshape", "shape": list(to)})
            dims = to

    long_axes = [axis for axis in axes if x.sizes[axis] > 1]
    if (ours := own_axes(x)) is None:
        transpose([axis for axis in x.order if dims[axis] > 1], dims)
        if long_axes != x.long_axes:
            reshape(tuple(x.sizes[axis] for axis in x.long_axes))
        ours = {axis: place for place, axis in enumerate(x.long_axes)}
    transpose([ours[axis] for axis in long_axes], wanted)
    reshape(wanted)
    return layers
