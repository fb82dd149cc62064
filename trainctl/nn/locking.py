"""Kernels run without the interpreter lock, on raw addresses. So Python threads take turns, and copies start fresh."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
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


@contextlib.contextmanager
def holding(owners: Iterable[Lockable]) -> Iterator[None]:
    """Always in one order, so that two threads cannot wait for each other."""
    with contextlib.ExitStack() as stack:
        for owner in sorted(owners, key=id):
            stack.enter_context(owner.lock)
        yield
