"""The functions that `train` calls with each epoch's record."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainctl.core.errors import UsageError
from trainctl.runs.signals import Signals
from trainctl.store.folder import Record
from trainctl.training.cluster import Cluster

Callback = Callable[[Record], object]


class Callbacks:
    """Rank 0's are called, and every rank learns whether the run goes on. All ranks must make the same calls."""

    def __init__(self, functions: Any, cluster: Cluster, signals: Signals) -> None:
        functions = [functions] if callable(functions) else () if functions is None else functions
        if not isinstance(functions, list | tuple) or not all(map(callable, functions)):
            raise UsageError("callbacks must be a list of functions, each of which takes an epoch's record.")
        self._functions: list[Callback] = [] if cluster.rank else list(functions)
        self._cluster, self._has_any = cluster, cluster.share(bool(functions))
        self._signals = signals
        self._failure: BaseException | None = None
        self.stop = False
        self.marks: Record = {}  # added to each record

    def epoch_ended(self, record: Record) -> None:
        """Only True stops the run: a count from `file.write` must not. An exception waits until the run is saved."""
        if not self._has_any:
            return
        answers: list[object] = []
        try:
            with self._signals.calling_back():
                answers = [function(record | self.marks) for function in self._functions]
        except BaseException as failure:
            self._failure, answers = failure, [True]
        self.stop = self._cluster.share(any(answer is True or answer is np.True_ for answer in answers))

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure
