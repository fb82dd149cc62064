"""Standardises arrays feature by feature: along their last axis, or an image's channels."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.examples import Column
from trainctl.data import limits
from trainctl.data.preprocess.features import Feature

_SAMPLED_VALUES = 2**16


def sampled(column: Column, examples: Array) -> tuple[Array, Array]:
    """Some of the examples, spread evenly, and their values."""
    chosen = examples[:: len(examples) * column.shape.size // _SAMPLED_VALUES + 1]
    return chosen, column.padded(chosen).astype(np.float64)


def fit_scales(column: Column, training: Array) -> list[Feature]:
    """Over real steps. A constant feature is only centred."""
    step, count, origin = limits.examples_per_block(column.shape.size), 0, None
    sums = np.zeros((2, column.shape.features))
    for start in range(0, len(training), step):
        rows = column.padded(chosen := training[start : start + step]).astype(np.float64)
        if column.lengths is not None:
            rows = rows[np.arange(rows.shape[1]) < column.lengths[chosen, None]]
        rows = np.moveaxis(rows, 1, -1).reshape(-1, column.shape.features)
        origin = rows[0].copy() if origin is None else origin  # near the mean, so that the squares keep their digits
        rows -= origin
        sums += rows.sum(axis=0), np.square(rows).sum(axis=0)
        count += len(rows)
    offsets = sums[0] / count
    pairs = zip((origin + offsets).tolist(), np.sqrt((sums[1] / count - offsets**2).clip(0)).tolist(), strict=True)
    return [Feature(str(place), mean, std or 1.0) for place, (mean, std) in enumerate(pairs)]


def standardized_array(column: Column, scales: Sequence[Feature], name: str) -> Column:
    """A float32 copy."""
    limits.check_fits(column.values.size * 4, f"{name}, standardised,", "Standardise it yourself, or set `limit`.")
    shape = (-1, 1, 1) if column.shape.kind == "image" else (-1,)
    mean, std = (np.array(values).reshape(shape) for values in zip(*((s.mean, s.std) for s in scales), strict=True))
    values, step = np.empty(column.values.shape, np.float32), limits.examples_per_block(column.values[0].size)
    with np.errstate(all="ignore"):  # padding may hold anything
        for start in range(0, len(values), step):
            part = (column.values[start : start + step] * np.float64(column.scale) - mean) / std
            values[start : start + step] = part.clip(-1e30, 1e30)
    return replace(column, values=values, scale=1.0)
