"""The store that sums values across replicas: this process's contexts, and under MPI every rank's."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.core.settings.convert import convert
from trainctl.nn.arrays import as_numbers
from trainctl.nn.sparse import CSR, RowSparse, as_rows
from trainctl.training.cluster import Cluster
from trainctl.training.settings import KVStoreSettings

Key = str | int


def _checked_key(key: Key) -> Key:
    if not isinstance(key, str | numbers.Integral):
        raise UsageError(f"A key must be a string or a whole number, not {key!r}.")
    return key


def _pushed(value: Any) -> Array | RowSparse:
    if isinstance(value, RowSparse | CSR):
        return as_rows(value)
    return as_numbers("A pushed value", value).astype(np.float32, copy=False)


def _can_take(target: Any, stored: Array) -> bool:
    is_floats = isinstance(target, np.ndarray) and target.dtype.kind == "f"
    return is_floats and target.flags.writeable and target.shape == stored.shape


class KVStore:
    """`settings` is a type (`local`, `device`, `dist_sync`) or a config's `kvstore` mapping.

    A Trainer takes the settings and the ranks from it, and does its own summing in compiled code. With several ranks,
    all must make the same calls in the same order.
    """

    def __init__(self, settings: Any = None, *, cluster: Cluster | None = None) -> None:
        given = {} if settings is None else {"type": settings} if isinstance(settings, str) else settings
        self.settings: KVStoreSettings = convert(given, KVStoreSettings, ("kvstore",))
        self.cluster = cluster or Cluster.join(self.settings.type)
        self._values: dict[Key, Array] = {}

    @property
    def rank(self) -> int:
        return self.cluster.rank

    @property
    def num_workers(self) -> int:
        return self.cluster.size

    def _stored(self, key: Key) -> Array:
        if _checked_key(key) not in self._values:
            raise UsageError(f"The store has no key {key!r}. Call init first.")
        return self._values[key]

    def init(self, key: Key, value: Any) -> None:
        """Every rank gets rank 0's value."""
        if _checked_key(key) in self._values:
            raise UsageError(f"The store already has the key {key!r}.")
        self._values[key] = np.array(as_numbers(f"The value of {key!r}", value), np.float32, order="C")
        self.cluster.share_array(self._values[key])

    def push(self, key: Key, values: Any) -> None:
        """Replaces the value with the sum of what all ranks push: an array or RowSparse, or one for each context."""
        stored = self._stored(key)
        parts: list[Any] = [*map(_pushed, values if isinstance(values, list | tuple) else [values])]
        if not parts or any(part.shape != stored.shape for part in parts):
            raise UsageError(f"{key!r} has the shape {stored.shape}, not {[part.shape for part in parts]}.")
        if all(isinstance(part, RowSparse) for part in parts):
            ids = np.concatenate(self.cluster.gather_all(np.concatenate([part.indices for part in parts])))
            rows = np.concatenate(self.cluster.gather_all(np.concatenate([part.data for part in parts])))
            stored[...] = RowSparse(ids, rows, stored.shape).to_dense()
        else:
            stored[...] = sum(part.to_dense() if isinstance(part, RowSparse) else part for part in parts)
            self.cluster.sum(stored)

    def pull(self, key: Key, out: Any = None) -> Array:
        """A copy of the value, which is also written to `out`: an array, or a list of them."""
        stored = self._stored(key)
        targets = [] if out is None else list(out) if isinstance(out, list | tuple) else [out]
        if not all(_can_take(target, stored) for target in targets):
            raise UsageError(f"out must be writable float arrays of the shape {stored.shape}.")
        for target in targets:
            target[...] = stored
        return stored.copy()

    def row_sparse_pull(self, key: Key, row_ids: Any) -> RowSparse:
        """Only these rows, each once, in ascending order."""
        stored, ids = self._stored(key), np.unique(as_numbers("row_ids", row_ids))
        checked = RowSparse(ids, np.zeros((len(ids), *stored.shape[1:]), np.float32), stored.shape)
        return RowSparse(checked.indices, stored[checked.indices], stored.shape)


def as_store(kvstore: KVStore | KVStoreSettings | Mapping[str, Any] | str | None, cluster: Cluster | None) -> KVStore:
    return kvstore if isinstance(kvstore, KVStore) else KVStore(kvstore, cluster=cluster)
