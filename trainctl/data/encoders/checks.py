"""Checks the values of arrays, block by block, since a memory-mapped one may be larger than memory."""

from collections.abc import Callable

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.data import limits
from trainctl.data.batch import Origin

_CHECKED_AT_ONCE = 2**20  # values
_LARGEST = float(np.finfo(np.float32).max)
_LARGEST_INDEX = limits.CLASS_INDICES - 1


def native(values: Array) -> Array:
    return np.ascontiguousarray(values, values.dtype.newbyteorder("="))


def refuse(
    values: Array, lengths: Array | None, is_bad: Callable[[Array], Array], problem: str, origin: Origin
) -> None:
    """Names the first bad value. Padding may hold anything."""
    rows = max(_CHECKED_AT_ONCE // (values.size // len(values)), 1)
    for start in range(0, len(values), rows):
        bad = is_bad(values[start : start + rows])
        if lengths is not None and bad.any():
            bad[np.arange(values.shape[1]) >= lengths[start : start + rows, None]] = False
        if bad.any():
            row, *rest = map(int, np.unravel_index(bad.argmax(), bad.shape))
            position = f" at {rest}" if rest else ""
            raise DataError(f"{origin[start + row]}: {problem}, but has {values[start + row, *rest]}{position}.")


def check_finite(values: Array, lengths: Array | None, key: str, origin: Origin) -> None:
    if values.dtype.kind == "f":
        wide = values.dtype.itemsize > 4
        problem = f"{key!r} must contain finite float32 numbers, with no NaN or infinity"
        refuse(
            values, lengths, lambda part: ~(np.abs(part) <= _LARGEST if wide else np.isfinite(part)), problem, origin
        )


def as_indices(values: Array, lengths: Array | None, lowest: int, what: str, origin: Origin) -> Array:
    """Whole numbers from `lowest` up, in an integer type."""
    if values.dtype == bool:
        values = values.view(np.uint8)

    def is_bad(part: Array) -> Array:
        if part.dtype.kind == "f":
            part = part.astype(np.float64)
            return np.asarray(~((part >= lowest) & (part <= _LARGEST_INDEX) & (part == np.floor(part))))
        return np.asarray((part < lowest) | (part > _LARGEST_INDEX))

    with np.errstate(all="ignore"):
        refuse(values, lengths, is_bad, f"{what}, whole numbers from {lowest} up", origin)
        return values.astype(np.int32) if values.dtype.kind == "f" else values


def checked_lengths(lengths: Array, steps: int, origin: Origin) -> Array:
    if lengths.size != len(lengths):
        raise DataError(f"{origin.path}: 'lengths' has the shape {lengths.shape}; it needs one number per example.")
    lengths = as_indices(native(lengths).reshape(-1), None, 1, "'lengths' must contain sequence lengths", origin)
    refuse(lengths, None, lambda part: part > steps, f"'lengths' must be at most {steps}", origin)
    return lengths.astype(np.int64)
