"""When a run saves a checkpoint by the clock, and when it may pass over the one at an epoch's end."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from trainctl.training.cluster import Cluster
from trainctl.training.settings import TrainSettings

LEAST_SECONDS = 10.0  # between saves by time
WORK_PER_SAVE = 80  # seconds of training for each second of saving. The next save may be slower than the last
ENSEMBLE_SECONDS = 2.0  # a small table's epoch takes less time than writing every member's state
USUAL_SPEED = 400e6  # bytes a second, until a save has been timed
EPOCHS_PER_GAP = 100


class SaveClock:
    """`size` is about a checkpoint's, in bytes. Only rank 0's clock counts, since it is the one that writes."""

    def __init__(self, train: TrainSettings, cluster: Cluster, is_ensemble: bool, size: int, epochs: int) -> None:
        self._train, self._cluster, self._is_ensemble = train, cluster, is_ensemble
        self._saved_at, self._saved_epochs, self._cost = time.monotonic(), epochs, size / USUAL_SPEED

    def is_time(self) -> bool:
        if self._train.checkpoint_seconds is not None:
            return self._waited >= self._train.checkpoint_seconds
        return self._train.checkpoint_every != 0 and self._waited >= max(LEAST_SECONDS, WORK_PER_SAVE * self._cost)

    def allows(self, epochs: int) -> bool:
        """Whether to write now, after so many epochs. All ranks must call it.

        A checkpoint holds every epoch's record. So that time stays linear, quick epochs are saved ever further apart.
        """
        is_far = epochs - self._saved_epochs >= epochs // EPOCHS_PER_GAP or epochs < 2 * EPOCHS_PER_GAP
        if self._train.checkpoint_every is not None or (is_far and not self._is_ensemble):
            return True
        is_cheap = is_far or self._waited >= WORK_PER_SAVE * self._cost
        has_waited = not self._is_ensemble or self._waited >= ENSEMBLE_SECONDS
        return bool(self._cluster.share(self.is_time() or (is_cheap and has_waited)))

    @contextmanager
    def saving(self, epochs: int) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._saved_at, self._saved_epochs = time.monotonic(), epochs
        self._cost = self._saved_at - started

    @property
    def _waited(self) -> float:
        return time.monotonic() - self._saved_at
