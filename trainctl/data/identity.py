"""A 64-bit key for each row, from its values as they were read. Keys show changed data, copies, and rows trained on.

They do not depend on what is fitted, on the file's format, or on the order of its columns.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.examples import Column
from trainctl.core.shuffling import GOLDEN, mix
from trainctl.data.batch import Batch, Strings
from trainctl.data.encoders.text import TextEncoder
from trainctl.data.forecast import SERIES
from trainctl.data.pipeline import Pipeline, slot
from trainctl.data.spelling import column_keys

_WORDS_AT_ONCE = 2**16
_CHANCE = 0.01  # a row is a copy if its columns, drawn apart, would give it less often than this
_WEIGHED_VALUES = 64
_FEW_REPEATS = 3


class TrainedRows(NamedTuple):
    """The rows that a model has learnt from."""

    keys: Array  # uint64
    folds: Array  # uint8: the fold that each was held out in, or splits.TRAINING


class Keys(NamedTuple):
    inputs: Array  # uint64, for each row
    labels: Array

    @classmethod
    def of(cls, batch: Batch, pipeline: Pipeline) -> "Keys":
        if pipeline.forecast and (pipeline.forecast.series or pipeline.summary):
            return cls._of_series(batch, pipeline)
        inputs, targets = dict[str, Any](), pipeline.target_encoders
        for encoder in pipeline.input_encoders:
            values = batch.columns[slot("input", encoder)]
            is_folded = isinstance(encoder, TextEncoder) and encoder.lowercase
            inputs[encoder.column] = values.renamed(str.lower) if is_folded else values
        labels = {str(place): batch.columns[slot("target", found)] for place, found in enumerate(targets)}
        return cls(row_keys(inputs, batch.size), row_keys(labels, batch.size))

    @classmethod
    def _of_series(cls, batch: Batch, pipeline: Pipeline) -> "Keys":
        """A row's series and time count too. Its targets are among its inputs."""
        series, keys = batch.columns[SERIES], np.empty(batch.size, np.uint64)
        names = row_keys(
            {name: Strings.of(map(str, cells)) for name, cells in series.names.items()}, len(series.firsts)
        )
        for first in range(0, batch.size, 8 * _WORDS_AT_ONCE):
            rows = slice(first, min(first + 8 * _WORDS_AT_ONCE, batch.size))
            columns = {name: batch.columns[name][rows] for name in pipeline.slots(False) if name in batch.columns}
            keys[rows] = row_keys(columns | {SERIES: names[series.of(np.r_[rows])]}, rows.stop - first)
        return cls(keys, np.broadcast_to(np.uint64(0), batch.size))

    @property
    def rows(self) -> Array:
        return self.inputs + self.labels


def _keys_of(names: Iterable[str]) -> Array:
    return np.fromiter((hashlib.blake2s(name.encode("utf-8", "replace")).digest() for name in names), "S8").view("<u8")


def _odd(count: int) -> Array:
    return mix(np.arange(1, count + 1, dtype=np.uint64) * np.uint64(GOLDEN)) | np.uint64(1)


def row_keys(columns: Mapping[str, Any], count: int) -> Array:
    keys, part = np.zeros(count, np.uint64), np.empty(count, np.uint64)
    weights = _keys_of(column_keys(name)[1] for name in columns) | np.uint64(1)
    for weight, values in zip(weights, columns.values(), strict=True):
        words = values.view(np.uint64) if isinstance(values, np.ndarray) else _value_keys(values)[:count]
        np.right_shift(words, np.uint64(32), out=part)  # a product alone would lose changes in the high bits
        part ^= words
        part *= weight
        keys += part
    return mix(keys)


def _value_keys(values: Strings | Column) -> Array:
    if not isinstance(values, Strings):
        if values.lengths is None or values.starts is None:
            return _array_keys(values.values)
        return _sequence_keys(lambda steps: _array_keys(values.values[steps]), values.starts, values.lengths)
    names = _keys_of(values.names)
    if values.lengths is None:
        return names.take(values.codes)
    starts = np.cumsum(values.lengths) - values.lengths
    return _sequence_keys(lambda steps: names.take(values.codes[steps]), starts, values.lengths)


def _sequence_keys(keys_of: Callable[[slice], Array], starts: Array, lengths: Array) -> Array:
    """Each step is weighed by its place in its sequence. Padding is left out."""
    keys, count = np.empty(len(starts), np.uint64), _WORDS_AT_ONCE // max(int(lengths.mean()), 1) + 1
    for first in range(0, len(starts), count):
        own = slice(first, first + count)
        begins, ends = starts[own] - starts[first], starts[own] - starts[first] + lengths[own]
        steps = keys_of(slice(starts[first], starts[first] + ends[-1]))
        places = np.arange(len(steps)) - np.repeat(begins, np.diff(begins, append=len(steps)))
        sums = np.r_[np.uint64(0), np.cumsum(mix(steps + places.astype(np.uint64) * np.uint64(GOLDEN)))]
        keys[own] = sums[ends] - sums[begins]
    return keys


def _array_keys(values: Array) -> Array:
    """In blocks, since a memory-mapped array may be larger than memory."""
    rows = values.reshape(len(values), -1).view(np.uint8)
    rows = rows.view(next(kind for kind in ("u8", "u4", "u2", "u1") if rows.shape[1] % int(kind[1]) == 0))
    keys, weights, step = np.empty(len(rows), np.uint64), _odd(rows.shape[1]), _WORDS_AT_ONCE // rows.shape[1] + 1
    for start in range(0, len(rows), step):
        words = rows[start : start + step].astype(np.uint64, copy=False)
        keys[start : start + step] = np.einsum("ij,j->i", words ^ (words >> np.uint64(32)), weights)
    return keys


def first_rows(keys: Array) -> tuple[Array, Array]:
    """For each row, the first that has its key, and how many have it."""
    order = np.argsort(keys)  # several times quicker than the stable sort of np.unique
    starts = np.flatnonzero(np.r_[True, np.diff(keys[order]) != 0])
    kinds, counts = np.empty(len(keys), np.int32), np.diff(starts, append=len(keys))
    kinds[order] = np.repeat(np.arange(len(starts), dtype=np.int32), counts)
    return np.minimum.reduceat(order, starts)[kinds], counts[kinds]


def are_rare(counts: Array) -> Array:
    """For each row, from how many are equal to it. A commoner row is a usual case, such as all zeros."""
    return counts <= max(len(counts) / 12, 5)


def copies(keys: Keys, columns: Sequence[Any]) -> Array | None:
    """For each row, the first of those that it is a copy of; None if there are no copies.

    Equal rows are not always copies: three columns of yes or no allow only eight kinds of row.
    """
    inputs, labels = keys
    if np.diff(np.sort(inputs)).all():
        return None
    rows, (firsts, counts) = np.arange(len(inputs)), first_rows(inputs)
    agreeing = counts.copy()  # at the first row of each kind: on its commonest label
    if len(mixed := np.flatnonzero(np.bincount(firsts, labels != labels[firsts], len(rows))[firsts])):
        agreeing[mixed] = 0
        np.maximum.at(agreeing, firsts[mixed], first_rows(keys.rows[mixed])[1])
    mostly_agree = (agreeing >= 0.75 * counts) | (counts <= _FEW_REPEATS)
    repeated = np.flatnonzero((firsts == rows) & (counts > 1) & are_rare(counts) & mostly_agree)
    chances, all_agree = np.full(len(repeated), np.log(len(rows))), (agreeing == counts)[repeated]
    for values in (*columns, labels):
        if (are_open := (chances >= np.log(_CHANCE)) & (all_agree | (values is not labels))).any():
            chances[are_open] += _log_shares(values, repeated[are_open])
    is_copied = np.zeros(len(rows), bool)
    is_copied[repeated[chances < np.log(_CHANCE)]] = True
    return np.where(is_copied[firsts], firsts, rows) if is_copied.any() else None


def share_labels(firsts: Array, labels: Array) -> bool:
    """Whether rows differ from their `firsts` in their labels a tenth as often as any two rows do, or less."""
    by_chance = 1 - first_rows(labels)[1].mean() / len(labels)
    return bool((labels != labels[firsts])[firsts != np.arange(len(firsts))].mean() <= by_chance / 10)


def _log_shares(values: Any, rows: Array) -> Array:
    """The log of each of these rows' share of the column; for a text or an array, summed over words or places."""
    if isinstance(values, Strings):
        words = values if values.lengths is None else values.split(lambda text: text.split() or [text])
        shares = np.log(words.counts().clip(1) / len(words.codes))[(own := words[rows]).codes]
        return shares if own.lengths is None else np.add.reduceat(shares, np.cumsum(own.lengths) - own.lengths)
    if not isinstance(values, Column):
        ordered, (sought, places) = np.sort(values), np.unique(values[rows], return_inverse=True)
        return np.log((np.searchsorted(ordered, sought, "right") - np.searchsorted(ordered, sought)) / len(values))[
            places
        ]
    if values.shape.size > _WEIGHED_VALUES:
        return np.full(len(rows), -np.inf)
    places = values.padded(np.arange(len(values))).reshape(len(values), -1).T
    return sum((_log_shares(place, rows) for place in places), np.zeros(len(rows)))
