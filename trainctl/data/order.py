"""Seeded orders: an epoch's, and the one that picks the validation split.

They come from a hash of (seed, position), not from NumPy's generators, whose streams may change between versions.
"""

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.examples import Examples

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_WINDOWS_SORTED_TOGETHER = 16  # more would group lengths better, and shuffle less
_EXAMPLES, _WINDOWS, SPLIT = range(3)


def mix(keys: Array) -> Array:
    """SplitMix64's finaliser, in place."""
    keys ^= keys >> np.uint64(30)
    keys *= np.uint64(0xBF58476D1CE4E5B9)
    keys ^= keys >> np.uint64(27)
    keys *= np.uint64(0x94D049BB133111EB)
    keys ^= keys >> np.uint64(31)
    return keys


def permutation(count: int, *seeds: int) -> Array:
    state = 0
    for seed in seeds:
        state = int(mix(np.array([(state + int(seed) + _GOLDEN) & _MASK], np.uint64))[0])
    positions = np.arange(count, dtype=np.uint64)
    keys = mix(positions * np.uint64(_GOLDEN) + np.uint64(state))
    # With the position in each key's low bits, a plain sort does the work of a slower argsort.
    low_bits = (1 << count.bit_length()) - 1
    keys &= np.uint64(_MASK - low_bits)
    keys |= positions
    keys.sort()
    keys &= np.uint64(low_bits)
    return keys.view(np.int64)


def longest_lengths(examples: Examples) -> Array | None:
    """Each example's length, the longest of its inputs'; None without sequences."""
    lengths = [column.lengths[examples.indices] for column in examples.inputs.values() if column.lengths is not None]
    return np.max(lengths, axis=0) if lengths else None


def epoch_order(
    examples: Examples, seed: int, epoch: int, window: int, shuffle: bool, buckets: tuple[int, ...] | None
) -> Array:
    """Column indices (int64), each example once. Consecutive runs of `window` are the windows, the short one last.

    With buckets, windows hold similar lengths. Where the buckets' edges lie does not change the order.
    """
    if not shuffle:
        return examples.indices.astype(np.int64)
    count = len(examples)
    order = permutation(count, _EXAMPLES, seed, epoch)
    lengths = longest_lengths(examples) if buckets else None
    whole = count - count % window
    if lengths is not None and whole and lengths.min() < lengths.max():
        pools = np.arange(whole) // (window * _WINDOWS_SORTED_TOGETHER)
        by_length = np.argsort(pools * (lengths.max() + 1) + lengths[order[:whole]], kind="stable")
        windows = order[by_length].reshape(-1, window)
        order[:whole] = windows[permutation(len(windows), _WINDOWS, seed, epoch)].ravel()
    chosen: Array = examples.indices[order]
    return chosen
