"""Arrays of bfloat16, the upper halves of float32 values, in which many models are published."""

import json
import mmap
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trainctl.core.arrays import Array, first_not_finite

BFLOAT16 = np.dtype("V2")  # NumPy has no such type. It refuses to compute with this one, and so cannot misread it
SAFETENSORS_NAME = "BF16"
_SLAB = 1 << 18  # values
_EXPONENT = 0x7F80


def is_bfloat16(values: object) -> bool:
    return isinstance(values, np.ndarray) and values.dtype == BFLOAT16


def widened(values: Array) -> Array:
    """As float32, which loses nothing. An array of another type is returned as it is."""
    if not is_bfloat16(values):
        return values
    return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)


def all_widened(tensors: Mapping[str, Array]) -> dict[str, Array]:
    return {name: widened(values) for name, values in tensors.items()}


def slabs(values: Array) -> list[slice]:
    """Runs of its rows, so that a large array need not be held twice."""
    step = max(1, _SLAB * len(values) // max(values.size, 1))
    return [slice(first, first + step) for first in range(0, len(values), step)]


def is_finite(values: Array) -> bool:
    """For an array of any type."""
    if not is_bfloat16(values):
        return not first_not_finite({"values": values})
    values = np.atleast_1d(values)
    return all((values[rows].view(np.uint16) & _EXPONENT).max(initial=0) < _EXPONENT for rows in slabs(values))


def read_bfloat16(path: Path, name: str) -> Array:
    """A copy of one tensor, from a safetensors file that the library has opened, and so checked."""
    start, count, shape = _places(path)[name]
    return np.fromfile(path, BFLOAT16, count, offset=start).reshape(shape)


def map_bfloat16(path: Path) -> dict[str, Array]:
    """All such tensors of such a file, read-only. They take memory once they are used, which processes share."""
    places = _places(path)
    if sys.platform == "win32" or not places:  # Windows would not let anyone replace a file that is mapped
        return {name: read_bfloat16(path, name) for name in places}
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return {name: np.frombuffer(pages, BFLOAT16, n, start).reshape(shape) for name, (start, n, shape) in places.items()}


def _places(path: Path) -> dict[str, tuple[int, int, list[int]]]:
    """Each one's first byte, size and shape."""
    with path.open("rb") as file:
        entries, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    return {
        name: (start + own["data_offsets"][0], (own["data_offsets"][1] - own["data_offsets"][0]) // 2, own["shape"])
        for name, own in entries.items()
        if name != "__metadata__" and own["dtype"] == SAFETENSORS_NAME
    }
