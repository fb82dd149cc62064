"""Running trials side by side: on one machine's threads, or one on each rank."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from signal import SIGINT

import msgspec
from msgspec.structs import replace

from trainctl.config import LoadedConfig
from trainctl.core.errors import DivergenceError, UsageError
from trainctl.core.machine import fits
from trainctl.runs.data_frames import Frames
from trainctl.runs.observer import Observer
from trainctl.runs.outcome import outcome
from trainctl.runs.session import Session
from trainctl.runs.signals import Interrupted, Signals
from trainctl.runs.sweep.record import Trial
from trainctl.store.folder import RunFolder
from trainctl.training.cluster import Cluster

_TICK_SECONDS = 0.5


class Trials:
    """A signal, or the end of the time, stops and saves every trial that is running, which then stays unfinished."""

    def __init__(
        self, load: Callable[[list[str]], LoadedConfig], folder: Path, metric: str, threads: int, signals: Signals
    ) -> None:
        self._load, self._folder, self._metric, self._threads = load, folder, metric, threads
        self._signals = signals
        self._running: list[Signals] = []
        self._is_stopped, self._room = False, _Room()
        signals.defer_to(self._stop)

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """The caller must begin no trial after that."""
        timer = threading.Timer(min(threading.TIMEOUT_MAX, seconds), self._stop)
        self._is_stopped |= seconds <= 0
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def on_threads(
        self, at_once: int, begin: Callable[[], Trial | None], end: Callable[[Trial], None], tick: Callable[[], None]
    ) -> None:
        running = set[Future[Trial]]()
        with ThreadPoolExecutor(at_once, "trainctl-trial") as pool, _each_notice_once():
            try:
                while True:
                    while len(running) < at_once and not self._signals.received and (trial := begin()):
                        running.add(pool.submit(self._run, trial))
                    if not running:
                        return
                    tick()
                    done, running = wait(running, _TICK_SECONDS, FIRST_COMPLETED)
                    for future in done:
                        end(future.result())
            finally:
                self._stop()

    def on_ranks(self, cluster: Cluster, begin: Callable[[], Trial | None], end: Callable[[Trial], None]) -> None:
        """In rounds. Only rank 0 begins and ends trials."""
        with _each_notice_once():
            while not (signal := max(cluster.gather_json(self._signals.received))):
                begun = [] if cluster.rank else [trial for _ in range(cluster.size) if (trial := begin())]
                if not (begun := msgspec.convert(cluster.share(msgspec.to_builtins(begun)), list[Trial])):
                    return
                own = self._run(begun[cluster.rank]) if cluster.rank < len(begun) else None
                for trial in filter(None, cluster.gather_json(msgspec.to_builtins(own))):
                    if not cluster.rank:
                        end(msgspec.convert(trial, Trial))
        self._signals.received = signal

    def _stop(self) -> None:
        self._is_stopped = True
        for own in list(self._running):
            own.received = self._signals.received or SIGINT
            if own.stop:
                own.stop()

    def _run(self, trial: Trial) -> Trial:
        folder, own, threads = RunFolder(self._folder / trial.name), Signals(), f"train.threads={self._threads}"
        self._running.append(own)
        try:
            if self._is_stopped:
                return trial
            with ExitStack() as cleanup:
                session = Session(Cluster.alone(), Observer(), own, cleanup, scores_test=False)
                session.builder.wait_for_memory = cleanup.enter_context(self._room.claim())
                if folder.holds_run():
                    session.resume(folder.path, [threads])
                else:
                    session.start(self._load([threads, *trial.overrides]), folder.path, False, Frames(cleanup))
        except Interrupted:
            return trial
        except DivergenceError as error:
            return replace(trial, status="diverged", problem=str(error))
        except UsageError as error:
            return replace(trial, status="failed", problem=str(error))
        finally:
            self._running.remove(own)
        score = outcome(folder).get(self._metric)
        if score is None:
            return replace(trial, status="failed", problem=f"The run recorded no {self._metric}.")
        return replace(trial, status="finished", score=score)


class _Room:
    """Trials that fit in memory alone, but not side by side, take turns."""

    def __init__(self) -> None:
        self._changed, self._claims = threading.Condition(), dict[object, int]()

    @contextmanager
    def claim(self) -> Iterator[Callable[[int], None]]:
        """A function that returns once so many bytes are this trial's."""
        trial = object()

        def give_up() -> None:
            with self._changed:
                self._claims.pop(trial, None)
                self._changed.notify_all()

        def wait_for(size: int) -> None:
            give_up()
            with self._changed:  # the others may not have taken theirs yet
                self._changed.wait_for(lambda: not self._claims or fits(size + sum(self._claims.values())))
                self._claims[trial] = size

        try:
            yield wait_for
        finally:
            give_up()


@contextmanager
def _each_notice_once() -> Iterator[None]:
    seen = set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen

    logger = logging.getLogger("trainctl")
    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
