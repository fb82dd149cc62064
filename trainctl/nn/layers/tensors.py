"""A layer's stored tensors: what they look like, and how they lie in memory."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trainctl.core.errors import UsageError
from trainctl.core.examples import Array
from trainctl.kernels import memory


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]  # as torch.nn has it, and as it is stored in files
    initial: Literal["weight", "embedding", "zeros", "ones"]
    axes: tuple[int, ...] | None = None  # their order in memory, where the kernels want another
    takes_any_order: bool = False
    is_statistic: bool = False
    sparse_grad: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def can_use(self, tensor: "Tensor") -> bool:
        """Whether a tensor made for another network lies in memory as this one's layers need."""
        return tensor.axes == (self.axes or tuple(range(len(self.shape)))) or self.takes_any_order


class Tensor:
    """Float32 values. Kernels read `storage`; everything else goes through `data`, which is a view of it."""

    def __init__(self, name: str, shape: tuple[int, ...], axes: tuple[int, ...] | None = None) -> None:
        self.name = name
        self.shape = shape
        self.axes = axes or tuple(range(len(shape)))
        self.size = math.prod(shape)
        self.storage = memory.zeros(self.size)

    def view(self, flat: Array) -> Array:
        """An array laid out like `storage`, seen in the tensor's own shape."""
        return flat.reshape([self.shape[axis] for axis in self.axes]).transpose(np.argsort(self.axes))

    def checked(self, values: object) -> Array:
        """`values` as an array of this shape, or as one number."""
        try:
            array = np.asarray(values).astype(np.float32, casting="same_kind", copy=False)
        except (TypeError, ValueError):
            raise UsageError(f"{self.name} takes an array of real numbers, not {type(values).__name__}.") from None
        if array.shape not in (self.shape, ()):
            raise UsageError(f"{self.name} has the shape {self.shape}, not {array.shape}.")
        return array

    @property
    def data(self) -> Array:
        return self.view(self.storage)

    @data.setter
    def data(self, values: object) -> None:
        self.view(self.storage)[...] = self.checked(values)

    @property
    def is_frozen(self) -> bool:
        return True
