"""The kernels of Map and Reduce, with a variant for each formula. A result may be written where a term is read.

`kinds` says of each term whether it has a number for each "element", for each "feature", or "one". The rest are null.
"""

import math
from collections.abc import Callable
from typing import Any

from trainctl.backend.cpu.jit.formulas import vector_function
from trainctl.backend.cpu.jit.pointers import Floats, inline
from trainctl.backend.cpu.jit.vectors import (
    WIDTH,
    Vector,
    at_least,
    lane_max,
    lane_sum,
    load,
    padded,
    splat,
    store,
    where,
)
from trainctl.backend.cpu.kernels import vector_math
from trainctl.backend.cpu.kernels.constants import SUM_ROWS
from trainctl.ir.formula import Formula, parts_of
from trainctl.ir.functions import REDUCTIONS


@inline
def _sigmoid(x: Vector) -> Vector:
    """The shared one stops falling at e**−87, which a large factor would show."""
    return where(x < -87.0, 0.0, vector_math.sigmoid(x))


_CALLS = {name: getattr(vector_math, name) for name in ("exp", "tanh", "softplus", "normal_cdf")}
_CALLS["sigmoid"] = _sigmoid


def _for_rows(formulas: tuple[Formula, ...], kinds: tuple[str, ...]) -> tuple[Any, Any, bool]:
    """`reduce(terms, start, width)` makes a pass over a row for each sum and max, and gives what is then known.

    `compute(terms, start, j, left, known)` gives a vector of each formula. The flag says whether rows matter at all.
    """
    reductions = [part for part in parts_of(*formulas) if part.head in REDUCTIONS]
    reduce = inline(lambda terms, start, width: (splat(0.0),))
    for count, reduction in enumerate(reductions):
        operand = vector_function(reduction.operands, kinds, reductions[:count], _CALLS)
        reduce = _and_then(reduce, operand, reduction.head == "sum")
    return reduce, vector_function(formulas, kinds, reductions, _CALLS), bool(reductions) or "feature" in kinds


def _and_then(earlier: Any, operand: Any, sums: bool) -> Any:
    neutral = 0.0 if sums else -math.inf

    @inline
    def reduce(terms: Any, start: int, width: int) -> Any:
        known, found = earlier(terms, start, width), splat(neutral)
        for j in range(0, width, WIDTH):
            value = padded(operand(terms, start, j, width - j, known)[0], width - j, neutral)
            found = found + value if sums else at_least(found, value)
        return known + (splat(lane_sum(found) if sums else lane_max(found)),)  # noqa: RUF005 (Numba lacks the star)

    return reduce


def each(formulas: tuple[Formula, ...], kinds: tuple[str, ...]) -> Callable[..., None]:
    """One formula gives y, and a second gives z."""
    (reduce, compute, has_rows), has_two = _for_rows(formulas, kinds), len(formulas) > 1

    def kernel(y: Floats, z: Floats, a: Floats, b: Floats, c: Floats, d: Floats, rows: int, width: int) -> None:
        if not has_rows:
            rows, width = 1, rows * width
        for start in range(0, rows * width, max(width, 1)):
            known = reduce((a, b, c, d), start, width)
            for j in range(0, width, WIDTH):
                results = compute((a, b, c, d), start, j, width - j, known)
                store(y + (start + j), results[0], width - j)
                if has_two:
                    store(z + (start + j), results[-1], width - j)

    return kernel


def add_sums(formula: Formula, kinds: tuple[str, ...]) -> Callable[..., None]:
    """Over the rows, to each of `count` sums: one, or one for each feature."""
    reduce, compute, _ = _for_rows((formula,), kinds)

    def kernel(sums: Floats, count: int, a: Floats, b: Floats, c: Floats, d: Floats, rows: int, width: int) -> None:
        for first in range(0, rows, SUM_ROWS):
            for j in range(0, width, WIDTH):
                total, left = splat(0.0), width - j
                for row in range(first, min(first + SUM_ROWS, rows)):
                    known = reduce((a, b, c, d), row * width, width)
                    total += compute((a, b, c, d), row * width, j, left, known)[0]
                if count == 1:
                    sums[0] += lane_sum(padded(total, left, 0.0))
                else:
                    store(sums + j, load(sums + j, left) + total, left)

    return kernel
