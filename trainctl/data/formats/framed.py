"""Pictures as a published model wants them: converted, resized, cropped and normalised. Needs Pillow."""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.examples import Column
from trainctl.core.extras import require
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted
from trainctl.data import limits
from trainctl.data.layout import DEFAULT_INPUT, Layout
from trainctl.data.published import Framing
from trainctl.data.settings import DataSettings


def framed_layout(layout: Layout, settings: DataSettings, framing: Framing) -> Layout:
    """Arrays that such a model is given later are taken as they stand, so the layout has no scale of its own."""
    if settings.scale is not None:
        raise ConfigError("does not apply: the pretrained model says how its images are scaled", ("data", "scale"))
    if settings.shape is not None:
        if len(settings.shape) < 2 or settings.shape[:-2] not in ((), framing.shape[:1]):
            raise ConfigError(
                f"write [height, width]: the pretrained model reads {counted(framing.shape[0], 'channel')}",
                ("data", "shape"),
            )
        framing = framing.stretched(*settings.shape[-2:])
        if not framing.is_sound:
            raise ConfigError("is too large for an image", ("data", "shape"))
    arrays = {DEFAULT_INPUT: Shape("image", framing.shape)}
    return replace(layout, framing=framing, arrays=arrays, scale=1.0, pixel_bytes=False)


def framed_column(pictures: Iterable[Array], count: int, framing: Framing) -> Column:
    """Of pictures that are bytes of (C, H, W), each of its own size."""
    shape = Shape("image", framing.shape)
    what = f"{counted(count, 'image')} of shape {shape.dims}"
    limits.check_fits(4 * count * shape.size, what, "Set a smaller `shape`, or `limit`.")
    values = np.empty((count, *shape.dims), np.float32)
    mean, std = (np.array(numbers, np.float32)[:, None, None] for numbers in (framing.mean, framing.std))
    for place, pixels in enumerate(pictures):
        values[place] = (_framed(pixels, framing) * np.float32(framing.factor) - mean) / std
    return Column(values, shape)


def _framed(pixels: Array, framing: Framing) -> Array:
    (channels, height, width), sides = framing.shape, pixels.shape[1:]
    picture = require("PIL.Image", "images").fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    picture = picture.convert("L" if channels == 1 else "RGB")
    resized = framing.resized or sides
    if isinstance(resized, int):
        resized = tuple(int(resized * side / min(sides)) for side in sides)
    top, left = (resized[0] - height) // 2, (resized[1] - width) // 2
    if resized[0] * resized[1] <= limits.IMAGE_PIXELS:
        picture = picture.resize(resized[::-1], framing.resample).crop((left, top, left + width, top + height))
    else:  # a thin strip would grow without bound, so only its middle is resized
        ratio = sides[0] / resized[0]
        middle = [ratio * edge for edge in (left, top, left + width, top + height)]
        picture = picture.resize((width, height), framing.resample, np.clip(middle, 0, sides[::-1] * 2).tolist())
    return np.asarray(picture).reshape(height, width, channels).transpose(2, 0, 1)
