"""The branch that a float64 pass takes at each kink: a sign, or a maximum's place.

Held fixed, the branches make the network smooth, so a difference never crosses a kink. On a kink itself they are the
documented ones: zero is not positive, and a tie goes to the first.
"""

import math

import numpy as np

from trainctl.core.arrays import Array

NEAR = 1e-5  # of the values' typical size: about a hundred float32 roundings


class Choosing:
    """Takes the branches that the values call for, and lists them."""

    def __init__(self) -> None:
        self.taken: list[Array] = []

    def is_positive(self, x: Array) -> Array:
        self.taken.append(x > 0)
        return self.taken[-1]

    def argmax(self, candidates: Array) -> Array:
        self.taken.append(candidates.argmax(0))
        return self.taken[-1]


class Holding:
    """Takes the listed branches, whatever the values."""

    def __init__(self, branches: list[Array]) -> None:
        self._branches = iter(branches)

    def is_positive(self, x: Array) -> Array:
        return next(self._branches)

    argmax = is_positive


class Locating(Choosing):
    """Also finds the kinks that lie so near that float32 could take their other branch."""

    def __init__(self) -> None:
        super().__init__()
        self._kinks: list[tuple[Array, Array, float]] = []  # the other branch, its distance, and the values' size

    def is_positive(self, x: Array) -> Array:
        self._kinks.append((x <= 0, np.abs(x).astype(np.float32), rms(x)))
        return super().is_positive(x)

    def argmax(self, candidates: Array) -> Array:
        best = candidates.max(0)
        lower = np.where(candidates < best, candidates, -np.inf)
        self._kinks.append((lower.argmax(0), (best - lower.max(0)).astype(np.float32), rms(best)))
        return super().argmax(candidates)

    def across(self) -> list[Array]:
        """The branches on the far side of each near kink. An exact zero or tie is one in float32 too."""
        usual = float(np.median([size for _, _, size in self._kinks] or 0))  # a lone value says nothing of its terms
        return [
            np.where((distance > 0) & (distance < NEAR * max(size, usual)), other, taken)
            for taken, (other, distance, size) in zip(self.taken, self._kinks, strict=True)
        ]


def rms(values: Array) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).mean())
