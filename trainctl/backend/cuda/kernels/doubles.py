"""What `math` takes from the C library, which a GPU lacks, in float64. Results below 1e-300 count as zero."""

import math
from typing import Any

from llvmlite import ir
from numba import types

from trainctl.backend.cuda.jit import inline
from trainctl.backend.jit.pointers import WORD, primitive

_LN2, _LN2_HIGH, _LN2_LOW = math.log(2), 0.6931471803691238, 1.9082149292705877e-10
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD

_bits = primitive(types.int64, types.float64)(lambda builder, x: builder.bitcast(x, WORD))


@primitive(types.float64, types.int64)
def _from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.DoubleType())


@inline
def exp(x: float) -> float:
    """2**n times Taylor's series on what remains."""
    if not -700 < x < 700:
        return 0.0 if x < 0 else x * math.inf
    n = int(x * (1 / _LN2) + (0.5 if x > 0 else -0.5))
    rest, series = x - n * _LN2_HIGH - n * _LN2_LOW, 1.0
    for term in range(13):
        series = 1 + series * rest * (1 / (13 - term))
    return series * _from_bits((n + 1023) << 52)


@inline
def log(x: float) -> float:
    """n·log 2 + log m, where m lies between √½ and √2, and log m = 2·atanh((m − 1) / (m + 1))."""
    if not 1e-300 < x < math.inf:
        return x if x > 1 else -math.inf if x >= 0 else math.nan
    n = (_bits(x) - _ROOT_HALF_BITS) >> 52
    m = _from_bits(_bits(x) - (n << 52))
    s, series = (m - 1) / (m + 1), 0.0
    for term in range(11):
        series = series * (s * s) + 1 / (21 - 2 * term)
    return n * _LN2_HIGH + (2 * s * series + n * _LN2_LOW)


@inline
def log1p(x: float) -> float:
    """The second factor undoes the rounding of 1 + x."""
    return x if 1 + x == 1 or x == math.inf else log(1 + x) * (x / (1 + x - 1))


@inline
def power(base: float, exponent: float) -> float:
    """Of a base that is not negative."""
    return 1.0 if exponent == 0 else exp(exponent * log(base))
