"""Tiny seeded data sets and configs, and ways to run and compare them."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import yaml
from safetensors.numpy import load_file

from trainctl.store.folder import RunFolder

TRAINCTL = [sys.executable, "-m", "trainctl"]
PATIENCE = 300  # seconds: room for a cold kernel cache on a busy machine


def write_vectors(path="data.npz", count=130, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 6)).astype(np.float32)
    np.savez(path, x=x, y=(x[:, :3] + random.normal(size=(count, 3)) / 2).argmax(1))
    return str(Path(path).absolute())


def classifier(**sections):
    """104 training examples in 9 windows an epoch. A mapping is merged into its section, and anything else replaces."""
    data = write_vectors()
    config = {
        "seed": 3,
        "data": {"source": "npz", "train": data, "validation": 0.2, "test": data},
        "network": [
            {"type": "dense", "name": "hidden", "units": 9, "activation": "tanh"},
            {"type": "dropout", "rate": 0.2},
            {"type": "dense", "name": "out", "units": "auto"},
        ],
        "loss": "softmax_cross_entropy",
        "optimizer": {"type": "adam", "learning_rate": 0.02},
        "train": {"epochs": 3, "batch_size": 4, "accumulation_steps": 3, "threads": 1},
    }
    for name, section in sections.items():
        merges = isinstance(section, dict) and isinstance(config.get(name), dict)
        config[name] = config[name] | section if merges else section
    return config


def tagger(**sections):
    """Shuffling, buckets, dropout and sparse Adam at once, on ragged tokens with some labels left out."""
    random = np.random.default_rng(1)
    x = random.integers(0, 40, (61, 11))
    y = np.where(random.random(x.shape) < 0.1, -1, x % 4)
    np.savez("tokens.npz", x=x, y=y, lengths=random.integers(1, 12, len(x)))
    network = [
        {"type": "embedding", "input_dim": 50, "output_dim": 7, "sparse_grad": True},
        {"type": "dropout", "rate": 0.25},
        {"type": "lstm", "hidden_size": 5, "bidirectional": True},
        {"type": "dense", "units": 4},
    ]
    tokens = str(Path("tokens.npz").absolute())
    data = {"train": tokens, "test": tokens, "buckets": [4, 8, 11]}
    config = classifier(network=network, data=data, **sections)
    config["train"] |= {"epochs": 2, "batch_size": 5, "accumulation_steps": 2} | sections.get("train", {})
    return config


def write_config(config, path="config.yaml"):
    Path(path).write_text(yaml.safe_dump(config))
    return str(Path(path).absolute())


def tensors(run, name="model"):
    return load_file(Path(run) / f"{name}.safetensors")


def records(run):
    """Without the one figure that differs from run to run."""
    return [{k: v for k, v in record.items() if k != "train_seconds"} for record in RunFolder(Path(run)).records()]


def result(run):
    return json.loads((Path(run) / "result.json").read_text())


def checkpoints(run):
    return list(RunFolder(Path(run)).checkpoints().values())


def snapshot(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}


def assert_same_bits(run, unbroken):
    for name in ("model.safetensors", "best.safetensors"):
        assert (Path(run) / name).read_bytes() == (Path(unbroken) / name).read_bytes()
    assert records(run) == records(unbroken)
    assert result(run)["test_loss"] == result(unbroken)["test_loss"]


def largest_difference(run, other):
    first, second = tensors(run), tensors(other)
    assert first.keys() == second.keys()
    return max(np.abs(first[name] - second[name]).max() for name in first)


def run_process(*words, **options):
    return subprocess.run([*map(str, words)], capture_output=True, text=True, timeout=PATIENCE, **options)


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)
