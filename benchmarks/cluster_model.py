"""Model the speed-up from more hosts, out of compute times and message sizes measured on this machine.

    python benchmarks/cluster_model.py [--threads N] [--write]

Needs the `mpi` extra and mpiexec. --write puts the table into docs/performance.md, which explains the model.
"""

import argparse
import itertools
import json
import math
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainctl.core.machine import available_cpus
from trainctl.runs.api import train
from trainctl.runs.observer import Observer
from trainctl.store.folder import Record, RunFolder
from trainctl.training.cluster import SMALL_SUM_BYTES, Cluster

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
BEGIN, END = "<!-- cluster_model.py writes from here -->", "<!-- to here -->"
HOSTS = (2, 4, 8, 16, 32, 64)
WINDOWS = (64, 4096)
MICRO_BATCH = 64
UPDATES_TIMED, EXAMPLES_TIMED = 64, 1024  # an epoch ends at either, but holds one update at least
EPOCHS, PASSES = 2, 5  # the passes spread each timing out, so that one busy spell cannot spoil it


class Link(NamedTuple):
    bytes_per_second: float
    latency: float  # seconds for a round of messages
    per_peer: float  # seconds to start a send and a receive


LINKS = {
    "1 Gb/s": Link(0.118e9, 100e-6, 10e-6),
    "10 Gb/s": Link(1.18e9, 30e-6, 10e-6),
    "100 Gb/s": Link(12e9, 3e-6, 3e-6),
}


def dense(*units: int) -> list[Any]:
    return [{"type": "dense", "units": count, "activation": "relu"} for count in units]


def convolution(channels: int) -> list[Any]:
    return [
        {"type": "conv2d", "channels": channels, "kernel": 5, "activation": "relu"},
        {"type": "max_pool2d", "size": 2},
    ]


NETWORKS = {
    "MLP": dense(128, 64),
    "LeNet": [*convolution(6), *convolution(16), *dense(120, 84)],
    "LSTM": [{"type": "lstm", "hidden_size": 128}, "global_max_pool"],
}


def config(network: str, share: int, threads: int, scratch: Path) -> dict[str, Any]:
    """One host's part of the job: `share` examples an update."""
    sequences = {"source": "npz", "train": str(scratch / "sequences.npz")}
    data: dict[str, Any] = sequences if network == "LSTM" else {"source": "mnist-sample", "test_limit": 100}
    batch = min(share, MICRO_BATCH)
    return {
        "data": data | {"limit": min(UPDATES_TIMED * share, max(share, EXAMPLES_TIMED))},
        "network": [*NETWORKS[network], {"type": "dense", "units": 10}],
        "loss": "softmax_cross_entropy",
        "optimizer": "adam",
        "train": {"epochs": EPOCHS, "batch_size": batch, "accumulation_steps": share // batch, "threads": threads},
    }


def update_seconds(network: str, share: int, threads: int, scratch: Path) -> float:
    run = train(config(network, share, threads, scratch), scratch / "run", overwrite=True).run
    records = RunFolder(run).records()
    return float(min(record["train_seconds"] for record in records) / records[0]["updates"])


def print_message_bytes(scratch: Path) -> None:
    """On each of two ranks, which send each other their whole gradient."""
    cluster, sent = Cluster.join(), []

    class Meter(Observer):
        def epoch_ended(self, record: Record, is_best: bool) -> None:
            sent.append((cluster.bytes_sent, record["updates"]))

    sizes = {}
    for network in NETWORKS:
        train(config(network, 2, 1, scratch), scratch / "run", overwrite=True, observer=Meter())
        if cluster.rank == 0:
            sizes[network] = (sent[-1][0] - sent[-2][0]) / (sent[-1][1] - sent[-2][1])
    if cluster.rank == 0:
        print(json.dumps(sizes))


def message_bytes(scratch: Path) -> dict[str, float]:
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if mpiexec is None:
        sys.exit('This needs mpiexec: pip install ".[mpi]" mpich')
    command = [mpiexec, "-n", "2", sys.executable, __file__, "--as-rank", str(scratch)]
    sizes: dict[str, float] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return sizes


def sum_seconds(size: float, hosts: int, link: Link) -> float:
    """As Cluster.plan_sum does it: one round with the whole array, or two with a part for each host."""
    rounds, piece = (1, size) if hosts == 2 or size <= SMALL_SUM_BYTES else (2, size / hosts)
    return rounds * (link.latency + (hosts - 1) * (link.per_peer + piece / link.bytes_per_second))


def exchange_seconds(size: float, hosts: int, link: Link) -> float:
    """The window's loss and counts, which are a few bytes, and then the gradients."""
    return sum_seconds(0, hosts, link) + sum_seconds(size, hosts, link)


def table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def processor() -> str:
    details = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    return found[1] if found else platform.machine()


def report(seconds: dict[str, dict[int, float]], sizes: dict[str, float], threads: int) -> str:
    def best(network: str, window: int, link: Link) -> str:
        times = seconds[network]
        gain, hosts = max(
            (times[window] / (times[window // hosts] + exchange_seconds(sizes[network], hosts, link)), hosts)
            for hosts in HOSTS
        )
        return f"{gain:.1f}× on {hosts}" if gain > 1.05 else "none"

    rows = [
        [f"{network}, {window:,}", *(best(network, window, link) for link in LINKS.values())]
        for network, window in itertools.product(seconds, WINDOWS)
    ]
    assumed = ", ".join(f"{link.latency * 1e6:g} and {link.per_peer * 1e6:g} µs" for link in LINKS.values())
    return "\n\n".join(
        [
            f"The best speedup on up to {HOSTS[-1]} hosts, each with {threads} threads of {processor()}:",
            table(["network, window", *LINKS], rows),
            f"The links' L and o are assumed: {assumed}.",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=available_cpus(), help="of each host")
    parser.add_argument("--write", action="store_true", help="replace the table in docs/performance.md")
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        print_message_bytes(options.as_rank)
        return
    shares = sorted({window // hosts for window in WINDOWS for hosts in (1, *HOSTS)})
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        steps = np.random.default_rng(0).standard_normal((max(WINDOWS), 32, 64), np.float32)
        np.savez(scratch / "sequences.npz", x=steps, y=steps[:, :, :4].sum(1).argmax(1))
        sizes = message_bytes(scratch)
        seconds = {network: dict.fromkeys(shares, math.inf) for network in NETWORKS}
        for _, (network, times), share in itertools.product(range(PASSES), seconds.items(), shares):
            times[share] = min(times[share], update_seconds(network, share, options.threads, scratch))
    text = report(seconds, sizes, options.threads)
    print(text)
    if options.write:
        before, _, rest = PAGE.read_text(encoding="utf-8").partition(BEGIN)
        PAGE.write_text(f"{before}{BEGIN}\n\n{text}\n\n{rest[rest.index(END) :]}", encoding="utf-8")


if __name__ == "__main__":
    main()
