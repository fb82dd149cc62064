"""An array of ids or numbers, as an input or as the targets."""

import functools
import math
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array, thinned
from trainctl.core.errors import DataError
from trainctl.core.examples import Column
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, quoted
from trainctl.data import limits
from trainctl.data.batch import Origin, Padded
from trainctl.data.encoders.base import Encoder, Fitting, Remarks, require_sound
from trainctl.data.encoders.checks import as_indices, check_finite, checked_lengths, native, refuse
from trainctl.data.encoders.scale import Scale
from trainctl.data.sources.base import ARRAY, Source
from trainctl.pretrained.framing import Framing

SAMPLED_VALUES = 2**16
_RANKS = {"id": 0, "vector": 1, "tokens": 1, "sequence": 2, "image": 3}


def is_sound(shape: Shape) -> bool:
    is_sized = len(shape.dims) == _RANKS[shape.kind] and min(shape.dims, default=1) >= 1 and shape.size < 2**31
    return is_sized and (shape.has_steps or not shape.ragged)


class ArrayEncoder(Encoder, frozen=True, kw_only=True, tag="array"):
    shape: Shape
    file_shape: tuple[int, ...] | None = None  # of an example in the training file, if `shape` changed it
    takes_lengths: bool = False
    factor: Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)] = 1.0  # the key `scale`
    pixel_bytes: bool = False  # the training values were uint8
    scales: list[Scale] | None = None  # with `standardize`: of each feature, along the last axis or an image's channels
    range: Scale | None = None  # of a sample of the values, to hold new ones against
    framing: Framing | None = None  # of images for a pretrained layer

    def __post_init__(self) -> None:
        require_sound(is_sound(self.shape), "shapes")
        require_sound(
            not self.scales or (len(self.scales) == self.shape.features and not self.shape.holds_ids), "scales"
        )
        require_sound(not self.framing or (self.framing.is_sound and self.framing.shape == self.shape.dims), "images")

    def read(self, cells: Any, origin: Origin, source: Source) -> Column:
        values, lengths = self._shaped(cells.values, origin), None
        if self.takes_lengths and self.shape.has_steps and cells.lengths is not None:
            lengths = checked_lengths(cells.lengths, values.shape[1], origin)[: len(values)]
        if self.shape.holds_ids:
            values = as_indices(values, lengths, 0, f"{self.column!r} must contain ids", origin)
        else:
            check_finite(values, lengths, self.column, origin)
        shape = replace(self.shape, dims=values.shape[1:], ragged=lengths is not None)
        return Column.from_padded(values, shape, lengths, self.factor_of(values))

    def factor_of(self, values: Array) -> float:
        return self.factor

    def _shaped(self, values: Array, origin: Origin) -> Array:
        """In the shape that training had, but for the number of steps."""
        shape, dims = self.shape, values.shape[1:]
        if shape.has_steps and dims and dims[1:] == shape.dims[1:]:
            return native(values)
        if shape.kind == "sequence" and shape.features == 1 and len(dims) == 1:
            return native(values)[:, :, None]
        # Flat examples, and axes of size one, are reshaped. Other axes would have to be moved, as from (H, W, C).
        long_axes = [[size for size in sizes if size > 1] for sizes in (dims, shape.dims, self.file_shape or ())]
        if math.prod(dims) == shape.size and (long_axes[0] in long_axes[1:] or min(map(len, long_axes[:2])) <= 1):
            return native(values).reshape(len(values), *shape.dims)
        raise DataError(
            f"{origin.path}: an example of {self.column!r} has the shape {dims}, but the model expects {shape}."
        )

    def fit(self, values: Column, fitting: Fitting) -> Self:
        if self.shape.holds_ids:
            return self
        scales = _scales(values, fitting.rows, fitting.weights) if fitting.settings.standardize else None
        return replace(self, scales=scales, range=Scale.of(_sampled(values, fitting.rows)[1].ravel()))

    def transform(self, values: Column, origin: Origin, remarks: Remarks) -> Column:
        """With `scales`, a float32 copy."""
        if self.range and not remarks.is_training_file:
            chosen, sample = _sampled(values, np.arange(len(values)))
            self.range.watch(
                f"input {quoted('data' if self.column == ARRAY else self.column)}", sample, origin, remarks, chosen
            )
        if not self.scales:
            return values
        limits.check_fits(
            values.values.size * 4, f"{origin.path}, standardised,", "Standardise it yourself, or set `limit`."
        )
        mean, std = self._means_and_stds
        result, step = np.empty(values.values.shape, np.float32), limits.examples_per_block(values.values[0].size)
        with np.errstate(all="ignore"):  # padding may hold anything
            for start in range(0, len(result), step):
                part = (values.values[start : start + step] * np.float64(values.scale) - mean) / std
                result[start : start + step] = part.clip(-1e30, 1e30)
        return replace(values, values=result, scale=1.0)

    @functools.cached_property
    def _means_and_stds(self) -> tuple[Array, ...]:
        along = (-1, 1, 1) if self.shape.kind == "image" else (-1,)
        return tuple(np.array([(own.mean, own.std) for own in self.scales or ()]).T.reshape(2, *along))


class TargetArrayEncoder(ArrayEncoder, frozen=True, kw_only=True, tag="target array"):
    """Its `shape` is a vector, or a sequence of them."""

    sigmoid: bool = False
    keep_missing: bool = False  # a target may be all NaN

    @property
    def width(self) -> int:
        return self.shape.features

    def read(self, cells: Any, origin: Origin, source: Source) -> Column:
        if not isinstance(cells, Padded):
            raise DataError(f"{origin.path} has classes, but the model predicts numbers.")
        labels, per_step = native(cells.values), self.shape.has_steps
        labels = labels[..., None] if labels.ndim == 1 + per_step else labels
        if labels.dtype.kind in "US" or labels.ndim != 2 + per_step:
            raise DataError(
                f"{origin.path}: this loss needs numbers in {self.column!r}, as (N,), (N, K) or (N, T, K), the same "
                f"in every file; it is {labels.dtype} with the shape {labels.shape}."
            )
        if labels.shape[-1] != self.width:
            found = counted(labels.shape[-1], "number")
            raise DataError(f"{origin.path} has {found} per label, but the training data had {self.width}.")
        if self.keep_missing and (are_missing := np.isnan(labels).all(axis=-1, keepdims=True)).any():
            column = super().read(cells._replace(values=np.where(are_missing, 0, labels)), origin, source)
            column = replace(column, values=labels.reshape(column.values.shape))
        else:
            column = super().read(cells._replace(values=labels), origin, source)
        if self.sigmoid:
            problem = f"sigmoid_cross_entropy needs numbers from 0 to 1 in {self.column!r}"
            refuse(labels, column.lengths, lambda part: (part < 0) | (part > 1), problem, origin)
        return column

    def fit(self, values: Column, fitting: Fitting) -> Self:
        if self.keep_missing and np.isnan(values.padded(fitting.rows)[..., 0]).all():
            raise DataError(f"{fitting.source.path}: the training examples have no value of {self.column!r}.")
        is_scaled = fitting.settings.standardize and not self.sigmoid
        return replace(self, scales=_scales(values, fitting.rows, fitting.weights)) if is_scaled else self


def _sampled(column: Column, examples: Array) -> tuple[Array, Array]:
    """Some of the examples, spread evenly, and their values."""
    chosen = thinned(examples, SAMPLED_VALUES, column.shape.size)
    return chosen, column.padded(chosen).astype(np.float64)


def _scales(column: Column, training: Array, weights: Array | None) -> list[Scale]:
    """Over real steps. A constant feature is only centred."""
    step, count, anchor = limits.examples_per_block(column.shape.size), 0.0, None
    sums = np.zeros((2, column.shape.features))
    for start in range(0, len(training), step):
        rows = column.padded(chosen := training[start : start + step]).astype(np.float64)
        own = np.ones(len(chosen)) if weights is None else weights[start : start + step]
        if column.lengths is not None:
            rows, own = (
                rows[np.arange(rows.shape[1]) < column.lengths[chosen, None]],
                own.repeat(column.lengths[chosen]),
            )
        rows = np.moveaxis(rows, 1, -1).reshape(-1, column.shape.features)
        own = own.repeat(len(rows) // len(own))  # an image has a row for each pixel
        if not (counts := ~np.isnan(rows[:, 0]) & (own > 0)).all():
            rows, own = rows[counts], own[counts]
        if not len(rows):
            continue
        anchor = rows[0].copy() if anchor is None else anchor  # near the mean, so that the squares keep their digits
        rows -= anchor
        weighted = rows if weights is None else rows * own[:, None]
        sums += weighted.sum(axis=0), (weighted * rows).sum(axis=0)
        count += own.sum()
    if anchor is None:
        return [Scale()] * column.shape.features
    offsets = sums[0] / count
    pairs = zip((anchor + offsets).tolist(), np.sqrt((sums[1] / count - offsets**2).clip(0)).tolist(), strict=True)
    return [Scale(mean, std or 1.0) for mean, std in pairs]
