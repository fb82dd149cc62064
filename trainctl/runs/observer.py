"""What a run tells whoever shows its progress, and what it returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from trainctl.config import Config
from trainctl.data.dataset import Dataset
from trainctl.store.checkpoints import Position
from trainctl.store.folder import Record
from trainctl.store.task import Task

Status = Literal["finished", "early_stopped", "max_updates", "stopped"]  # the last by a callback
OPTIONAL_KEYS = ("best_epoch", "last_epoch", "refit", "threshold", "baseline")  # of a result


class Plan(msgspec.Struct, frozen=True):
    """A run that is about to train."""

    config: Config
    task: Task
    dataset: Dataset
    threads: int
    ranks: int
    windows: int  # in an epoch
    frozen: list[str]  # parameters, as training starts
    sparse: list[str]  # trained parameters with row_sparse gradients
    members_at_once: int = 1
    run: Path = Path()
    resumed_at: Position | None = None
    changes: list[str] = []
    is_refit: bool = False


@dataclass(frozen=True)
class RunResult:
    """How a run ended. `record` is the saved epoch's; `test` has `test_loss` and so on, given a test split.

    With a `refit`, which says how that went, the model and `test` are its own, and `record` is from before it.
    """

    run: Path
    status: Status
    updates: int
    record: Record = field(default_factory=dict)
    test: Record = field(default_factory=dict)
    best_epoch: int | None = None
    last_epoch: int | None = None  # under early stopping, whose record may be an earlier one's
    refit: Record = field(default_factory=dict)
    threshold: float | dict[str, float] | None = None  # if the run has chosen it; by output, if there are several
    baseline: Record = field(default_factory=dict)  # its validation and test scores

    @classmethod
    def from_dict(cls, run: Path, result: Record) -> "RunResult":
        test = {key: value for key, value in result.items() if key.startswith("test_")}
        record = {key: result[key] for key in result if key not in ("run", "status", *OPTIONAL_KEYS, *test)}
        optional = {key: result[key] for key in OPTIONAL_KEYS if key in result}
        return cls(run, result["status"], result["updates"], record if "epoch" in record else {}, test, **optional)

    def to_dict(self) -> Record:
        ending = {"updates": self.updates} | {key: value for key in OPTIONAL_KEYS if (value := getattr(self, key))}
        ending |= {"best_epoch": 0} if self.best_epoch == 0 else {}
        return {"run": str(self.run), "status": self.status, **self.record, **ending, **self.test}


class Observer:
    """Shows nothing. Under MPI only rank 0's is called."""

    def downloading(self, name: str, done: int, total: int | None) -> None:
        """So many bytes of a data set's file have come."""

    def running_trunk(self, done: int, total: int) -> None:
        """Frozen layers, which run only once, have done so many examples."""

    def found_ended(self) -> None:
        """The run to resume has nothing left to do."""

    def began(self, plan: Plan) -> None:
        """Everything is checked and compiled. A refit begins in the same way."""

    def advanced(self, position: Position, loss: float | None) -> None:
        """A few times a second. `loss` is the epoch's so far, and may lag."""

    def evaluating(self, split: str) -> None:
        """The split's evaluation begins."""

    def epoch_ended(self, record: Record, is_best: bool) -> None:
        """The record is in metrics.jsonl; or, with folds, the mean of those that are."""
