"""The functions that formulas may call, with the one table of their derivatives.

A back end implements arithmetic, comparisons, `where`, `maximum`, `minimum`, `sqrt`, `exp`, `sigmoid`, `tanh`,
`softplus`, `normal_cdf`, and `sum` and `max` over a row's features. The rest are defined here by those.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal

from trainctl.ir.formula import Formula, call, parts_of, rebuilt

Function = Literal["relu", "sigmoid", "tanh", "softplus", "leaky_relu", "gelu", "gelu_tanh", "silu", "softmax"]
# The output of these tells their slope, so their input need not be kept.
SLOPE_FROM_OUTPUT = ("relu", "leaky_relu", "sigmoid", "tanh", "softmax")
REDUCTIONS = ("sum", "max")  # every feature of the row gets the result
LEAKY_SLOPE = 0.01
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
# gelu_tanh is x · (1 + tanh u) / 2, which is x · sigmoid(2u), with u = √(2/π) · (x + 0.044715 · x³).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715

where, exp, sigmoid, total = (functools.partial(call, name) for name in ("where", "exp", "sigmoid", "sum"))


def _gelu_tanh_share(x: Formula) -> Formula:
    return sigmoid(x * (x * x * _CUBIC + _LINEAR))


def _gelu_tanh_slope(x: Formula) -> Formula:
    x = call("clip", x, -10.0, 10.0)  # beyond, it is 0 or 1, and a power of x could overflow
    share = _gelu_tanh_share(x)
    return x * (x * x * (3 * _CUBIC) + _LINEAR) * (share * (1 - share)) + share


def _softmax(x: Formula) -> Formula:
    powers = exp(x - call("max", x))
    return powers * (1 / total(powers))


# An activation's chain rule is a function too, "f'", so that rewrites can find it. It takes the result's gradient g,
# and the activation's output y or else its input x.
DEFINITIONS: dict[str, Callable[..., Formula]] = {
    "relu": lambda x: call("maximum", x, 0.0),
    "relu'": lambda g, y: where(y > 0.0, g, 0.0),
    "leaky_relu": lambda x: call("prelu", x, LEAKY_SLOPE),
    "leaky_relu'": lambda g, y: where(y > 0.0, g, LEAKY_SLOPE * g),
    "sigmoid'": lambda g, y: g * y * (1 - y),
    "tanh'": lambda g, y: g * (1 - y * y),
    "softplus'": lambda g, x: g * sigmoid(x),
    "gelu": lambda x: x * call("normal_cdf", x),
    "gelu'": lambda g, x: g * (x * _NORMAL_PEAK * exp(-0.5 * x * x) + call("normal_cdf", x)),
    "gelu_tanh": lambda x: x * _gelu_tanh_share(x),
    "gelu_tanh'": lambda g, x: g * _gelu_tanh_slope(x),
    "silu": lambda x: x * sigmoid(x),
    "silu'": lambda g, x: g * (x * sigmoid(x) * (1 - sigmoid(x)) + sigmoid(x)),
    "softmax": _softmax,
    "softmax'": lambda g, y: (g - total(g * y)) * y,
    "prelu": lambda x, slope: where(x > 0.0, x, x * slope),
    "clip": lambda x, low, high: call("minimum", call("maximum", x, low), high),
}

# From the result's gradient g, the result y and the operands, to the gradient of each operand that has one.
_DERIVATIVES: dict[str | float, Callable[..., tuple[Formula, ...]]] = {
    "+": lambda g, y, a, b: (g, g),
    "*": lambda g, y, a, b: (g * b, g * a),
    "/": lambda g, y, a, b: (g / b, (0 - g) * y / b),
    "sqrt": lambda g, y, x: (g / (y + y),),
    "sum": lambda g, y, x: (total(g),),
    "prelu": lambda g, y, x, slope: (where(x > 0.0, g, g * slope), g * call("minimum", x, 0.0)),
    "clip": lambda g, y, x, low, high: (where(y > low, where(y < high, g, 0.0), 0.0),),  # 0 on a bound, as a ReLU's is
}


def _derivatives(part: Formula, g: Formula, y: Formula) -> tuple[Formula, ...]:
    if (chain := f"{part.head}'") in DEFINITIONS:
        return (call(chain, g, y if part.head in SLOPE_FROM_OUTPUT else part.operands[0]),)
    return _DERIVATIVES[part.head](g, y, *part.operands)


def gradients(formula: Formula, g: Formula, y: Formula) -> dict[Formula, Formula]:
    """Of each of its parts, in terms of its arguments, its stored result `y` and that result's gradient `g`."""
    found = {formula: g}
    for part in reversed(parts_of(formula)):
        if part.operands and part in found:
            shares = _derivatives(part, found[part], y if part is formula else part)
            for operand, share in zip(part.operands, shares, strict=False):
                found[operand] = found[operand] + share if operand in found else share
    return found


@functools.cache
def expanded(formula: Formula) -> Formula:
    """With only the functions that a back end implements."""

    def defined(part: Formula) -> Formula:
        definition = DEFINITIONS.get(str(part.head))
        return expanded(definition(*part.operands)) if definition else part

    return rebuilt(formula, defined)
