"""Epochs and evaluation, beside PyTorch and JAX."""

import importlib.util
import sys
from collections.abc import Iterator

from measure import HERE, Bench, peer, print_table, run

from trainctl.core.machine import available_cpus

TRAINED = (
    "mlp_accum",
    "mlp",
    "lenet",
    "lstm",
    "sparse",
    "wide_mlp",
    "resnet",
    "depthwise",
    "gru_text",
    "word_model",
    "odd_sizes",
    "batch_1",
)
EVALUATED = ("mlp", "lenet", "lstm", "resnet", "gru_text")
HAS_JAX = all(importlib.util.find_spec(name) for name in ("jax", "optax"))


def peer_epochs(name: str, workload: str, epochs: int = 3) -> Iterator[tuple[float, float]]:
    """PyTorch runs on one thread and on all."""
    for threads in {available_cpus(), available_cpus() if name == "jax" else 1}:
        result = peer(name, workload, epochs, OMP_NUM_THREADS=threads).json
        yield min(result["seconds"][1:]), result["loss"][-1]


def training_row(bench: Bench, workload: str) -> list[str]:
    ours, torch, jax = [], [], []
    for _ in range(bench.rounds):
        bench.train(workload)
        ours.append(bench.last_epochs())
        torch += peer_epochs("torch", workload)
        jax += peer_epochs("jax", workload) if HAS_JAX and workload.startswith("mlp") else []
    cells = ["{:.3f} s ({:.3f})".format(*min(results)) if results else "" for results in (ours, torch, jax)]
    return [workload, *cells, f"{min(torch + jax)[0] / min(ours)[0]:.2f}×"]


def evaluation_row(bench: Bench, workload: str) -> list[str]:
    ours, torch = [], []
    for _ in range(bench.rounds):
        files = HERE / "configs" / f"{workload}.yaml", bench.data(workload)
        ours += run(sys.executable, HERE / "evaluation.py", *files, OPENBLAS_NUM_THREADS=1).json["seconds"][1:]
        torch += [seconds for seconds, _ in peer_epochs("torch_eval", workload, 5)]
    return [workload, f"{min(ours):.3f} s", f"{min(torch):.3f} s", f"{min(torch) / min(ours):.2f}×"]


def training(bench: Bench) -> None:
    headers = "an epoch (loss in the third)", "trainctl", "PyTorch", "JAX", "against the faster"
    print_table(headers, (training_row(bench, workload) for workload in TRAINED))


def evaluation(bench: Bench) -> None:
    print_table(("evaluation", "trainctl", "PyTorch", "ratio"), (evaluation_row(bench, name) for name in EVALUATED))
