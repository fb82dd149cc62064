"""The order of an epoch's examples."""

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.examples import Examples, longest_lengths
from trainctl.core.shuffling import EXAMPLES, WINDOWS, permutation

_WINDOWS_SORTED_TOGETHER = 16  # more would group lengths better, and shuffle less


def epoch_order(
    examples: Examples, seed: int, epoch: int, window: int, shuffle: bool, buckets: tuple[int, ...] | None
) -> Array:
    """Column indices (int64), each example once. Consecutive runs of `window` are the windows, the short one last.

    With buckets, windows hold similar lengths. Where the buckets' edges lie does not change the order.
    """
    if not shuffle:
        return examples.indices.astype(np.int64)
    count = len(examples)
    order = permutation(count, EXAMPLES, seed, epoch)
    lengths = longest_lengths(examples) if buckets else None
    whole = count - count % window
    if lengths is not None and whole and lengths.min() < lengths.max():
        pools = np.arange(whole) // (window * _WINDOWS_SORTED_TOGETHER)
        by_length = np.argsort(pools * (lengths.max() + 1) + lengths[order[:whole]], kind="stable")
        windows = order[by_length].reshape(-1, window)
        order[:whole] = windows[permutation(len(windows), WINDOWS, seed, epoch)].ravel()
    chosen: Array = examples.indices[order]
    return chosen
