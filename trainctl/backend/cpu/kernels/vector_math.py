"""Exponentials and their relatives on whole vectors, good to a few float32 roundings. NaN goes through."""

import math
from typing import Any

from trainctl.backend.cpu.jit.pointers import inline, primitive
from trainctl.backend.cpu.jit.vectors import INT_VECTOR, VECTOR, Vector, absolute, at_least, at_most, fma, vector, where

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits
_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 355 / 512  # has so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH


@primitive(vector, vector)
def _power_of_two(builder: Any, rounded: Any) -> Any:
    """2**n, from n + _ROUNDER."""
    exponent = builder.add(builder.bitcast(rounded, INT_VECTOR), INT_VECTOR([127] * INT_VECTOR.count))
    return builder.bitcast(builder.shl(exponent, INT_VECTOR([23] * INT_VECTOR.count)), VECTOR)


@inline
def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """(s, p) with e**x = s·(1 + p): s is a power of two, and p Taylor's series on what remains of x."""
    x = at_most(at_least(x, -87.0), 87.0)
    rounded = fma(x, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    series = fma(fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6), r, 0.5)
    return _power_of_two(rounded), fma(series, r * r, r)


@inline
def exp(x: Vector) -> Vector:
    """Zero below −87, and no larger than e**87."""
    scale, rest = _split_exp(x)
    return where(x < -87.0, 0.0, fma(scale, rest, scale))


@inline
def sigmoid(x: Vector) -> Vector:
    scale, rest = _split_exp(0.0 - x)
    return 1.0 / fma(scale, rest, scale + 1.0)


@inline
def tanh(x: Vector) -> Vector:
    scale, rest = _split_exp(x + x)
    minus_one = fma(scale, rest, scale - 1.0)  # e**2x − 1 without cancellation near zero
    return minus_one / (minus_one + 2.0)


@inline
def softplus(x: Vector) -> Vector:
    """max(x, 0) + log(1 + u) with u = e**−|x|, where log(1 + u) = 2·atanh(u / (2 + u))."""
    u = exp(0.0 - absolute(x))
    s = u / (u + 2.0)
    q = s * s
    series = fma(fma(fma(fma(fma(fma(q, 1 / 13, 1 / 11), q, 1 / 9), q, 1 / 7), q, 1 / 5), q, 1 / 3), q, 1.0)
    return fma(s + s, series, at_least(x, 0.0))


@inline
def normal_cdf(x: Vector) -> Vector:
    """The tail is e**(−x²/2) times a polynomial in 1 / (1 + |x|/4), fitted by least squares to within 1.1e-8.

    A shorter one, good to 1e-7, is not enough: its error has one sign over many units, and adds up in the next layer.
    """
    t = 1.0 / fma(absolute(x), 0.25, 1.0)
    series = fma(fma(fma(t, -0.090761684, 0.33661795), t, -0.2549869), t, 0.26613265)
    series = fma(fma(fma(series, t, 0.03516901), t, 0.10845948), t, 0.099369496)
    tail = t * series * exp(-0.5 * x * x)
    return where(x < 0.0, tail, 1.0 - tail)
