"""What of the machine this process may use. In a container or a batch job that is less than the hardware."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from trainctl.core import system
from trainctl.core.errors import UsageError

_NEGLIGIBLE_BYTES = 16 << 20
_BEYOND_ANY_MACHINE = 1 << 100
PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


def available_cpus() -> int:
    return usable_cpus(system.allowed_cores())


def usable_cpus(cores: set[int]) -> int:
    """As many as the cgroup's quota allows, without Apple's efficiency cores, which would hold up every barrier."""
    limits = [system.performance_cores() or len(cores)]
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2 and min(quota) > 0:
            # Rounded down: threads that meet at barriers all stall when one of them is throttled.
            limits.append(quota[0] // quota[1])
    return max(1, min(limits))


def available_memory() -> int:
    """The bytes that this process can still allocate, under the system's, the cgroups' and its own limits."""
    own = system.address_space_limits().items()
    left = [limit - _table(PROC / "self/status").get(counter, 0) for counter, limit in own]
    return max(0, min([_common_memory(), *left]))


def memory_share(processes: int) -> int:
    """What each of so many processes on this host can allocate, if all do."""
    return available_memory() if processes == 1 else min(available_memory(), max(0, _common_memory()) // processes)


def _common_memory() -> int:
    limits = [_free_memory()]
    for group in _cgroups("memory"):
        # Past memory.high a process is not killed, but all but stopped.
        files = (group / f"memory.{name}" for name in ("max", "high", "limit_in_bytes"))
        if allowed := [limit for file in files for limit in _numbers(file)]:
            usage = _table(group / "memory.stat")  # page cache is given back on demand, but shared memory is not
            held = ("anon", "shmem") if "anon" in usage else ("total_rss", "total_shmem")
            limits.append(min(allowed) - sum(usage.get(kind, 0) for kind in held))
    return min(limits)


def fits(size: int, available: int | None = None) -> bool:
    return size <= _NEGLIGIBLE_BYTES or size <= (available_memory() if available is None else available)


def require_memory(size: int, what: str, advice: str, error: type[UsageError] = UsageError) -> None:
    """Refuses `size` bytes before they are allocated."""
    if not fits(size):
        raise error(shortage(size, what, available_memory(), advice))


def shortage(size: int, what: str, available: int, advice: str) -> str:
    return f"{what} would take about {readable(size)} of memory, and {readable(available)} is free. {advice}"


def readable(size: float) -> str:
    size = min(size, _BEYOND_ANY_MACHINE)
    for unit in ("MiB", "GiB", "TiB"):
        if size < 1 << 30 or unit == "TiB":
            break
        size /= 1024
    return f"{size / (1 << 20):,.1f} {unit}"


def user_folder(variable: str, inside_cache: str = "") -> Path | None:
    """The folder that the variable names, or else one in the user's cache. None for a user with no home."""
    if chosen := os.environ.get(variable):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    try:
        folder = Path(platformdirs.user_cache_dir("trainctl", appauthor=False), inside_cache)
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None  # older versions of platformdirs leave the ~ in place


def _free_memory() -> int:
    if sys.platform == "linux":  # where psutil is not installed, since importing it would slow every start
        return _table(PROC / "meminfo").get("MemAvailable", sys.maxsize)
    import psutil

    return psutil.virtual_memory().available


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup folders, version 1 and 2, and their ancestors, whose limits bind it too."""
    for line in _read(PROC / "self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = CGROUPS / controller if controllers else CGROUPS
            inside = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (inside, *inside.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _numbers(*paths: Path) -> list[int]:
    """Empty if the files are absent or say "no limit" (`max`, or -1)."""
    words = [word for path in paths for word in _read(path).split()]
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def _table(path: Path) -> dict[str, int]:
    """Lines of `name value` or `name: value kB`, in bytes."""
    rows = (line.split() for line in _read(path).splitlines())
    return {
        row[0].rstrip(":"): int(row[1]) * (1024 if row[-1] == "kB" else 1)
        for row in rows
        if len(row) > 1 and row[1].isdecimal()
    }
