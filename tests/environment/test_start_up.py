"""What a start must not cost: importing Numba for nothing, or compiling for a new size."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trainctl
from trainctl.backend.cpu.runtime import program
from trainctl.backend.switches import switched

IMPORTS_NO_NUMBA = """
import runpy, sys
sys.modules["numba"] = sys.modules["llvmlite"] = None  # importing either now fails
runpy.run_module("trainctl", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("words", "status", "shown"),
    [(["--help"], 0, "grad-check"), (["train", "-h"], 0, "--resume"), (["train", "bad.yaml"], 2, "units")],
)
def test_help_and_config_errors_import_no_numba(words, status, shown):
    config = {"data": {"source": "mnist-sample"}, "network": [{"type": "dense", "unit": 3}]}
    Path("bad.yaml").write_text(json.dumps(config))
    ended = subprocess.run([sys.executable, "-c", IMPORTS_NO_NUMBA, *words], capture_output=True, text=True)
    assert ended.returncode == status, ended.stderr
    assert shown in ended.stdout + ended.stderr


def image_network(size):
    return [
        {"type": "conv2d", "channels": size, "kernel": 2 + size % 2, "padding": size % 3, "activation": "relu"},
        {"type": "max_pool2d", "size": 2, "stride": 1 + size % 2},
        {"type": "dense", "units": 3 * size, "activation": "relu"},
        {"type": "dropout", "rate": size / 100},
        {"type": "dense", "units": size + 2},
    ]


def text_network(size):
    return [
        {"type": "embedding", "input_dim": 9 + size, "output_dim": size, "sparse_grad": True},
        {"type": "lstm", "hidden_size": size},
        "last_step",
        {"type": "dense", "units": size + 2},
    ]


@pytest.mark.parametrize("network", [image_network, text_network])
def test_other_sizes_and_hyperparameters_need_no_other_kernel(network, monkeypatch):
    """Than those that `trainctl compile` gathers from one run."""
    random, used = np.random.default_rng(0), set()
    arrays = {"x": random.random((50, 1, 6, 6), np.float32)}
    if network is text_network:
        arrays = {"x": random.integers(0, 9, (50, 6)), "lengths": random.integers(1, 7, 50)}
    np.savez("data.npz", y=np.arange(50) % 2, **arrays)

    def kernels(size, optimizer, ahead=False, **train):
        used.clear()
        monkeypatch.setattr(program, "fetch", lambda needed, others: used.update(needed, others() if ahead else ()))
        sections = {"optimizer": {"type": "sgd"} | optimizer, "train": {"epochs": 1} | train, "seed": size}
        data = {"source": "npz", "train": "data.npz", "validation": 0.2}
        trainctl.train({"data": data, "network": network(size), "loss": "softmax_cross_entropy"} | sections)
        return set(used)

    first = kernels(6, {}, ahead=True, batch_size=8, threads=1)
    assert len(first) > 10
    tuned = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.1, "clip_global_norm": 1, "lr_scheduler": "cosine"}
    assert kernels(43, tuned, batch_size=5, accumulation_steps=3, threads=1) - first == set()
    assert kernels(50, {"lazy_update": False, "clip_gradient": 1}, batch_size=40, threads=3) - first == set()
    with switched(sharing="operations"):
        assert kernels(7, {}, batch_size=1, threads=2) - first == set()
