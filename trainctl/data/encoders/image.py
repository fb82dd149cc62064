"""Images: from their files, or as arrays of pixels."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

from trainctl.core.arrays import Array, thinned
from trainctl.core.errors import DataError
from trainctl.core.examples import Column
from trainctl.core.machine import available_cpus, available_memory
from trainctl.core.spill import stacked
from trainctl.core.threads import in_parallel
from trainctl.core.wording import counted, quoted
from trainctl.data.batch import Origin, Padded, Strings
from trainctl.data.encoders.array import ArrayEncoder
from trainctl.data.encoders.base import Encoder, Fitting, Remarks, require_sound
from trainctl.data.encoders.category import names_in
from trainctl.data.pixels import PixelStyle, load_image
from trainctl.data.sources.base import Source

_SHARED_FROM_BYTES, _SHARED_FROM_VALUES = 2**14, 2**16  # of a file, and of its result
_MOST_THREADS = 16
_BYTES_PER_THREAD = 2**29  # a camera's photo, in the few copies that decoding makes


class ImageEncoder(ArrayEncoder, frozen=True, kw_only=True, tag="image"):
    """Without `framing`, pixels stay bytes, and `factor` scales them as they are read."""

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
            if self.framing and are_bytes and source.holds_pixels:
                return Column(self._stacked(map(self.framing.apply, values), len(values), np.float32), self.shape)
            return super().read(cells, origin, source)
        return self._decoded(cells, source)

    def _decoded(self, files: list[str], source: Source, place_of: Callable[[int], str] | None = None) -> Column:
        """An empty name gives a grey image. `place_of` says where a file is named."""
        style, dims = self.style, self.shape.dims
        dtype: Any = np.float32 if self.framing else np.uint16 if style.range else np.uint8
        remarks = dict[int, str]()

        def load(row: int) -> Array:
            if not (file := files[row]):
                return np.full(dims, 0 if self.framing else np.iinfo(dtype).max // 2, dtype)
            try:
                pixels, remark = load_image(file, None if self.framing else dims, style)
                if remark:
                    remarks[row] = f"{file} {remark}"
                if not self.framing:
                    return pixels
                return self.framing.apply((pixels >> 8).astype(np.uint8) if style.range else pixels)
            except DataError as error:
                raise (DataError(f"{place_of(row)}: {error}") if place_of else error) from None

        images = in_parallel(load, range(len(files)), _threads_for(files, self.shape.size))
        # Each thread silences Pillow and restores the filters that it found, which may be another thread's.
        with warnings.catch_warnings(action="ignore"), contextlib.closing(images):
            values = self._stacked(images, len(files), dtype)
        if remarks:
            more = f"; the same goes for {len(remarks) - 1:,} more" * (len(remarks) > 1)
            source.tell(f"{remarks[min(remarks)]}{more}.")
        return Column(values, self.shape, scale=1.0 if self.framing else self.factor / (257 if style.range else 1))

    def fit(self, values: Column, fitting: Fitting) -> Self:
        return self

    def factor_of(self, values: Array) -> float:
        """Pixels from 0 to 1 are scaled already."""
        return 1.0 if self.pixel_bytes and values.dtype.kind == "f" and values.max() <= 2 else self.factor

    def _stacked(self, images: Iterable[Array], count: int, dtype: Any) -> Array:
        what = f"{counted(count, 'image')} of shape {self.shape.dims}"
        blocks = (pixels[None] for pixels in images)
        return stacked(blocks, (count, *self.shape.dims), dtype, what, "Set a smaller `shape`, or `limit`.")


class ImageColumnEncoder(ImageEncoder, frozen=True, kw_only=True, tag="image column"):
    """A table's paths. They are `decoded` apart from being read, once it is known which rows are wanted at a time."""

    def read(self, cells: Any, origin: Origin, source: Source) -> Strings:  # type: ignore[override]
        names = names_in(cells, self.column, origin, source)
        for code in np.unique(names.codes).tolist():
            if (file := file_named(names.names[code], source)) and not os.path.isfile(file):
                where = f"{origin[names.first_example_with(code)]}, column {quoted(self.column)}"
                raise DataError(f"{where}: {why_no_file(names.names[code], source)}.")
        return names.renamed(lambda name: file_named(name, source))

    def decoded(self, paths: Strings, origin: Origin, source: Source, remarks: Remarks) -> Column:
        files, column = [paths.names[code] for code in paths.codes.tolist()], quoted(self.column)
        remarks.add(
            self.column,
            "no image",
            files.count(""),
            lambda count: f"{origin.path}: column {column} is empty in {counted(count, 'row')}, read as grey images.",
        )
        return self._decoded(files, source, lambda row: f"{origin[row]}, column {column}")


def file_named(cell: str, table: Source) -> str:
    """Relative to the table's folder, or for a data frame to the working one. Empty for a missing value."""
    if table.missing.among_numbers(name := cell.strip()):
        return ""
    file = os.path.join(os.path.dirname(table.path.rstrip("/")) if table.is_file else "", name)
    return file.replace("\\", "/") if "\\" in name and not os.path.exists(file) else file  # as Windows wrote it


def why_no_file(cell: str, table: Source) -> str:
    if "://" in cell:
        return f"{quoted(cell)} is an address. Download the images, and list their paths"
    if os.path.exists(file := file_named(cell, table)):
        return f"{quoted(cell)} is not a file"
    if os.path.isabs(cell.strip()):
        return f"{quoted(cell)} does not exist"
    return f"{quoted(cell)} does not exist in {os.path.abspath(file[: -len(cell.strip())])}, where the paths start"


def _threads_for(files: list[str], size: int) -> int:
    """A small image is mostly Python's work, which threads cannot share."""
    sample = [os.path.getsize(file) for file in thinned(files, 8) if os.path.isfile(file)]
    if len(files) < 2 or (size < _SHARED_FROM_VALUES and sum(sample) <= _SHARED_FROM_BYTES * len(sample)):
        return 1
    return min(available_cpus(), _MOST_THREADS, 1 + available_memory() // _BYTES_PER_THREAD)
