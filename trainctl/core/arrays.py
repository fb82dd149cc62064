"""The types of a NumPy array of any element type, and of what names an element type."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    Array = NDArray[Any]
else:  # every annotation is evaluated at start-up, and NumPy's generic aliases are slow at that
    Array, DTypeLike = np.ndarray, Any

__all__ = ["Array", "DTypeLike"]
