"""Images: from their files, or as arrays of pixels."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.examples import Column
from trainctl.core.wording import counted
from trainctl.data import limits
from trainctl.data.batch import Origin, Padded
from trainctl.data.encoders.array import ArrayEncoder
from trainctl.data.encoders.base import Encoder, Fitting, require_sound
from trainctl.data.pixels import PixelStyle, load_image
from trainctl.data.sources.base import Source


class ImageEncoder(ArrayEncoder, frozen=True, kw_only=True, tag="image"):
    """Without `framing`, pixels stay bytes in memory, and `factor` scales them as they are read."""

    style: PixelStyle = PixelStyle()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sound(self.style.range is None or self.style.range[0] < self.style.range[1], "scales")

    @classmethod
    def like(cls, trained: Encoder, path: str, has_scale: bool) -> "ImageEncoder":
        """For a model that was trained on arrays. Their values show whether it wants pixels up to 1 or to 255."""
        if not isinstance(trained, ArrayEncoder) or trained.shape.kind != "image":
            raise DataError(f"{path} contains images, but the model's input is not an image of shape (C, H, W).")
        if isinstance(trained, ImageEncoder) and (trained.pixel_bytes or trained.framing):
            return trained
        factor = trained.factor
        if not (trained.pixel_bytes or trained.framing or has_scale):
            low, high = (value / (factor or 1) for value in (trained.range and trained.range.extremes) or (0, factor))
            if low < 0 or not (high <= 1.001 or 16 < high <= 255.001):
                raise DataError(
                    f"{path} contains images, but the model was trained on values from {low:g} to {high:g}, which are "
                    "not pixels. Give arrays, or set `scale` to the number that a pixel of 0 to 255 is multiplied by."
                )
            factor /= 255 if high <= 1.001 else 1
        fields = {name: getattr(trained, name) for name in ("column", "shape", "scales", "framing")}
        return cls(**fields, factor=factor, pixel_bytes=True)

    def read(self, cells: Any, origin: Origin, source: Source) -> Column:
        if isinstance(cells, Padded):
            values = cells.values
            are_bytes = values.dtype == np.uint8 and values.ndim == 4 and values.shape[1] in (1, 3)
            is_framed = self.framing and are_bytes and source.holds_pixels
            return self._framed(values, len(values)) if is_framed else super().read(cells, origin, source)
        remarks, style = list[str](), self.style

        def load(file: str) -> Array:
            pixels, remark = load_image(file, None if self.framing else self.shape.dims, style)
            remarks.extend([f"{file} {remark}"] * bool(remark))
            return (pixels >> 8).astype(np.uint8) if self.framing and style.range else pixels

        if self.framing:
            column = self._framed(map(load, cells), len(cells))
        else:
            pixels = self._filled(map(load, cells), len(cells), np.uint16 if style.range else np.uint8)
            column = Column(pixels, self.shape, scale=self.factor / (257 if style.range else 1))
        if remarks:
            source.tell(remarks[0] + f"; the same goes for {len(remarks) - 1:,} more" * (len(remarks) > 1) + ".")
        return column

    def fit(self, values: Column, fitting: Fitting) -> Self:
        return self

    def _factor_of(self, values: Array) -> float:
        """Pixels from 0 to 1 are scaled already."""
        return 1.0 if self.pixel_bytes and values.dtype.kind == "f" and values.max() <= 2 else self.factor

    def _framed(self, images: Iterable[Array], count: int) -> Column:
        assert self.framing is not None
        return Column(self._filled(map(self.framing.apply, images), count, np.float32), self.shape)

    def _filled(self, images: Iterable[Array], count: int, dtype: Any) -> Array:
        what = f"{counted(count, 'image')} of shape {self.shape.dims}"
        limits.check_fits(
            count * self.shape.size * np.dtype(dtype).itemsize, what, "Set a smaller `shape`, or `limit`."
        )
        values = np.empty((count, *self.shape.dims), dtype)
        for place, pixels in enumerate(images):
            values[place] = pixels
        return values
