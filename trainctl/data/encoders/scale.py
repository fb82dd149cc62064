"""The training values of a number: to standardise it, and to notice new ones in another unit."""

import math
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array, thinned
from trainctl.data.batch import Origin
from trainctl.data.encoders.base import Remarks

_SPANS_BEYOND = 5  # times the width of training's range
_NO_FRACTION = 2
_TIMES_SMALLER = 20
FEWEST_TO_JUDGE = 3


class Usual(NamedTuple):
    """What new values may be without a remark."""

    low: float
    high: float
    near_zero: float  # smaller sizes are far too, but for zero itself
    small: float  # a file should have a size of at least this

    def covers(self, lowest: float, highest: float, count: int) -> bool:
        """Whether `count` values, of which these are the extremes, are sure to get none. False for NaN."""
        low, high, near_zero, small = self
        if not (low <= lowest and highest <= high) or (near_zero and lowest < near_zero):
            return False
        return count < FEWEST_TO_JUDGE or highest >= small or lowest <= -small or lowest == highest == 0


class Scale(msgspec.Struct, frozen=True, omit_defaults=True):
    mean: float = 0.0
    std: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    extremes: tuple[float, float] | None = None
    typical: float = 0.0  # the median size of the numbers that are not zero

    @classmethod
    def of(cls, values: Array, weights: Array | None = None) -> "Scale":
        """Fitted on values that are not NaN and have weight; no `extremes` if none do. A constant is only centred."""
        if weights is not None:
            counts = (weights > 0) & ~np.isnan(values)
            plain, values, weights = cls.of(values[counts]), values[counts], weights[counts]
            if not plain.extremes or plain.extremes[0] == plain.extremes[1]:
                return plain
            mean = float(np.average(values, weights=weights))
            return replace(plain, mean=mean, std=math.sqrt(np.average((values - mean) ** 2, weights=weights)) or 1.0)
        if math.isnan(low := float(np.minimum.reduce(values, initial=math.inf))):
            return cls.of(values[~np.isnan(values)])
        if not len(values):
            return cls()
        high, sizes = float(np.maximum.reduce(values)), np.abs(thinned(values, 1000))
        sizes.partition(middle := len(sizes) - max((int(np.count_nonzero(sizes != 0)) + 1) // 2, 1))
        mean = low if low == high else float(np.add.reduce(values)) / len(values)
        offsets = values - mean
        std = math.sqrt(np.add.reduce(np.square(offsets, out=offsets)) / len(values)) or 1.0
        return cls(mean, std, (low, high), float(sizes[middle]))

    def watch(self, name: str, values: Array, origin: Origin, remarks: Remarks, examples: Array | None = None) -> None:
        """`values` has a row for each of `examples`, by default for all. NaN is missing."""
        if remarks.is_training_file:
            return
        values, counts, path = values.reshape(len(values), -1), remarks.counts, origin.path
        usual, lowest, highest = self.usual, values.item(values.argmin()), values.item(values.argmax())
        if usual.covers(lowest, highest, values.size) and max(-lowest, highest) >= usual.small:
            counts.update([(name, "known"), (name, "usual")])  # which settles the doubts of the whole file
            return
        trained = "{:.12g} to {:.12g}".format(*self.extremes) if self.extremes else f"mean {self.mean:g}"
        doubt = f"({trained}). Is it in another unit?"
        sizes = np.abs(values)
        if (far := (values < usual.low) | (values > usual.high) | (sizes > 0) & (sizes < usual.near_zero)).any():
            row, place = np.argwhere(far)[0]
            first = f"{origin[int(row if examples is None else examples[row])]}, {name}: {values[row, place]:.12g}"
            problem = f"far outside the training data's values {doubt}"
            remarks.add(
                name, "far", far.any(axis=1).sum(), lambda n: f"{first}{f' and {n - 1:,} more' * (n > 1)}: {problem}"
            )
        remarks.add(name, "known", np.count_nonzero(sizes >= 0))
        remarks.add(name, "nonzero", np.count_nonzero(sizes > 0))
        remarks.add(name, "usual", np.count_nonzero(sizes >= usual.small))

        def of_whole_file(count: int) -> str:
            if counts[name, "nonzero"] >= FEWEST_TO_JUDGE and not counts[name, "usual"] and not counts[name, "far"]:
                return f"{path}, {name}: every value is far smaller than the training data's {doubt}"
            are_missing = count >= FEWEST_TO_JUDGE and not counts[name, "known"]
            return f"{path}, {name}: every value is missing." if are_missing else ""

        remarks.add(name, "examples", len(values), of_whole_file)

    @property
    def usual(self) -> Usual:
        low, high = self.extremes or (self.mean - 3 * self.std, self.mean + 3 * self.std)
        reach = _SPANS_BEYOND * max(high - low, self.std)
        return Usual(
            low - reach,
            min(high + reach, _NO_FRACTION) if low >= 0 and high <= 1 else high + reach,
            low / _SPANS_BEYOND if low > high / 100 > 0 else 0,  # training never came near zero
            (self.typical or max(abs(self.mean) - self.std, 0)) / _TIMES_SMALLER,
        )
