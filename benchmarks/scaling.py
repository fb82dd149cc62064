"""How time follows the number of threads and ranks, and the size of the work."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from measure import TRAINCTL, Bench, print_table, run

LAYOUTS = ((1, 1), (1, 2), (2, 1), (1, 5), (3, 1))  # ranks, and each one's threads


def layouts(bench: Bench) -> None:
    launcher = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    possible = [layout for layout in LAYOUTS if layout[0] == 1 or (launcher and importlib.util.find_spec("mpi4py"))]

    def row(workload: str) -> list[str]:
        seconds: dict[tuple[int, int], list[float]] = {layout: [] for layout in possible}
        for ranks, threads in possible * bench.rounds:
            settings = f"train.threads={threads}", "train.epochs=8"
            bench.train(workload, *settings, launcher=(launcher, "-n", ranks) if ranks > 1 else ())
            seconds[ranks, threads].append(bench.last_epochs()[0])
        return [workload, *(f"{min(own):.3f} s ({min(seconds[1, 1]) / min(own):.2f}×)" for own in seconds.values())]

    headers = [f"{ranks} × {threads}" for ranks, threads in possible]
    print_table(("ranks × threads", *headers), map(row, ("lenet", "lstm")))


def sizes(bench: Bench) -> None:
    def update(workload: str, data: Path, *settings: str) -> str:
        words = *TRAINCTL, "profile", *bench.arguments(workload, settings, data), "--json"
        runs = [run(*words) for _ in range(bench.rounds)]
        seconds = min(process.json["seconds_per_update"] for process in runs)
        return f"{seconds * 1e3:.2f} ms per update, {min(process.mebibytes for process in runs):,.0f} MiB"

    def table(rows: int) -> str:
        size = f"network.embedding1.input_dim={rows}", "network.embedding1.output_dim=32"
        return update("sparse", bench.data("distinct_rows", rows), *size, "train.shuffle=false")

    def deep(layers: int) -> str:
        hidden = "{type: dense, units: 64, activation: tanh}, " * layers
        return update("odd_sizes", bench.data("odd_sizes"), f"network=[{hidden}{{type: dense, units: 33}}]")

    def long(epochs: int) -> str:
        runs = [bench.train("mlp", f"train.epochs={epochs}") for _ in range(bench.rounds)]
        return f"{min(runs).seconds:.1f} s, {min(runs).mebibytes:,.0f} MiB"

    def rows() -> Iterator[list[str]]:
        embedding = "32-wide embedding with 100,000 and 10,000,000 rows; 2,560 rows used per update"
        yield [embedding, table(10**5), table(10**7)]
        yield ["lstm on 100 and 1,000 steps", *(update("lstm", bench.data("steps", steps)) for steps in (100, 1000))]
        yield ["20 and 200 dense layers of 64", deep(20), deep(200)]
        yield ["mlp for 10 and 100 epochs", long(10), long(100)]

    print_table(("workload", "smaller", "larger"), rows())
