"""A run's networks in training, and what they write. Without `data.folds` there is one member, and no ensemble."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from trainctl.config import Config
from trainctl.core.arrays import Array
from trainctl.core.errors import naming_examples
from trainctl.data.dataset import Dataset
from trainctl.nn.ensemble import ensemble_of, joined
from trainctl.nn.module import Module
from trainctl.runs.callbacks import Callbacks
from trainctl.runs.history import mean_by_epoch
from trainctl.runs.loop import Loop, Pause
from trainctl.runs.observer import Observer, Status
from trainctl.runs.output import Output
from trainctl.runs.signals import Signals
from trainctl.store.checkpoints import Checkpoint, Position
from trainctl.store.folder import Record
from trainctl.store.task import Task
from trainctl.training.cluster import Cluster
from trainctl.training.evaluation import Evaluator
from trainctl.training.tally import Tally

ENSEMBLE_SAVE_SECONDS = 2.0  # by default: a small table's epoch takes less time than writing every member's state


class Members:
    """They go through the epochs together, `at_once` of them at a time. Every rank has the same ones."""

    def __init__(
        self, config: Config, task: Task, dataset: Dataset, cluster: Cluster, loops: Sequence[Loop], at_once: int
    ) -> None:
        self._config, self._task, self._dataset, self._cluster = config, task, dataset, cluster
        self.loops, self._at_once, self._is_ensemble = loops, at_once, config.data.folds is not None
        self.threads = at_once * loops[0].threads
        self._saved, self._saved_at = self._positions(), time.monotonic()
        self._best_written: list[int] = []
        self._output: Output | None = None
        self._test: Evaluator | None = None
        if "test" in dataset.splits:  # now, so that a fault in it costs no training
            module = loops[0].module
            if self._is_ensemble:
                module = Module(ensemble_of(task.network, len(loops), task.loss), threads=self.threads, init=None)
            with naming_examples(dataset.origins["test"].__getitem__):
                test = dataset.splits["test"]
                self._test = Evaluator(module, task.objective(), test, cluster, workspace=loops[0].workspace)
            self._test_module = module

    @property
    def signal(self) -> int:
        return max(loop.signal for loop in self.loops)

    @property
    def status(self) -> Status | None:
        found = {loop.status for loop in self.loops}
        return next(status for status in (None, "max_updates", "finished", "early_stopped") if status in found)

    @property
    def updates(self) -> int:
        return max(position.updates for position in self._positions())

    @property
    def saved_updates(self) -> int:
        return max(position.updates for position in self._saved)

    @property
    def best_epoch(self) -> int | None:
        """The latest of the members' own."""
        epochs = [loop.history.best.get("epoch", 0) for loop in self.loops]
        return max(epochs) if all(epochs) else None

    @property
    def fixed(self) -> dict[str, Array]:
        return self._of_all(lambda loop: loop.fixed)

    def start(self, origin: Checkpoint, with_weights: bool) -> Checkpoint:
        weights = self._of_all(lambda loop: loop.module.state_dict(copy=False)) if with_weights else {}
        return replace(origin, model=weights, members=self._positions() if self._is_ensemble else [])

    def request_stop(self) -> None:
        """From any thread."""
        for loop in self.loops:
            loop.request_stop()
        if self._test:
            self._test.request_stop()

    def run(
        self, origin: Checkpoint, output: Output | None, observer: Observer, signals: Signals, callbacks: Callbacks
    ) -> Record:
        """Train to the end, a signal or a callback's stop, and save. Returns the last record, or out-of-fold scores."""
        self._origin, self._output = origin, output
        self._write_best()
        progress = _Together(observer, self.loops) if self._is_ensemble else observer
        pauses = {loop: loop.train(progress, signals, self._is_time_to_save) for loop in self.loops}
        with _mapping(self._at_once) as each:
            while not (self.signal or callbacks.stop) and (
                going := [loop for loop in self.loops if loop.status is None]
            ):
                epoch = min(loop.position.epochs for loop in going)
                behind = [pauses[loop] for loop in going if loop.position.epochs == epoch]
                if record := self._note(list(each(lambda training: next(training, Pause()), behind))):
                    observer.epoch_ended(record, self.loops[0].history.best is record)
                    callbacks.epoch_ended(record)
        self._save()
        callbacks.raise_failure()
        if self.signal:
            return {}
        kept = [loop.keep_model() for loop in self.loops]
        if output:
            output.write_model("final", self._of_all(lambda loop: loop.module.state_dict(copy=False)), *max(kept))
        return self._out_of_fold() if self._is_ensemble else self.loops[0].history.last

    def score_test(self, observer: Observer, is_wanted: bool) -> Record:
        """Nothing, if there is no such split or a signal cuts it short."""
        tally = None
        if self._test and is_wanted and not self.signal:
            observer.evaluating("test")
            if self._is_ensemble:
                self._test_module.load_state_dict(self._of_all(lambda loop: loop.module.state_dict(copy=False)))
            tally = self.loops[0].evaluate(self._test, "test")
        self.loops[0].agree()
        return self._task.measure(tally, "test_") if tally else {}

    def _is_time_to_save(self) -> bool:
        seconds = self._config.train.checkpoint_seconds
        return seconds is not None and time.monotonic() - self._saved_at >= seconds

    def _positions(self) -> list[Position]:
        return [loop.position for loop in self.loops]

    def _of_all(self, tensors: Callable[[Loop], dict[str, Array]]) -> dict[str, Array]:
        return joined([tensors(loop) for loop in self.loops]) if self._is_ensemble else tensors(self.loops[0])

    def _records(self) -> list[Record]:
        return [record for loop in self.loops for record in loop.history.records]

    def _note(self, pauses: list[Pause]) -> Record | None:
        """Returns the record of an epoch that every member has now ended: with folds, their mean."""
        records = [pause.record for pause in pauses if pause.record]
        if self._output:
            for record in records:
                self._output.add_record(record)
        is_hasty = self._is_ensemble and self._config.train.checkpoint_every is None
        has_waited = time.monotonic() - self._saved_at >= ENSEMBLE_SAVE_SECONDS or self._is_time_to_save()
        if not is_hasty or self._cluster.share(has_waited):  # ranks must decide alike, and their clocks differ
            self._write_best()
            if any(pause.wants_checkpoint for pause in pauses):
                self._save()
        if records and not self._is_ensemble:
            return records[0]
        if records and all(loop.status or loop.position.epochs >= records[0]["epoch"] for loop in self.loops):
            return mean_by_epoch(self._records(), records[0]["epoch"])[0]
        return None

    def _save(self) -> None:
        self._write_best()
        if self._saved == (positions := self._positions()):
            return
        states = [loop.checkpoint(self._origin) for loop in self.loops]
        if self._output:
            self._output.save(Checkpoint.of_members(states) if self._is_ensemble else states[0], self.fixed)
        self._saved, self._saved_at = positions, time.monotonic()

    def _write_best(self) -> None:
        best = [loop.history.best for loop in self.loops]
        if self._output and all(best) and (epochs := [record["epoch"] for record in best]) != self._best_written:
            latest = max((record["epoch"], record["updates"]) for record in best)
            self._output.write_model("best", self._of_all(lambda loop: loop.fixed | loop.best), *latest)
            self._best_written = epochs

    def _out_of_fold(self) -> Record:
        tallies = [tally for loop in self.loops if (tally := loop.validate())]
        if self.signal:
            return {}
        sizes = {"examples": len(self._dataset.splits["train"]), "folds": len(self.loops)}
        done = {"epoch": max(position.epochs for position in self._positions()), "updates": self.updates}
        seconds = round(sum(record["train_seconds"] for record in self._records()), 6)
        return done | sizes | {"train_seconds": seconds} | self._task.measure(Tally.total(tallies), "validation_")


class _Together(Observer):
    """Shows the members' progress as that of one epoch."""

    def __init__(self, observer: Observer, loops: Sequence[Loop]) -> None:
        self._observer, self._loops = observer, loops
        self._lock = threading.Lock()  # members call from threads of their own, and an observer expects one caller

    def advanced(self, position: Position, loss: float | None) -> None:
        done = (
            loop.windows if loop.status or loop.position.epochs > position.epochs else loop.position.windows
            for loop in self._loops
        )
        windows = sum(done) // len(self._loops)
        seconds = position.seconds * windows / max(position.windows, 1)  # so that the rate is one member's
        with self._lock:
            self._observer.advanced(Position(position.epochs, windows, position.updates, seconds), loss)


@contextmanager
def _mapping(
    threads: int,
) -> Iterator[Callable[[Callable[[Iterator[Pause]], Pause], list[Iterator[Pause]]], Iterator[Pause]]]:
    if threads == 1:
        yield map
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads, "trainctl-member") as pool:
        yield pool.map
