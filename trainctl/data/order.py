"""Seeded orders: an epoch's, and the one that picks the validation split.

They come from a hash of (seed, position), not from NumPy's generators, whose streams may change between versions.
"""

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.examples import Examples

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_WINDOWS_SORTED_TOGETHER = 16  # more would group lengths better, and shuffle less
_EXAMPLES, _WINDOWS, _SPLIT = range(3)


def _mix(keys: Array) -> Array:
    """SplitMix64's finaliser, in place."""
    keys ^= keys >> np.uint64(30)
    keys *= np.uint64(0xBF58476D1CE4E5B9)
    keys ^= keys >> np.uint64(27)
    keys *= np.uint64(0x94D049BB133111EB)
    keys ^= keys >> np.uint64(31)
    return keys


def _permutation(count: int, *seeds: int) -> Array:
    state = 0
    for seed in seeds:
        state = int(_mix(np.array([(state + int(seed) + _GOLDEN) & _MASK], np.uint64))[0])
    positions = np.arange(count, dtype=np.uint64)
    keys = _mix(positions * np.uint64(_GOLDEN) + np.uint64(state))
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
    order = _permutation(count, _EXAMPLES, seed, epoch)
    lengths = longest_lengths(examples) if buckets else None
    whole = count - count % window
    if lengths is not None and whole and lengths.min() < lengths.max():
        pools = np.arange(whole) // (window * _WINDOWS_SORTED_TOGETHER)
        by_length = np.argsort(pools * (lengths.max() + 1) + lengths[order[:whole]], kind="stable")
        windows = order[by_length].reshape(-1, window)
        order[:whole] = windows[_permutation(len(windows), _WINDOWS, seed, epoch)].ravel()
    chosen: Array = examples.indices[order]
    return chosen


def hold_out(count: int, fraction: float, seed: int, classes: Array | None) -> tuple[Array, Array]:
    """The indices to train on and those held out, both in file order. Every class stays in training."""
    wanted = min(max(round(count * fraction), 1), count - 1)
    order = _permutation(count, _SPLIT, seed)
    held = np.zeros(count, bool)
    if classes is None:
        held[order[:wanted]] = True
    else:
        groups = classes[order].astype(np.int64) + 1  # -1 is a group too
        if groups.max() >= 2**16:
            groups = np.unique(groups, return_inverse=True)[1]
        sizes = np.bincount(groups)
        by_group = np.argsort(groups.astype(np.min_scalar_type(len(sizes))), kind="stable")  # small types sort faster
        starts = np.cumsum(sizes) - sizes
        quotas = _quotas(sizes, wanted, by_group[starts.clip(max=count - 1)])
        held[order[by_group[np.arange(count) < np.repeat(starts + quotas, sizes)]]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def deal_folds(count: int, folds: int, seed: int, classes: Array | None) -> Array:
    """Each example's fold. Sizes differ by at most one, and so do the numbers of each class."""
    order = _permutation(count, _SPLIT, seed)
    if classes is not None:  # by each class's first draw, so that class numbers do not matter
        _, first_drawn, groups = np.unique(classes[order], return_index=True, return_inverse=True)
        order = order[np.argsort(first_drawn[groups.ravel()], kind="stable")]
    fold_of = np.empty(count, np.uint8)
    fold_of[order] = np.arange(count) % folds
    return fold_of


def _quotas(sizes: Array, wanted: int, first_drawn: Array) -> Array:
    """Share `wanted` among the classes by largest remainder. Ties go by the draw, so class numbers do not matter."""
    quotas, remainders = np.divmod(sizes * wanted, sizes.sum())
    by_claim = np.lexsort((first_drawn, -remainders))
    while (left := wanted - quotas.sum()) and len(open_classes := by_claim[(quotas < sizes - 1)[by_claim]]):
        quotas[open_classes[:left]] += 1
    return np.asarray(quotas)
