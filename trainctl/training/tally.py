"""The sums and counts over a set of targets from which every metric follows, however the targets were batched."""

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
    """Labels that training never saw are in `unseen`, `predicted` and the per-target arrays, and in nothing else."""

    targets: int = 0
    loss_sum: float = 0.0
    log_loss_sum: float = 0.0  # without class weights or smoothing
    # For each class. One sigmoid output is two classes, and so is each of several yes-or-no outputs.
    hits: Array = msgspec.field(default_factory=_no_counts)
    predicted: Array = msgspec.field(default_factory=_no_counts)
    actual: Array = msgspec.field(default_factory=_no_counts)
    unseen: int = 0
    top_k_hits: dict[int, int] = {}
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

    @classmethod
    def total(cls, tallies: Sequence["Tally"]) -> "Tally":
        """Of one objective's tallies over different targets."""
        if not tallies:
            return cls()
        joined: dict[str, Any] = {
            "top_k_hits": {k: sum(t.top_k_hits[k] for t in tallies) for k in tallies[0].top_k_hits}
        }
        for name in (item.name for item in fields(cls) if item.name not in joined):
            parts = [getattr(tally, name) for tally in tallies]
            if parts[0] is not None:
                joined[name] = np.concatenate(parts) if name in _PER_TARGET else sum(parts)
        return cls(**joined)

    def to_arrays(self) -> dict[str, Array]:
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        values["top_k_hits"] = np.array(sorted(self.top_k_hits.items()), np.int64).reshape(-1, 2)
        return {name: np.atleast_1d(value) for name, value in values.items() if value is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Tally":
        try:
            shape = arrays["hits"].size
            given: dict[str, Any] = {
                **{name: int(arrays[name].item()) for name in ("targets", "unseen")},
                **{name: float(arrays[name].item()) for name in ("loss_sum", "log_loss_sum")},
                **{name: np.array(arrays[name], np.int64).reshape(shape) for name in ("hits", "predicted", "actual")},
                **{name: np.array(arrays[name]) for name in _PER_TARGET if name in arrays},
                "top_k_hits": {int(k): int(hits) for k, hits in arrays["top_k_hits"].reshape(-1, 2)},
                "column_sums": np.array(arrays["column_sums"], np.float64).reshape(4, -1),
            }
            return cls(**given)
        except (KeyError, ValueError, OverflowError) as problem:
            raise UsageError(
                f"The epoch's running metrics are incomplete or have the wrong shape ({problem})."
            ) from None
