"""sweep.json: what a sweep was asked, and how each trial went."""

import math
from pathlib import Path
from typing import Any, Literal

import msgspec

from trainctl.core.errors import UsageError
from trainctl.core.files import replace_file

RECORD = "sweep.json"


class Trial(msgspec.Struct):
    name: str  # of its run's folder
    choice: dict[str, str]
    status: Literal["unfinished", "finished", "diverged", "failed"] = "unfinished"
    score: float | None = None
    problem: str = ""

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.choice.items()]


class SweepRecord(msgspec.Struct, kw_only=True):
    sweep_format: Literal[1]
    config: dict[str, Any]  # with the first value of each key that is tried
    tries: list[str]
    metric: str
    higher_is_better: bool
    fingerprints: list[dict[str, str]] = []  # of the data that ranks the trials; several, if files are tried
    seconds: float = 0.0
    trials: list[Trial] = []

    @classmethod
    def read(cls, folder: Path) -> "SweepRecord | None":
        if not (path := folder / RECORD).exists():
            return None
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as problem:
            raise UsageError(f"{path} is not the record of a sweep ({problem}). Name another folder.") from None

    def write(self, folder: Path) -> None:
        replace_file(folder / RECORD, msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def loss(self, trial: Trial) -> float:
        """Lower is better, and a trial without a score is worst."""
        return math.inf if trial.score is None else -trial.score if self.higher_is_better else trial.score

    def ranked(self) -> list[Trial]:
        return sorted(self.trials, key=self.loss)
