"""Messages between MPI ranks: waiting for them without hogging a core, and ending together after a failure."""

import json
import logging
import socket
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.failures import PeerError, explain_failure
from trainctl.core.system import yield_core

MAX_MESSAGE_BYTES = 2**30  # MPI's counts are C ints
SPINS = 20
YIELD_SECONDS = 0.003  # then sleep: the peer is not merely a little behind
SLOWEST_LINK = 1e8  # bytes a second. MPI moves data only while it is polled, so no sleep for as long as that may take
LONGEST_SLEEP = 0.002
GRACE_SECONDS = 4.0  # how long a failed rank waits for the others before it aborts the job


class Messenger:
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._world = mpi.COMM_WORLD.Dup()  # apart from any messages of the program that calls us
        self.rank: int = self._world.rank
        self.size: int = self._world.size
        host = self._world.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_size: int = host.size
        self.local_rank: int = host.rank
        host.Free()
        self.bytes_sent = 0
        self._data_tag, self._report_tag = 0, 1
        self._receives: list[Any] = []
        self._sends: list[Any] = []
        # Each rank sends one report as it leaves a guarded block: [message, exit code] of its own error, or [].
        self._reports: dict[int, list[Any]] = {}

    def plan(self, outgoing: dict[int, Array], incoming: dict[int, Array]) -> Callable[[], None]:
        """A function that sends and fills these flat arrays, by peer. It raises PeerError if a rank fails meanwhile."""
        sends, receives = self._messages(outgoing), self._messages(incoming)
        sent, received = (sum(array.nbytes for array in arrays.values()) for arrays in (outgoing, incoming))
        send, receive, finished = self._world.Isend, self._world.Irecv, self._mpi.Request.Testall

        def exchange() -> None:
            self._receives = [receive(buffer, peer, self._data_tag) for buffer, peer in receives]
            self._sends = [send(buffer, peer, self._data_tag) for buffer, peer in sends]
            self.bytes_sent += sent
            requests = self._receives + self._sends
            for _ in range(SPINS):
                if finished(requests):
                    return
            _wait(lambda: finished(requests) or self._check_peers(), sent + received)

        return exchange

    def _check_peers(self) -> bool:
        if self._read_reports():
            raise self._peer_error()
        return False

    def settle(self, error: BaseException | None) -> None:
        """Tell every rank how this one fared, and hear from all. Raises PeerError if another is to report a failure."""
        own = [] if error is None or isinstance(error, PeerError) else list(explain_failure(error))
        self._reports[self.rank] = own
        report = np.frombuffer(json.dumps(own).encode(), np.uint8)
        peers = [peer for peer in range(self.size) if peer != self.rank]
        self._sends += [self._world.Isend([report, self._mpi.BYTE], peer, self._report_tag) for peer in peers]
        for request in filter(None, self._receives):
            request.Cancel()
        self._await_all()
        failures = self._failures()
        verdict = self._peer_error() if failures and failures[0] != self.rank else None
        # New tags, so that nothing still on its way from an abandoned collective is taken for a later one's.
        self._data_tag = (self._data_tag + 2) % 32766
        self._report_tag = self._data_tag + 1
        self._receives, self._sends, self._reports = [], [], {}
        if verdict:
            raise verdict from None
        if error and own and len(failures) == 1 and self.rank and not isinstance(error, KeyboardInterrupt):
            error.add_note(f"(On rank {self.rank}, host {socket.gethostname()}.)")

    def _await_all(self) -> None:
        deadline, barrier = None, None

        def settled() -> bool:
            nonlocal deadline, barrier
            if self._read_reports():
                # MPI cannot finalise while a send is pending, so take in what abandoned collectives still hold.
                while self._take(self._data_tag) is not None:
                    pass
                deadline = deadline or time.monotonic() + GRACE_SECONDS
                self._abort_after(deadline)
            if barrier is not None:
                return barrier.Test()
            if len(self._reports) == self.size and self._mpi.Request.Testall(self._sends + self._receives):
                barrier = self._world.Ibarrier()
            return False

        _wait(settled, 0)

    def _abort_after(self, deadline: float) -> None:
        speaker = self._failures()[0]
        if time.monotonic() > deadline + (0 if speaker == self.rank else GRACE_SECONDS):
            message, status = self._reports[speaker]
            if speaker == self.rank:
                logging.getLogger("trainctl").error("%s (On rank %d.)", message, self.rank)
                time.sleep(0.2)  # for the launcher to pass that on
            self._mpi.COMM_WORLD.Abort(status)  # given a duplicate, MPICH 4.0 would end this rank alone

    def _messages(self, arrays: dict[int, Array]) -> list[tuple[list[Any], int]]:
        """Each one's buffer and peer. MPI keeps the order of the messages between two ranks, so pieces need no tags."""
        return [
            ([array.view(np.uint8)[start : start + MAX_MESSAGE_BYTES], self._mpi.BYTE], peer)
            for peer, array in arrays.items()
            for start in range(0, array.nbytes, MAX_MESSAGE_BYTES)
        ]

    def _take(self, tag: int) -> tuple[int, bytearray] | None:
        """The sender and the content of a message that has arrived, if one has."""
        status = self._mpi.Status()
        message = self._world.Improbe(self._mpi.ANY_SOURCE, tag, status)
        if message is None:
            return None
        content = bytearray(status.Get_count(self._mpi.BYTE))
        message.Recv([content, self._mpi.BYTE])
        return status.source, content

    def _read_reports(self) -> bool:
        """Whether any rank is known to have failed."""
        while (message := self._take(self._report_tag)) is not None:
            self._reports[message[0]] = json.loads(message[1])
        return any(self._reports.values())

    def _failures(self) -> list[int]:
        return sorted(rank for rank, report in self._reports.items() if report)

    def _peer_error(self) -> PeerError:
        rank = self._failures()[0]
        message, status = self._reports[rank]
        return PeerError(f"Rank {rank} failed: {message}", status)


def _wait(done: Callable[[], bool], message_bytes: int) -> None:
    """Poll, yielding the core at first and then sleeping, so that more ranks than cores still make progress."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited < YIELD_SECONDS + message_bytes / SLOWEST_LINK:
            yield_core()
        else:
            time.sleep(min(waited / 50, LONGEST_SLEEP))
