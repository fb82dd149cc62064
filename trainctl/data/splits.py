"""Seeded draws of a validation split or of folds, in proportion to the classes."""

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.shuffling import SPLIT, permutation

TRAINING = 255  # in place of a fold: the example is never held out


def assign(
    count: int,
    fraction: float,
    folds: int,
    seed: int,
    classes: Array | None,
    groups: Array | None,
    trained: Array | None,
) -> Array:
    """Each example's fold, as uint8. Without `folds`, fold 0 is the validation split.

    `groups` has the first row of each row's group. `trained` has -1 for an example that init_from's model did not
    train on, and otherwise the only fold that it may be in.
    """
    rows, result = np.arange(count), np.full(count, -1)
    groups = rows if groups is None else groups
    if trained is not None:
        np.maximum.at(result, groups, trained)
    if len(free := np.flatnonzero((groups == rows) & (result < 0))):
        own = None if classes is None else classes[free]
        share = fraction * np.count_nonzero(groups == rows) / len(free)  # of all, as far as the free ones allow
        if folds:
            result[free] = deal_folds(len(free), folds, seed, own)
        elif share >= 0.9 and trained is not None:
            result[free] = 0
        else:
            result[free] = np.where(draw_validation(len(free), share, seed, own), 0, TRAINING)
    return result[groups].astype(np.uint8)


def joined_groups(one: Array, other: Array) -> Array:
    """Rows that are together in either way. Each has the first row of its group, as the arguments do."""
    groups = np.minimum(one, other)
    while True:
        before = groups
        for grouping in (one, other):
            np.minimum.at(firsts := groups.copy(), grouping, groups)
            groups = firsts[firsts[grouping]]
        if (groups == before).all():
            return groups


def draw_validation(count: int, fraction: float, seed: int, classes: Array | None) -> Array:
    """Whether each is held out. Every class stays in training."""
    wanted = min(max(round(count * fraction), 1), count - 1)
    order = permutation(count, SPLIT, seed)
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
    return held


def deal_folds(count: int, folds: int, seed: int, classes: Array | None) -> Array:
    """Each example's fold. Sizes differ by at most one, and so do the numbers of each class."""
    order = permutation(count, SPLIT, seed)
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
