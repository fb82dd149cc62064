"""Activation functions and their derivatives, one variant per function."""

import math
from collections.abc import Callable

from trainctl.backend.jit.pointers import Floats, inline
from trainctl.backend.jit.vectors import (
    WIDTH,
    Vector,
    at_least,
    at_most,
    fma,
    lane_max,
    lane_sum,
    load,
    padded,
    splat,
    store,
    where,
)
from trainctl.backend.kernels.vector_math import exp, normal_cdf, sigmoid, softplus, tanh
from trainctl.ir.constants import GELU_CUBIC, LEAKY_SLOPE

_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)  # (1 + tanh u) / 2 is sigmoid(2u)


@inline
def _silu_slope(x: Vector) -> Vector:
    share = sigmoid(x)
    return fma(x * share, 1.0 - share, share)


@inline
def _gelu_tanh(x: Vector) -> Vector:
    share = sigmoid(x * fma(x * x, _GELU_LINEAR * GELU_CUBIC, _GELU_LINEAR))
    return where(x < -10.0, 0.0, x * share)  # sigmoid stops falling there


@inline
def _gelu_tanh_slope(x: Vector) -> Vector:
    x = at_most(at_least(x, -10.0), 10.0)  # beyond, it is 0 or 1, and a power of x could overflow
    share = sigmoid(x * fma(x * x, _GELU_LINEAR * GELU_CUBIC, _GELU_LINEAR))
    return fma(x * fma(x * x, 3 * _GELU_LINEAR * GELU_CUBIC, _GELU_LINEAR), share * (1.0 - share), share)


# Each function of x, and its chain rule: dx from dy and either the output y or the input x.
FUNCTIONS: dict[str, tuple[Callable[..., Vector], Callable[..., Vector]]] = {
    name: (inline(function), inline(chain))
    for name, function, chain in (
        ("relu", lambda x: at_least(x, 0.0), lambda y, dy: where(y > 0.0, dy, 0.0)),
        ("sigmoid", lambda x: sigmoid(x), lambda y, dy: dy * y * (1.0 - y)),
        ("tanh", lambda x: tanh(x), lambda y, dy: dy * (1.0 - y * y)),
        ("softplus", lambda x: softplus(x), lambda x, dy: dy * sigmoid(x)),
        (
            "leaky_relu",
            lambda x: where(x > 0.0, x, LEAKY_SLOPE * x),
            lambda y, dy: where(y > 0.0, dy, LEAKY_SLOPE * dy),
        ),
        (
            "gelu",
            lambda x: x * normal_cdf(x),
            lambda x, dy: dy * fma(x * _NORMAL_PEAK, exp(-0.5 * x * x), normal_cdf(x)),
        ),
        ("gelu_tanh", lambda x: _gelu_tanh(x), lambda x, dy: dy * _gelu_tanh_slope(x)),
        (
            "silu",
            lambda x: where(x < -87.0, 0.0, x * sigmoid(x)),  # sigmoid stops falling there
            lambda x, dy: where(x < -87.0, 0.0, dy * _silu_slope(x)),
        ),
    )
}


@inline
def row_max(x: Floats, width: int) -> float:
    """NaN may or may not show here; it does in every exponential taken afterwards."""
    best = splat(-math.inf)
    for j in range(0, width, WIDTH):
        best = at_least(best, padded(load(x + j, width - j), width - j, -math.inf))
    highest: float = lane_max(best)
    return highest


@inline
def exponentials(out: Floats, x: Floats, width: int, highest: float) -> float:
    """out = e**(x − highest); returns their sum."""
    total = splat(0.0)
    for j in range(0, width, WIDTH):
        powers = padded(exp(load(x + j, width - j) - highest), width - j, 0.0)
        store(out + j, powers, width - j)
        total += powers
    result: float = lane_sum(total)
    return result


def _softmax(y: Floats, x: Floats, rows: int, width: int) -> None:
    for row in range(rows):
        inputs, outputs = x + row * width, y + row * width
        share = 1.0 / exponentials(outputs, inputs, width, row_max(inputs, width))
        for j in range(0, width, WIDTH):
            store(outputs + j, load(outputs + j, width - j) * share, width - j)


def _softmax_backward(dx: Floats, dy: Floats, y: Floats, rows: int, width: int) -> None:
    for row in range(rows):
        gradients, outputs = dy + row * width, y + row * width
        total = splat(0.0)
        for j in range(0, width, WIDTH):
            total = fma(load(gradients + j, width - j), load(outputs + j, width - j), total)
        mean = lane_sum(total)
        for j in range(0, width, WIDTH):
            left = width - j
            store(dx + (row * width + j), (load(gradients + j, left) - mean) * load(outputs + j, left), left)


def forward(name: str) -> Callable[..., None]:
    if name == "softmax":
        return _softmax
    function = FUNCTIONS[name][0]

    def kernel(y: Floats, x: Floats, rows: int, width: int) -> None:
        count = rows * width
        for i in range(0, count, WIDTH):
            store(y + i, function(load(x + i, count - i)), count - i)

    return kernel


def with_slope(name: str) -> Callable[..., None]:
    """For a function whose chain rule reads x. LLVM computes what the two share once."""
    function, chain = FUNCTIONS[name]

    def kernel(y: Floats, slope: Floats, x: Floats, rows: int, width: int) -> None:
        count = rows * width
        for i in range(0, count, WIDTH):
            value = load(x + i, count - i)
            result, rise = function(value), chain(value, splat(1.0))
            store(y + i, result, count - i)
            store(slope + i, rise, count - i)

    return kernel


def backward(name: str) -> Callable[..., None]:
    """`at` is the forward pass's output or input, as the chain rule asks. dx may be dy."""
    if name == "softmax":
        return _softmax_backward
    chain = FUNCTIONS[name][1]

    def kernel(dx: Floats, dy: Floats, at: Floats, rows: int, width: int) -> None:
        count = rows * width
        for i in range(0, count, WIDTH):
            left = count - i
            store(dx + i, chain(load(at + i, left), load(dy + i, left)), left)

    return kernel
