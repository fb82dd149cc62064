"""A run's networks in training, and what they write. Without `data.folds` there is one member, and no ensemble."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from trainctl.config import Config
from trainctl.core.arrays import Array
from trainctl.core.errors import naming_examples
from trainctl.data.dataset import Dataset
from trainctl.nn.ensemble import joined
from trainctl.nn.layers.piecewise import Rescale
from trainctl.nn.module import Module
from trainctl.runs.baseline import baseline_scores, baseline_tally
from trainctl.runs.callbacks import Callbacks
from trainctl.runs.history import is_score, mean_by_epoch, mean_score
from trainctl.runs.loop import Loop, Pause
from trainctl.runs.observer import Observer, Status
from trainctl.runs.saving import SaveClock
from trainctl.runs.signals import Signals
from trainctl.runs.writer import RunWriter
from trainctl.store.checkpoints import Checkpoint, Position
from trainctl.store.folder import MODELS, Record
from trainctl.store.task import Task, TaskOutput
from trainctl.training.cluster import Cluster
from trainctl.training.evaluation import Evaluator
from trainctl.training.tally import Tally


class Members:
    """They go through the epochs together, `at_once` of them at a time. Every rank has the same ones."""

    def __init__(
        self,
        config: Config,
        task: Task,
        dataset: Dataset,
        cluster: Cluster,
        loops: Sequence[Loop],
        at_once: int,
        scales: Sequence[Rescale],
    ) -> None:
        self._config, self._task, self._dataset, self._cluster = config, task, dataset, cluster
        self.baseline: Record = {}  # beside the scores that the run ends with
        self.loops, self._at_once, self._is_ensemble = loops, at_once, config.data.folds is not None
        self._saved = self._positions()
        self._must_save = bool(config.train.refit)  # a config that changes during the refit is recorded here too
        self._best_written: list[int] = []
        self._writer: RunWriter | None = None
        self._test: Evaluator | None = None
        if "test" in dataset.splits:  # now, so that a fault in it costs no training
            module = loops[0].module
            if self._is_ensemble:
                ensemble = task.ensemble(len(loops), scales)
                module = Module(ensemble, contexts=module.contexts[:1], threads=self.threads, init=None)
            with naming_examples(dataset.origins["test"].__getitem__):
                test = dataset.splits["test"]
                self._test = Evaluator(module, task.objectives(), test, cluster, workspace=loops[0].workspace)
            self._test_module = module

    @property
    def outputs(self) -> tuple[TaskOutput, ...]:
        """With the thresholds that have been tuned."""
        return self._task.outputs

    @property
    def threads(self) -> int:
        return self._at_once * self.loops[0].threads

    @property
    def signal(self) -> int:
        return max(loop.signal for loop in self.loops)

    @property
    def status(self) -> Status | None:
        found = {loop.status for loop in self.loops}
        return None if self._next() else next(s for s in ("max_updates", "finished", "early_stopped") if s in found)

    @property
    def epochs(self) -> int:
        return max(position.epochs for position in self._positions())

    @property
    def updates(self) -> int:
        return max(position.updates for position in self._positions())

    @property
    def saved_updates(self) -> int:
        return max(position.updates for position in self._saved)

    @property
    def best_epoch(self) -> int | None:
        """The latest of the members' own."""
        bests = [loop.history.best for loop in self.loops]
        return max(best["epoch"] for best in bests) if all(bests) else None

    @property
    def fixed(self) -> dict[str, Array]:
        return self._of_all(lambda loop: loop.fixed)

    def buffer_bytes(self) -> int:
        first, *others = self.loops
        return first.buffer_bytes(*filter(None, [self._test])) + sum(loop.buffer_bytes() for loop in others)

    def start(self, origin: Checkpoint, with_weights: bool) -> Checkpoint:
        weights = self._of_all(lambda loop: loop.module.stored()) if with_weights else {}
        return replace(origin, model=weights, members=self._positions() if self._is_ensemble else [])

    def request_stop(self) -> None:
        """From any thread."""
        for loop in self.loops:
            loop.request_stop()
        if self._test:
            self._test.request_stop()

    def run(
        self, origin: Checkpoint, writer: RunWriter | None, observer: Observer, signals: Signals, callbacks: Callbacks
    ) -> None:
        """Train to the end, a signal or a callback's stop, and save."""
        self._origin, self._writer = origin, writer
        size = sum(loop.checkpoint_bytes for loop in self.loops)
        self._clock = SaveClock(self._config.train, self._cluster, self._is_ensemble, size, self.epochs)
        self._write_best()
        progress = _Together(observer, self.loops) if self._is_ensemble else observer
        training = {loop: loop.train(progress, signals, self._clock.is_time) for loop in self.loops}
        with _mapping(self._at_once) as each:
            while not (self.signal or callbacks.stop) and (behind := self._next()):
                pauses = list(each(lambda epochs: next(epochs, Pause()), [training[loop] for loop in behind]))
                for loop in self.loops:
                    loop.judge()
                if record := self._note(pauses):
                    observer.epoch_ended(record, self.loops[0].history.best is record)
                    callbacks.epoch_ended(record)
        self._save()
        callbacks.raise_failure()

    def keep_model(self, file: str) -> Record:
        """Writes it, and returns its scores: with folds, those out of fold. Nothing, after a signal."""
        if self.signal:
            return {}
        epoch, updates = max(loop.keep_model() for loop in self.loops)
        is_altered, record = any(loop.fits_unknown_ids for loop in self.loops), self.loops[0].kept
        is_tuned = any(output.is_tuned for output in self.outputs)
        is_stale = self._is_ensemble or bool(record and (is_altered or record["updates"] != updates))
        tally = self._validate(Loop.validate) if is_stale or is_tuned else None
        best = self._tune(tally) if is_tuned else self.outputs
        if self.signal:
            return {}
        if is_altered or is_tuned:
            self._best_written = []
            self._write_best(best)
        if self._writer:
            weights = self._of_all(lambda loop: loop.module.stored())
            self._writer.write_model(file, weights, epoch, updates, self.outputs, self.fixed)
        if self._is_ensemble:
            record = {"epoch": epoch, "updates": self.updates} | self._of_folds()
        if record and "validation" in self._dataset.splits:
            self._score_baseline("validation")
        return record | self._task.measure(tally, "validation_") if tally and is_stale else record

    def score_test(self, observer: Observer, is_wanted: bool) -> Record:
        """Nothing, if there is no such split or a signal cuts it short."""
        tally = None
        if self._test and is_wanted and not self.signal:
            observer.evaluating("test")
            if self._is_ensemble:
                self._test_module.load_state_dict(self._of_all(lambda loop: loop.module.stored()))
            tally = self.loops[0].evaluate(self._test, "test")
        self.loops[0].agree()
        if tally:
            self._score_baseline("test")
        return self._task.measure(tally, "test_") if tally else {}

    def _validate(self, validate: Callable[[Loop], Tally | None]) -> Tally | None:
        """With folds, out of fold."""
        tallies = [tally for loop in self.loops if (tally := validate(loop))]
        return Tally.total(tallies) if len(tallies) == len(self.loops) else None

    def _tune(self, tally: Tally | None) -> tuple[TaskOutput, ...]:
        """Chooses the model's thresholds, and returns those of the best epoch's weights."""
        if tally is None:
            return ()
        self._task = self._task.tuned_on(tally)
        is_other = not self._config.train.early_stopping and all(loop.history.best for loop in self.loops)
        best = self._validate(Loop.validate_best) if is_other else None
        return self._task.tuned_on(best).outputs if best else self.outputs

    def _score_baseline(self, split: str) -> None:
        tally = baseline_tally(self._task, self._dataset.splits[split])
        self.baseline |= baseline_scores(self._task, tally, f"{split}_")

    def _next(self) -> list[Loop]:
        """The members that train now. One whose epochs the others judge waits even for another that has stopped."""
        going = [loop for loop in self.loops if loop.status is None]
        awaited = self.loops if self.loops[0].history.others else going
        epoch = min((loop.position.epochs for loop in awaited), default=0)
        return [loop for loop in going if loop.position.epochs == epoch]

    def _positions(self) -> list[Position]:
        return [loop.position for loop in self.loops]

    def _of_all(self, tensors: Callable[[Loop], dict[str, Array]]) -> dict[str, Array]:
        return joined([tensors(loop) for loop in self.loops]) if self._is_ensemble else tensors(self.loops[0])

    def _records(self) -> list[Record]:
        return [record for loop in self.loops for record in loop.history.records]

    def _note(self, pauses: list[Pause]) -> Record | None:
        """Returns the record of an epoch that every member has now ended: with folds, their mean."""
        records = [pause.record for pause in pauses if pause.record]
        if self._writer and records:
            self._writer.add_records(records)
        if self._clock.allows(self.epochs):
            self._write_best()
            if any(pause.wants_checkpoint for pause in pauses):
                self._save()
        if records and not self._is_ensemble:
            return records[0]
        if records and all(loop.status or loop.position.epochs >= records[0]["epoch"] for loop in self.loops):
            epoch, histories = records[0]["epoch"], (loop.history.records for loop in self.loops)
            return mean_by_epoch([own[min(epoch, len(own)) - 1] for own in histories if own], epoch)[0]
        return None

    def _save(self) -> None:
        self._write_best()
        if self._saved == (positions := self._positions()) and not self._must_save:
            return
        with self._clock.saving(self.epochs):
            states = [loop.checkpoint(self._origin) for loop in self.loops]
            if self._writer:
                self._writer.save(Checkpoint.of_members(states) if self._is_ensemble else states[0], self.fixed)
        self._saved, self._must_save = positions, False

    def _write_best(self, outputs: Sequence[TaskOutput] = ()) -> None:
        best = [loop.history.best for loop in self.loops]
        if self._writer and all(best) and (epochs := [record["epoch"] for record in best]) != self._best_written:
            latest = max((record["epoch"], record["updates"]) for record in best)
            self._writer.write_model(
                MODELS["best"], self._of_all(lambda loop: loop.fixed | loop.best), *latest, outputs, self.fixed
            )
            self._best_written = epochs

    def _of_folds(self) -> Record:
        sizes = {"examples": len(self._dataset.splits["train"]), "folds": len(self.loops)}
        kept = [loop.kept for loop in self.loops]
        training = {key: mean_score(kept, key) for key in kept[0] if is_score(key) and key.startswith("train_")}
        seconds = round(sum(record["train_seconds"] for record in self._records()), 6)
        return sizes | {"train_seconds": seconds} | training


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
