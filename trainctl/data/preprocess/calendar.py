"""A moment's place in the year, the week and the day."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from trainctl.core.arrays import Array
from trainctl.data.clock import DAY

Cycle = Literal["year", "week", "day"]
CYCLES: tuple[Cycle, ...] = ("year", "week", "day")
VALUES_PER_CYCLE = 3


def place_in(cycle: Cycle, moments: Array) -> Array:
    """From 0 up to 1. The year and the week, which starts on Monday, go by whole days."""
    days, seconds = np.divmod(moments, DAY)
    if cycle == "day":
        return seconds / DAY
    if cycle == "week":
        return (days + 3) % 7 / 7  # 1970 began on a Thursday
    dates = days.astype(np.int64).astype("datetime64[D]")
    return (dates - dates.astype("datetime64[Y]")).astype(np.float64) / 366


def varying_cycles(moments: Array) -> list[Cycle]:
    return [cycle for cycle in CYCLES if np.ptp(place_in(cycle, moments))]


def cycle_features(moments: Array, cycles: Sequence[Cycle]) -> Array:
    """(N, 3 per cycle), each of variance 1 over a whole cycle; 0 for a missing moment.

    The place itself can be cut into bins. Its sine and cosine join the cycle's end to its start.
    """
    known, features = ~np.isnan(moments), np.zeros((len(moments), len(cycles), VALUES_PER_CYCLE), np.float32)
    for number, cycle in enumerate(cycles):
        place = place_in(cycle, moments[known])
        waves = math.sqrt(2) * np.sin(2 * np.pi * place), math.sqrt(2) * np.cos(2 * np.pi * place)
        features[known, number] = np.stack([(place - 0.5) * math.sqrt(12), *waves], axis=1)
    return features.reshape(len(moments), -1)
