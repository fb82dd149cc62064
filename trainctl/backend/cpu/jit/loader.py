"""From a kernel's name to its machine code, through the cache. A warm start never imports Numba."""

import functools
import logging
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from trainctl.backend.cpu.jit import cache
from trainctl.backend.cpu.jit.target import C_FUNCTIONS, host_target
from trainctl.core.system import c_function


class Kernel(NamedTuple):
    """`name` is MODULE.FUNCTION in `cpu.kernels`. With a `variant`, the function is a factory that takes it."""

    name: str
    variant: tuple[Hashable, ...] = ()


class Loaded(NamedTuple):
    address: int  # a C function of the kernel's own arguments
    entry: int  # a C function of one table, which holds a pointer to each argument
    parameters: tuple[str, ...]  # "int", "float", or the NumPy type that a pointer points to


_lock = threading.RLock()
_loaded: dict[Kernel, Loaded] = {}
_contents: dict[Kernel, bytes] = {}  # of the files that are read, and not yet linked


@functools.cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    for name in C_FUNCTIONS:
        llvm.add_symbol(name, c_function(name))
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), host_target().machine())


@functools.cache
def announce_compiling() -> None:
    logging.getLogger("trainctl").info("Compiling the kernels that this network needs. They are kept for later runs.")


def _missing(kernels: Iterable[Kernel]) -> dict[str, Kernel]:
    """By their keys. The others are read."""
    missing = {}
    for kernel in dict.fromkeys(kernels):
        if kernel not in _loaded and kernel not in _contents:
            if content := cache.read(key := cache.key_of(*kernel)):
                _contents[kernel] = content
            else:
                missing[key] = kernel
    return missing


def fetch(kernels: Iterable[Kernel], others: Callable[[], Iterable[Kernel]] = tuple) -> None:
    """If some must be compiled, so are the `others`: the user is waiting anyway, and then need not again."""
    with _lock:
        if missing := _missing(kernels):
            from trainctl.backend.cpu.jit.building import build

            announce_compiling()
            missing |= _missing(others())
            _contents.update((missing[key], content) for key, content in build(missing).items())


def load(kernel: Kernel) -> Loaded:
    with _lock:
        if kernel not in _loaded:
            import llvmlite.binding as llvm

            fetch([kernel])
            key, (parameters, _, code) = cache.key_of(*kernel), _contents.pop(kernel).partition(b"\n")
            linker = _linker()
            linker.add_object_file(llvm.ObjectFileRef.from_data(code))
            linker.finalize_object()
            addresses = linker.get_function_address(key), linker.get_function_address(f"{key}_entry")
            _loaded[kernel] = Loaded(*addresses, tuple(parameters.decode().split()))
        return _loaded[kernel]
