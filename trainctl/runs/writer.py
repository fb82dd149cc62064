"""Everything that a training run writes into its folder. Under MPI only rank 0 has one of these."""

import json
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trainctl.config import Config, dump_config
from trainctl.core.arrays import Array
from trainctl.core.extras import require
from trainctl.core.files import (
    FileChange,
    append_line,
    change_together,
    replace_file,
    set_aside,
    write_atomically,
    writing,
)
from trainctl.core.permissions import hand_down_permissions
from trainctl.data.identity import TrainedRows
from trainctl.runs.data_frames import Frames, with_relative_frames
from trainctl.runs.observer import RunResult
from trainctl.runs.resuming import Change
from trainctl.runs.sources import lands_on
from trainctl.runs.trained_rows import ROWS_KIND
from trainctl.store.checkpoints import Checkpoint, Checkpoints
from trainctl.store.folder import (
    CONFIG,
    EVENTS_SUFFIX,
    METRICS,
    MODELS,
    RESULT,
    RESUMES,
    Record,
    RunFolder,
    record_lines,
)
from trainctl.store.frozen import HOLDS, NEEDS
from trainctl.store.model_file import ModelWriter
from trainctl.store.ownership import is_run_file
from trainctl.store.task import TaskOutput
from trainctl.store.tensor_file import write_tensors


class RunWriter:
    """The folder must be locked already. What needs closing goes on `cleanup`."""

    def __init__(self, folder: RunFolder, checkpoints: Checkpoints, models: ModelWriter, cleanup: ExitStack) -> None:
        self.folder, self._checkpoints = folder, checkpoints
        self._models, self._cleanup = models, cleanup
        self._tensorboard: Any = None

    def start(
        self, config: Config, checkpoint: Checkpoint, frames: Frames, fixed: dict[str, Array], rows: TrainedRows | None
    ) -> None:
        """An earlier run in the folder stays whole until this one can be resumed."""
        data, folder = list(map(Path, config.data.paths)), self.folder
        spared = [path for path in folder.files() if any(lands_on(path, source) for source in data)]
        with change_together(folder.path) as change:
            folder.remove_run(change, spared)
            frames.store(folder, change)
            self._checkpoints.start(checkpoint, fixed, change)
            if rows:
                write_tensors(folder.rows_file, ROWS_KIND, rows._asdict(), {}, change.write)
            replace_file(folder.path / METRICS, checkpoint.records, change.write)
            self._write_config(config, change)
        self._begin(config, checkpoint)

    def resume(
        self, config: Config, checkpoint: Checkpoint, changes: Sequence[Change], threads: int, ranks: int
    ) -> None:
        """Bring the other files back to the checkpoint, which they may be ahead of or behind."""
        self._checkpoints.frozen.take_from_model()
        for path in self.folder.files():
            is_replaced = path.parent == self.folder.path and (path.name != CONFIG or not self._has_config(config))
            if is_replaced and not is_run_file(path):
                set_aside(path)
        entry = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "epochs": checkpoint.position.epochs,
            "updates": checkpoint.position.updates,
            "threads": threads,
            "ranks": ranks,
            "changes": {change.key: [change.before, change.after] for change in changes},
        }
        folder = self.folder.path
        with change_together(folder) as change:
            for name in (RESULT, *([] if checkpoint.records else [MODELS["best"]])):
                hand_down_permissions(folder / name)
                change.remove(folder / name)
            earlier = (folder / RESUMES).read_bytes() if (folder / RESUMES).exists() else b""
            replace_file(folder / RESUMES, earlier + json.dumps(entry).encode() + b"\n", change.write)
            replace_file(folder / METRICS, checkpoint.records, change.write)
            if not self._has_config(config):
                self._write_config(config, change)
        self._begin(config, checkpoint)

    def add_records(self, records: Sequence[Record]) -> None:
        append_line(self.folder.path / METRICS, record_lines(records))
        for record in records:
            self._plot(record)

    def save(self, checkpoint: Checkpoint, fixed: Collection[str]) -> None:
        self._checkpoints.save(checkpoint, fixed)
        if checkpoint.members:  # after a stop, folds end an epoch out of turn
            replace_file(self.folder.path / METRICS, checkpoint.records)

    def write_model(
        self,
        file: str,
        tensors: dict[str, Array],
        epoch: int,
        updates: int,
        outputs: Sequence[TaskOutput],
        fixed: Collection[str],
    ) -> None:
        """A LoRA run stores its frozen weights once: the best model leaves them out, and the final one takes them."""
        frozen, notes = self._checkpoints.frozen, {}
        if self._models.has_adapters and frozen.are_among(fixed) and file in MODELS.values():
            notes = frozen.held if file == MODELS["final"] else {NEEDS: frozen.checksum}
        own = {name: tensor for name, tensor in tensors.items() if NEEDS not in notes or name not in frozen.names}
        self._models.write(self.folder.path / file, own, epoch, updates, write_atomically, outputs, **notes)
        if HOLDS in notes:
            frozen.leave_to_model()

    def write_result(self, result: RunResult) -> None:
        replace_file(self.folder.path / RESULT, json.dumps(result.to_dict(), indent=2).encode() + b"\n")

    def _has_config(self, config: Config) -> bool:
        """Whether config.yaml says the same. It is then left alone, with any notes that its owner has added."""
        return (self.folder.path / CONFIG).exists() and self.folder.config() == config

    def _write_config(self, config: Config, change: FileChange) -> None:
        text = dump_config(with_relative_frames(config, self.folder))
        replace_file(self.folder.path / CONFIG, text.encode(), change.write)

    def _begin(self, config: Config, checkpoint: Checkpoint) -> None:
        self.folder.tidy()
        if config.train.tensorboard:
            self.folder.remove_events()
            logs = self.folder.tensorboard_folder.absolute()  # never taken for a URL
            with writing(logs):
                writer = require_tensorboard().SummaryWriter(str(logs), filename_suffix=EVENTS_SUFFIX, flush_secs=5)
            self._tensorboard = self._cleanup.enter_context(writer)
            for record in checkpoint.parsed_records():
                self._plot(record)

    def _plot(self, record: Record) -> None:
        for key, value in record.items() if self._tensorboard else ():
            if value is not None and key not in ("epoch", "examples", "fold"):
                split, _, name = key.partition("_")
                tag = f"{name}/{split}" if split in ("train", "validation") else key
                tag += f"/fold{record['fold']}" if "fold" in record else ""
                self._tensorboard.add_scalar(tag, value, record["epoch"])


class RefitWriter(RunWriter):
    """A refit has checkpoints and metrics in a folder of its own. Its model and its config are the run's."""

    def __init__(self, run: RunFolder, checkpoints: Checkpoints, models: ModelWriter, cleanup: ExitStack) -> None:
        super().__init__(run.refit, checkpoints, models, cleanup)
        self._run = run

    def write_model(
        self,
        file: str,
        tensors: dict[str, Array],
        epoch: int,
        updates: int,
        outputs: Sequence[TaskOutput],
        fixed: Collection[str],
    ) -> None:
        if file == MODELS["final"]:
            self._models.write(self._run.path / file, tensors, epoch, updates, write_atomically, outputs)

    def _write_config(self, config: Config, change: FileChange) -> None:
        pass


def require_tensorboard() -> Any:
    return require("tensorboardX", "tensorboard")
