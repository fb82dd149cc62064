"""The processes of one run, and the collectives between them.

Every rank must call the same collectives in the same order. Sums add the ranks' values in rank order, each element
on one rank or identically on all, so every rank gets the same bits: MPI's own reductions do not promise that.

A `plan_…` method does the slicing once and returns the collective, to be called at every update: in Python the slicing
takes longer than the messages of a small network do.
"""

import contextlib
import functools
import importlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.core.extras import require
from trainctl.core.failures import PeerError
from trainctl.training.launcher import find_launch
from trainctl.training.settings import LOCAL_TYPES

if TYPE_CHECKING:
    from trainctl.training.messenger import Messenger

Collective = Callable[[], None]

_OPT_OUT = "To train each process by itself, set kvstore.type: local."
SMALL_SUM_BYTES = 16384  # up to here one round of messages beats two, although it sends more


class Cluster:
    """One process unless `join` finds more. With one, every method is the identity."""

    def __init__(self, messenger: "Messenger | None" = None) -> None:
        self._messenger = messenger
        self.rank, self.size = (messenger.rank, messenger.size) if messenger else (0, 1)
        self.local_size = messenger.local_size if messenger else 1
        self.local_rank = messenger.local_rank if messenger else 0
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._guarded = False

    @classmethod
    def alone(cls) -> "Cluster":
        return cls()

    @classmethod
    def join(cls, kvstore_type: str | None = None) -> "Cluster":
        """All the ranks that mpiexec or srun started with this one, unless the kvstore is of a local type."""
        launch = None if kvstore_type in LOCAL_TYPES else find_launch(expects_one=kvstore_type == "dist_sync")
        if launch is None or launch.size == 1:
            return cls()
        try:
            return _connected(launch.size)
        except UsageError as error:
            if launch.rank:  # all fail alike, and one says why
                raise PeerError(str(error), error.exit_code) from error
            raise

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has sent so far."""
        return self._messenger.bytes_sent if self._messenger else 0

    def sum(self, array: Array) -> None:
        """Replace `array` with its sum over the ranks."""
        if self.size > 1:
            with _flat(array) as values:
                self.plan_sum(values)()

    def plan_sum(self, values: Array) -> Collective:
        """`sum`, for a flat array."""
        if self.size <= 2 or values.nbytes <= SMALL_SUM_BYTES:
            return self._plan_adding([values] * self.size)
        counts = np.diff(np.arange(self.size + 1) * len(values) // self.size).tolist()
        scatter, gather = self.plan_sum_scatter(values, counts), self.plan_gather(values, counts)

        def sum_in_parts() -> None:
            scatter()
            gather()

        return sum_in_parts

    def plan_sum_scatter(self, values: Array, counts: Sequence[int]) -> Collective:
        """Cut a flat array into parts of `counts` elements, and sum part r over the ranks on rank r alone."""
        return self._plan_adding(self._cut(values, counts))

    def plan_gather(self, values: Array, counts: Sequence[int]) -> Collective:
        """Cut a flat array into parts of `counts` elements, and fill each part from the rank that owns it."""
        parts = self._cut(values, counts)
        return self._plan(dict.fromkeys(self._peers, parts[self.rank]), {peer: parts[peer] for peer in self._peers})

    def gather_all(self, array: Array) -> list[Array]:
        """Every rank's array, in rank order. Only the first axis may differ among them."""
        if self.size == 1:
            return [array]
        lengths = self._lengths(array)
        return np.split(self._joined(array, lengths), np.cumsum(lengths[:-1]))

    def concatenate(self, *arrays: Array) -> list[Array]:
        """Each array, joined with the other ranks' along the first axis. A rank's arrays are equally long."""
        lengths = self._lengths(arrays[0])
        return [self._joined(array, lengths) for array in arrays]

    def share_array(self, array: Array) -> None:
        """Overwrite `array` with rank 0's."""
        if self.rank == 0:  # whose array may be read-only
            self._plan(dict.fromkeys(self._peers, np.ravel(array)), {})()
        else:
            with _flat(array) as values:
                self._plan({}, {0: values})()

    def gather_json(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order, as JSON carries it: tuples become lists."""
        if self.size == 1:
            return [value]
        encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
        return [json.loads(part.tobytes()) for part in self.gather_all(encoded)]

    def share(self, value: Any) -> Any:
        """Rank 0's value."""
        return self.gather_json(None if self.rank else value)[0]

    def barrier(self) -> None:
        self.sum(np.zeros(1, np.uint8))

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """All ranks leave this block together, or none does.

        If any raises, the lowest such rank raises its own error, and the others, also those that were waiting in a
        collective, a PeerError with the same exit code. If some rank does not answer in time the job is aborted.
        """
        if self._messenger is None or self._guarded:
            yield
            return
        self._guarded = True
        try:
            yield
        except BaseException as error:
            self._messenger.settle(error)
            raise
        else:
            self._messenger.settle(None)
        finally:
            self._guarded = False

    def _plan(self, outgoing: dict[int, Array], incoming: dict[int, Array]) -> Collective:
        return self._messenger.plan(outgoing, incoming) if self._messenger else lambda: None

    def _lengths(self, array: Array) -> list[int]:
        lengths = np.full(self.size, len(array), np.int64)
        self.plan_gather(lengths, [1] * self.size)()
        found: list[int] = lengths.tolist()
        return found

    def _joined(self, array: Array, lengths: list[int]) -> Array:
        whole, start = np.empty((sum(lengths), *array.shape[1:]), array.dtype), sum(lengths[: self.rank])
        whole[start : start + len(array)] = array
        self.plan_gather(whole.reshape(-1), [length * math.prod(array.shape[1:]) for length in lengths])()
        return whole

    def _plan_adding(self, parts: list[Array]) -> Collective:
        """Send part r to rank r, and replace this rank's part with the sum of what all ranks had there."""
        own = parts[self.rank]
        terms = list(np.empty((len(self._peers), len(own)), own.dtype))
        exchange = self._plan({peer: parts[peer] for peer in self._peers}, dict(zip(self._peers, terms, strict=True)))
        # Rank order, with the running total moving into `own` once the lower ranks are in: a + b is b + a exactly.
        additions = [(terms[0], term) for term in terms[1 : self.rank]]
        additions += [(own, term) for term in terms[:1] + terms[max(self.rank, 1) :]]

        @np.errstate(all="ignore")  # a NaN or an overflow is the caller's to report
        def add_up() -> None:
            exchange()
            for total, term in additions:
                total += term

        return add_up

    def _cut(self, values: Array, counts: Sequence[int]) -> list[Array]:
        edges = [0, *accumulate(counts)]
        if len(counts) != self.size or edges[-1] != len(values):
            raise ValueError(f"{len(values)} elements on {self.size} ranks cannot be cut into {list(counts)}")
        return [values[start:stop] for start, stop in pairwise(edges)]


@contextlib.contextmanager
def _flat(array: Array) -> Iterator[Array]:
    """The array as one contiguous axis, whose changes reach it."""
    values = np.ravel(array)
    yield values
    if not array.flags.c_contiguous:
        array[...] = values.reshape(array.shape)


@functools.cache
def _connected(launched: int | None) -> Cluster:
    from trainctl.training.messenger import Messenger  # late: one process does without it

    try:
        require("mpi4py", "mpi").rc.thread_level = "serialized"
        mpi = importlib.import_module("mpi4py.MPI")
    except UsageError as error:
        raise UsageError(f"This process was started by mpiexec or srun. {error}. {_OPT_OUT}") from error
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"mpi4py cannot load an MPI library ({error}). Load your site's MPI, or pip install mpich. "
            f"Some libraries need: pip install --force-reinstall --no-binary mpi4py mpi4py. {_OPT_OUT}"
        ) from error
    if launched is not None and mpi.COMM_WORLD.size == 1:
        raise UsageError(
            f"The launcher started {launched} processes, but MPI connects 1. "
            f"Use the mpiexec of the MPI library that mpi4py loads, or give srun the right --mpi option. {_OPT_OUT}"
        )
    return Cluster(Messenger(mpi))
