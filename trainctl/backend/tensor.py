"""Stored tensors as they lie in memory, and what the back end needs of the trainable ones."""

import math
from collections.abc import Mapping
from typing import Protocol, TypeAlias, cast

import numpy as np

from trainctl.backend.cpu.runtime.row_set import RowSet as RowSet
from trainctl.backend.mirror import Mirror
from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.ir.graph import Graph, Operation
from trainctl.ir.operations.lookup import LookupGradient

Gradient: TypeAlias = Array | RowSet  # as kernels fill it; an array lies like the parameter's storage


class Tensor:
    """Float32 values. The CPU's kernels use `storage`; everything else goes through `data`, which is a view of it."""

    def __init__(self, name: str, shape: tuple[int, ...], axes: tuple[int, ...] | None = None) -> None:
        self.name = name
        self.shape = shape
        self.axes = axes or tuple(range(len(shape)))
        self.size = math.prod(shape)
        self.memory = Mirror(self.size)

    @property
    def storage(self) -> Array:
        return self.memory.write()

    def read(self) -> Array:
        """`data`, read-only. It need not be sent to a GPU again."""
        return self.view(self.memory.read())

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


class Trainable(Protocol):
    name: str
    shape: tuple[int, ...]
    size: int
    memory: Mirror
    version: int  # changes whenever the gradients' memory is replaced

    @property
    def storage(self) -> Array: ...

    @property
    def data(self) -> Array: ...

    @property
    def lr_mult(self) -> float: ...

    @property
    def wd_mult(self) -> float: ...

    @property
    def is_sparse(self) -> bool: ...

    @property
    def gradient_memory(self) -> list[Mirror | RowSet]:
        """One for each context."""

    @property
    def gradients(self) -> list[Gradient]:
        """The same, as the CPU uses them."""

    def view(self, flat: Array) -> Array: ...

    def new_gradient(self) -> Mirror | RowSet: ...


def on_host(gradient: Mirror | RowSet) -> Gradient:
    return gradient.write() if isinstance(gradient, Mirror) else gradient


def require_dense_gradients(operation: Operation, graph: Graph, tensors: Mapping[str, Tensor]) -> None:
    for weight in () if isinstance(operation, LookupGradient) else operation.adds_to:
        if weight.name in graph.trained and cast(Trainable, tensors[weight.name]).is_sparse:
            raise UsageError(
                f"Layer {operation.label[0]} reads all of {weight.name}, so its grad_stype must be 'default'."
            )
