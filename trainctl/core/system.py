"""Calls that differ between Linux, macOS and Windows: threads and waiting, cores, memory, locks and signals."""

import contextlib
import ctypes
import errno
import glob
import io
import mmap
import os
import re
import shlex
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

HUGE_PAGE = 2 << 20
_SHARING_SECONDS = 3.0

# `_WAITING` is in the order that kernels.walker expects. `CLOCK` is a clock's id, or on Windows its ticks a second.
if sys.platform == "win32":
    _system, _c_library = ctypes.WinDLL("kernel32"), ctypes.CDLL("ucrtbase")
    _WAITING = (
        "SwitchToThread",
        "AcquireSRWLockExclusive",
        "ReleaseSRWLockExclusive",
        "SleepConditionVariableSRW",
        "WakeAllConditionVariable",
        "QueryPerformanceCounter",
    )
    _INITIALIZERS = "InitializeSRWLock", "InitializeConditionVariable"
    _system.QueryPerformanceFrequency(ctypes.byref(_frequency := ctypes.c_int64()))
    CLOCK = _frequency.value
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
else:
    _system = _c_library = ctypes.CDLL(None)
    _WAITING = (
        "sched_yield",
        "pthread_mutex_lock",
        "pthread_mutex_unlock",
        "pthread_cond_wait",
        "pthread_cond_broadcast",
        "clock_gettime",
    )
    _INITIALIZERS = "pthread_mutex_init", "pthread_cond_init"
    CLOCK = int(time.CLOCK_MONOTONIC)
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def c_function(name: str) -> int:
    """Its address in the C library. A Windows process has several such libraries, whose `pow` need not round alike."""
    return _address(_c_library, name)


def waiting_functions() -> list[int]:
    """The addresses of yield, lock, unlock, wait, wake all and read the clock."""
    return [_address(_system, name) for name in _WAITING]


class Condition:
    """A mutex and a condition variable that compiled code uses too. Each address has room for 128 bytes."""

    def __init__(self, mutex: int, condition: int) -> None:
        self._mutex, self._condition = ctypes.c_void_p(mutex), ctypes.c_void_p(condition)

    def initialize(self) -> None:
        for name, place in zip(_INITIALIZERS, (self._mutex, self._condition), strict=True):
            getattr(_system, name)(place, None)

    def wake_all(self) -> None:
        """After a change to what they wait for. A thread that missed the change is asleep once we have the lock."""
        _, lock, unlock, _, wake_all, _ = (getattr(_system, name) for name in _WAITING)
        lock(self._mutex)
        unlock(self._mutex)
        wake_all(self._condition)


def yield_core() -> None:
    getattr(_system, _WAITING[0])()


def allowed_cores() -> set[int]:
    """The cores that this process may run on."""
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    if sys.platform == "win32" and (os.cpu_count() or 1) <= 64:  # a mask covers one group of 64
        import psutil

        return set(psutil.Process().cpu_affinity())
    return set(range(os.cpu_count() or 1))


def unbound_cores() -> set[int]:
    """The cores that it could run on if no launcher had bound it: the machine's, or those of its cpuset."""
    bound = allowed_cores()
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may forbid the call
            os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
            widest = allowed_cores()
            os.sched_setaffinity(0, bound)
            return widest
    return bound


def performance_cores() -> int | None:
    """How many of an Apple silicon Mac's cores are of its fastest kind. None on other machines."""
    if sys.platform == "darwin":
        count, size = ctypes.c_int32(), ctypes.c_size_t(4)
        name = b"hw.perflevel0.logicalcpu"
        if _system.sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0)) == 0:
            return count.value
    return None


def address_space_limits() -> dict[str, int]:
    """This process's `ulimit -v` and `-d`, by the counter in Linux's /proc/self/status that each applies to."""
    if sys.platform != "linux":
        return {}
    import resource

    limits = {"VmSize": resource.RLIMIT_AS, "VmData": resource.RLIMIT_DATA}
    allowed = {counter: resource.getrlimit(kind)[0] for counter, kind in limits.items()}
    return {counter: size for counter, size in allowed.items() if size != resource.RLIM_INFINITY}


def map_pages(size: int) -> mmap.mmap:
    """Zeros, which take memory only once they are written."""
    try:
        if sys.platform == "win32":
            return mmap.mmap(-1, size)
        else:
            return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"Unable to allocate {size:,} bytes") from None


def map_small_pages(size: int) -> mmap.mmap:
    """Like `map_pages`, for zeros of which few will be written."""
    pages = map_pages(size)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return pages


def map_huge_pages(size: int) -> memoryview:
    """Like `map_pages`, in pages of 2 MiB where a program may simply ask for them."""
    if sys.platform != "linux":
        return memoryview(map_pages(size))
    pages = map_pages(size + HUGE_PAGE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % HUGE_PAGE
    with contextlib.suppress(OSError):  # the kernel may be built without them
        pages.madvise(mmap.MADV_NOHUGEPAGE)  # a huge page for each array's end would add a third to some models
        pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return memoryview(pages)[start : start + size]


def forbid_page(address: int) -> None:
    """Touching the page then ends the process."""
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        is_done = _system.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_uint32()))  # PAGE_NOACCESS
    else:
        is_done = _system.mprotect(*page, 0) == 0  # PROT_NONE
    if not is_done:
        raise MemoryError("no guard page could be set")


def interrupt_main_thread() -> None:
    """With SIGTERM, which also ends a wait of that thread's, except on Windows."""
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def once_closed(change: Callable[[], Result]) -> Result:
    """Windows will not replace or delete a file that is open, as it may be for a moment in `eval` or a scanner."""
    deadline = time.monotonic() + _SHARING_SECONDS
    while sys.platform == "win32" and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return change()
        time.sleep(0.05)
    return change()


class _Pipe(io.FileIO):
    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as problem:
            if problem.errno == errno.EINVAL:
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
            raise


def with_broken_pipe_error(stream: io.TextIOWrapper) -> io.TextIOWrapper:
    """A standard stream that raises it once its reader has gone. Windows says only "invalid argument"."""
    if sys.platform == "win32" and stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode):
        pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
        by_line = stream.line_buffering or stream.write_through
        return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=by_line)
    return stream


def forward_slashes(path: str) -> str:
    """For a path that is stored or sorted. Every system reads it so."""
    return path.replace("\\", "/") if sys.platform == "win32" else path


def wildcard_matches(argument: str) -> list[str]:
    """What a POSIX shell would have made of a path. Windows' shells leave that to the program."""
    is_pattern = sys.platform == "win32" and not os.path.lexists(argument)
    return (is_pattern and sorted(glob.glob(argument))) or [argument]


def shell_words(*words: object) -> str:
    """Quoted for the user's shell."""
    if sys.platform == "win32":  # double quotes suit both cmd and PowerShell
        texts = (str(word).replace('"', '\\"') for word in words)
        return " ".join(text if re.fullmatch(r"[\w./:\\=+-]+", text) else f'"{text}"' for text in texts)
    else:
        return shlex.join(map(str, words))
