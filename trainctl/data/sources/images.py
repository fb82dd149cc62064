"""Pictures, in a folder for each class."""

import logging
import math
import os
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import ConfigError, DataError
from trainctl.core.examples import Column
from trainctl.core.settings.paths import readable
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, quoted
from trainctl.data import limits
from trainctl.data.array_files import BLOCK_EXAMPLES, BLOCK_VALUES
from trainctl.data.files import check_exists, reading
from trainctl.data.layout import DEFAULT_INPUT, DataNeeds, Layout, Request, common_layout
from trainctl.data.pictures import is_hidden, is_picture, list_files, load_picture, picture_shape
from trainctl.data.raw import Coded, Origin, Raw, Values
from trainctl.data.settings import DataSettings

SPLIT_FOLDERS = {"train": ("train",), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
log = logging.getLogger("trainctl")


def survey(path: str, settings: DataSettings, needs: DataNeeds) -> Layout:
    if needs.targets == "numbers":
        raise ConfigError("the folders of an images source are classes, which need a cross-entropy loss", ("loss",))
    dims = settings.shape or ()
    if len(dims) == 1 or (len(dims) == 3 and dims[0] not in (1, 3, 4)):
        raise ConfigError("write [height, width], or [channels, height, width] with 1, 3 or 4", ("data", "shape"))
    if len(dims) < 3:
        files = labelled_files(path, quiet=True)[0]
        shapes = [picture_shape(file) for file in files]
        odd = next((place for place, shape in enumerate(shapes) if shape[1:] != shapes[0][1:]), None)
        if odd is not None and not dims:
            raise DataError(
                f"{files[odd]} is {list(shapes[odd][1:])} pixels high and wide, and {files[0]} is "
                f"{list(shapes[0][1:])}. Set `shape`, such as [64, 64], to resize them all."
            )
        dims = (max(shape[0] for shape in shapes), *(dims or shapes[0][1:]))
    layout = common_layout(settings, needs, "images")
    return replace(layout, arrays={DEFAULT_INPUT: Shape("image", dims)}, scale=1 / 255, pixel_bytes=True)


def read(path: str, request: Request) -> Iterator[Raw]:
    """Also reads new pictures for a model that was trained on arrays."""
    layout = request.layout
    shape = layout.arrays.get(DEFAULT_INPUT)
    if shape is None or shape.kind != "image" or len(layout.arrays) > 1:
        raise DataError(f"{path} holds pictures, and the model's input is not an image of (C, H, W).")
    if not layout.pixel_bytes:
        log.warning("The model was trained on numbers, not on pixel bytes. Pictures are read as values from 0 to 1.")
    files, labels = labelled_files(path) if request.labels else (_pictures_in(path), None)
    step = min(max(BLOCK_VALUES // shape.size, 1), BLOCK_EXAMPLES) if request.new_file else len(files)
    for start in range(0, len(files), step):
        block = files[start : start + step]
        loaded = block[: request.rows]
        what = f"{counted(len(loaded), 'picture')} of shape {shape.dims}"
        limits.check_fits(len(loaded) * math.prod(shape.dims), what, "Set a smaller `shape`.")
        pixels = np.empty((len(loaded), *shape.dims), np.uint8)
        for place, file in enumerate(loaded):
            pixels[place] = load_picture(file, shape.dims)
        column = Column(pixels, shape, scale=layout.scale if layout.pixel_bytes else 1 / 255)
        classes = None if labels is None else _classes(path, labels[start : start + step], layout)
        yield Raw(len(block), Origin(path, files=list(map(readable, block))), {DEFAULT_INPUT: column}, labels=classes)


def labelled_files(path: str, quiet: bool = False) -> tuple[list[str], list[str]]:
    """The pictures, and for each the name of the folder directly under `path` that holds it."""
    check_exists(path)
    if not os.path.isdir(path):
        raise DataError(f"{path} is a file. Labelled pictures lie in a folder that has a folder for each class.")
    with reading(path):
        names = sorted(name for name in os.listdir(path) if not is_hidden(name))
    folders = [name for name in names if os.path.isdir(os.path.join(path, name))]
    if "train" in folders and set(folders).issubset(name for names in SPLIT_FOLDERS.values() for name in names):
        raise DataError(f"The folders in {path} are splits, not classes. Give each its own path, as in {path}/train.")
    listed = [(file, readable(name)) for name in folders for file in list_files(os.path.join(path, name))]
    found = [(file, name) for file, name in listed if is_picture(file)]
    if not found:
        raise DataError(f"{path} has no pictures in folders. Make a folder for each class, as in {path}/cat/1.png.")
    if (others := len(names) - len(folders) + len(listed) - len(found)) and not quiet:
        log.warning("%s: skipped %s, not pictures or not in a class's folder.", path, counted(others, "file"))
    return [file for file, _ in found], [name for _, name in found]


def _pictures_in(path: str) -> list[str]:
    check_exists(path)
    if not os.path.isdir(path):
        return [path]
    with reading(path):
        tops = [os.path.join(path, name) for name in sorted(os.listdir(path)) if not is_hidden(name)]
    return [file for top in tops for file in (list_files(top) if os.path.isdir(top) else [top]) if is_picture(file)]


def _classes(path: str, names: list[str], layout: Layout) -> Values:
    if not layout.index_labels:
        return Coded.of(names)
    indices = [layout.label_map.get(name, name) for name in names]
    if odd := [name for name in indices if not (name.isdecimal() and len(name) < 10)]:
        raise DataError(f"{path}: the model's classes are indices, so name the folders 0, 1..., not {quoted(odd[0])}.")
    return Column(np.array(list(map(int, indices)), np.int32), Shape("id", ()))
