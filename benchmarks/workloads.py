"""The benchmarks' data: the shipped sample of MNIST, repeated, and seeded arrays. The networks are in configs/.

python workloads.py FILE.npz NAME [SIZE]
"""

import gzip
import sys
from pathlib import Path

import numpy as np

CONFIGS = Path(__file__).resolve().parent / "configs"
SAMPLE = CONFIGS.parent.parent / "trainctl" / "datasets" / "mnist-sample"


def digits(count: int) -> dict[str, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((SAMPLE / f"train-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)

    images, labels = read("images-idx3", 16).reshape(-1, 1, 28, 28), read("labels-idx1", 8).astype(np.int64)
    repeated = np.arange(count) % len(labels)
    return {"x": images[repeated], "y": labels[repeated]}


def pictures(count: int, zoom: int) -> dict[str, np.ndarray]:
    """Digits as three channels of 32 × zoom pixels a side, standardised and with noise, so that no input is zero."""
    data = digits(count)
    x = np.pad(data["x"], ((0, 0), (0, 0), (2, 2), (2, 2))).repeat(3, 1).repeat(zoom, 2).repeat(zoom, 3) / np.float32(
        255
    )
    return data | {"x": (x + 0.05 * np.random.default_rng(0).standard_normal(x.shape, np.float32) - 0.1) / 0.3}


def noise(count: int, shape: tuple[int, ...], classes: int) -> dict[str, np.ndarray]:
    """Normal numbers. The class is whichever of the last axis's first columns has the largest sum."""
    x = np.random.default_rng(0).standard_normal((count, *shape), np.float32)
    return {"x": x, "y": x.reshape(count, -1, shape[-1])[:, :, :classes].sum(1).argmax(1)}


def words(count: int, length: int, vocabulary: int) -> dict[str, np.ndarray]:
    """Ids as unevenly frequent as words are."""
    x = (vocabulary ** np.random.default_rng(0).random((count, length))).astype(np.int64)
    return {"x": x, "y": (x < 30).sum(1) % 4}


def sentences(count: int, usual_length: int) -> dict[str, np.ndarray]:
    lengths = np.random.default_rng(1).lognormal(np.log(usual_length), 0.5, count).clip(2, 60).astype(np.int64)
    x = words(count, 60, 5000)["x"]
    return {"x": x, "y": x[:, 0] % 4, "lengths": lengths}


def class_and_number(count: int, width: int) -> dict[str, np.ndarray]:
    """A fifth of the classes are missing."""
    x, kind = noise(count, (width,), 5).values()
    return {"x": x, "kind": np.where(np.arange(count) % 5, kind, -1), "amount": x[:, 5:8].sum(1, keepdims=True)}


def sentence_pairs(count: int, usual_length: int) -> dict[str, np.ndarray]:
    """Each answer has half of its question's words."""
    x, _, lengths = sentences(count, usual_length).values()
    return {"x": x, "answers": np.where(np.arange(x.shape[1]) % 2, x, x[::-1]), "lengths": lengths}


def next_words(count: int, length: int = 35, vocabulary: int = 10_000) -> dict[str, np.ndarray]:
    text = words(count, length + 1, vocabulary)["x"]
    return {"x": text[:, :-1].copy(), "y": text[:, 1:].copy()}


DATA = {
    "mlp_accum": lambda: digits(60_000),
    "mlp": lambda: digits(60_000),
    "lenet": lambda: digits(19_200),
    "lstm": lambda: noise(4096, (32, 64), 4),
    "sparse": lambda: words(102_400, 20, 1_000_000),
    "wide_mlp": lambda: noise(5120, (1024,), 10),
    "resnet": lambda: pictures(1024, 1),
    "resnet18": lambda: pictures(128, 4),
    "gpt": lambda: next_words(720, 64, 65),
    "minilm": lambda: sentences(768, 12),
    "depthwise": lambda: noise(1024, (3, 32, 32), 10),
    "gru_text": lambda: sentences(1024, 16),
    "word_model": lambda: next_words(160),
    "odd_sizes": lambda: noise(30_000, (301,), 33),
    "two_outputs": lambda: class_and_number(51_200, 40),
    "contrastive": lambda: sentence_pairs(384, 12),
    "batch_1": lambda: digits(3000),
    "large_pictures": lambda: noise(8, (3, 256, 256), 10),
    "wide_rows": lambda: noise(2048, (4096,), 10),
    "long_sequences": lambda: noise(8, (1024, 1024), 10),
}


def distinct_rows(table_rows: int) -> dict[str, np.ndarray]:
    """Batches of 128 × 20 ids, all different, from all over the table."""
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.choice(table_rows, (128, 20), replace=False) for _ in range(800)])
    return {"x": x, "y": x[:, 0] % 4}


SIZED = {
    "distinct_rows": distinct_rows,
    "steps": lambda steps: noise(256, (steps, 64), 4),
    "digits": digits,
    "one_sequence": lambda steps: noise(1, (steps, 128), 4),
}

if __name__ == "__main__":
    path, name, *size = sys.argv[1:]
    np.savez(path, **(SIZED[name](int(size[0])) if size else DATA[name]()))
