"""The epochs of a run: training in chunks, validation, records, checkpoints, and the ways it can end."""

import logging
import math
import time
from dataclasses import replace

import numpy as np

from trainctl.config import Config
from trainctl.core.arrays import Array
from trainctl.core.errors import DivergenceError, UsageError, naming_examples
from trainctl.data.dataset import Dataset
from trainctl.data.order import epoch_order
from trainctl.nn.module import Module
from trainctl.runs.checkpoints import Checkpoint, Position
from trainctl.runs.folder import Record
from trainctl.runs.history import History
from trainctl.runs.init_from import first_not_finite
from trainctl.runs.model_file import check_tensors
from trainctl.runs.observer import Observer, Status
from trainctl.runs.output import Output
from trainctl.runs.rules import Rules
from trainctl.runs.setup import apply_rules, build_trainer
from trainctl.runs.signals import Signals
from trainctl.runs.task import Task
from trainctl.runs.tensor_file import DamagedFileError
from trainctl.training.cluster import Cluster
from trainctl.training.evaluation import Evaluator
from trainctl.training.stepper import Stepper
from trainctl.training.tally import Tally

CHUNK_SECONDS = 0.15  # of compiled training between looks at the progress
CHUNK_GROWTH = 8
CHUNKS_PER_LOSS = 5
LOWER_THE_RATE = "Lower optimizer.learning_rate, or set optimizer.clip_global_norm."

logger = logging.getLogger("trainctl")


class Loop:
    """Every rank runs one, and all take the same decisions: each follows from values that they have in common."""

    def __init__(
        self, config: Config, task: Task, dataset: Dataset, module: Module, cluster: Cluster, origin: Checkpoint
    ) -> None:
        """`origin` is where the run goes on from: its start, or a checkpoint whose tensors are then given up."""
        self._config, self._task, self._dataset, self._module, self._cluster = config, task, dataset, module, cluster
        train, examples, objective = config.train, dataset.splits["train"], task.objective()
        self._rules = Rules(config, task.network)
        self._trainer = build_trainer(config, module, len(examples), cluster)
        with naming_examples(dataset.origins["train"].__getitem__):
            cut = train.batch_size, train.accumulation_steps
            self._stepper = Stepper(module, self._trainer, objective, examples, *cut, train.ignore_stale_grad, cluster)
        self._evaluators: dict[str, Evaluator] = {}
        for split in [split for split in dataset.splits if split != "train"]:
            with naming_examples(dataset.origins[split].__getitem__):
                held_out, workspace = dataset.splits[split], self._stepper.workspace
                self._evaluators[split] = Evaluator(module, objective, held_out, cluster, workspace=workspace)
        self.windows, self.threads = self._stepper.windows, self._stepper.threads
        self.history = History(config, task.metrics)
        self.position = self.saved = origin.position
        self.signal = 0  # the one that all ranks have agreed to stop for
        self._tally: Tally | None = None  # of the unfinished epoch
        self.fixed: dict[str, Array] = {}  # the parameters that no epoch trains, or has trained
        self._best: dict[str, Array] = {}  # the best epoch's other tensors
        self._chunk = 1
        self.origin = replace(origin, records=b"", model={}, best={}, trainer={}, tally={})
        self._restore(origin)
        apply_rules(module, self._rules, self.position.epochs + 1)
        self._output: Output | None = None
        self._observer, self._signals = Observer(), Signals()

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

    def run(self, output: Output | None, observer: Observer, signals: Signals) -> Record:
        """Train to the end or to a signal, and save. Returns the test split's metrics."""
        self._output, self._observer, self._signals = output, observer, signals
        self._write_best()
        while self.status is None and not self.signal:
            self._train_epoch()
            if self.position.windows == self.windows and not self.signal:
                self._end_epoch()
        self._save()
        if self.signal:
            return {}
        self._write_model()
        test = self._evaluate("test")
        self._agree()
        return test

    def request_stop(self) -> None:
        """From any thread."""
        self._stepper.request_stop()
        for evaluator in self._evaluators.values():
            evaluator.request_stop()

    def _train_epoch(self) -> None:
        """Up to its end, a signal or max_updates."""
        config, stepper, examples = self._config, self._stepper, self._dataset.splits["train"]
        epoch, every = self.position.epochs + 1, config.train.checkpoint_every
        if epoch in self._rules.turning_epochs:
            apply_rules(self._module, self._rules, epoch)
            stepper.prepare()
        started = time.perf_counter()
        buckets = self._dataset.buckets
        order = epoch_order(examples, config.seed, epoch, config.train.window, config.train.shuffle, buckets)
        stepper.begin_epoch(epoch, order, self.position.windows, self._tally)
        chunks, loss = 0, None
        while stepper.window < self.windows and self.status is None and not self.signal:
            next_save = (self.position.updates // every + 1) * every if every else None
            self._run_chunk(min(filter(None, (next_save, config.train.max_updates)), default=None))
            seconds = self.position.seconds + time.perf_counter() - started
            self.position = Position(epoch - 1, stepper.window, self._trainer.updates, seconds)
            chunks += 1
            if chunks % CHUNKS_PER_LOSS == 0:
                tally = stepper.tally()
                loss = tally.loss_sum / tally.targets if tally.targets else None
            self._observer.advanced(self.position, loss)
            if self.position.updates == next_save and stepper.window < self.windows:
                self._tally = stepper.tally()
                self._save()
            started = time.perf_counter()
        self._tally = stepper.tally()

    def _run_chunk(self, max_updates: int | None) -> None:
        stepper, first = self._stepper, self._stepper.window
        left, started = self.windows - first, time.perf_counter()
        stepper.run(left if left < 2 * self._chunk else self._chunk, max_updates)
        fitting = (stepper.window - first) * CHUNK_SECONDS / max(time.perf_counter() - started, 1e-6)
        self._chunk = max(1, min(int(fitting), CHUNK_GROWTH * self._chunk))
        self._agree()

    def _agree(self) -> None:
        """On rank 0's chunk, and on any rank's signal."""
        if self._cluster.size == 1:
            self.signal = self._signals.received
            return
        values = np.zeros(1 + self._cluster.size, np.int64)
        values[0] = 0 if self._cluster.rank else self._chunk
        values[1 + self._cluster.rank] = self._signals.received
        self._cluster.sum(values)
        self._chunk, self.signal = int(values[0]), int(values[1:].max())

    def _end_epoch(self) -> None:
        assert self._tally is not None
        validation, position = self._evaluate("validation"), self.position
        if self.signal:
            return
        record = {
            "epoch": position.epochs + 1,
            "updates": position.updates,
            "examples": len(self._dataset.splits["train"]),
            "learning_rate": float(self._trainer.current_rate),
            "train_seconds": round(position.seconds, 6),
            **self._task.measure(self._tally, "train_"),
            **validation,
        }
        if not self._tally.targets:
            logger.warning("Epoch %d made no update: none of its examples has a target.", record["epoch"])
        weights = self._changing_weights()
        line = self.history.add(record)
        self.position, self._tally = Position(record["epoch"], 0, position.updates), None
        if self._output:
            self._output.add_record(record, line)
        if is_best := self.history.best is record:
            self._best = self._best or {name: np.empty(tensor.shape, tensor.dtype) for name, tensor in weights.items()}
            for name, tensor in weights.items():
                self._best[name][...] = tensor
            self._write_best()
        every = self._config.train.checkpoint_every
        if every is None or (every and position.updates % every == 0):
            self._save()
        self._observer.epoch_ended(record, is_best)

    def _evaluate(self, split: str) -> Record:
        """Nothing, if there is no such split or a signal cuts it short."""
        if (evaluator := self._evaluators.get(split)) is None:
            return {}
        self._observer.evaluating(split)
        tally = evaluator.run()
        if evaluator.stopped:
            self._agree()
            return {}
        if not math.isfinite(tally.loss_sum):
            culprit = first_not_finite(self._module.state_dict(copy=False))
            cause = f" {culprit} is the first parameter affected." if culprit else ""
            raise DivergenceError(
                f"The {split} loss is NaN or infinite after update {self.position.updates:,}.{cause} {LOWER_THE_RATE}"
            )
        return self._task.measure(tally, f"{split}_")

    def _changing_weights(self) -> dict[str, Array]:
        """A finite gradient can still overflow a weight, which must never reach a file."""
        weights = {name: tensor.data for name, tensor in self._module.tensors.items() if name not in self.fixed}
        if name := first_not_finite(weights):
            raise DivergenceError(f"{name} is NaN or infinite after update {self.position.updates:,}. {LOWER_THE_RATE}")
        return weights

    def _save(self) -> None:
        if self.saved == self.position:
            return
        position, weights, trainer = self.position, self._changing_weights(), self._trainer.state_dict(copy=False)
        if self._output:
            checkpoint = replace(self.origin, position=position, model=self.fixed | weights, trainer=trainer)
            checkpoint.records = bytes(self.history.lines)
            checkpoint.best = self.fixed | self._best if self.history.best and not self._at_best() else {}
            checkpoint.tally = self._tally.to_arrays() if self._tally and position.windows else {}
            self._output.checkpoints.save(checkpoint, self.fixed)
        self.saved = position

    def _at_best(self) -> bool:
        return not self.position.windows and self.history.best.get("epoch") == self.position.epochs

    def _write_best(self) -> None:
        if self._output and (best := self.history.best):
            self._output.write_model("best", self.fixed | self._best, best["epoch"], best["updates"])

    def _write_model(self) -> None:
        epoch, updates = self.position.epochs, self.position.updates
        if self._config.train.early_stopping and (best := self.history.best):
            self._module.load_state_dict(self._best, strict=False)
            epoch, updates = best["epoch"], best["updates"]
        if self._output:
            self._output.write_model("final", self._module.state_dict(copy=False), epoch, updates)

    def _restore(self, origin: Checkpoint) -> None:
        path, position, network = origin.path, origin.position, self._task.network
        if position.windows > self.windows:
            raise DamagedFileError(path, f"it is {position.windows:,} windows into an epoch of {self.windows:,}")
        has_begun = position != Position()
        if origin.model or has_begun:
            seeded = {} if has_begun or self._config.init_from else self._module.state_dict(copy=False)
            check_tensors(path, seeded | origin.model, network)
            self._module.load_state_dict(origin.model, strict=False)
        for record in origin.parsed_records():
            self.history.add(record)
        if self.history.best:
            self._best = origin.model if self._at_best() else origin.best
            check_tensors(path, self._best, network)
        if position.windows:
            origin.check_tally(self._stepper.tally().to_arrays())
        try:
            if has_begun:
                self._trainer.load_state_dict(origin.trainer)
            self._tally = Tally.from_arrays(origin.tally) if position.windows else None
        except UsageError as problem:
            raise DamagedFileError(path, str(problem)) from None
        if self._trainer.updates != position.updates:
            raise DamagedFileError(path, "its counts of updates disagree")
        origin.model, origin.best, origin.trainer = {}, {}, {}
        trained = self._rules.ever_trained()
        self.fixed = {s.name: s.parameter.data for s in self._trainer.states if not s.count and s.name not in trained}
        self._best = {name: tensor for name, tensor in self._best.items() if name not in self.fixed}
