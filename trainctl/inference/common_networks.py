"""The networks whose kernels are compiled on installing."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainctl.inference.model import Model
from trainctl.inference.rehearsal import only_errors_logged, rehearse_predicting
from trainctl.runs.api import train
from trainctl.starter import suggest_config
from trainctl.store.model_file import load_model

_ROWS = 120
_PERCEPTRON = [{"type": "dense", "units": 32, "activation": "relu"}] * 2
_ENCODER = [  # as BERT and its kin
    {"type": "embedding", "output_dim": 16},
    {"type": "token_type", "types": 2},
    {"type": "position", "max_length": 16},
    {"type": "transformer", "heads": 2, "dropout": 0.1},
    {"type": "global_avg_pool"},
    {"type": "l2_normalize"},
]


def rehearse_common_networks() -> None:
    """Trains what `init` writes for tables, texts and images, a perceptron and a transformer; then predicts."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, only_errors_logged():
        folder = Path(name)
        for number, config in enumerate(_common_configs(folder)):
            train(config, run := folder / f"run{number}", ["train.epochs=1", "train.threads=1"])
            rehearse_predicting(Model(load_model(run)))


def _common_configs(folder: Path) -> Iterator[Path | dict[str, Any]]:
    random, classes = np.random.default_rng(0), np.arange(_ROWS) % 2
    table, lines, images, vectors = (folder / name for name in ("table.csv", "lines.txt", "images.npz", "vectors.npz"))
    cells = zip(*random.random((3, _ROWS)), random.choice(["a", "b", "c"], _ROWS), classes, strict=True)
    table.write_text("one,two,amount,kind,class\n" + "".join(f"{','.join(map(str, row))}\n" for row in cells))
    words = random.choice(["red", "green", "blue", "round", "flat", "long"], (_ROWS, 8))
    lines.write_text("".join(f"__label__{own} {' '.join(text)}\n" for own, text in zip(classes, words, strict=True)))
    np.savez(images, x=random.integers(0, 256, (_ROWS, 1, 16, 16), np.uint8), y=classes.astype(np.uint8))
    np.savez(vectors, x=random.random((_ROWS, 32), np.float32), y=classes)

    for path, targets in ((table, ["class"]), (table, ["amount"]), (lines, []), (images, [])):
        (config := folder / "config.yaml").write_text(suggest_config(path, targets), "utf-8")
        yield config
    for source, path, layers, optimizer in (
        ("npz", vectors, _PERCEPTRON, "sgd"),
        ("npz", images, _PERCEPTRON, "adam"),
        ("lines", lines, _ENCODER, "adamw"),
    ):
        data, network = {"source": source, "train": str(path)}, [*layers, {"type": "dense", "units": 2}]
        yield {"data": data, "network": network, "loss": "softmax_cross_entropy", "optimizer": optimizer}
