"""One side of one row, which has a process to itself: its sizes, its clock and its libraries."""

import importlib
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any


class Lazy:
    """A module that is imported on first use, so that each side needs and pays for only its own."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, found := getattr(importlib.import_module(self._module), name))
        return found


np, pd, pl, pa, csv, Image = map(Lazy, ["numpy", "pandas", "polars", "pyarrow", "pyarrow.csv", "PIL.Image"])
trainctl, torch, nn, hf, ort = map(Lazy, ["trainctl", "torch", "torch.nn", "transformers", "onnxruntime"])
USERS = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
Spec = dict[str, Any]


class Case:
    """One side of one row: `setup`, then each peer, then `trainctl`, all in one folder and drawing the same sizes."""

    def __init__(self, name: str, side: str, seed: int, threads: int) -> None:
        self.name, self.side, self.threads, self.started = name, side, threads, time.perf_counter()
        self.sizes, self.random = (np.random.default_rng([seed, stream, *name.encode()]) for stream in (0, 1))

    def draw(self, low: int, high: int) -> int:
        return int(self.sizes.integers(low, high + 1))

    def clock(self) -> float:
        """Seconds since this process started, with those of its children."""
        used = sum(usage.ru_utime + usage.ru_stime for usage in map(resource.getrusage, USERS))
        return used if self.threads == 1 else time.perf_counter() - self.started

    def best(self, job: Callable[[], object], rounds: int = 3, calls: int = 1) -> float:
        """Seconds per call in the fastest round."""
        marks = [self.clock()]
        for _ in range(rounds):
            for _ in range(calls):
                job()
            marks.append(self.clock())
        return float(np.diff(marks).min()) / calls

    def cli(self, *commands: str, rounds: int = 1) -> float:
        return self.best(
            lambda: [
                subprocess.run([sys.executable, "-m", "trainctl", *line.split()], check=True) for line in commands
            ],
            rounds,
        )
