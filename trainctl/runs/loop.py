"""The epochs of one network: training in chunks, validation, records, its state, and the ways it can end."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trainctl.config import Config
from trainctl.core.arrays import Array, first_not_finite
from trainctl.core.bfloat16 import widened
from trainctl.core.errors import DataError, DivergenceError, UsageError, naming_examples
from trainctl.data.dataset import Dataset
from trainctl.nn.ensemble import rescaled
from trainctl.nn.module import Module
from trainctl.runs.folds import Member
from trainctl.runs.frozen_trunk import FrozenTrunk
from trainctl.runs.observer import Observer, Status
from trainctl.runs.rules import Rules
from trainctl.runs.setup import apply_rules, build_trainer
from trainctl.runs.signals import Signals
from trainctl.runs.unread_rows import UnreadRows
from trainctl.store.checkpoints import Checkpoint, Position
from trainctl.store.folder import Record
from trainctl.store.model_file import check_tensors
from trainctl.store.task import Task, scales_by_output
from trainctl.store.tensor_file import DamagedFileError
from trainctl.training.cluster import Cluster
from trainctl.training.evaluation import Evaluator
from trainctl.training.optimizers import PythonRule
from trainctl.training.order import epoch_order
from trainctl.training.python_objects import PythonObjects
from trainctl.training.stepper import Stepper
from trainctl.training.tally import Tally
from trainctl.training.trainer import Trainer

CHUNK_SECONDS = 0.15  # of compiled training between looks at the progress
CHUNK_GROWTH = 8
CHUNKS_PER_LOSS = 5
LOWER_THE_RATE = "Lower optimizer.learning_rate, or set optimizer.clip_global_norm."


class Pause(NamedTuple):
    record: Record | None = None  # of the epoch that has just ended
    wants_checkpoint: bool = False


class Machinery(NamedTuple):
    """What makes a loop's updates, for `grad-check` to drive."""

    config: Config
    task: Task
    dataset: Dataset
    module: Module
    trainer: Trainer
    stepper: Stepper
    apply_params: Callable[[int], None]  # as an epoch begins
    order: Callable[[int], Array]  # of an epoch


class Loop:
    """Every rank runs one, and all take the same decisions: each follows from values that they have in common."""

    def __init__(
        self,
        member: Member,
        task: Task,
        module: Module,
        cluster: Cluster,
        objects: PythonObjects,
        trunk: FrozenTrunk | None,
    ) -> None:
        """It goes on from the member's `origin`: a run's start, or a checkpoint whose tensors are then given up."""
        config, dataset, origin = member.config, member.dataset, member.origin
        self._config, self._task, self._dataset, self.module, self._cluster = config, task, dataset, module, cluster
        self._fold, self._own_task = {} if member.fold is None else {"fold": member.fold + 1}, member.task
        train, examples, objectives = config.train, dataset.splits["train"], member.task.objectives()
        self._rules = Rules(config, task.network)
        self._trainer = build_trainer(config, module, len(examples), cluster, objects)
        self._load_weights(origin)
        for name in self._rules.ever_trained() if train.epochs else ():  # before a program takes it in bfloat16
            module.tensors[name].widen()
        with naming_examples(dataset.origins["train"].__getitem__):
            rest, examples = trunk.after(module, examples, True) if trunk else (module, examples)
            cut = train.batch_size, train.accumulation_steps
            self._stepper = Stepper(
                rest,
                self._trainer,
                objectives,
                examples,
                *cut,
                train.ignore_stale_grad,
                cluster,
                recomputes=bool(train.recompute),
                may_use_fewer=train.threads is None,
            )
        self.windows = self._stepper.windows
        self.workspace = self._stepper.workspace
        self._validation: Evaluator | None = None
        if "validation" in dataset.splits:
            scorer = module
            if member.scale:
                network = rescaled(task.network, scales_by_output(task.preprocessing, member.scale))
                scorer = Module(network, contexts=module.contexts, threads=module.threads, init=None, shared=module)
            with naming_examples(dataset.origins["validation"].__getitem__):
                held_out = dataset.splits["validation"]
                scorer, held_out = trunk.after(scorer, held_out, False) if trunk else (scorer, held_out)
                self._validation = Evaluator(scorer, task.objectives(), held_out, cluster, workspace=self.workspace)
        self.history = member.history
        self.position = origin.position
        self.signal = 0  # the one that all ranks have agreed to stop for
        self._tally: Tally | None = None  # of the unfinished epoch
        self.fixed: dict[str, Array] = {}  # the parameters that no epoch trains, or has trained
        self.best: dict[str, Array] = {}  # the best epoch's other tensors
        self._chunk = 1
        self._restore(origin)
        self._unread = UnreadRows(rest, set(origin.method.filled_tables) - self.fixed.keys(), examples)
        self.fits_unknown_ids = bool(self._unread.id_tables)  # to the models that it keeps, after their epochs' scores
        apply_rules(module, self._rules, self.position.epochs + 1)
        self._observer, self._signals = Observer(), Signals()
        self._is_time_to_save: Callable[[], bool] = lambda: False  # by this rank's clock
        self._save_is_due = False  # by rank 0's

    @property
    def machinery(self) -> Machinery:
        parts = self.module, self._trainer, self._stepper, self._apply_params, self._order
        return Machinery(self._config, self._own_task, self._dataset, *parts)

    @property
    def threads(self) -> int:
        """That it trains on, once it is compiled."""
        return self._stepper.threads

    def compile(self) -> None:
        if self.status is None:
            self._stepper.prepare()

    @property
    def status(self) -> Status | None:
        """Why the run is over, if it is."""
        train, position = self._config.train, self.position
        if position.windows == self.windows:  # the epoch still awaits its validation
            return None
        if not position.windows and position.epochs >= train.epochs:
            return "finished"
        if not position.windows and self.history.out_of_patience:
            return "early_stopped"
        return "max_updates" if train.max_updates is not None and position.updates >= train.max_updates else None

    def train(self, observer: Observer, signals: Signals, is_time_to_save: Callable[[], bool]) -> Iterator[Pause]:
        """Trains until the end or a signal. It pauses after each epoch, and wherever a checkpoint is due."""
        self._observer, self._signals, self._is_time_to_save = observer, signals, is_time_to_save
        return self._epochs()

    def _epochs(self) -> Iterator[Pause]:
        stopping = self._config.train.early_stopping
        if stopping and stopping.from_start and self.position == Position() and (tally := self.validate()):
            self.history.begin({"epoch": 0, "updates": 0, **self._task.measure(tally, "validation_")})
            self._copy_to_best()
        while self.status is None and not self.signal:
            yield from self._train_epoch()
            if self.position.windows == self.windows and not self.signal:
                yield self._end_epoch()

    def request_stop(self) -> None:
        """From any thread."""
        self._stepper.request_stop()
        if self._validation:
            self._validation.request_stop()

    def _train_epoch(self) -> Iterator[Pause]:
        """Trains until the epoch's end, a signal or max_updates."""
        config, stepper = self._config, self._stepper
        epoch, every = self.position.epochs + 1, config.train.checkpoint_every
        self._apply_params(epoch)
        started = time.perf_counter()
        stepper.begin_epoch(epoch, self._order(epoch), self.position.windows, self._tally)
        chunks, loss = 0, None
        while stepper.window < self.windows and self.status is None and not self.signal:
            next_save = (self.position.updates // every + 1) * every if every else None
            self._run_chunk(min(filter(None, (next_save, config.train.max_updates)), default=None))
            seconds = self.position.seconds + time.perf_counter() - started
            self.position = Position(epoch - 1, stepper.window, self._trainer.updates, seconds)
            chunks += 1
            if chunks % CHUNKS_PER_LOSS == 0:
                loss = stepper.tally().mean_loss([output.weight for output in self._task.outputs])
            self._observer.advanced(self.position, loss)
            if (self.position.updates == next_save or self._save_is_due) and stepper.window < self.windows:
                self._tally = stepper.tally()
                yield Pause(wants_checkpoint=True)
            started = time.perf_counter()
        self._tally = stepper.tally()

    def _apply_params(self, epoch: int) -> None:
        if epoch in self._rules.turning_epochs:
            apply_rules(self.module, self._rules, epoch)
            self._stepper.prepare()

    def _order(self, epoch: int) -> Array:
        train, dataset = self._config.train, self._dataset
        return epoch_order(
            dataset.splits["train"], self._config.seed, epoch, train.window, train.shuffle, dataset.buckets
        )

    def _run_chunk(self, max_updates: int | None) -> None:
        stepper, first = self._stepper, self._stepper.window
        left, started = self.windows - first, time.perf_counter()
        stepper.run(left if left < 2 * self._chunk else self._chunk, max_updates)
        fitting = (stepper.window - first) * CHUNK_SECONDS / max(time.perf_counter() - started, 1e-6)
        self._chunk = max(1, min(int(fitting), CHUNK_GROWTH * self._chunk))
        self.agree()

    def agree(self) -> None:
        """Makes all ranks take rank 0's chunk size and clock, and any rank's signal."""
        if self._cluster.size == 1:
            self.signal, self._save_is_due = self._signals.received, self._is_time_to_save()
            return
        values = np.zeros(2 + self._cluster.size, np.int64)
        values[:2] = 0 if self._cluster.rank else (self._chunk, self._is_time_to_save())
        values[2 + self._cluster.rank] = self._signals.received
        self._cluster.sum(values)
        self._chunk, self._save_is_due, self.signal = int(values[0]), bool(values[1]), int(values[2:].max())

    def _end_epoch(self) -> Pause:
        assert self._tally is not None
        if not self._tally.targets:
            whose = f" of fold {self._fold['fold']}" if self._fold else ""
            raise DataError(f"No training example{whose} has a label, so there is nothing to learn from.")
        self._unread.fill()
        validation, position = self.validate(), self.position
        if self.signal:
            return Pause()
        record = {
            **self._fold,
            "epoch": position.epochs + 1,
            "updates": position.updates,
            "examples": len(self._dataset.splits["train"]),
            "learning_rate": float(self._trainer.current_rate),
            "train_seconds": round(position.seconds, 6),
            **self._own_task.measure(self._tally, "train_"),
            **(self._task.measure(validation, "validation_") if validation else {}),
        }
        self._require_finite()
        self.history.records.append(record)
        self.position, self._tally = Position(position.epochs + 1, 0, position.updates), None
        every = self._config.train.checkpoint_every
        return Pause(record, every is None or self._save_is_due or bool(every and position.updates % every == 0))

    def judge(self) -> None:
        """Keeps the weights if the epoch that has just ended is the best. To be called before the next one begins."""
        if self.history.judge():
            self._copy_to_best()

    def _copy_to_best(self) -> None:
        weights = self._unfixed()
        self.best = self.best or {name: np.empty(tensor.shape, tensor.dtype) for name, tensor in weights.items()}
        for name, tensor in weights.items():
            self.best[name][...] = tensor

    def validate(self) -> Tally | None:
        if self._validation is None:
            return None
        self._observer.evaluating("validation")
        return self.evaluate(self._validation, "validation")

    def validate_best(self) -> Tally | None:
        with self._best_weights():
            return self.validate()

    @contextmanager
    def _best_weights(self, stay: bool = False) -> Iterator[None]:
        """The module has the best epoch's weights in this block, and afterwards too if they `stay`."""
        last = {} if stay else {name: tensor.copy() for name, tensor in self._unfixed().items()}
        self.module.load_state_dict(self.best, strict=False)
        yield
        self.module.load_state_dict(last, strict=False)

    def evaluate(self, evaluator: Evaluator, split: str) -> Tally | None:
        """None if a signal cuts it short."""
        tally = evaluator.run()
        if evaluator.stopped:
            self.agree()
            return None
        if not math.isfinite(tally.loss_sum):
            culprit = first_not_finite(self._unfixed())
            cause = f" {culprit} is the first parameter affected." if culprit else ""
            raise DivergenceError(
                f"The {split} loss is NaN or infinite after update {self.position.updates:,}.{cause} {LOWER_THE_RATE}"
            )
        return tally

    def _unfixed(self) -> dict[str, Array]:
        return {name: tensor.read() for name, tensor in self.module.tensors.items() if name not in self.fixed}

    def _require_finite(self) -> None:
        """A finite gradient can still overflow a weight, which must never reach a file. All ranks must call it.

        The updates watch the parameters that they write, so a large table is searched only if one has overflowed.
        """
        self._cluster.sum(overflows := np.array([self._trainer.has_overflowed], np.int64))
        tensors, watched = self.module.tensors, self.fixed if overflows[0] else self.module.parameters
        if name := first_not_finite({name: tensors[name].read() for name in tensors if name not in watched}):
            raise DivergenceError(f"{name} is NaN or infinite after update {self.position.updates:,}. {LOWER_THE_RATE}")

    def buffer_bytes(self, *others: Evaluator) -> int:
        """What its programs will work in, with others that share its workspace. They take none of it yet."""
        programs = [evaluator.program() for evaluator in (self._validation, *others) if evaluator]
        programs += [self._stepper.compiled().executable] if self.status is None else []
        sizes = [program.host_bytes() for program in programs]
        return sum(max(own.get(part, 0) for own in sizes) for part in {part for own in sizes for part in own})

    def checkpoint(self, origin: Checkpoint) -> Checkpoint:
        """All ranks must call it. Its tensors are views, good until training goes on."""
        self._require_finite()
        return replace(
            origin,
            position=self.position,
            records=self.history.lines(),
            method=replace(origin.method, start=self.history.start),
            model=self.fixed | self._unfixed(),
            best=self.fixed | self.best if self.history.best and not self._at_best() else {},
            trainer=self._trainer.state_dict(copy=False),
            tally=self._tally.to_arrays() if self._tally and self.position.windows else {},
        )

    @property
    def checkpoint_bytes(self) -> int:
        """Roughly: the weights that change, the best of them, and the optimizer's state."""
        copies = 1 + bool(self._validation) + len(self._config.optimizer.stored_states)
        return copies * sum(4 * tensor.size for name, tensor in self.module.tensors.items() if name not in self.fixed)

    def _at_best(self) -> bool:
        return not self.position.windows and self.history.best.get("epoch") == self.position.epochs

    @property
    def kept(self) -> Record:
        """The record of the epoch that the model has, or of the last whole one before it."""
        return (self._config.train.early_stopping and self.history.best) or self.history.last

    def keep_model(self) -> tuple[int, int]:
        """Under early stopping, goes back to the best weights. Returns the epoch and the updates of the weights."""
        best = self.history.best
        objectives = [replace(own, top_k=(), keep_scores=False, tags=()) for own in self._own_task.objectives()]
        goes_back = bool(self._config.train.early_stopping and best)
        if goes_back or (best and self.fits_unknown_ids):
            with self._best_weights(stay=goes_back):
                self._unread.fit(objectives, self._cluster)
                self._copy_to_best()
        if goes_back:
            return best["epoch"], best["updates"]
        if self.position.updates:
            self._unread.fill()
            self._unread.fit(objectives, self._cluster)
        return self.position.epochs, self.position.updates

    def _load_weights(self, origin: Checkpoint) -> None:
        path, position, network = origin.path, origin.position, self._task.network
        has_begun = position != Position()
        if origin.model or has_begun:
            seeded = () if has_begun or self._config.init_from else self.module.tensors.keys() - origin.model.keys()
            check_tensors(path, {name: self.module.tensors[name].stored() for name in seeded} | origin.model, network)
            self.module.load_state_dict(origin.model, strict=False)

    def _restore(self, origin: Checkpoint) -> None:
        path, position, network = origin.path, origin.position, self._task.network
        if position.windows > self.windows:
            raise DamagedFileError(path, f"it is {position.windows:,} batches into an epoch of {self.windows:,}")
        self.history.judge()
        if self.history.best:
            self.best = origin.model if self._at_best() else origin.best
            check_tensors(path, self.best, network)
        if position.windows:
            origin.check_tally(self._stepper.tally().to_arrays())
        try:
            if position != Position():
                self._trainer.load_state_dict(origin.trainer)
            self._tally = Tally.from_arrays(origin.tally) if position.windows else None
        except UsageError as problem:
            if isinstance(self._config.optimizer, PythonRule):  # whose create_state may have been edited
                raise UsageError(f"{path} does not fit {self._config.optimizer.name}. {problem}") from None
            raise DamagedFileError(path, str(problem)) from None
        if self._trainer.updates != position.updates:
            raise DamagedFileError(path, "its counts of updates disagree")
        origin.model, origin.best, origin.trainer = {}, {}, {}
        trained = self._rules.ever_trained()
        self.fixed = {
            s.name: s.parameter.stored() for s in self._trainer.states if not s.count and s.name not in trained
        }
        self.best = {name: widened(tensor) for name, tensor in self.best.items() if name not in self.fixed}
