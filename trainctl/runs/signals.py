"""Ctrl-C and SIGTERM during a run: the first asks for a stop after this update, a second Ctrl-C exits at once."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from trainctl.core.signals import can_handle_signals, handling, not_inherited
from trainctl.core.system import STOP_SIGNALS, interrupt_main_thread

ECHO_SECONDS = 0.02  # `timeout` and some launchers deliver one signal twice: to the process, then to its group
CALLBACK_SECONDS = 5.0  # for a callback to return after a signal, which may have killed workers that it waits for


class Interrupted(KeyboardInterrupt):
    """A signal ended the run. Like Ctrl-C's own exception, it passes through `except Exception`."""

    def __init__(self, number: int, message: str = "Interrupted before training began.") -> None:
        super().__init__(message)
        self.exit_code = 128 + number

    def __reduce__(self) -> tuple[object, ...]:
        return Interrupted, (self.exit_code - 128, str(self)), vars(self)


class Signals:
    """While `stop` is unset there is nothing to save, and a signal raises Interrupted."""

    def __init__(self) -> None:
        self.received = 0
        self.stop: Callable[[], None] | None = None
        self._in_callback = self._is_overdue = False

    def defer_to(self, stop: Callable[[], None]) -> None:
        if self.received:  # its exception was swallowed, as happens inside the compiler's callbacks
            raise Interrupted(self.received)
        self.stop = stop

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Python runs handlers only between bytecodes, and training sits in compiled code. So a thread listens too."""
        if not can_handle_signals():
            yield
            return
        reader, writer = socket.socketpair()  # Windows takes no pipe for this
        reader.setblocking(True)  # whatever default timeout the caller has set
        writer.setblocking(False)
        watcher = threading.Thread(target=self._watch, args=(reader,), name="trainctl-signals", daemon=True)
        watcher.start()
        with reader, writer, ExitStack() as stack:
            stack.callback(watcher.join)
            stack.callback(writer.send, b"\0")  # a forked child may hold the socket open, so closing it is not enough
            earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            stack.callback(signal.set_wakeup_fd, earlier)
            with not_inherited(lambda: signal.set_wakeup_fd(earlier)), handling(STOP_SIGNALS, self._handle):
                yield

    @contextmanager
    def calling_back(self) -> Iterator[None]:
        """The block is left, with no error, if it goes on for long after a signal."""
        try:
            self._in_callback = True
            try:
                yield
            finally:
                self._in_callback = False
        except Interrupted:
            if not self._is_overdue:
                raise

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        if self.stop is None or (self._in_callback and self._is_overdue):
            self._in_callback = False
            raise Interrupted(number)

    def _watch(self, reader: socket.socket) -> None:
        first: float | None = None
        while True:
            try:
                if not (number := reader.recv(1)[0]):
                    return
            except TimeoutError:
                if self._in_callback:
                    self._is_overdue = True
                    interrupt_main_thread()
                continue
            if number not in STOP_SIGNALS:
                continue
            if first is None:
                first = time.monotonic()
                self.received = self.received or number
                reader.settimeout(CALLBACK_SECONDS)
                if self.stop is not None:
                    self.stop()
            elif number == signal.SIGINT and time.monotonic() - first > ECHO_SECONDS:
                os._exit(128 + number)  # safe, since files are written all or nothing
