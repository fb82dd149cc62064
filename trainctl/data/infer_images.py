"""Chooses the encoder for image files, in folders or in a table's column: their size, and the scale of their pixels."""

import os
from typing import TYPE_CHECKING

from msgspec.structs import asdict, replace

from trainctl.core.errors import ConfigError, DataError
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, quoted
from trainctl.data import pixels
from trainctl.data.encoders.category import names_in
from trainctl.data.encoders.image import ImageColumnEncoder, ImageEncoder, file_named, why_no_file
from trainctl.data.needs import DataNeeds
from trainctl.data.settings import DataSettings
from trainctl.data.sources.base import ARRAY
from trainctl.pretrained.framing import Framing

if TYPE_CHECKING:
    from trainctl.data.sources.tables import Table


def of_images(files: list[str], settings: DataSettings, needs: DataNeeds) -> ImageEncoder:
    if len(dims := settings.shape or ()) == 1 or (len(dims) == 3 and dims[0] not in (1, 3, 4)):
        raise ConfigError("write [height, width], or [channels, height, width] with 1, 3 or 4", ("data", "shape"))
    is_sized = len(dims) == 3 or bool(needs.framing)
    files = files[: settings.limit if len(dims) == 3 else None]
    surveys = {file: pixels.survey(file) for file in files if not (is_sized and pixels.is_jpeg(file))}
    style, shapes = pixels.style_for(surveys), [found.shape for found in surveys.values()]
    if needs.framing:
        return replace(framed(settings, needs.framing), style=style)
    if not dims and (odd := next((place for place, shape in enumerate(shapes) if shape[1:] != shapes[0][1:]), 0)):
        raise DataError(
            f"{files[odd]} is {list(shapes[odd][1:])} pixels high and wide, and {files[0]} is "
            f"{list(shapes[0][1:])}. Set `shape`, such as [64, 64], to resize them all."
        )
    shape = Shape("image", dims if is_sized else (max(shape[0] for shape in shapes), *(dims or shapes[0][1:])))
    return ImageEncoder(column=ARRAY, shape=shape, factor=1 / 255, pixel_bytes=True, style=style)


def of_image_column(table: "Table", place: int, settings: DataSettings, needs: DataNeeds) -> ImageColumnEncoder:
    """A file that is absent is refused later, and only if its row is read."""
    from trainctl.data.cells import as_written

    column = table.names[place]
    blocks = (names_in(as_written(cells), column, origin, table) for (cells,), origin in table.rows([place]))
    named = {file: cell for block in blocks for cell in block.names if (file := file_named(cell, table))}
    if not (files := list(filter(os.path.isfile, named))):
        reason = why_no_file(next(iter(named.values())), table) if named else "it is empty"
        raise DataError(f"{table.path}: column {quoted(column)} names no image: {reason}.")
    return ImageColumnEncoder(**asdict(replace(of_images(files, settings, needs), column=column)))


def framed(settings: DataSettings, framing: Framing) -> ImageEncoder:
    """Arrays that such a model is given later are taken as they stand, so it has no scale of its own."""
    if settings.scale is not None:
        raise ConfigError("does not apply: the pretrained model says how its images are scaled", ("data", "scale"))
    if settings.shape is not None:
        if len(settings.shape) < 2 or settings.shape[:-2] not in ((), framing.shape[:1]):
            channels = counted(framing.shape[0], "channel")
            raise ConfigError(f"write [height, width]: the pretrained model reads {channels}", ("data", "shape"))
        if not (framing := framing.stretched(*settings.shape[-2:])).is_sound:
            raise ConfigError("is too large for an image", ("data", "shape"))
    return ImageEncoder(column=ARRAY, shape=Shape("image", framing.shape), framing=framing)
