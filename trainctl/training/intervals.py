"""Bounds that hold a share of new values: the network's own, widened as far as held-out rows show that they must be.

This is conformalised quantile regression (Romano, Patterson and Candès, 2019). Arrays have the labels' columns on their
last axis, and outputs have those of the mean, the lower bound and the upper bound in turn.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.settings.base import Settings

# Of the mean half-width. A bound moves in proportion to its own half-width plus this, so that intervals of next to no
# width, as around a count that is nearly always 0, do not decide how far the others stretch.
_EVEN_PART = 0.25


class Widening(Settings, frozen=True):
    """For each column: the half-width is multiplied by the `factor`, and the `offset` is added."""

    factor: tuple[float, ...]
    offset: tuple[float, ...]
    floor: tuple[float | None, ...]  # the output that means 0, where no training label was below that
    is_relative: bool | None = None  # the network knows each label's scale, and no width is like another

    @classmethod
    def none(cls, floor: Sequence[float | None]) -> "Widening":
        return cls((1.0,) * len(floor), (0.0,) * len(floor), tuple(floor))

    def fitted(self, outputs: Array, truth: Array, weights: Array | None, share: float) -> "Widening":
        """The widening that makes the bounds hold that `share` of these held-out targets."""
        if not len(truth) or (weights is not None and not weights.any()):
            return self
        mean, middle, half = _parts(outputs)
        even = np.maximum(0 if self.is_relative else _EVEN_PART * half.mean(axis=0), np.full(half.shape[1], 1e-30))
        misses = (np.abs(truth - middle) - half) / (half + even)
        misses[(truth - mean) * (truth - middle) <= 0] = -1  # any bounds hold these
        # A new value is as likely to fall in any of the n + 1 gaps between the misses.
        count = len(truth) if weights is None else effective_count(weights)
        stretch = quantile(misses, min(share * (count + 1) / count, 1), weights)
        return replace(self, factor=tuple((1 + stretch).tolist()), offset=tuple((stretch * even).tolist()))

    def bounds(self, outputs: Array) -> tuple[Array, Array]:
        """The lower and the upper, which always have the prediction between them."""
        mean, middle, half = _parts(outputs)
        half = np.maximum(half * self.factor + self.offset, 0)
        lower = np.maximum(middle - half, [-np.inf if own is None else own for own in self.floor])
        return np.minimum(lower, mean), np.maximum(middle + half, mean)

    def held_and_width(self, outputs: Array, truth: Array, weights: Array | None) -> Array:
        """(2, columns), summed over the targets."""
        lower, upper = self.bounds(outputs)
        each = np.stack([(lower <= truth) & (truth <= upper), upper - lower])
        return np.asarray((each if weights is None else each * weights[:, None]).sum(axis=1))


def _parts(outputs: Array) -> tuple[Array, Array, Array]:
    """The mean, and the middle and half-width of the network's bounds, which may cross."""
    mean, lower, upper = np.split(outputs.astype(np.float64), 3, axis=-1)
    return mean, (lower + upper) / 2, np.abs(upper - lower) / 2


def effective_count(weights: Array) -> float:
    """How many equally weighted targets would say as much (Kish's)."""
    return float(weights.sum(dtype=float) ** 2 / np.square(weights, dtype=float).sum()) if weights.any() else 0.0


def quantile(values: Array, share: float, weights: Array | None) -> Array:
    """For each column, the least value that so much of the weight does not exceed."""
    order = np.argsort(values, axis=0)
    reached = np.cumsum(np.ones(order.shape) if weights is None else weights[order], axis=0, dtype=np.float64)
    places = (reached >= share * reached[-1] * (1 - 1e-12)).argmax(axis=0)
    return np.take_along_axis(values, np.take_along_axis(order, places[None], 0), 0)[0]
