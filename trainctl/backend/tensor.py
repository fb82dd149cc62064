"""Stored tensors as they lie in memory, and what the back end needs of the trainable ones."""

import math
from collections.abc import Mapping
from typing import Protocol, TypeAlias, cast

import numpy as np

from trainctl.backend.cpu.runtime.row_set import RowSet as RowSet
from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.ir.graph import Graph, Operation
from trainctl.ir.operations.lookup import LookupGradient

Gradient: TypeAlias = Array | RowSet  # as kernels fill it; an array lies like the parameter's storage


class Tensor:
    """Float32 values. Kernels read `storage`; everything else goes through `data`, which is a view of it."""

    def __init__(self, name: str, shape: tuple[int, ...], storage: Array, axes: tuple[int, ...] | None = None) -> None:
        self.name = name
        self.shape = shape
        self.axes = axes or tuple(range(len(shape)))
        self.size = math.prod(shape)
        self.storage = storage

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
    storage: Array
    version: int  # changes whenever the gradients' memory is replaced

    @property
    def data(self) -> Array: ...

    @property
    def lr_mult(self) -> float: ...

    @property
    def wd_mult(self) -> float: ...

    @property
    def is_sparse(self) -> bool: ...

    @property
    def gradients(self) -> list[Gradient]:
        """One for each context."""

    def view(self, flat: Array) -> Array: ...

    def new_gradient(self) -> Gradient: ...


def clear(gradient: Gradient) -> None:
    if isinstance(gradient, RowSet):
        gradient.clear()
    else:
        gradient[:] = 0


def require_dense_gradients(operation: Operation, graph: Graph, tensors: Mapping[str, Tensor]) -> None:
    for weight in () if isinstance(operation, LookupGradient) else operation.adds_to:
        if weight.name in graph.trained and cast(Trainable, tensors[weight.name]).is_sparse:
            raise UsageError(
                f"Layer {operation.label[0]} reads all of {weight.name}, so its grad_stype must be 'default'."
            )
