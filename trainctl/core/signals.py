"""Handling the signals that ask for a stop, in this process alone."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from trainctl.core.system import STOP_SIGNALS

_undone_in_children: list[Callable[[], object]] = []
_forking = threading.local()


class _Terminated(BaseException):
    """It never leaves `unwinding_before_the_end`."""


@contextmanager
def not_inherited(undo: Callable[[], object]) -> Iterator[None]:
    """A child that is forked meanwhile, such as a worker of `multiprocessing`, calls `undo` before all else."""
    _undone_in_children.append(undo)
    try:
        yield
    finally:
        if undo in _undone_in_children:
            _undone_in_children.remove(undo)


if sys.platform != "win32":

    def _before_fork() -> None:
        """A signal waits until the child has its own handlers: a pool may end a worker before that has begun."""
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if _undone_in_children else ())

    def _after_fork() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def _in_child() -> None:
        while _undone_in_children:
            _undone_in_children.pop()()
        _after_fork()

    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def can_handle_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def handling(numbers: Sequence[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    earlier = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, theirs in earlier.items():
            signal.signal(number, signal.SIG_DFL if theirs is None else theirs)

    with not_inherited(restore):
        try:
            for number in numbers:
                signal.signal(number, handler)
            yield
        finally:
            restore()


@contextmanager
def unwinding_before_the_end() -> Iterator[None]:
    """A signal that would end the process at once, as SIGTERM does, lets the block clean up first."""
    fatal = [number for number in STOP_SIGNALS if can_handle_signals() and signal.getsignal(number) is signal.SIG_DFL]
    received: list[int] = []

    def unwind(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:
            raise _Terminated

    try:
        with handling(fatal, unwind):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
            raise SystemExit(128 + received[0])  # a container's first process ignores it
