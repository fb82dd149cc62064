"""From a kernel's name to its machine code, through the cache. A warm start never imports Numba."""

import functools
import logging
import threading
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from trainctl.backend.jit import cache
from trainctl.backend.jit.target import host_target


class Kernel(NamedTuple):
    """`name` is MODULE.FUNCTION in `backend.kernels`. With a `variant`, the function is a factory that takes it."""

    name: str
    variant: tuple[Hashable, ...] = ()


class Loaded(NamedTuple):
    address: int  # a C function of the kernel's own arguments
    entry: int  # a C function of one table, which holds a pointer to each argument
    parameters: tuple[str, ...]  # "int", "float", or the NumPy type that a pointer points to


_lock = threading.Lock()
_loaded: dict[Kernel, Loaded] = {}
misses = 0  # kernels that this process did not find in the cache


@functools.cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), host_target().machine())


@functools.cache
def _announce_compiling() -> None:
    logging.getLogger("trainctl").info("Compiling kernels for this CPU. They are kept, so this happens once.")


def _content(kernel: Kernel, key: str) -> bytes:
    """The parameter types, a line feed, and the object code."""
    global misses
    content = cache.read(key)
    if content is None:
        misses += 1
        _announce_compiling()
        with cache.locked(key):
            content = cache.read(key)
            if content is None:
                from trainctl.backend.jit.compiler import compile_kernel

                parameters, code = compile_kernel(kernel.name, kernel.variant, key)
                content = " ".join(parameters).encode() + b"\n" + code
                cache.write(key, content)
    return content


def compile_ahead(kernels: Iterable[Kernel]) -> None:
    """Puts them in the cache, for later runs."""
    with _lock:
        for kernel in kernels:
            if kernel not in _loaded:
                _content(kernel, cache.key_of(*kernel))


def load(kernel: Kernel) -> Loaded:
    with _lock:
        if kernel not in _loaded:
            import llvmlite.binding as llvm

            key = cache.key_of(*kernel)
            parameters, _, code = _content(kernel, key).partition(b"\n")
            linker = _linker()
            linker.add_object_file(llvm.ObjectFileRef.from_data(code))
            linker.finalize_object()
            addresses = linker.get_function_address(key), linker.get_function_address(f"{key}_entry")
            _loaded[kernel] = Loaded(*addresses, tuple(parameters.decode().split()))
        return _loaded[kernel]
