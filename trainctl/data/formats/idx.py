"""MNIST's IDX format: a file of images and a file of labels, plain or gzipped."""

import contextlib
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import DataError
from trainctl.core.examples import Column
from trainctl.core.shapes import Shape
from trainctl.data import limits
from trainctl.data.files import open_bytes
from trainctl.data.formats.array_files import StoredArray, read_arrays
from trainctl.data.formats.arrays import LABELS, Header, survey_arrays
from trainctl.data.formats.framed import framed_column, framed_layout
from trainctl.data.layout import DEFAULT_INPUT, DataNeeds, Layout, Request, common_layout
from trainctl.data.raw import Raw
from trainctl.data.settings import DataSettings, IdxFiles

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def survey(files: IdxFiles, settings: DataSettings, needs: DataNeeds) -> Layout:
    with open_pair(files, needs.targets != "none") as stored:
        headers = {key: array.header for key, array in stored.items()}
    if set(needs.inputs) != {"data"}:
        raise DataError(f"IDX files give one input, 'data', but the network reads {sorted(needs.inputs)}.")
    layout = common_layout(settings, needs, "idx")
    if needs.framing and _holds_pictures(headers["x"]):
        layout = survey_arrays(files.images, headers, layout, replace(settings, shape=None), needs)
        return framed_layout(layout, settings, needs.framing)
    if headers["x"].dtype == np.uint8 and not needs.id_inputs:
        layout = replace(layout, scale=1 / 255)
    return survey_arrays(files.images, headers, layout, settings, needs)


def read(files: IdxFiles, request: Request) -> Iterator[Raw]:
    with open_pair(files, request.labels) as stored:
        framing, header = request.layout.framing, stored["x"].header
        if not framing or not _holds_pictures(header):
            yield from read_arrays(files.images, stored, request)
            return
        as_stored = replace(request.layout, arrays={DEFAULT_INPUT: Shape("image", header.shape[1:])})
        for block in read_arrays(files.images, stored, replace(request, layout=as_stored)):
            step = limits.examples_per_block(Shape("image", framing.shape).size) if request.new_file else block.count
            for raw in (block.part(start, start + step) for start in range(0, block.count, step)):
                pixels = raw.inputs[DEFAULT_INPUT]
                assert isinstance(pixels, Column)
                yield replace(raw, inputs={DEFAULT_INPUT: framed_column(pixels.values, len(pixels), framing)})


def _holds_pictures(header: Header) -> bool:
    return header.dtype == np.uint8 and len(header.shape) == 4 and header.shape[1] in (1, 3)


def beside(images: str) -> IdxFiles:
    """With the labels that MNIST's way of naming files would put beside these images."""
    folder, name = os.path.split(images)
    labels = os.path.join(folder, name.replace("images", "labels").replace("idx3", "idx1"))
    return IdxFiles(images=images, labels=labels if "images" in name else None)


@contextlib.contextmanager
def open_pair(files: IdxFiles, labels: bool) -> Iterator[dict[str, StoredArray]]:
    with contextlib.ExitStack() as opened:
        images = _array(files.images, opened.enter_context(open_bytes(files.images)))
        if len(shape := images.header.shape) == 3:
            images.header = Header((shape[0], 1, *shape[1:]), images.header.dtype)
        if not labels:
            yield {"x": images}
            return
        if files.labels is None:
            raise DataError(f"{files.images} has no labels. Name their file too: {{images: FILE, labels: FILE}}.")
        stored = {"x": images, LABELS: _array(files.labels, opened.enter_context(open_bytes(files.labels)))}
        label_shape = stored[LABELS].header.shape
        if label_shape[0] != shape[0] or len(label_shape) > len(shape):
            raise DataError(
                f"The images in {files.images}, of shape {shape}, do not match the labels in {files.labels}, of "
                f"shape {label_shape}. Are they swapped, or from different splits?"
            )
        yield stored


def _array(path: str, file: BinaryIO) -> StoredArray:
    mark = file.read(4)
    if len(mark) < 4 or mark[:2] != b"\0\0" or mark[2] not in _TYPES or not 1 <= mark[3] <= 4:
        raise DataError(f"{path} is not an IDX file: it starts with {mark!r}.")
    sizes = file.read(4 * mark[3])
    if len(sizes) < 4 * mark[3]:
        raise DataError(f"{path} is incomplete: it ends inside its header.")
    return StoredArray(path, Header(struct.unpack(f">{mark[3]}I", sizes), np.dtype(_TYPES[mark[2]])), file)
