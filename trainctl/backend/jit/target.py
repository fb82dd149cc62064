"""The CPU that kernels are compiled for, and the vector width and tile that suit it."""

import functools
import os
from typing import Any, NamedTuple

from trainctl.core.errors import UsageError

_MATHS = ("exp", "log", "log1p", "pow", "sqrt")
C_FUNCTIONS = ("memset", "memcpy", "memmove", *_MATHS, *(f"{name}f" for name in _MATHS))  # all that a kernel may call

CPU_SETTINGS = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES")
_AVX2 = "+avx,+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3,+xsave"
_X86_LEVELS = {"x86-64-v3": _AVX2, "x86-64-v4": f"{_AVX2},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    width: int  # floats in a vector
    tile_vectors: int  # across the widest matrix tile: 4 with 32 vector registers, 2 with 16
    has_masks: bool  # masked stores cost no more than whole ones

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def has_fused_multiply_add(self) -> bool:
        return not self.is_x86 or "+fma" in self.features.split(",")

    @property
    def has_bfloat16(self) -> bool:
        return self.width == 16 and "+avx512bf16" in self.features.split(",")

    def machine(self) -> Any:
        import llvmlite.binding as llvm

        relocation = "static" if self.is_x86 else "pic" if self.triple.startswith("ppc") else "default"
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=self.features, opt=2, reloc=relocation, codemodel="jitdefault", jit=True
        )


@functools.cache
def host_target() -> Target:
    """Follows Numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES. TRAINCTL_VECTOR_WIDTH builds another CPU's tiles."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        try:
            features = "" if cpu == "generic" else llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on every system
            features = ""
    return _target(llvm.get_process_triple(), cpu, features)


def portable_targets() -> list[Target]:
    """Between them, they suit nearly every CPU of this architecture."""
    host = host_target()
    return [_target(host.triple, *each) for each in (_X86_LEVELS if host.is_x86 else {"generic": ""}).items()]


@functools.cache
def usable_targets() -> list[Target]:
    """This CPU; and then the portable target, if any, whose code it can run and that lays out data as it does."""
    host = host_target()
    enabled = {"", *host.features.split(",")}
    suited = (each for each in portable_targets() if each._replace(cpu=host.cpu, features=host.features) == host)
    return [host, *(each for each in suited if enabled >= set(each.features.split(",")))]


def _target(triple: str, cpu: str, features: str) -> Target:
    enabled = features.split(",")
    has_masks = "+avx512f" in enabled
    width = 16 if has_masks else 8 if "+avx" in enabled else 4
    many_registers = has_masks or not triple.startswith("x86_64")
    if forced := os.environ.get("TRAINCTL_VECTOR_WIDTH"):
        if forced not in ("4", "8", "16"):
            raise UsageError(f"TRAINCTL_VECTOR_WIDTH is {forced!r}; use 4 (NEON), 8 (AVX2) or 16 (AVX-512).")
        width = int(forced)
        many_registers, has_masks = width != 8, width == 16
    return Target(triple, cpu, features, width, 4 if many_registers else 2, has_masks)
