"""Notices numbers on another scale than training's: in thousands, say, or in percent where it had fractions."""

import logging
from collections import defaultdict

import numpy as np

from trainctl.core.arrays import Array
from trainctl.data.preprocess.features import Feature
from trainctl.data.raw import Origin

_SPANS_BEYOND = 5  # times the width of training's range
_TIMES_SMALLER = 20
_FEWEST_TO_JUDGE = 3
log = logging.getLogger("trainctl")


class RangeWatch:
    """Sees one file, block by block. Features go by their names in messages."""

    def __init__(self) -> None:
        self._features: dict[str, Feature] = {}
        self._first_far: dict[str, str] = {}
        self._far: defaultdict[str, int] = defaultdict(int)
        self._nonzero: defaultdict[str, int] = defaultdict(int)
        self._largest: defaultdict[str, float] = defaultdict(float)

    def see(self, name: str, feature: Feature, values: Array, origin: Origin, examples: Array | None = None) -> None:
        """`values` has a row for each of `examples`, by default for all. NaN is missing."""
        low, high = feature.extremes or (feature.mean - 3 * feature.std, feature.mean + 3 * feature.std)
        reach, sizes = _SPANS_BEYOND * max(high - low, feature.std), np.abs(values.reshape(len(values), -1))
        far = ((values < low - reach) | (values > high + reach)).reshape(sizes.shape)
        if low > high / 100 > 0:  # training never came near zero
            far |= (sizes > 0) & (sizes < low / _SPANS_BEYOND)
        if far.any():
            row, place = np.argwhere(far)[0]
            where = origin[int(row if examples is None else examples[row])]
            self._first_far.setdefault(name, f"{where}, {name}: {values.reshape(sizes.shape)[row, place]:g}")
            self._far[name] += int(far.any(axis=1).sum())
        self._features[name] = feature
        self._nonzero[name] += int(np.count_nonzero(sizes > 0))
        self._largest[name] = float(np.fmax.reduce(sizes, None, initial=self._largest[name]))

    def report(self, path: str) -> None:
        for name, feature in self._features.items():
            trained = "{:g} to {:g}".format(*feature.extremes) if feature.extremes else f"mean {feature.mean:g}"
            typical = feature.typical or max(abs(feature.mean) - feature.std, 0)
            if name in self._first_far:
                found = self._first_far[name] + f" and {self._far[name] - 1:,} more" * (self._far[name] > 1)
                log.warning("%s: far outside the training data's values (%s). Is it in another unit?", found, trained)
            elif self._nonzero[name] >= _FEWEST_TO_JUDGE and self._largest[name] < typical / _TIMES_SMALLER:
                log.warning(
                    "%s, %s: every value is far smaller than the training data's (%s). Is it in another unit?",
                    *(path, name, trained),
                )
