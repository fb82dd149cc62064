"""Storing kernels before any run needs them. Run as a program, it stores those that it reads from its input.

The kernels' sources are laid out for one CPU when they are imported, so each other target takes a process.
"""

import contextlib
import logging
import pickle
import subprocess
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from trainctl.backend.jit import cache
from trainctl.backend.jit.building import as_program, build
from trainctl.backend.jit.loader import Kernel, fetch
from trainctl.backend.jit.loader import gathering as gathering
from trainctl.backend.jit.target import CPU_SETTINGS, Target, host_target, portable_targets
from trainctl.core.errors import TrainctlError, UsageError


@contextlib.contextmanager
def for_every_size() -> Iterator[None]:
    """After the block, the programs that ran in it need no compiling at any other size."""
    with gathering() as kernels:
        yield
    fetch(kernels)


def destination() -> Path:
    """The installation, which any user can read; or else this user's cache."""
    if cache.is_writable(cache.INSTALLED):
        return cache.INSTALLED
    if cache.is_writable():
        return cache.folder()
    raise UsageError(
        f"Kernels can be kept neither in {cache.INSTALLED} nor in the cache. "
        "Set TRAINCTL_CACHE_DIR to a writable folder, now and wherever trainctl runs."
    )


def store(kernels: Collection[Kernel], folder: Path, portable: bool) -> list[str]:
    """For this CPU and, if `portable`, for the others of its architecture. Returns the targets' names."""
    others = portable_targets() if portable else []
    _store(kernels, folder)
    for target in others:
        if not all(cache.read_from(cache.key_of(*kernel, target), folder) for kernel in kernels):
            _store_for(target, kernels, folder)
    return list(dict.fromkeys(target.cpu for target in (host_target(), *others)))


def _store(kernels: Collection[Kernel], folder: Path) -> None:
    keyed = {cache.key_of(*kernel): kernel for kernel in sorted(kernels, key=repr)}
    lacking = {key: kernel for key, kernel in keyed.items() if not cache.read_from(key, folder)}
    found = {key: content for key in lacking if (content := cache.read(key))}
    for key, content in (found | build({key: lacking[key] for key in lacking if key not in found})).items():
        cache.write_to(key, content, folder)


def _store_for(target: Target, kernels: Collection[Kernel], folder: Path) -> None:
    logging.getLogger("trainctl").info("Compiling %d kernels for %s CPUs.", len(kernels), target.cpu)
    command, environment = as_program(__name__)
    environment.update(zip(CPU_SETTINGS, (target.cpu, target.features), strict=True))
    ended = subprocess.run(command, input=pickle.dumps((kernels, folder)), env=environment, capture_output=True)
    if ended.returncode:
        cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {ended.returncode}"
        raise TrainctlError(f"Compiling for {target.cpu} CPUs failed: {cause}")


if __name__ == "__main__":
    _store(*pickle.load(sys.stdin.buffer))
