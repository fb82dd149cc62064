"""Checkpoints: each is one file that holds all that resuming needs besides the data and the frozen weights."""

import itertools
import json
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.files import FileChange, writing
from trainctl.core.permissions import hand_down_permissions
from trainctl.nn.ensemble import joined, of_member
from trainctl.store.folder import CONFIG, MODELS, Record, RunFolder, parse_record, record_lines
from trainctl.store.frozen import FrozenWeights
from trainctl.store.ownership import is_run_file
from trainctl.store.tensor_file import DamagedFileError, TensorFile, read_tensors, write_tensors

START = 0  # the number of the checkpoint that marks a run's start, until there is a real one
GROUPS = ("model", "best", "trainer", "tally")
Counter = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

logger = logging.getLogger("trainctl")


class Position(msgspec.Struct, frozen=True):
    epochs: Counter = 0  # finished and recorded
    windows: Counter = 0  # of the next epoch
    updates: Counter = 0
    seconds: Annotated[float, msgspec.Meta(ge=0, le=1e15)] = 0.0  # spent on those windows


class Method(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a run settles as it starts, and keeps to when it resumes."""

    blind_folds: bool = False  # a member's own fold has no say in its best epoch or its class weights
    member_scales: list[tuple[list[float], list[float]]] = []  # each one's factors and offsets, as a model has them
    filled_tables: list[str] = []  # embeddings whose unread rows are filled in from the others
    start: dict[str, int | float | None] = {}  # the record of epoch 0, under early_stopping.from_start


class Checkpoint(msgspec.Struct):
    position: Position
    config: dict[str, Any]
    fingerprint: dict[str, str]
    preprocessing: str
    replicas: int
    records: bytes = b""  # the text of metrics.jsonl
    model: dict[str, Array] = {}  # at the start, only those that the seed does not give
    best: dict[str, Array] = {}  # unused if there is no best epoch, or `model` is it
    trainer: dict[str, Array] = {}
    tally: dict[str, Array] = {}  # of the unfinished epoch
    path: Path = Path()
    frozen: str = ""  # the checksum of the file that holds the rest of `model` and `best`, if there is one
    members: list[Position] = []  # of an ensemble, whose own position is the furthest
    method: Method = Method()

    @classmethod
    def of_members(cls, members: Sequence["Checkpoint"]) -> "Checkpoint":
        positions = [member.position for member in members]
        epochs = itertools.zip_longest(*(member.records.splitlines(True) for member in members), fillvalue=b"")
        whole = replace(members[0], records=b"".join(map(b"".join, epochs)), members=positions)
        whole.position = max(positions, key=lambda at: (at.epochs + bool(at.windows), at.updates))
        for group in GROUPS:
            setattr(whole, group, joined([getattr(member, group) for member in members]))
        return whole

    def member(self, member: int) -> "Checkpoint":
        records = record_lines(record for record in self.parsed_records() if record.get("fold") == member + 1)
        own = replace(self, position=self.members[member], records=records, members=[])
        for group in GROUPS:
            setattr(own, group, of_member(getattr(self, group), member))
        return own

    def pack(self) -> TensorFile:
        tensors = {f"{group}/{name}": tensor for group in GROUPS for name, tensor in getattr(self, group).items()}
        tensors["records"] = np.frombuffer(self.records, np.uint8)  # not in the metadata, whose size is limited
        metadata = {
            "position": msgspec.json.encode(self.position).decode(),
            "config": json.dumps(self.config),
            "fingerprint": json.dumps(self.fingerprint),
            "preprocessing": self.preprocessing,
            "replicas": str(self.replicas),
            "method": msgspec.json.encode(self.method).decode(),
        }
        metadata |= {"members": msgspec.json.encode(self.members).decode()} if self.members else {}
        return TensorFile(tensors, metadata | ({"frozen": self.frozen} if self.frozen else {}))

    @classmethod
    def unpack(cls, file: TensorFile, path: Path) -> "Checkpoint":
        decode, metadata = msgspec.json.decode, file.metadata
        try:
            checkpoint = cls(
                decode(metadata["position"], type=Position),
                decode(metadata["config"], type=dict[str, Any]),
                decode(metadata["fingerprint"], type=dict[str, str]),
                metadata["preprocessing"],
                decode(metadata["replicas"], type=Counter),
                file.tensors["records"].tobytes(),
                path=path,
                frozen=metadata.get("frozen", ""),
                members=decode(metadata.get("members", "[]"), type=list[Position]),
                method=decode(metadata.get("method", "{}"), type=Method),
            )
        except KeyError as key:
            raise DamagedFileError(path, f"{key} is missing") from None
        except (msgspec.DecodeError, RecursionError) as problem:
            raise DamagedFileError(path, f"its metadata is invalid ({problem})") from None
        for name, tensor in file.tensors.items():
            group, _, rest = name.partition("/")
            if group in GROUPS:
                getattr(checkpoint, group)[rest] = tensor
        for part in [*map(checkpoint.member, range(len(checkpoint.members)))] or [checkpoint]:
            records = part.parsed_records()
            if len(records) != part.position.epochs or any(r["epoch"] != n for n, r in enumerate(records, 1)):
                raise DamagedFileError(path, "its per-epoch records do not match its number of epochs")
        return checkpoint

    def check_tally(self, blank: dict[str, Array]) -> None:
        """It must be laid out like `blank`, a tally of no targets, but for the rows that are kept for each target."""
        for name, empty in blank.items():
            stored, output, shape = self.tally.get(name), name[: name.rfind(".") + 1], empty.shape
            if name.removeprefix(output) in ("scores", "truth", "weights"):
                shape = (*self.tally.get(f"{output}scores", empty).shape[:1], *shape[1:])
            if stored is None or (stored.dtype, stored.shape) != (empty.dtype, shape):
                raise DamagedFileError(self.path, f"tally/{name} does not fit the run's metrics")

    def parsed_records(self) -> list[Record]:
        return [record for record in map(parse_record, self.records.splitlines()) if record]


class Checkpoints:
    """A run's checkpoint files, for the one process that holds its lock."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._sound: Path | None = None  # the newest known to be so
        self.frozen = FrozenWeights(folder)

    def load(self) -> Checkpoint:
        """The newest sound one. A newer format is refused, since going back behind it would lose work."""
        faults = []
        for number, path in reversed(self._folder.checkpoints().items()):
            try:
                checkpoint = Checkpoint.unpack(read_tensors(path, "checkpoint"), path)
            except DamagedFileError as fault:
                faults.append(str(fault))
                continue
            if faults:
                going_back = f"Going back to {path.name}, at update {checkpoint.position.updates:,}."
                logger.warning("%s", " ".join([*faults, going_back]))
            self._sound = None if number == START else path
            if checkpoint.frozen:
                self._add_frozen(checkpoint)
            return checkpoint
        run = self._folder.path
        if self._folder.is_imported():
            raise DataError(f"{run} was imported. To fine-tune it, train {run / CONFIG} with --set data.train=FILE.")
        advice = f"To start it again, train {run / CONFIG} with --out {run} --overwrite."
        raise DataError(" ".join([f"{run} has no valid checkpoint to resume from.", *faults, advice]))

    def _add_frozen(self, checkpoint: Checkpoint) -> None:
        try:
            frozen = self.frozen.read(checkpoint.frozen)
        except DataError as fault:
            raise DataError(
                f"{fault} That file has the frozen weights, which are needed to resume {self._folder.path}; a LoRA "
                "run that has ended keeps them in its model.safetensors. Restore it, or start a new run with init_from "
                "set to this one's model."
            ) from None
        checkpoint.model, checkpoint.best = frozen | checkpoint.model, frozen | checkpoint.best

    def start(self, checkpoint: Checkpoint, fixed: dict[str, Array], change: FileChange) -> None:
        """A run's first checkpoint, as part of a change that removes any others."""
        self.frozen.write(fixed, change)
        path, file = self._path(START), self._packed(checkpoint, fixed)
        hand_down_permissions(self._folder.path / MODELS["final"], path)
        write_tensors(path, "checkpoint", file.tensors, file.metadata, change.write)

    def save(self, checkpoint: Checkpoint, fixed: Collection[str] = ()) -> None:
        """Older files go only once the new one is whole, and the sound one before it stays.

        The `fixed` tensors are as they were at the run's start.
        """
        earlier, folder = self._folder.checkpoints(), self._folder.checkpoint_folder
        number = max(earlier, default=START) + 1
        path, file = self._path(number), self._packed(checkpoint, fixed)
        with writing(folder):
            folder.mkdir(exist_ok=True)
        hand_down_permissions(earlier[number - 1] if earlier else self._folder.path / MODELS["final"], path)
        write_tensors(path, "checkpoint", file.tensors, file.metadata)
        with writing(folder):
            for older in earlier.values():
                if older != self._sound and is_run_file(older):
                    with suppress(PermissionError):  # it may be open on Windows. The next save tries again
                        older.unlink(missing_ok=True)
        self._sound = path

    def _path(self, number: int) -> Path:
        return self._folder.checkpoint_folder / f"checkpoint-{number:06d}.safetensors"

    def _packed(self, checkpoint: Checkpoint, fixed: Collection[str]) -> TensorFile:
        stored = self.frozen.names.intersection(fixed)
        model, best = (
            {name: tensor for name, tensor in group.items() if name not in stored}
            for group in (checkpoint.model, checkpoint.best)
        )
        return replace(checkpoint, model=model, best=best, frozen=self.frozen.checksum if stored else "").pack()
