"""A run folder: finding one, reading it, and claiming it for writing."""

import json
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from trainctl.config import Config, load_config
from trainctl.core.errors import DataError, TrainctlError, UsageError
from trainctl.core.files import FileChange, clear_up, made_if_used, remove_if_empty, writing
from trainctl.core.locks import lock_file, try_lock
from trainctl.core.permissions import hand_down_permissions
from trainctl.core.system import shell_words
from trainctl.data.settings import SPLITS
from trainctl.store.ownership import is_run_file
from trainctl.store.tensor_file import read_metadata

RUNS = Path("runs")
CONFIG, METRICS, RESULT, RESUMES = "config.yaml", "metrics.jsonl", "result.json", "resumes.jsonl"
MODELS = {"final": "model.safetensors", "best": "best.safetensors"}
BEFORE_REFIT = "before_refit.safetensors"  # the model that the validation split was held out from
CHECKPOINT_NAME = re.compile(r"checkpoint-(\d{1,18})\.safetensors")
IMPORTED_FROM = "imported_from"  # in the metadata of a model that was not trained here
FROZEN, ROWS = "frozen.safetensors", "rows.safetensors"  # beside the checkpoints
OWN_FILES = (RESULT, RESUMES, CONFIG, BEFORE_REFIT, METRICS, *MODELS.values())  # removed so: the signs of a run last
EVENTS_PREFIX, EVENTS_SUFFIX = "events.out.tfevents.", ".trainctl"

Record = dict[str, Any]


class RunFolder(msgspec.Struct, frozen=True):
    path: Path

    @property
    def checkpoint_folder(self) -> Path:
        return self.path / "checkpoints"

    @property
    def frozen_file(self) -> Path:
        return self.checkpoint_folder / FROZEN

    @property
    def rows_file(self) -> Path:
        return self.checkpoint_folder / ROWS

    @property
    def tensorboard_folder(self) -> Path:
        return self.path / "tensorboard"

    @property
    def refit(self) -> "RunFolder":
        """Where a refit keeps its checkpoints and metrics."""
        return RunFolder(self.checkpoint_folder / "refit")

    @property
    def resume_command(self) -> str:
        return f"trainctl train --resume {shell_words(self.path)}"

    def frame(self, split: str) -> Path:
        """Where a data frame that the run was given is kept."""
        return self.path / "frames" / f"{split}.parquet"

    def files(self) -> list[Path]:
        """Those that have the name of one of a run's. The refit's come first, and then the checkpoints."""
        return self.refit._own_files() + self._own_files()

    def _own_files(self) -> list[Path]:
        paths = [*self.checkpoints().values(), self.frozen_file, self.rows_file, *map(self.frame, SPLITS)]
        paths += [self.path / name for name in OWN_FILES]
        return list(filter(os.path.lexists, paths))

    def config(self) -> Config:
        return load_config(self.path / CONFIG).config

    def records(self) -> list[Record]:
        """One per finished epoch. A last line that is still being written is left out."""
        path = self.path / METRICS
        *lines, tail = (path.read_bytes() if path.is_file() else b"").split(b"\n")
        lines += [tail] if tail.rstrip().endswith(b"}") else []
        records = []
        for number, line in enumerate(lines, 1):
            if line.strip():
                record = parse_record(line)
                if record is None:
                    raise DataError(f"{path}, line {number}, is damaged. `{self.resume_command}` rewrites it.")
                records.append(record)
        return records

    def result(self) -> Record | None:
        """What `train --json` printed, once the run has ended."""
        path = self.path / RESULT
        return _json_object(path.read_bytes()) if path.is_file() else None

    def checkpoints(self) -> dict[int, Path]:
        """By their numbers, the oldest first."""
        matches = ((CHECKPOINT_NAME.fullmatch(path.name), path) for path in _entries(self.checkpoint_folder))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def fingerprint(self) -> dict[str, str]:
        """The digests of the run's data. Empty if neither its model nor a checkpoint has them."""
        for path in (self.path / MODELS["final"], *self.checkpoints().values()):
            with suppress(KeyError, msgspec.DecodeError):
                return msgspec.json.decode(read_metadata(path)["fingerprint"], type=dict[str, str])
        return {}

    def holds_run(self) -> bool:
        """Whether there is a run to read. A config.yaml alone is no sign of one: users have their own."""
        clear_up(self.path)
        return bool(self.checkpoints()) or any((self.path / name).exists() for name in (METRICS, *MODELS.values()))

    def is_imported(self) -> bool:
        """An imported run has a model and a config that fine-tunes it, but no data, records or checkpoints."""
        return IMPORTED_FROM in read_metadata(self.path / MODELS["final"])

    def is_resumed_and_unfinished(self) -> bool:
        """Such a run's model file is that of an earlier stop."""
        return (self.path / RESUMES).exists() and bool(self.checkpoints()) and not (self.path / RESULT).exists()

    def check_free(self, overwrite: bool) -> None:
        """Only a model or a checkpoint proves a run, and then each other file must be trainctl's too."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. --out names the folder to write the run in.")
        clear_up(self.path)
        files = self.files()
        foreign = [path for path in files if not is_run_file(path)]
        is_run = any(path.suffix in (".safetensors", ".parquet") and path not in foreign for path in files)
        if files and not is_run:
            name = (foreign or files)[0].relative_to(self.path)
            raise UsageError(
                f"{self.path} is not a run folder, and trainctl will not replace the {name} in it. Choose another "
                "--out."
            )
        if files and not overwrite:
            replace = "Replace" if self.is_imported() else f"Continue it with `{self.resume_command}`, replace"
            raise UsageError(
                f"{self.path} already contains a run. {replace} it with --overwrite, or choose another --out."
            )
        if foreign:
            raise UsageError(
                f"{foreign[0]} was not written by trainctl or has been changed since, so --overwrite will not replace "
                "it. Move or delete it, or choose another --out."
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other writers out. The system releases the lock however the process ends."""
        with ExitStack() as stack:
            with writing(self.path):
                stack.enter_context(made_if_used(self.path))
                descriptor = stack.enter_context(lock_file(lock := self.path / ".lock"))
            try:
                is_ours = try_lock(descriptor)
            except OSError as problem:
                raise TrainctlError(
                    f"Cannot lock {self.path}: {problem.strerror}. Choose an --out on a file system that has locks."
                ) from problem
            if not (is_ours and lock.exists() and os.path.samestat(lock.stat(), os.fstat(descriptor))):
                raise UsageError(
                    f"{self.path} is in use: another trainctl is writing this run. "
                    "Wait for it, stop it, or choose another --out."
                )
            try:
                yield
            finally:
                with suppress(OSError):
                    if _entries(self.path) == [lock]:  # nothing came of it
                        lock.unlink()

    def remove_run(self, change: FileChange, spared: Collection[Path] = ()) -> None:
        """After `check_free`. The checkpoints go first, so that no mixture can be resumed, and the models last."""
        for path in (*self._events(), *self.refit._events(), *self.files()):
            if path not in spared:
                hand_down_permissions(path)
                change.remove(path)

    def remove_events(self) -> None:
        with writing(self.path):
            for path in self._events():
                path.unlink()

    def _events(self) -> list[Path]:
        paths = _entries(self.tensorboard_folder)
        return [path for path in paths if path.name.startswith(EVENTS_PREFIX) and path.name.endswith(EVENTS_SUFFIX)]

    def tidy(self) -> None:
        """Removes what a killed writer left, and empty folders. Only the lock's holder may call this."""
        for run in (self.refit, self):
            for folder in (run.tensorboard_folder, run.checkpoint_folder, run.path):
                clear_up(folder, lambda name: name in (*OWN_FILES, FROZEN, ROWS) or CHECKPOINT_NAME.fullmatch(name))
                remove_if_empty(folder)


def find_run(path: str | os.PathLike[str] | None = None) -> RunFolder:
    """The run in that folder, or the newest under ./runs."""
    if path is None:
        runs = [folder for entry in _entries(RUNS) if (folder := RunFolder(entry)).holds_run()]
        if not runs:
            raise UsageError("There is no run under ./runs. Name a run's folder, or make one: `trainctl train CONFIG`.")
        return max(runs, key=lambda folder: (_last_written(folder), folder.path))
    folder = RunFolder(Path(path))
    if not folder.path.exists():
        raise UsageError(f"There is no run at {folder.path}: it does not exist.")
    if not folder.path.is_dir():
        raise UsageError(f"{folder.path} is a file. Name a run's folder, as made by `trainctl train`.")
    if not folder.holds_run():
        inner = [entry for entry in sorted(_entries(folder.path)) if RunFolder(entry).holds_run()]
        raise UsageError(f"{folder.path} is not a run folder." + (f" Did you mean {inner[-1]}?" if inner else ""))
    return folder


def new_run(name: str) -> RunFolder:
    """Make a folder under ./runs that no other run has, even one started in the same second."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    with writing(RUNS):
        RUNS.mkdir(exist_ok=True)
        path, number = RUNS / stem, 1
        while True:
            try:
                path.mkdir()
                return RunFolder(path)
            except FileExistsError:
                number += 1
                path = RUNS / f"{stem}-{number}"


def record_lines(records: Iterable[Record]) -> bytes:
    """As metrics.jsonl has them."""
    return b"".join(json.dumps(record).encode() + b"\n" for record in records)


def parse_record(line: bytes) -> Record | None:
    record = _json_object(line) or {}
    counted = all(isinstance(record.get(key), int) for key in ("epoch", "updates"))
    return record if counted and all(isinstance(value, int | float | None) for value in record.values()) else None


def _entries(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if folder.is_dir() else []


def _last_written(folder: RunFolder) -> int:
    paths = (folder.path / name for name in OWN_FILES)
    return max((path.stat().st_mtime_ns for path in paths if path.exists()), default=0)


def _json_object(text: bytes) -> Record | None:
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
