"""From the two vectors of each example: the contrastive loss of a whole window, its gradients, and ranks."""

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.nn.losses import SMALLEST_NORM
from trainctl.nn.network import Network

_SCORES_AT_ONCE = 1 << 18  # a block stays in the cache, and memory grows with the window and not with its square


def check_pair(network: Network) -> None:
    (one, first), (other, second) = ((name, node.shape) for name, node in network.output_nodes.items())
    if first != second or first.kind != "vector":
        raise ConfigError(
            f"compares two vectors of one size, but {one} is {first} and {other} is {second}. Pool any steps, and end "
            "both with as many units.",
            ("loss", "layers"),
        )


def _norms(vectors: Array) -> Array:
    return np.asarray(np.sqrt(np.square(vectors, dtype=np.float64).sum(1, keepdims=True) + SMALLEST_NORM**2))


def ranks(first: Array, second: Array, keys: Array) -> Array:
    """For each first vector, how many others are at least as near as its own second. Those of one key count once."""
    _, kept, own = np.unique(keys, return_index=True, return_inverse=True)
    found, step = np.empty(len(first), np.int64), max(_SCORES_AT_ONCE // len(kept), 64)
    with np.errstate(all="ignore"):
        candidates = (second[kept] / _norms(second[kept])).astype(np.float32)
        for rows in (slice(start, start + step) for start in range(0, len(first), step)):
            scores = first[rows] @ candidates.T
            farther = scores < np.take_along_axis(scores, own[rows, None], axis=1)
            found[rows] = len(kept) - 1 - np.count_nonzero(farther, axis=1)
    return found


def contrast(first: Array, second: Array, scale: float, factors: Array | None) -> tuple[Array, Array, Array]:
    """Each example's loss; and for both (examples, width) arrays, the gradient of Σ `factors` × losses.

    Without `factors` the gradients are not worked out.
    """
    with np.errstate(all="ignore"):  # the update reports a NaN
        norms = _norms(first), _norms(second)
        a, b = ((x / norm).astype(np.float32) for x, norm in zip((first, second), norms, strict=True))
        losses, da, db = np.empty(len(a), np.float32), np.zeros_like(a), np.zeros_like(b)
        step = max(_SCORES_AT_ONCE // len(a), 16)
        for start in range(0, len(a), step):
            rows = slice(start, start + step)
            scores = np.float32(scale) * a[rows] @ b.T  # (rows, examples)
            own = np.arange(len(scores)), start + np.arange(len(scores))
            scores -= scores.max(1, keepdims=True)
            gaps, powers = scores[own], np.exp(scores, out=scores)
            # The others' share is summed apart, as 1 − p would lose its digits once the pairs are well matched.
            powers[own] = 0
            others = powers.sum(1)
            totals = others + np.exp(gaps)
            losses[rows] = np.log(totals) - gaps
            if factors is not None:
                powers[own] = -others
                powers *= (scale * factors[rows] / totals).astype(np.float32)[:, None]
                da[rows] = powers @ b
                db += powers.T @ a[rows]
        for gradient, unit, norm in zip((da, db), (a, b), norms, strict=True):  # back through the normalisation
            gradient -= unit * (gradient * unit).sum(1, keepdims=True)
            gradient /= norm
    return losses, da, db
