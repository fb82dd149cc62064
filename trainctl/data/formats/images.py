"""Pictures, in a folder for each class."""

import os
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError, DataError
from trainctl.core.examples import Column
from trainctl.core.settings.paths import readable
from trainctl.core.shapes import Shape
from trainctl.core.system import forward_slashes
from trainctl.core.wording import counted, listed, quoted
from trainctl.data import limits
from trainctl.data.files import check_exists
from trainctl.data.formats.folders import entries, is_picture, list_files, split_of, subfolders
from trainctl.data.formats.framed import framed_column, framed_layout
from trainctl.data.formats.pictures import load_picture, range_for, survey_picture
from trainctl.data.layout import DEFAULT_INPUT, DataNeeds, Layout, Request, common_layout
from trainctl.data.raw import Coded, Origin, Raw, Values
from trainctl.data.settings import DataSettings


def survey(path: str, settings: DataSettings, needs: DataNeeds) -> Layout:
    if needs.targets == "numbers":
        raise ConfigError("the folders of an images source are classes, which need a cross-entropy loss", ("loss",))
    dims, layout = settings.shape or (), common_layout(settings, needs, "images")
    if len(dims) == 1 or (len(dims) == 3 and dims[0] not in (1, 3, 4)):
        raise ConfigError("write [height, width], or [channels, height, width] with 1, 3 or 4", ("data", "shape"))
    files = labelled_files(path, Request(layout, quiet=True))[0][: settings.limit if len(dims) == 3 else None]
    shapes, extremes = zip(*map(survey_picture, files), strict=True)
    if any(extremes):
        layout = replace(layout, pixel_range=range_for(filter(None, extremes)))
    if needs.framing:
        return framed_layout(layout, settings, needs.framing)
    odd = next((place for place, shape in enumerate(shapes) if shape[1:] != shapes[0][1:]), None)
    if odd is not None and not dims:
        raise DataError(
            f"{files[odd]} is {list(shapes[odd][1:])} pixels high and wide, and {files[0]} is "
            f"{list(shapes[0][1:])}. Set `shape`, such as [64, 64], to resize them all."
        )
    if len(dims) < 3:
        dims = (max(shape[0] for shape in shapes), *(dims or shapes[0][1:]))
    return replace(layout, arrays={DEFAULT_INPUT: Shape("image", dims)}, scale=1 / 255, pixel_bytes=True)


def read(path: str, request: Request) -> Iterator[Raw]:
    """Also reads new pictures for a model that was trained on arrays."""
    layout = request.layout
    shape = layout.arrays.get(DEFAULT_INPUT)
    if shape is None or shape.kind != "image" or len(layout.arrays) > 1:
        raise DataError(f"{path} contains images, but the model's input is not an image of shape (C, H, W).")
    if not layout.pixel_bytes and not layout.framing:
        request.tell("The model was trained on numbers, not on pixel bytes. Images are read as values from 0 to 1.")
    files, labels = labelled_files(path, request) if request.labels else (_pictures_in(path, request), None)
    step, doubts = limits.examples_per_block(shape.size) if request.new_file else len(files), list[str]()
    for start in range(0, len(files), step):
        block = files[start : start + step]
        origin, column = Origin(path, files=list(map(readable, block))), _column(block[: request.rows], layout, doubts)
        classes = None if labels is None else _classes(path, labels[start : start + step], layout)
        yield Raw(len(block), origin, {DEFAULT_INPUT: column}, labels=classes)
    if doubts:
        request.tell(
            f"{doubts[0]}; the same goes for {len(doubts) - 1:,} more." if len(doubts) > 1 else f"{doubts[0]}."
        )


def _column(files: list[str], layout: Layout, doubts: list[str]) -> Column:
    def load(file: str, dims: tuple[int, ...]) -> Array:
        pixels, doubt = load_picture(file, dims, layout)
        if doubt:
            doubts.append(f"{file} {doubt}")
        return pixels

    if layout.framing:
        whole = (load(file, survey_picture(file)[0]) for file in files)
        as_bytes = ((pixels >> 8).astype(np.uint8) if layout.pixel_range else pixels for pixels in whole)
        return framed_column(as_bytes, len(files), layout.framing)
    shape, dtype = layout.arrays[DEFAULT_INPUT], np.dtype(np.uint16 if layout.pixel_range else np.uint8)
    what = f"{counted(len(files), 'image')} of shape {shape.dims}"
    limits.check_fits(len(files) * shape.size * dtype.itemsize, what, "Set a smaller `shape`.")
    pixels = np.empty((len(files), *shape.dims), dtype)
    for place, file in enumerate(files):
        pixels[place] = load(file, shape.dims)
    scale = (layout.scale if layout.pixel_bytes else 1 / 255) / (257 if layout.pixel_range else 1)
    return Column(pixels, shape, scale=scale)


def labelled_files(path: str, request: Request) -> tuple[list[str], list[str]]:
    """The pictures, and their classes."""
    check_exists(path)
    if not os.path.isdir(path):
        raise DataError(f"{path} is a file. Give a folder with one subfolder per class.")
    folders, links = subfolders(path), request.new_file or request.layout.version > 1
    if is_split_folder(path):
        training = next(folder for folder in folders if split_of(folder) == "train")
        raise DataError(f"The folders in {path} are splits, not classes. Give each its own path, as in {training}.")
    found = {folder: list_files(folder, links) for folder in folders}
    pictures = [(file, folder) for folder, files in found.items() for file in files if is_picture(file)]
    if not pictures:
        raise DataError(f"{path} has no images in folders. Make a folder for each class, as in {path}/cat/1.png.")
    others = [entry for entry in entries(path) if entry not in found]
    _tell_skipped(path, others + [file for files in found.values() for file in files if not is_picture(file)], request)
    if empty := [os.path.basename(folder) for folder, files in found.items() if not any(map(is_picture, files))]:
        request.tell(f"{path}: no images in {listed(empty)}, so there is no such class.")
    return [file for file, _ in pictures], [readable(os.path.basename(folder)) for _, folder in pictures]


def is_split_folder(path: str) -> bool:
    """Whether its folders are called train, test and the like. A class may be called train, beside bus."""
    splits = list(map(split_of, subfolders(path)))
    return splits.count("train") == 1 and None not in splits


def _pictures_in(path: str, request: Request) -> list[str]:
    check_exists(path)
    if not os.path.isdir(path):
        return [path]
    files = sorted(list_files(path), key=lambda file: forward_slashes(os.path.relpath(file, path)).partition("/"))
    _tell_skipped(path, [file for file in files if not is_picture(file)], request)
    return list(filter(is_picture, files))


def _tell_skipped(path: str, files: list[str], request: Request) -> None:
    if files:
        found = counted(len(files), "file")
        request.tell(f"{path}: skipped {found}, not images or not in a class's folder, such as {files[0]}.")


def _classes(path: str, names: list[str], layout: Layout) -> Values:
    if not layout.index_labels:
        return Coded.of(names)
    indices = [layout.label_map.get(name, name) for name in names]
    if odd := [name for name in indices if not (name.isdecimal() and len(name) < 10)]:
        raise DataError(f"{path}: the model's classes are indices, so name the folders 0, 1..., not {quoted(odd[0])}.")
    return Column(np.array(list(map(int, indices)), np.int32), Shape("id", ()))
