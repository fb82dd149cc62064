"""Ctrl-C and SIGTERM during a run: the first asks for a stop after this update, a second Ctrl-C exits at once."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from trainctl.core.system import STOP_SIGNALS

ECHO_SECONDS = 0.02  # `timeout` and some launchers deliver one signal twice: to the process, then to its group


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

    def defer_to(self, stop: Callable[[], None]) -> None:
        if self.received:  # its exception was swallowed, as happens inside the compiler's callbacks
            raise Interrupted(self.received)
        self.stop = stop

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Python runs handlers only between bytecodes, and training sits in compiled code. So a thread listens too."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        reader, writer = socket.socketpair()  # Windows takes no pipe for this
        reader.setblocking(True)  # whatever default timeout the caller has set
        writer.setblocking(False)
        watcher = threading.Thread(target=self._watch, args=(reader,), name="trainctl-signals", daemon=True)
        watcher.start()
        earlier_wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        earlier = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            signal.set_wakeup_fd(earlier_wakeup)
            writer.send(b"\0")  # a forked child may hold the socket open, so closing it is not enough
            watcher.join()
            writer.close()
            reader.close()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        if self.stop is None:
            raise Interrupted(number)

    def _watch(self, reader: socket.socket) -> None:
        first: float | None = None
        while number := reader.recv(1)[0]:
            if number not in STOP_SIGNALS:
                continue
            if first is None:
                first = time.monotonic()
                self.received = self.received or number
                if self.stop is not None:
                    self.stop()
            elif number == signal.SIGINT and time.monotonic() - first > ECHO_SECONDS:
                os._exit(128 + number)  # safe, since every file is replaced whole
