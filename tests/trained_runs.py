"""Small trained runs of each kind, made once, for the tests of what users do with a model."""

import csv
import functools
import json
import tempfile
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import trainctl
from trainctl.cli.main import main

# Text that would do something in rich, a terminal, HTML, a spreadsheet or matplotlib.
ACTIVE = ["[red]x[/blue]", "\x1b[31mred\x1b]0;title\x07", "<script>alert(1)</script>", "=1+1", "$\\nonsense{$"]
_FOLDER = tempfile.TemporaryDirectory(prefix="trained-runs-")


def run_command(*words, status=0):
    result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return Path(path)


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def fruit(count, seed=0):
    """`kind` follows from `weight`, and `price` from `weight` and `farm`. `noise` says nothing."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        kind, farm = random.integers(3), random.integers(2)
        weight = round(100 + 50 * kind + random.normal() * 9, 1)
        rows.append(
            {
                "weight": weight,
                "farm": ["north", "south"][farm],
                "noise": round(random.normal(), 3),
                "kind": ["apple", "melon", "pear"][kind],
                "price": 1000 + 2 * weight + 30 * farm,
                "ripe": ["no", "yes"][int(weight > 150)],
            }
        )
    return rows


def sentences(count, seed=0):
    """Each is labelled by its one telling word."""
    random, lines = np.random.default_rng(seed), []
    for _ in range(count):
        label = random.choice(["good", "bad"])
        words = list(random.choice(["the", "film", "was", "so", "very"], random.integers(1, 7)))
        words.insert(random.integers(len(words) + 1), {"good": "great", "bad": "awful"}[label])
        lines.append((label, words))
    return lines


def once(make):
    """`make(folder)` writes data there and returns a config's sections. The result gives the trained run's folder."""

    @functools.cache
    @functools.wraps(make)
    def trained():
        folder = Path(_FOLDER.name) / make.__name__
        folder.mkdir(exist_ok=True)
        common = {
            "loss": "softmax_cross_entropy",
            "optimizer": {"type": "adam", "learning_rate": 0.03, "lr_scheduler": "cosine"},
            "train": {"epochs": 12, "batch_size": 16, "threads": 1},
        }
        trainctl.train(json.loads(json.dumps(common | make(folder), default=str)), folder / "run")
        return folder / "run"

    return trained


def dense(units, activation=None, **settings):
    return {"type": "dense", "units": units, "activation": activation, **settings}


def fruit_config(folder, target):
    path = write_csv(folder / "fruit.csv", fruit(160))
    data = {"source": "table", "train": path, "target": target, "features": ["weight", "farm", "noise"]}
    return {"data": data | {"validation": 0.25}, "network": [dense(8, "tanh"), dense("auto")]}


@once
def classifier(folder):
    return fruit_config(folder, "kind")


@once
def binary(folder):
    return fruit_config(folder, "ripe") | {"loss": "sigmoid_cross_entropy"}


@once
def regressor(folder):
    return fruit_config(folder, "price") | {"loss": "mse", "network": [dense("auto")]}


@once
def flats(folder):
    """Numbers with gaps, a percentage, categories, ids and times."""
    random = np.random.default_rng(0)
    rows = [
        {
            "area": -999 if row % 9 == 0 else round(random.uniform(20, 200), 1),
            "share": round(random.random(), 2),
            "rate": f"{random.integers(5, 20)}%",
            "town": random.choice(["Oslo", "Genève", ""]),
            "floor": random.integers(1, 4),
            "agent": 7 + row % 4,
            "listed": np.datetime64("2021-01-01T00:00") + random.integers(10**6),
            "band": random.choice(["cheap", "dear"]),
        }
        for row in range(60)
    ]
    data = {"source": "table", "train": write_csv(folder / "flats.csv", rows), "target": "band", "dates": ["listed"]}
    data |= {"categorical": ["floor"], "id_columns": ["agent"], "missing_values": ["NA", "-999"]}
    network = [
        {"type": "embedding", "name": "agents", "output_dim": 2, "inputs": ["agent"]},
        {"type": "concat", "inputs": ["agents", "data"]},
        dense("auto"),
    ]
    return {"data": data, "network": network}


@once
def multi_label(folder):
    x = np.random.default_rng(0).normal(size=(120, 3)).astype(np.float32)
    np.savez(folder / "data.npz", x=x, y=(x > 0).astype(np.float32))
    data = {"source": "npz", "train": folder / "data.npz"}
    return {"data": data, "network": [dense(3)], "loss": "sigmoid_cross_entropy"}


@once
def sentiment(folder):
    (folder / "train.txt").write_text("".join(f"{label} {' '.join(words)}\n" for label, words in sentences(120)))
    network = [
        {"type": "embedding", "output_dim": 6},
        {"type": "lstm", "hidden_size": 5, "bidirectional": True},
        "global_max_pool",
        dense("auto"),
    ]
    return {"data": {"source": "lines", "train": folder / "train.txt", "validation": 0.2}, "network": network}


@once
def tagger(folder):
    """Tags each word with its length, but for one in twenty, so that there are mistakes to report."""
    random = np.random.default_rng(0)
    blocks = (
        "".join(f"{word}\tL{3 if random.random() < 0.05 else len(word)}\n" for word in words)
        for _, words in sentences(100)
    )
    (folder / "train.conll").write_text("\n".join(blocks))
    network = [{"type": "embedding", "output_dim": 6}, dense("auto")]
    return {"data": {"source": "conll", "train": folder / "train.conll"}, "network": network}


def language_config(folder, *middle):
    (folder / "text.txt").write_text("abcabd\n" * 150)
    network = [{"type": "embedding", "name": "letters", "output_dim": 12}, *middle, dense("auto", share="letters")]
    return {
        "data": {"source": "text", "train": folder / "text.txt", "tokens": "char", "sequence_length": 10},
        "network": network,
    }


@once
def language_model(folder):
    return language_config(folder, {"type": "lstm", "hidden_size": 12, "num_layers": 2})


@once
def convolving_language_model(folder):
    return language_config(folder, {"type": "lstm", "hidden_size": 12}, {"type": "conv1d", "channels": 12, "kernel": 1})


@once
def gpt(folder):
    transformer = {"type": "transformer", "num_layers": 2, "heads": 2, "causal": True}
    config = language_config(folder, {"type": "position", "max_length": 10}, transformer, "layer_norm")
    return config | {"params": [{"match": "*.linear1.weight", "lora": {"rank": 2}}]}


@once
def pictures(folder):
    """Class k has a bright row k. Some labels are wrong."""
    random = np.random.default_rng(0)
    y = random.integers(3, size=90)
    x = random.random((90, 1, 6, 5)).astype(np.float32) / 4
    x[np.arange(90), 0, y] = 1
    y[:4] = (y[:4] + 1) % 3
    np.savez(folder / "data.npz", x=x, y=y)
    network = [{"type": "conv2d", "channels": 3, "kernel": 3, "padding": 1, "activation": "tanh"}, dense(3)]
    return {"data": {"source": "npz", "train": folder / "data.npz"}, "network": network}


@once
def series(folder):
    """Ragged sequences, padded beyond the longest, with a number to predict at each step."""
    random = np.random.default_rng(0)
    x = random.normal(size=(40, 9, 2)).astype(np.float32)
    np.savez(folder / "data.npz", x=x, y=x.cumsum(axis=1) / 3, lengths=random.integers(1, 8, 40))
    network = [{"type": "lstm", "hidden_size": 5}, dense(2)]
    return {"data": {"source": "npz", "train": folder / "data.npz"}, "network": network, "loss": "mse"}


@once
def hostile(folder):
    """A table with ACTIVE as its classes, categories and words, and in a column's name. It cannot be learnt."""
    random = np.random.default_rng(0)
    rows = [
        {
            "".join(ACTIVE): random.choice(ACTIVE),
            "size": random.normal(),
            "note": " ".join(ACTIVE),
            "label": ACTIVE[row % 5],
        }
        for row in range(40)
    ]
    data = {"source": "table", "train": write_csv(folder / "table.csv", rows), "target": "label"}
    network = [
        {"type": "embedding", "output_dim": 4, "inputs": ["note"]},
        {"type": "global_max_pool", "name": "<script>"},
        {"type": "concat", "inputs": ["<script>", "data"]},
        dense("auto"),
    ]
    return {"data": data | {"text_columns": ["note"], "tokens": "whitespace"}, "network": network}
