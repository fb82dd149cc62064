"""Functions of one float32. They are the CPU's own, on a vector of which LLVM drops all lanes but the first."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from trainctl.backend.cpu.jit.pointers import FLOAT, INT32, call_llvm, primitive
from trainctl.backend.cpu.jit.vectors import splat, vector
from trainctl.backend.cpu.kernels import dropout, vector_math
from trainctl.backend.cuda.arguments import Draws, Single
from trainctl.backend.cuda.jit import inline

ZERO, ONE, LOWEST = np.float32(0), np.float32(1), np.float32(-np.inf)

single = primitive(types.float32, vector)(lambda builder, lanes: builder.extract_element(lanes, INT32(0)))
fma = primitive(*[types.float32] * 4)(lambda builder, *operands: call_llvm(builder, "llvm.fma.f32", FLOAT, *operands))


def _of_one(function: Callable[[Any], Any]) -> Callable[[Single], Single]:
    return inline(lambda x: single(function(splat(x))))


exp, sigmoid, tanh, softplus = (_of_one(getattr(vector_math, name)) for name in ("exp", "sigmoid", "tanh", "softplus"))


@inline
def key_of(draws: Draws, example: int) -> int:
    """For an example of the micro-batch."""
    return dropout.example_key(draws.seed, draws.epoch, draws.place, draws.examples[example])


@inline
def is_dropped(key: int, position: int, rate: Single) -> bool:
    return single(dropout.uniform(key, position)) < rate
