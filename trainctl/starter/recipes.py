"""The layers and the training that suit each kind of data, by its size alone. benchmarks/tables.py scores the first."""

import math
import re
from collections.abc import Sequence
from typing import Literal

from trainctl.data.needs import DEFAULT_INPUT
from trainctl.starter.draft import Draft, Layer, Training, unused

_UNSPACED = re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")  # Thai to Chinese
_WORD_FEATURES = ("pair", "prefix4", "suffix3")
_FEW_PHOTOS = 1000
_SMALL_TABLE = 10_000  # rows
_MOST_ROWS_IN_FOLDS = 200_000  # beyond it, one network learns more in the same time


def for_table(draft: Draft, rows: int) -> None:
    folds = 0 if rows > _MOST_ROWS_IN_FOLDS else 5 if rows > _SMALL_TABLE else 10
    batch = min(max(2 ** round(math.log2(rows / 100)), 32 if rows > 400 else 16), 256)
    updates = 4000 if rows > _SMALL_TABLE else 2000
    draft.training = Training(0.0025, updates, epochs=(8, 100), batch=batch, folds=folds, beta2=0.95, wd=1)


def number_layers(draft: Draft, rows: int, columns: int) -> list[Layer]:
    """For a vector of measurements."""
    bins, importance = (unused(name, draft.input_columns) for name in ("bins", "importance"))
    decay = 0 if columns < 30 else 0.3 if columns < 100 else 1  # among few columns, it would cost their interactions
    reason = "finds the useful bins early" + ", and lets the others fade" * bool(decay)
    draft.rules.append(({"match": f"{importance}.*", "lr_mult": 20, "wd_mult": decay}, reason))
    return [
        {"type": "quantile_bins", "name": bins, "inputs": [DEFAULT_INPUT], "bins": min(max(rows // 150, 4), 48)},
        {"type": "scale", "name": importance, "per_feature": True},
    ]


def dense_layers(loss: str, count: int = 3) -> list[Layer]:
    """Sharp bends did better on amounts, and smooth ones on probabilities."""
    return [{"type": "dense", "units": 128, "activation": "relu" if loss == "mse" else "gelu"}] * count


def lacks_spaces(texts: list[str]) -> bool:
    """Whether they are mostly in a script that puts no spaces between its words."""
    joined = "".join("".join(texts).split())
    return 3 * len(_UNSPACED.findall(joined)) > len(joined)


def for_text(draft: Draft, texts: int, by_character: bool) -> None:
    if by_character:
        draft.set("tokens", "char", "the text is not in words with spaces between them")
    draft.data |= {"lowercase": True, "max_vocabulary": 30000}
    draft.training = Training(updates=1000, epochs=(3, 30), folds=5 if texts < 20_000 else 0)


def word_layers(text: str, name: str, features: Sequence[str]) -> list[Layer]:
    """From a text to the sequence `name`, of a vector for each word."""
    inputs = {f"{name}_ids": text} | {f"{name}_{feature}": f"{text}.{feature}" for feature in features}
    tables = [{"type": "embedding", "name": own, "inputs": [read], "output_dim": 64} for own, read in inputs.items()]
    return [*tables, {"type": "add", "inputs": list(inputs)}, {"type": "dropout", "name": name, "rate": 0.4}]


def text_layers(text: str, name: str, by_character: bool) -> list[Layer]:
    """From a text to the vector `name`."""
    words, phrases, mean = (f"{name}_{part}" for part in ("words", "phrases", "mean"))
    return [
        *word_layers(text, words, _WORD_FEATURES[:1] if by_character else _WORD_FEATURES),
        *phrase_layers(phrases),
        {"type": "global_avg_pool", "name": mean, "inputs": [words]},
        {"type": "concat", "inputs": [phrases, mean]},
        {"type": "dropout", "name": name, "rate": 0.4},
    ]


def phrase_layers(name: str) -> list[Layer]:
    convolution = {"type": "conv1d", "channels": 128, "kernel": 3, "padding": "same", "activation": "relu"}
    return [convolution, {"type": "global_max_pool", "name": name}]


def tagging_layers() -> list[Layer]:
    return [{"type": "lstm", "hidden_size": 64, "bidirectional": True}, {"type": "dropout", "rate": 0.2}]


def for_series(draft: Draft, linear_input: str | None, change: float) -> None:
    """For one target, or one class, of a whole sequence. `linear_input` is the layer that feeds a linear model.

    `change` is about what that model will miss, as a share of the target's spread.
    """
    draft.layers = [{"type": "gru", "inputs": [DEFAULT_INPUT], "hidden_size": 32}, {"type": "last_step"}]
    draft.training = Training(0.005, updates=2500, epochs=(5, 40), wd=0.3)
    if linear_input is None:
        return
    draft.layers += [
        {"type": "dense", "name": "correction", "units": "auto"},
        {"type": linear_input, "inputs": [DEFAULT_INPUT]},
        {"type": "dense", "name": "linear", "units": "auto"},
        {"type": "add", "name": "output", "inputs": ["linear", "correction"]},
    ]
    draft.has_output = True
    draft.rules += [
        ({"match": "linear.*", "init": "least_squares", "grad_req": "null"}, "the best linear model, frozen"),
        (
            {"match": "correction.*", "init": "zeros", "lr_mult": float(f"{min(max(change, 0.01), 1):.1g}")},
            "learns what the linear model misses",
        ),
    ]


def for_images(draft: Draft, side: int, count: int, kind: Literal["photos", "drawings", "arrays"]) -> None:
    """A mirrored digit or letter has another meaning, and in an array even a pixel's place may have one."""
    is_scarce = kind == "photos" and count < _FEW_PHOTOS
    if kind == "photos":
        draft.layers = [{"type": "random_flip"}, {"type": "random_crop", "padding": min(2, side - 1), "min_side": 0.5}]
    elif kind == "drawings" and side >= 24:
        draft.layers = [{"type": "random_crop", "padding": 1}]
    for block in range(min(max(math.ceil(math.log2(side / 4)), 1), 4)):
        channels = (8 if is_scarce else 16) * 2**block
        convolution = {"type": "conv2d", "channels": channels, "kernel": 3, "padding": "same"}
        pooling = [{"type": "max_pool2d", "size": 2}] if side > 1 else []
        draft.layers += [convolution, {"type": "batch_norm"}, *pooling, {"type": "activation", "function": "relu"}]
    draft.training = Training(0.005, updates=2000, epochs=(4, 60), wd=0.05)
    if kind == "photos":  # the scores of a few augmented epochs jump about, and the last is as good as any
        draft.layers.append({"type": "global_avg_pool"})
        draft.training = draft.training._replace(epochs=(20, 60), folds=5 if is_scarce else 0, stops_early=False)
    draft.layers.append({"type": "dropout", "rate": 0.2})
