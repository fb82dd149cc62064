"""Each example's weight, from a table's column or an array."""

from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.settings.base import Positive
from trainctl.core.wording import quoted
from trainctl.data.batch import Origin, Padded
from trainctl.data.encoders.base import Fitting, Remarks
from trainctl.data.encoders.number import NumberEncoder
from trainctl.data.sources.base import Source

_LARGEST = 1e30  # times the mean: a gradient is multiplied by it in float32


class WeightEncoder(NumberEncoder, frozen=True, kw_only=True, tag="weight"):
    mean: Positive = 1.0  # on the training split

    def read(self, cells: Any, origin: Origin, source: Source) -> Array:
        if not isinstance(cells, Padded):
            weights = super().read(cells, origin, source)
        elif cells.values.size == len(cells.values):
            weights = cells.values.reshape(-1).astype(np.float64)
        else:
            shape = cells.values.shape
            raise DataError(f"{origin.path}: {quoted(self.column)} has the shape {shape}. Give one weight an example.")
        if not (are_sound := np.isfinite(weights) & (weights >= 0)).all():
            row = int(are_sound.argmin())
            found = "missing" if np.isnan(weights[row]) else f"{weights[row]:g}"
            raise DataError(
                f"{origin[row]}: the weight, {quoted(self.column)}, is {found}. "
                "Every example needs a weight of 0 or more."
            )
        return weights

    def fit(self, values: Array, fitting: Fitting) -> Self:
        if not 0 < (mean := float(fitting.chosen(values).mean())) < np.inf:
            problem = "too large to add up" if mean else "0 for every training example, so there is nothing to learn"
            raise DataError(f"{fitting.source.path}: the weight, {quoted(self.column)}, is {problem}.")
        reader = fitting.source.readers.get(("number", self.column))
        return replace(self, mean=mean, style=replace(self.style, decimal=reader.mark) if reader else self.style)

    def transform(self, values: Array, origin: Origin, remarks: Remarks) -> Array:
        if (are_large := values > _LARGEST * self.mean).any():
            raise DataError(
                f"{origin[int(are_large.argmax())]}: the weight is too far above training's mean, {self.mean:g}."
            )
        return (values / self.mean).astype(np.float32)
