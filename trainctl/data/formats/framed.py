"""Pictures as a published model wants them: converted, resized, cropped and normalised. Needs Pillow."""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.examples import Column
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted
from trainctl.data import limits
from trainctl.data.layout import DEFAULT_INPUT, Layout
from trainctl.data.settings import DataSettings
from trainctl.pretrained.framing import Framing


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
    for place, pixels in enumerate(pictures):
        values[place] = framing.apply(pixels)
    return Column(values, shape)
