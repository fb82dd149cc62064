"""A sparse gradient as users see it: a copy of the rows that were touched, in ascending order."""

import numbers
from dataclasses import dataclass

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.nn.arrays import as_numbers


@dataclass(frozen=True, eq=False)
class RowSparse:
    """Row `indices[i]` of an array of `shape` is `data[i]`; the other rows are zero. Repeated rows add up."""

    indices: Array
    data: Array
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        sizes = self.shape if isinstance(self.shape, tuple | list) else ()
        if not sizes or not all(isinstance(size, numbers.Integral) and 0 < size < 2**63 for size in sizes):
            raise UsageError(
                f"A RowSparse's shape is that of the whole array, such as (rows, columns); not {self.shape!r}."
            )
        indices = as_numbers("A RowSparse's indices", self.indices).copy()
        data = as_numbers("A RowSparse's data", self.data).astype(np.float32, copy=False)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise UsageError("A RowSparse's indices must be a list of whole numbers.")
        if data.shape != (len(indices), *sizes[1:]):
            raise UsageError(
                f"{len(indices)} rows of a table of shape {self.shape} cannot have the shape {data.shape}."
            )
        if indices.size and not 0 <= indices.min() <= indices.max() < self.shape[0]:
            raise UsageError(f"Row ids run from 0 to {self.shape[0] - 1}, not from {indices.min()} to {indices.max()}.")
        object.__setattr__(self, "indices", indices.astype(np.int64, copy=False))
        object.__setattr__(self, "data", data)
        object.__setattr__(self, "shape", tuple(map(int, sizes)))

    def to_dense(self) -> Array:
        dense = np.zeros(self.shape, np.float32)
        np.add.at(dense, self.indices, self.data)
        return dense


@dataclass(frozen=True, eq=False)
class CSR:
    """Row r has the values `data[indptr[r]:indptr[r + 1]]` in the columns `indices[indptr[r]:indptr[r + 1]]`."""

    indptr: Array
    indices: Array
    data: Array
    shape: tuple[int, ...]

    @classmethod
    def of_rows(cls, rows: RowSparse) -> "CSR":
        height, width = rows.shape
        indptr = np.searchsorted(rows.indices, np.arange(height + 1)) * width
        return cls(indptr, np.tile(np.arange(width), len(rows.indices)), rows.data.ravel(), rows.shape)

    def to_dense(self) -> Array:
        dense = np.zeros(self.shape, np.float32)
        dense[np.repeat(np.arange(self.shape[0]), np.diff(self.indptr)), self.indices] = self.data
        return dense


def as_rows(given: RowSparse | CSR) -> RowSparse:
    """Checked again, since its arrays may have been changed. A CSR must hold whole rows, as a gradient does."""
    if isinstance(given, RowSparse):
        return RowSparse(given.indices, given.data, given.shape)
    rows, width = np.flatnonzero(np.diff(given.indptr)), given.shape[1]
    if given.data.size != len(rows) * width or not np.array_equal(given.indices, np.tile(np.arange(width), len(rows))):
        raise UsageError("A CSR gradient must contain whole rows, with their columns in order.")
    return RowSparse(rows, given.data.reshape(-1, width), given.shape)
