"""Epochs of training, beside PyTorch and JAX."""

import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from measure import Bench, peer, print_table, run

from trainctl.core.machine import available_cpus

SMALL = ("mlp_accum", "mlp", "lenet", "lstm", "sparse", "depthwise", "gru_text", "word_model", "odd_sizes", "batch_1")
HEAVY = ("gpt", "minilm", "resnet18", "resnet", "wide_mlp")
OBJECTIVES = ("two_outputs", "contrastive")
ON_GPU = ("mlp_accum", "mlp", "lenet", "lstm", "odd_sizes", "gpt", "resnet18", "resnet", "wide_mlp")  # of fixed shapes
IN_JAX = ("mlp_accum", "mlp", "gpt", "wide_mlp")


class Epoch(NamedTuple):
    seconds: float
    loss: float
    mebibytes: float  # the whole process's peak

    def __str__(self) -> str:
        return f"{self.seconds:.3f} s ({self.loss:.3f})"


def peer_epochs(name: str, workload: str, epochs: int = 3) -> Iterator[Epoch]:
    """On a small workload PyTorch runs on one thread too."""
    takes_all = name not in ("torch", "torch_eval") or workload in (*HEAVY, "contrastive")
    for threads in {available_cpus(), available_cpus() if takes_all else 1}:
        process = peer(name, workload, epochs, OMP_NUM_THREADS=threads)
        yield Epoch(min(process.json["seconds"][1:]), process.json["loss"][-1], process.mebibytes)


def _row(bench: Bench, workload: str, peers: tuple[str, ...], *settings: str) -> list[str]:
    runs: dict[str, list[Epoch]] = {name: [] for name in ("trainctl", *peers)}
    bench.train(workload, *settings, "train.max_updates=1")  # compiles
    for _ in range(bench.rounds):
        process = bench.train(workload, *settings)
        runs["trainctl"].append(Epoch(*bench.last_epochs(), process.mebibytes))
        for name in peers:
            runs[name] += peer_epochs(name, workload) if name != "jax" or workload in IN_JAX else []
    ours, *others = (min(epochs) for epochs in runs.values() if epochs)
    cells = [str(min(epochs)) if epochs else "not run" for epochs in runs.values()]
    share = ours.mebibytes / min(other.mebibytes for other in others)
    return [workload, *cells, f"{min(others).seconds / ours.seconds:.2f}×", f"{ours.mebibytes:,.0f} MiB ({share:.2f})"]


def _table(bench: Bench, workloads: tuple[str, ...], peers: dict[str, str], *settings: str) -> None:
    headers = "workload", "trainctl", *peers.values(), "speedup", "memory"
    print_table(headers, (_row(bench, workload, tuple(peers), *settings) for workload in workloads))


def small(bench: Bench) -> None:
    _table(bench, SMALL, {"torch": "PyTorch", "jax": "JAX"})


def heavy(bench: Bench) -> None:
    _table(bench, HEAVY, {"torch": "PyTorch", "jax": "JAX"})


def objectives(bench: Bench) -> None:
    _table(bench, OBJECTIVES, {"torch": "PyTorch"})


def bfloat16(bench: Bench) -> None:
    question = "from trainctl.backend.cpu.precision import offers_bfloat16; print(int(offers_bfloat16()))"
    if run(sys.executable, "-c", question).json:
        _table(bench, HEAVY, {"torch_bfloat16": "PyTorch autocast"}, "train.precision=bfloat16")
    else:
        print("\nbfloat16 is not timed: this CPU lacks avx512_bf16.")


def gpu(bench: Bench) -> None:
    asking = [sys.executable, "-c", "from trainctl.backend.devices import usable_gpu; usable_gpu('cuda', 0)"]
    if subprocess.run(asking, capture_output=True).returncode:
        print("\nNo GPU is timed: there is none that trainctl can use.")
        return
    for precision in ("float32", "bfloat16"):
        peers = {f"graphs_{precision}": f"torch.compile with CUDA graphs, {precision}"}
        _table(bench, ON_GPU, peers, "train.device=cuda", f"train.precision={precision}")
