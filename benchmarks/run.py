"""Measures the tables of docs/performance.md on this machine, which should be otherwise idle.

Needs the extra `bench`, and downloads three published models.
"""

import argparse
import importlib.metadata
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import chat
import estimates
import inference
import many_series
import scaling
import serving
import sharing
import speed
import transformers_memory
import waiting
from measure import HERE, Bench

from trainctl.core.machine import available_cpus

TABLES = {
    "heavy": speed.heavy,
    "bfloat16": speed.bfloat16,
    "small": speed.small,
    "objectives": speed.objectives,
    "evaluation": inference.evaluation,
    "generation": inference.generation,
    "serving": serving.requests,
    "processes": waiting.whole_processes,
    "forecasts": many_series.forecasts,
    "layouts": scaling.layouts,
    "sizes": scaling.sizes,
    "one_example": sharing.one_example,
    "memory": sharing.memory,
    "estimates": estimates.training,
    "loading": estimates.loading,
    "saving": estimates.saving,
    "lengths": transformers_memory.lengths,
    "lora": chat.lora,
    "wide": lambda _: subprocess.run([sys.executable, HERE / "wide"], check=True),
    "gpu": speed.gpu,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; default: all")
    parser.add_argument("--rounds", type=int, default=2, help="each figure is the best of so many (default: 2)")
    options = parser.parse_args()
    if unknown := [name for name in options.tables if name not in TABLES]:
        parser.error(f"there is no table {unknown[0]}; choose from {', '.join(TABLES)}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    installed = "numba", "numpy", "torch", "jax", "transformers", "onnxruntime"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in installed)
    print(f"{available_cpus()} CPUs ({platform.machine()}), Python {platform.python_version()}, {versions}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.tables or TABLES:
            TABLES[name](Bench(Path(scratch), options.rounds))


if __name__ == "__main__":
    main()
