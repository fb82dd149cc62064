"""The sums and counts over a set of targets from which every metric follows, however the targets were batched."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import fields

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError

_PER_TARGET = ("scores", "example", "truth", "guess", "losses", "weights")


def _no_counts() -> Array:
    return np.zeros(0, np.int64)


class Tally(msgspec.Struct):
    """Labels that training never saw are in `unseen`, `predicted` and the per-target arrays, and in nothing else.

    Where examples have weights, all but `targets` is weighted. A tally of several outputs has one of `parts` for each,
    and of its own only their summed `targets` and `loss_sum`.
    """

    targets: int = 0
    loss_sum: float = 0.0
    log_loss_sum: float = 0.0  # without class weights or smoothing
    # For each class. One sigmoid output is two classes, and so is each of several yes-or-no outputs.
    hits: Array = msgspec.field(default_factory=_no_counts)
    predicted: Array = msgspec.field(default_factory=_no_counts)
    actual: Array = msgspec.field(default_factory=_no_counts)
    unseen: float = 0
    top_k_hits: dict[int, float] = {}
    column_sums: Array = msgspec.field(
        default_factory=lambda: np.zeros((4, 0))
    )  # Σerror², Σ|error|, Σy, Σy² per output
    # For each target, where asked for. With numeric labels, `truth` and `guess` have a column per output.
    scores: Array | None = None  # the second class's margin
    example: Array | None = None
    truth: Array | None = None
    guess: Array | None = None
    losses: Array | None = None
    weights: Array | None = None
    entities: Array | None = None  # of tags: those found exactly, those guessed, and those that there are
    bounds: Array | None = None  # (2, columns), once an interval is decided: the labels that it holds, and Σwidth
    weight_sum: float | None = None  # None without weights
    parts: list["Tally"] = []

    @property
    def total_weight(self) -> float:
        return self.targets if self.weight_sum is None else self.weight_sum

    @property
    def by_output(self) -> list["Tally"]:
        return self.parts or [self]

    def mean_loss(self, weights: Sequence[float]) -> float | None:
        """Σ weight × each output's mean. One with no targets adds nothing. None if that is no finite number."""
        means = [
            weight * own.loss_sum / own.targets
            for weight, own in zip(weights, self.by_output, strict=True)
            if own.total_weight
        ]
        return sum(means) if means and math.isfinite(sum(means)) else None

    @classmethod
    def of_outputs(cls, parts: list["Tally"]) -> "Tally":
        if len(parts) == 1:
            return parts[0]
        return cls(sum(part.targets for part in parts), sum(part.loss_sum for part in parts), parts=parts)

    @classmethod
    def total(cls, tallies: Sequence["Tally"]) -> "Tally":
        """The sum of one objective's tallies over different targets."""
        if not tallies:
            return cls()
        if tallies[0].parts:
            return cls.of_outputs([cls.total(own) for own in zip(*(t.parts for t in tallies), strict=True)])
        joined: dict[str, Any] = {
            "parts": [],
            "top_k_hits": {k: sum(t.top_k_hits[k] for t in tallies) for k in tallies[0].top_k_hits},
        }
        for name in (item.name for item in fields(cls) if item.name not in joined):
            parts = [getattr(tally, name) for tally in tallies]
            if parts[0] is not None:
                joined[name] = np.concatenate(parts) if name in _PER_TARGET else sum(parts)
        return cls(**joined)

    def to_arrays(self) -> dict[str, Array]:
        if self.parts:
            return {f"{i}.{name}": own for i, part in enumerate(self.parts) for name, own in part.to_arrays().items()}
        values = {item.name: getattr(self, item.name) for item in fields(self) if item.name != "parts"}
        values["top_k_hits"] = np.array(sorted(self.top_k_hits.items()), self.hits.dtype).reshape(-1, 2)
        return {name: np.atleast_1d(value) for name, value in values.items() if value is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Tally":
        parts = defaultdict[str, dict[str, Array]](dict)
        for place, _, name in (key.partition(".") for key in arrays if "." in key):
            parts[place][name] = arrays[f"{place}.{name}"]
        if parts:
            return cls.of_outputs([cls.from_arrays(parts[str(place)]) for place in range(len(parts))])
        try:
            shape, count = arrays["hits"].size, float if "weight_sum" in arrays else int
            given: dict[str, Any] = {
                "entities": np.array(arrays["entities"], float).reshape(3) if "entities" in arrays else None,
                "targets": int(arrays["targets"].item()),
                "unseen": count(arrays["unseen"].item()),
                "weight_sum": float(arrays["weight_sum"].item()) if count is float else None,
                **{name: float(arrays[name].item()) for name in ("loss_sum", "log_loss_sum")},
                **{name: np.array(arrays[name], count).reshape(shape) for name in ("hits", "predicted", "actual")},
                **{name: np.array(arrays[name]) for name in _PER_TARGET if name in arrays},
                "top_k_hits": {int(k): count(hits) for k, hits in arrays["top_k_hits"].reshape(-1, 2)},
                "column_sums": np.array(arrays["column_sums"], np.float64).reshape(4, -1),
            }
            return cls(**given)
        except (KeyError, ValueError, OverflowError) as problem:
            raise UsageError(
                f"The epoch's running metrics are incomplete or have the wrong shape ({problem})."
            ) from None
