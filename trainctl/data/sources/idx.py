"""MNIST's IDX format: a file of images and a file of labels, plain or gzipped."""

import contextlib
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from trainctl.core.errors import DataError
from trainctl.data.files import open_bytes
from trainctl.data.settings import IdxFiles
from trainctl.data.sources.arrays import Arrays, StoredArray
from trainctl.data.sources.base import ARRAY, LABELS, Request

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class IdxPair(Arrays):
    holds_pixels = True

    def __init__(self, files: IdxFiles, request: Request) -> None:
        super().__init__(files.images, request)
        self._labels = files.labels

    @contextlib.contextmanager
    def opened(self) -> Iterator[dict[str, StoredArray]]:
        with contextlib.ExitStack() as files:
            images = _array(self.path, files.enter_context(open_bytes(self.path)))
            if len(shape := images.shape) == 3:
                images.shape = (shape[0], 1, *shape[1:])
            if not self.request.labels:
                yield {ARRAY: images}
                return
            if self._labels is None:
                raise DataError(f"{self.path} has no labels. Name their file too: {{images: FILE, labels: FILE}}.")
            labels = _array(self._labels, files.enter_context(open_bytes(self._labels)))
            if labels.shape[0] != shape[0] or len(labels.shape) > len(shape):
                raise DataError(
                    f"The images in {self.path}, of shape {shape}, do not match the labels in {self._labels}, of "
                    f"shape {labels.shape}. Are they swapped, or from different splits?"
                )
            yield {ARRAY: images, LABELS: labels}


def beside(images: str) -> IdxFiles:
    """With the labels that MNIST's way of naming files would put beside these images."""
    folder, name = os.path.split(images)
    labels = os.path.join(folder, name.replace("images", "labels").replace("idx3", "idx1"))
    return IdxFiles(images=images, labels=labels if "images" in name else None)


def _array(path: str, file: BinaryIO) -> StoredArray:
    mark = file.read(4)
    if len(mark) < 4 or mark[:2] != b"\0\0" or mark[2] not in _TYPES or not 1 <= mark[3] <= 4:
        raise DataError(f"{path} is not an IDX file: it starts with {mark!r}.")
    sizes = file.read(4 * mark[3])
    if len(sizes) < 4 * mark[3]:
        raise DataError(f"{path} is incomplete: it ends inside its header.")
    return StoredArray(path, struct.unpack(f">{mark[3]}I", sizes), np.dtype(_TYPES[mark[2]]), file)


SOURCE = IdxPair
