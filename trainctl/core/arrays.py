"""The types of any NumPy array and of what names an element type, a check for NaN and infinity, and even samples."""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    Array = NDArray[Any]
else:  # every annotation is evaluated at start-up, and NumPy's generic aliases are slow at that
    Array, DTypeLike = np.ndarray, Any

__all__ = ["Array", "DTypeLike", "first_not_finite", "thinned"]

Items = TypeVar("Items", Array, list[Any])


def thinned(items: Items, most: int, size: int = 1) -> Items:
    """Evenly spaced ones, with up to `most` values if each has `size`."""
    return items[:: len(items) * size // most + 1]


def first_not_finite(tensors: dict[str, Array]) -> str | None:
    """The extremes tell, without a mask the size of the tensor."""
    for name, tensor in tensors.items():
        if not (np.isfinite(tensor.min(initial=0)) and np.isfinite(tensor.max(initial=0))):
            return name
    return None
