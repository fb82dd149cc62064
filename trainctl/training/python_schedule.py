"""Learning rates from a user's function."""

from collections.abc import Callable

import numpy as np

from trainctl.core.arrays import Array
from trainctl.nn.parameter import non_negative


class FunctionRates:
    """Asks once for each update, in order. Schedulers may keep state, as MXNet's do, and a run looks ahead."""

    def __init__(self, function: Callable[[int], float]) -> None:
        self._function = function
        self._known: dict[int, float] = {}

    def rates(self, first: int, count: int) -> Array:
        self._known = {update: rate for update, rate in self._known.items() if update >= first - 1}
        return np.array([self._rate(update) for update in range(first, first + count)], np.float64)

    def forget(self) -> None:
        self._known = {}

    def _rate(self, update: int) -> float:
        if update not in self._known:
            rate = self._function(update)
            number = rate[()] if isinstance(rate, np.ndarray) else rate
            self._known[update] = non_negative(f"The rate that lr_scheduler gives for update {update}", number)
        return self._known[update]
