"""From a kernel's name to its PTX, through the kernel cache. A warm start never imports Numba."""

import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

from trainctl.backend.cpu.jit import cache
from trainctl.backend.cpu.jit.loader import Kernel as Kernel
from trainctl.backend.cpu.jit.loader import announce_compiling
from trainctl.backend.cuda.driver import Gpu

_HERE = Path(__file__).parent


class Compiled(NamedTuple):
    symbol: str
    kinds: tuple[str, ...]  # of its parameters, as `arguments` names them
    ptx: bytes


@functools.cache
def digest() -> bytes:
    """Of all that goes into any kernel. They call some of the CPU's functions, so that both compute the same."""
    folders = _HERE / "kernels", *(_HERE.with_name("cpu") / name for name in ("jit", "kernels"))
    paths = [_HERE / "arguments.py", _HERE / "jit.py", *(path for f in folders for path in sorted(f.glob("*.py")))]
    return hashlib.sha256(b"\0".join([cache.toolchain(), *(path.read_bytes() for path in paths)])).digest()


@functools.cache
def compiled(kernel: Kernel) -> Compiled:
    key = f"cuda_{kernel.name.replace('.', '_')}_{hashlib.sha256(digest() + repr(kernel).encode()).hexdigest()[:24]}"
    if (content := cache.read(key)) is None:
        from trainctl.backend.cuda.jit import compile_kernel

        announce_compiling()
        kinds, ptx = compile_kernel(*kernel, key)
        cache.write(key, content := " ".join(kinds).encode() + b"\n" + ptx)
    names, _, ptx = content.partition(b"\n")
    return Compiled(key, tuple(names.decode().split()), ptx)


@functools.cache
def loaded(gpu: Gpu, kernel: Kernel) -> int:
    return gpu.load(compiled(kernel).ptx, compiled(kernel).symbol)
