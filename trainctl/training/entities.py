"""Entities in tagged sentences, as conlleval reads them: B- and S- start one, and so does an I- that continues none."""

from collections.abc import Sequence

import numpy as np

from trainctl.core.arrays import Array


def are_entity_tags(names: Sequence[str] | None) -> bool:
    return any(name.startswith("B-") for name in names or ())


def spans(names: Sequence[str], tags: Array, sentences: Array) -> Array:
    """(entities, 3): the first and the last word, and the type. `tags` index `names`, and each word has its sentence.

    A negative tag is one that training lacked. A run of those is an entity of a type that no guess has.
    """
    marks = [name[0] if name[:2] in ("B-", "I-", "E-", "S-") else "O" for name in names]
    kinds = np.unique([name[2:] for name in names], return_inverse=True)[1]
    places = np.where(tags < 0, len(names), tags)
    mark, kind = np.array([*marks, "I"])[places], np.r_[kinds, -1][places]
    inside, goes_on = mark != "O", np.zeros(len(tags) + 1, bool)  # whether a word continues the one before
    goes_on[1:-1] = np.isin(mark[1:], ["I", "E"]) & np.isin(mark[:-1], ["B", "I"])
    goes_on[1:-1] &= (kind[1:] == kind[:-1]) & (sentences[1:] == sentences[:-1])
    firsts, lasts = np.flatnonzero(inside & ~goes_on[:-1]), np.flatnonzero(inside & ~goes_on[1:])
    return np.c_[firsts, lasts, kind[firsts]]


def entity_counts(names: Sequence[str], truth: Array, guess: Array, sentences: Array, weights: Array | None) -> Array:
    """How many entities were found exactly, how many were guessed, and how many there are."""
    true, guessed = (spans(names, tags, sentences) for tags in (truth, guess))
    _, here, there = np.intersect1d(true[:, 0], guessed[:, 0], assume_unique=True, return_indices=True)
    found = true[here][(true[here] == guessed[there]).all(axis=1)]
    return np.array(
        [len(own) if weights is None else weights[own[:, 0]].sum() for own in (found, guessed, true)], float
    )
