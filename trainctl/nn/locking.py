"""Kernels run without the interpreter lock, on raw addresses. So Python threads take turns, and copies start fresh."""

import threading
from collections.abc import Iterable
from typing import Any


class Lockable:
    """Has a `lock`, and can be copied and pickled all the same."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def _forget_addresses(self) -> None:
        """Replaces whatever holds an address that a copy must not use."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        twin = object.__new__(type(self))
        with self.lock:
            vars(twin).update(vars(self))
        twin._forget_addresses()
        del twin.lock
        return vars(twin)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())


class holding:
    """Their locks, always in one order, so that two threads cannot wait for each other."""

    def __init__(self, owners: Iterable[Lockable]) -> None:
        self._locks = [owner.lock for owner in sorted(owners, key=id)]
        self._held = 0

    def __enter__(self) -> None:
        try:
            for lock in self._locks:
                lock.acquire()
                self._held += 1
        except BaseException:  # Ctrl-C, while it waits
            self.__exit__()
            raise

    def __exit__(self, *raised: object) -> None:
        for lock in self._locks[: self._held]:
            lock.release()
