"""Arrays that are made piece by piece, and may be larger than memory."""

import contextlib
import errno
import math
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable

import numpy as np

from trainctl.core import machine
from trainctl.core.arrays import Array, DTypeLike
from trainctl.core.errors import DataError

_MOST_HELD = 1 << 30  # bytes. Ranks on one host each make their own, and see the same free memory


def stacked(blocks: Iterable[Array], shape: tuple[int, ...], dtype: DTypeLike, what: str, advice: str) -> Array:
    """The blocks, joined along their first axis. A large result is read-only, and mapped from a file with no name."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > _MOST_HELD or not machine.fits(4 * size):
        folder = _folder()
        if (room := shutil.disk_usage(folder).free) > size:
            try:
                return _mapped(blocks, dtype, folder).reshape(shape)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM):
                    raise
                raise DataError(f"{what} cannot be kept in {folder}: {os.strerror(error.errno)}. {advice}") from None
        disk = f"{folder} has only {machine.readable(room)} free; TRAINCTL_CACHE_DIR can name a larger disk."
        machine.require_memory(size, what, f"{disk} {advice}", DataError)
    values, done = np.empty(shape, dtype), 0
    for block in blocks:
        values[done : done + len(block)] = block
        done += len(block)
    return values


def _folder() -> str:
    """The cache comes first, since the folder for temporary files is often in memory."""
    if cache := machine.user_folder("TRAINCTL_CACHE_DIR"):
        with contextlib.suppress(OSError):
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=cache).close()
            return str(cache)
    return tempfile.gettempdir()


def _mapped(blocks: Iterable[Array], dtype: DTypeLike, folder: str) -> Array:
    """It is written first and mapped afterwards, since a full disk would kill a process that writes to a mapping."""
    with tempfile.TemporaryFile(dir=folder) as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype).data)
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray(len(pages) // np.dtype(dtype).itemsize, dtype, pages)
