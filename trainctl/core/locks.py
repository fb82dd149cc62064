"""Locks on files, which the system releases however a process ends.

A writer holds a lock on its hidden file or journal, so whoever finds one unlocked knows that its writer was killed.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trainctl.core.permissions import Permissions, create
from trainctl.core.signals import not_inherited, unwinding_before_the_end

_in_use: set[str] = set()  # the names of this process's hidden files, for file systems without locks


def try_lock(descriptor: int) -> bool:
    """False if the file is locked already. The lock lasts until the file is closed, however the process ends."""
    try:  # not filelock, whose import would slow every run's start
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def lock_file(path: Path) -> AbstractContextManager[int]:
    """Opens it for `try_lock`."""
    return _own_descriptor(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))


@contextmanager
def hidden_file(folder: Path, prefix: str, suffix: str, permissions: Permissions | None) -> Iterator[BinaryIO]:
    """A new file, locked even after it is closed, and removed at the end. Only a journal that is not settled stays."""
    is_journal = suffix.endswith(".journal")
    with unwinding_before_the_end():
        while True:
            # Not named after the process: threads share its id, and so can processes in containers.
            path = folder / f"{prefix}{int.from_bytes(os.urandom(4))}{suffix}"
            try:
                _in_use.add(path.name)
                with create(path, permissions) as file, ExitStack() as stack:
                    is_held = sys.platform == "win32" and not is_journal  # where nobody can remove an open file
                    if not is_held:
                        is_held = _lock(stack.enter_context(_own_descriptor(os.dup(file.fileno()))))
                    if is_held and path.exists():  # or else `clear_up` came between
                        yield file
                        return
            finally:
                _in_use.discard(path.name)
                with suppress(OSError):
                    if not (is_journal and path.stat().st_size):
                        path.unlink()


def remove_if_abandoned(path: Path, settle: Callable[[BinaryIO], None]) -> None:
    if path.name not in _in_use and path.is_file() and not path.is_symlink():
        with open(path, "r+b" if os.access(path, os.W_OK) else "rb") as file:
            if not _lock(file.fileno()):
                return
            settle(file)
            if sys.platform == "win32":
                file.close()
            path.unlink()


@contextmanager
def _own_descriptor(descriptor: int) -> Iterator[int]:
    """Closes it at the end. A forked child gets none, or it would keep the file's lock for as long as it lives."""

    def let_go() -> None:
        os.dup2(blank := os.open(os.devnull, os.O_RDWR), descriptor, inheritable=False)
        os.close(blank)

    try:
        with not_inherited(let_go):
            yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> bool:
    with suppress(OSError):  # a file system without locks
        return try_lock(descriptor)
    return True
