"""Which arithmetic serves a wanted precision on this CPU."""

import functools
import logging

import numpy as np

from trainctl.backend import switches
from trainctl.backend.cpu.runtime.program import run_kernel
from trainctl.backend.jit.loader import Kernel
from trainctl.backend.jit.target import host_target
from trainctl.ir.graph import Precision

_TRIED = 1024  # sums of two products


def offers_bfloat16() -> bool:
    return switches.current().emulate_bfloat16 or host_target().has_bfloat16


def fuses_multiply_add() -> bool:
    """Whether a product and a sum round once. That aside, an optimizer's rule gives the same bits on every CPU."""
    return host_target().has_fused_multiply_add


def arithmetic_for(precision: Precision) -> str:
    """A key of `jit.pairs.MULTIPLY_ADDS`: float32, or bfloat16 that is native or emulated."""
    if precision == "float32":
        return "float32"
    if switches.current().emulate_bfloat16:
        return "emulated"
    return "native" if _has_sound_instruction() else "float32"


@functools.cache
def _has_sound_instruction() -> bool:
    problem = "This CPU has no bfloat16 instructions that trainctl can use (avx512_bf16)"
    if host_target().has_bfloat16:
        values = np.random.default_rng(0).uniform(-1, 1, (5, _TRIED)).astype(np.float32)
        native, emulated = (_tried(arithmetic, values) for arithmetic in ("native", "emulated"))
        if np.allclose(native, emulated, rtol=0, atol=1e-6):  # CPUs differ in how they round the two additions
            return True
        problem = "This CPU's bfloat16 instruction gave wrong results in a check"
    logging.getLogger("trainctl").warning(f"{problem}, so training uses float32.")
    return False


def _tried(arithmetic: str, values: np.ndarray) -> np.ndarray:
    sums = np.zeros(_TRIED, np.float32)
    run_kernel(Kernel("bfloat16.try_instruction", (arithmetic,)), sums, values, _TRIED)
    return sums
