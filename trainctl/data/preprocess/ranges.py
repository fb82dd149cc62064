"""Notices numbers on another scale than training's: in thousands, say, or in percent where it had fractions."""

import logging

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.data.preprocess.features import Feature
from trainctl.data.raw import Origin

_SPANS_BEYOND = 5  # times the width of training's range
_NO_FRACTION = 2
_TIMES_SMALLER = 20
_FEWEST_TO_JUDGE = 3
log = logging.getLogger("trainctl")


class _Tally(msgspec.Struct):
    feature: Feature
    examples: int = 0
    far: int = 0  # examples
    first_far: str = ""
    nonzero: int = 0  # values
    largest: float = np.nan  # in size; NaN while every value is missing


class RangeWatch:
    """Sees one file, block by block. Features go by their names in messages."""

    def __init__(self) -> None:
        self._tallies: dict[str, _Tally] = {}

    def see(self, name: str, feature: Feature, values: Array, origin: Origin, examples: Array | None = None) -> None:
        """`values` has a row for each of `examples`, by default for all. NaN is missing."""
        tally, values = self._tallies.setdefault(name, _Tally(feature)), values.reshape(len(values), -1)
        far, sizes = _are_far(values, feature), np.abs(values)
        if far.any() and not tally.far:
            row, place = np.argwhere(far)[0]
            tally.first_far = (
                f"{origin[int(row if examples is None else examples[row])]}, {name}: {values[row, place]:g}"
            )
        tally.examples += len(values)
        tally.far += int(far.any(axis=1).sum())
        tally.nonzero += int(np.count_nonzero(sizes > 0))
        tally.largest = float(np.fmax.reduce(sizes, None, initial=tally.largest))

    def report(self, path: str) -> None:
        for name, tally in self._tallies.items():
            feature = tally.feature
            trained = "{:g} to {:g}".format(*feature.extremes) if feature.extremes else f"mean {feature.mean:g}"
            typical = feature.typical or max(abs(feature.mean) - feature.std, 0)
            if tally.far:
                found = f"{tally.first_far} and {tally.far - 1:,} more" if tally.far > 1 else tally.first_far
                log.warning("%s: far outside the training data's values (%s). Is it in another unit?", found, trained)
            elif tally.nonzero >= _FEWEST_TO_JUDGE and tally.largest < typical / _TIMES_SMALLER:
                log.warning(
                    "%s, %s: every value is far smaller than the training data's (%s). Is it in another unit?",
                    *(path, name, trained),
                )
            elif tally.examples >= _FEWEST_TO_JUDGE and np.isnan(tally.largest):
                log.warning("%s, %s: every value is missing.", path, name)


def _are_far(values: Array, feature: Feature) -> Array:
    low, high = feature.extremes or (feature.mean - 3 * feature.std, feature.mean + 3 * feature.std)
    reach = _SPANS_BEYOND * max(high - low, feature.std)
    far: Array = (values < low - reach) | (values > high + reach)
    if low >= 0 and high <= 1:
        far |= values > _NO_FRACTION
    if low > high / 100 > 0:  # training never came near zero
        far |= (values != 0) & (np.abs(values) < low / _SPANS_BEYOND)
    return far
