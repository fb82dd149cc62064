"""Images as a published model wants them: converted, resized, cropped and normalised. Needs Pillow."""

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.extras import require

_MOST_PIXELS = 150_000_000


class Framing(msgspec.Struct, frozen=True):
    """An image is resized, cut to its middle, and then read as (bytes × factor − mean) / std."""

    shape: tuple[int, int, int]  # (C, H, W) of the result
    resized: int | tuple[int, int] | None  # the shorter side, or both; None leaves the size
    resample: int  # Pillow's number for the filter
    factor: float
    mean: tuple[float, ...]  # by channel
    std: tuple[float, ...]
    crops: bool = True  # otherwise an image that is not resized must have the size already

    def stretched(self, height: int, width: int) -> "Framing":
        return msgspec.structs.replace(self, shape=(self.shape[0], height, width), resized=(height, width))

    @property
    def is_sound(self) -> bool:
        sides = self.resized if isinstance(self.resized, tuple) else (self.resized or 1,)
        return (
            self.shape[0] == len(self.mean) == len(self.std)
            and self.shape[0] in (1, 3)
            and all(1 <= side <= 2**14 for side in (*self.shape, *sides))
            and 0 <= self.resample <= 5
            and min(self.factor, *self.std) > 0
        )

    def apply(self, pixels: Array) -> Array:
        """From bytes (C, H, W) of any size to float32 of `shape`."""
        mean, std = (np.array(numbers, np.float32)[:, None, None] for numbers in (self.mean, self.std))
        return (self._cropped(pixels) * np.float32(self.factor) - mean) / std

    def _cropped(self, pixels: Array) -> Array:
        (channels, height, width), sides = self.shape, pixels.shape[1:]
        image = require("PIL.Image", "images").fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
        image = image.convert("L" if channels == 1 else "RGB")
        resized = self.resized or sides
        if not self.crops and resized != (height, width):
            raise DataError(
                f"An image has the size {list(sides)}, but the network reads {[height, width]}, and the pretrained "
                "model neither resizes nor crops (do_resize: false). Give images of that size, or train with "
                "data.shape: [H, W], to which each is then stretched."
            )
        if isinstance(resized, int):
            resized = tuple(int(resized * side / min(sides)) for side in sides)
        top, left = (resized[0] - height) // 2, (resized[1] - width) // 2
        if resized[0] * resized[1] <= _MOST_PIXELS:
            image = image.resize(resized[::-1], self.resample).crop((left, top, left + width, top + height))
        else:  # a thin strip would grow without bound, so only its middle is resized
            ratio = sides[0] / resized[0]
            middle = [ratio * edge for edge in (left, top, left + width, top + height)]
            image = image.resize((width, height), self.resample, np.clip(middle, 0, sides[::-1] * 2).tolist())
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
