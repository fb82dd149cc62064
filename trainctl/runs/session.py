"""One process's turn at a run, new or resumed: the checks in their order, the claim on the folder, and the ending."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from trainctl.config import Config, LoadedConfig, load_config
from trainctl.core.device import CPU, chosen_device, using_device
from trainctl.core.errors import OUTPUT, DivergenceError, UsageError
from trainctl.core.failures import PeerError
from trainctl.core.files import change_together, remove_if_empty
from trainctl.core.settings.convert import to_plain
from trainctl.data.dataset import Dataset
from trainctl.data.identity import TrainedRows
from trainctl.data.pipeline import Pipeline
from trainctl.nn.network import Network
from trainctl.pretrained.layer import has_pretrained
from trainctl.runs import ranks, resuming
from trainctl.runs.callbacks import Callback, Callbacks
from trainctl.runs.data_frames import Frames
from trainctl.runs.first_tensors import tensors_from_data
from trainctl.runs.folds import fitted_scales, members_of, rescales
from trainctl.runs.held_out import check_held_out
from trainctl.runs.history import improvement_sign, watched_metric
from trainctl.runs.init_from import inherited_preprocessing, inherited_scales, initial_tensors, source_file
from trainctl.runs.notices import give_notices
from trainctl.runs.observer import Observer, Plan, RunResult
from trainctl.runs.output import Output, RefitOutput, require_tensorboard
from trainctl.runs.python_objects import arguments_for, resume_command
from trainctl.runs.refit import combined, first_config, is_refit_due, refit_config, refit_task
from trainctl.runs.rules import Rules
from trainctl.runs.setup import build_module, build_task, load_and_size
from trainctl.runs.signals import Interrupted, Signals
from trainctl.runs.sources import lands_on, source_paths
from trainctl.runs.trained_rows import trained_rows
from trainctl.store.checkpoints import Checkpoint, Checkpoints, Method, Position
from trainctl.store.folder import BEFORE_REFIT, CONFIG, MODELS, OWN_FILES, RunFolder, find_run, new_run
from trainctl.store.migrate import read_pipeline
from trainctl.store.model_file import ModelWriter
from trainctl.store.task import Task
from trainctl.training.cluster import Cluster
from trainctl.training.python_objects import PythonObjects

if TYPE_CHECKING:
    from trainctl.runs.loop import Machinery
    from trainctl.runs.members import Members
    from trainctl.runs.memory import Budget

# Refuses more than training takes, before anything is allocated: from the number of examples, and training's bytes.
CheckRoom = Callable[[Config, Network, int, int], None]
_SMALL_BATCH_WORK = 100_000_000  # multiply-adds, below which threads gain more by taking a member each


@dataclass
class _Training:
    """Checked and compiled. A run has one, and another if it refits."""

    members: Members
    origin: Checkpoint
    plan: Plan

    def model_writer(self) -> ModelWriter:
        plan, scales = self.plan, rescales(self.origin.method)
        return ModelWriter(plan.task, self.origin.fingerprint, plan.config.data.folds, scales, plan.is_refit)

    def start(self, output: Output, config: Config, frames: Frames) -> None:
        """The seed gives the first weights again, but an init_from file or a published model may be gone by then."""
        self.origin.config = to_plain(config)
        is_loaded = bool(config.init_from) or has_pretrained(config.network)
        with_weights = is_loaded or bool(Rules(config, self.plan.task.network).started_from_data())
        output.start(
            config, self.members.start(self.origin, with_weights), frames, self.members.fixed, self.plan.dataset.trained
        )


class Session:
    """Only rank 0 touches the run folder, and nothing in it changes until every check has passed."""

    def __init__(
        self,
        cluster: Cluster,
        observer: Observer,
        signals: Signals,
        cleanup: ExitStack,
        scores_test: bool = True,
        objects: PythonObjects | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self._objects, self._callbacks = objects or PythonObjects(), Callbacks(callbacks, cluster, signals)
        self._cluster, self._signals, self._cleanup, self._scores_test = cluster, signals, cleanup, scores_test
        self._leads = cluster.rank == 0
        self._observer = observer if self._leads else Observer()
        self._refit_folds: int | None = None
        self._task: Task | None = None  # of the training that has ended
        self._check_room: CheckRoom = lambda *sizes: None
        self._rehearses = False  # a few updates, which would not repay running a frozen trunk on all the data
        self.wait_for_memory: Callable[[int], None] = lambda size: None  # where other runs share the process

    def start(self, loaded: LoadedConfig, out: Path | None, overwrite: bool, frames: Frames) -> RunResult:
        if has_pretrained(loaded.config.network):
            from trainctl.runs.pretrained import pinned

            loaded = pinned(loaded)
        config, cluster = loaded.config, self._cluster
        ranks.check_same_config(cluster, config)
        self._check_before_loading(loaded, f"trainctl.train(config, {arguments_for(config.optimizer)})")
        if self._leads and config.init_from:
            source_file(config.init_from)
        # A folder that is taken should not cost a wait for the data; and bad data should leave no new folder.
        folder = RunFolder(out) if out and self._leads else None
        locked = folder is not None and (folder.path / ".lock").exists()
        if folder:
            self._claim(folder, overwrite, lock=locked)
            _spare_sources(folder, loaded)

        training, output = self._new_training(replace(loaded, config=first_config(config))), None
        if self._leads:
            if folder is None:
                folder = new_run(Path(loaded.path).stem or "run")
                self._cleanup.callback(remove_if_empty, folder.path)
            self._claim(folder, overwrite, lock=not locked)
            output = Output(folder, Checkpoints(folder), training.model_writer(), self._cleanup)
            training.start(output, frames.moved_into(folder, config), frames)
        training.plan = replace(training.plan, run=Path(cluster.share(folder and str(folder.path))))
        result, refits = self._train(training, output)
        del training
        return self._conclude(loaded, result, refits, output)

    def resume(self, run: Path | None, overrides: Sequence[str]) -> RunResult:
        cluster, stored, news = self._cluster, None, None
        if self._leads:
            folder = find_run(run)
            self._cleanup.enter_context(folder.lock())
            checkpoints = Checkpoints(folder)
            stored = checkpoints.load()
            loaded, changes = resuming.resumed_config(folder, stored, overrides)
            news = [str(folder.path), to_plain(loaded.config), resuming.earlier_result(folder, stored, changes)]
        path, plain, ended = cluster.share(news)
        if ended:
            self._observer.found_ended()
            return RunResult.from_dict(Path(path), ended)
        if not self._leads:
            loaded, changes = load_config(plain), []
        config, stored = loaded.config, ranks.share_checkpoint(cluster, stored)
        self._check_before_loading(loaded, resume_command(Path(path), config.optimizer))

        training, output = self._resumed_training(replace(loaded, config=first_config(config)), stored), None
        stored.config = to_plain(config)
        if self._leads:
            output = Output(folder, checkpoints, training.model_writer(), self._cleanup)
            output.resume(config, stored, changes, training.plan.threads, cluster.size)
            if config.train.refit and training.members.status is None:  # the refit followed from an earlier end
                with change_together(folder.path) as change:
                    folder.refit.remove_run(change)
                folder.tidy()
        training.plan = replace(training.plan, run=Path(path), changes=[str(change) for change in changes])
        result, refits = self._train(training, output)
        del training
        return self._conclude(loaded, result, refits, output)

    def rehearsal(self, loaded: LoadedConfig, stored: Checkpoint | None, check_room: CheckRoom) -> Machinery:
        """That of a new run's first member, or of a `stored` one's. Nothing is written."""
        self._check_room, self._rehearses = check_room, True
        if stored is None and has_pretrained(loaded.config.network):
            from trainctl.runs.pretrained import pinned

            loaded = pinned(loaded)
        ranks.check_same_config(self._cluster, loaded.config)
        ranks.check_kvstore(loaded.config, self._cluster)
        self._cleanup.enter_context(loaded.locating())
        loaded = replace(loaded, config=first_config(loaded.config))
        training = self._new_training(loaded) if stored is None else self._resumed_training(loaded, stored)
        return training.members.loops[0].machinery

    def _conclude(self, loaded: LoadedConfig, result: RunResult, refits: bool, output: Output | None) -> RunResult:
        if refits:
            self._signals.stop, self._callbacks.marks = None, {"refit": True}
            gc.collect()  # the first training's networks
            try:
                refit = self._refit(replace(loaded, config=refit_config(loaded.config, result)), result.run)
            except Interrupted as stop:
                message = f"Interrupted, and saved. To continue: {resume_command(result.run, loaded.config.optimizer)}"
                raise Interrupted(stop.exit_code - 128, message) from None
            result = combined(result, refit)
        if output:
            output.write_result(result)
        return result

    def _refit(self, loaded: LoadedConfig, run: Path) -> RunResult:
        """It goes on from its own checkpoint, if it has one for as many epochs."""
        config, folder, output = loaded.config, RunFolder(run).refit, None
        checkpoints = Checkpoints(folder)
        stored = resuming.refit_checkpoint(config, checkpoints) if self._leads and folder.holds_run() else None
        if self._cluster.share(stored is not None):
            training = self._resumed_training(loaded, ranks.share_checkpoint(self._cluster, stored))
        else:
            training, checkpoints = self._new_training(loaded), Checkpoints(folder)
        training.plan = replace(training.plan, run=run, is_refit=True)
        if self._leads:
            output = RefitOutput(RunFolder(run), checkpoints, training.model_writer(), self._cleanup)
            if stored:
                output.resume(config, stored, [], training.plan.threads, self._cluster.size)
            else:
                training.start(output, config, Frames(self._cleanup))
        return self._train(training, output)[0]

    def _new_training(self, loaded: LoadedConfig) -> _Training:
        config, cluster = loaded.config, self._cluster
        shared = cluster.share(msgspec.to_builtins(inherited_preprocessing(config) if self._leads else None))
        inherited = msgspec.convert(shared, Pipeline | None)
        trained = ranks.share_tensors(cluster, rows._asdict() if self._leads and (rows := trained_rows(config)) else {})
        task, dataset, origin = self._load(loaded, None, inherited, TrainedRows(**trained) if trained else None)
        scales = []
        if (folds := config.data.folds) and self._leads:
            kept = inherited_scales(config, task.preprocessing, inherited)
            scales = fitted_scales(task, dataset, folds) if kept is None else kept
        from trainctl.runs.unread_rows import fillable_tables  # late, so that bad data does without the back end

        origin.method = Method(bool(folds), cluster.share(scales), fillable_tables(config, task.network))
        return self._build(config, task, dataset, origin, is_new=True)

    def _resumed_training(self, loaded: LoadedConfig, stored: Checkpoint) -> _Training:
        config = loaded.config
        resuming.check_same_replicas(stored, config, self._cluster.size * config.kvstore.contexts)
        task, dataset, now = self._load(loaded, read_pipeline(stored.preprocessing))
        resuming.check_same_data(stored, now.fingerprint)
        stored.config, stored.replicas = now.config, now.replicas
        return self._build(config, task, dataset, stored, is_new=False)

    def _claim(self, folder: RunFolder, overwrite: bool, lock: bool) -> None:
        if lock:
            self._cleanup.enter_context(folder.lock())
        folder.check_free(overwrite)

    def _check_before_loading(self, loaded: LoadedConfig, call: str) -> None:
        """`call` shows how to give the Python objects that the config names."""
        self._cleanup.enter_context(loaded.locating())  # from here to the run's end
        config, self._refit_folds = loaded.config, loaded.config.data.folds
        self._objects.check_against(config.optimizer, f"Call {call}.")
        ranks.check_kvstore(config, self._cluster)
        self._device(config)
        improvement_sign(watched_metric(config), config.metrics_by_output)
        if self._leads and config.train.tensorboard:
            require_tensorboard()

    def _device(self, config: Config) -> str:
        """This rank's. If it cannot be used, the error says why."""
        if chosen_device(config.train.device) == CPU:
            return CPU
        from trainctl.backend.devices import usable_gpu

        return usable_gpu(config.train.device, self._cluster.local_rank)

    def _load(
        self,
        loaded: LoadedConfig,
        stored: Pipeline | None = None,
        inherited: Pipeline | None = None,
        trained: TrainedRows | None = None,
    ) -> tuple[Task, Dataset, Checkpoint]:
        """The checkpoint is that of a new run's start."""
        config = loaded.config
        dataset, network = load_and_size(loaded, self._observer.downloading, stored, inherited, trained)
        if stored is None and has_pretrained(network.layers):
            from trainctl.runs.pretrained import with_poolers

            dataset = with_poolers(dataset, network)
        Rules(config, network).refuse_stale()
        fingerprint = dataset.fingerprint()
        ranks.check_same_fingerprint(self._cluster, fingerprint)
        replicas = self._cluster.size * config.kvstore.contexts
        start = Checkpoint(Position(), to_plain(config), fingerprint, dataset.preprocessing.to_json(), replicas)
        task = refit_task(build_task(config, dataset, network), self._task)
        check_held_out(config, task, dataset.splits.get("validation"))
        return task, dataset, start

    def _build(self, config: Config, task: Task, dataset: Dataset, origin: Checkpoint, is_new: bool) -> _Training:
        """`origin` gives up its tensors."""
        from trainctl.runs.frozen_trunk import FrozenTrunk
        from trainctl.runs.loop import Loop
        from trainctl.runs.members import Members

        cluster, network, folds, contexts = self._cluster, task.network, config.data.folds, config.kvstore.contexts
        threads = ranks.threads_per_rank(cluster, config.train.threads)
        at_once, trained = self._at_once(config, task, dataset, threads), Rules(config, network).ever_trained()
        budget = self._checked_budget(config, task, dataset, origin, threads)
        loops, rules = [], Rules(config, network)
        trunk = None
        if config.train.epochs and not self._rehearses:
            trunk = FrozenTrunk(network, trained, cluster, self._observer.running_trunk)
        for member in members_of(config, task, dataset, origin):
            initial = tensors_from_data(task, rules, member.dataset) if is_new and self._leads else {}
            if is_new and self._leads and config.init_from:
                initial |= initial_tensors(config.init_from, network, member.fold or 0, folds)
            with using_device(self._device(config)):
                stored = None if is_new else member.origin.model
                module = build_module(member.config, network, threads // at_once, contexts, False, stored)
            if is_new:
                module.load_state_dict(ranks.share_tensors(cluster, initial), strict=False)
            del initial
            loops.append(Loop(member, task, module, cluster, self._objects, trunk))
        origin.model, origin.best, origin.trainer = {}, {}, {}
        members = Members(config, task, dataset, cluster, loops, at_once, rescales(origin.method))
        budget.check_compiled(members.buffer_bytes())
        for loop in loops:  # whether one has more to do depends on them all
            loop.compile()
        cluster.barrier()  # every rank is ready, before anything is overwritten
        self._signals.defer_to(members.request_stop)
        parameters = module.parameters
        frozen = [name for name in parameters if parameters[name].grad_req == "null"]
        sparse = [name for name in parameters if name in trained and parameters[name].grad_stype != "default"]
        windows = max(loop.windows for loop in loops)
        plan = Plan(config, task, dataset, members.threads, cluster.size, windows, frozen, sparse, at_once)
        return _Training(members, origin, plan if is_new else replace(plan, resumed_at=origin.position))

    def _at_once(self, config: Config, task: Task, dataset: Dataset, threads: int) -> int:
        """How many members train side by side."""
        batch = min(config.train.batch_size, len(dataset.splits["train"]))
        is_small = self._cluster.size * config.kvstore.contexts == 1 and task.network.work * batch < _SMALL_BATCH_WORK
        calls_user = any(given is not None for given in self._objects)  # whose code need not be thread-safe
        return min(threads, config.data.folds or 1) if is_small and not calls_user else 1

    def _checked_budget(self, config: Config, task: Task, dataset: Dataset, origin: Checkpoint, threads: int) -> Budget:
        """An ensemble that a refit makes is checked now too, and not only after the first training."""
        from trainctl.runs.memory import Budget

        def budget_of(own: Config) -> Budget:
            each = threads // self._at_once(own, task, dataset, threads)
            return Budget(own, task.network, dataset, origin, self._cluster, each)

        budgets = {"Training": budget_of(config)}
        if config.train.refit and self._refit_folds:
            budgets["The refit"] = budget_of(
                replace(config, data=replace(config.data, validation=None, folds=self._refit_folds))
            )
        self.wait_for_memory(budgets["Training"].size)
        for what, budget in budgets.items():
            budget.check(what)
        self._check_room(config, task.network, len(dataset.splits["train"]), budgets["Training"].size)
        return budgets["Training"]

    def _train(self, training: _Training, output: Output | None) -> tuple[RunResult, bool]:
        """Also whether a refit follows."""
        members, plan = training.members, training.plan
        self._observer.began(plan)
        if not plan.is_refit:
            give_notices(plan.config, plan.task, plan.windows)
        command = resume_command(plan.run, plan.config.optimizer)
        try:
            members.run(training.origin, output, self._observer, self._signals, self._callbacks)
            refits = is_refit_due(plan.config, members.status, members.updates) and not self._callbacks.stop
            record = members.keep_model(BEFORE_REFIT if refits else MODELS["final"])
            test = members.score_test(self._observer, self._scores_test and not refits)
        except Exception as caught:
            # The loop's generators wrap a user's StopIteration, such as that of an exhausted iterator of rates.
            wrapped = caught.__cause__ if type(caught) is RuntimeError else None
            error = wrapped if isinstance(wrapped, StopIteration) else caught
            if isinstance(error, DivergenceError) and not arguments_for(plan.config.optimizer):
                command += f" --set optimizer.learning_rate={plan.config.optimizer.learning_rate / 10:.3g}"
            if not isinstance(error, PeerError):
                error.add_note(
                    f"The checkpoint of update {members.saved_updates:,} is intact. To continue from it: {command}"
                )
            if error is not caught:
                raise error from None
            raise
        status = members.status or ("stopped" if self._callbacks.stop else None)
        if members.signal or status is None:
            message = f"Interrupted, and saved after update {members.saved_updates:,}. To continue: {command}"
            raise Interrupted(members.signal, message)
        if plan.config.train.refit and not refits:  # it is still to come
            status = "stopped" if self._callbacks.stop else "max_updates"
        last_epoch = members.epochs if plan.config.train.early_stopping else None
        self._task = replace(plan.task, outputs=members.outputs)
        named = zip(plan.task.by_name, members.outputs, strict=True)
        tuned = {
            name: own.scoring.threshold
            for name, own in named
            if own.scoring and own.is_tuned and own.scoring.has_threshold
        }
        threshold = tuned.get(OUTPUT, tuned or None)
        ending = members.updates, record, test, members.best_epoch, last_epoch
        return RunResult(plan.run, status, *ending, threshold=threshold, baseline=members.baseline), refits


def _spare_sources(folder: RunFolder, loaded: LoadedConfig) -> None:
    """But a run may start again from its own config.yaml, which it rewrites, and from its frames, which stay."""
    restarts = loaded.files[-1:] and lands_on(folder.path / CONFIG, Path(loaded.files[-1]))
    own = [
        *folder.checkpoints().values(),
        folder.frozen_file,
        folder.rows_file,
        *(folder.path / name for name in OWN_FILES),
    ]
    for path in own + folder.refit.files():
        if any(lands_on(path, source) for source in source_paths(loaded)) and not (restarts and path.name == CONFIG):
            raise UsageError(f"This run reads {path}, and would replace it. Choose another --out.")
