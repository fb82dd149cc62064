"""An expression in plain NumPy. It shares no definition or derivative with the compiled form, which it checks."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from trainctl.core.arrays import Array
from trainctl.ir.formula import Formula, parts_of
from trainctl.nn.layers.activation import erf, reference_activation
from trainctl.nn.layers.base import Arrays, Mode

_SMOOTH: dict[str, Callable[..., Array]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_SMOOTH |= {"/": operator.truediv, "exp": np.exp, "log": np.log, "sqrt": np.sqrt, "sin": np.sin, "cos": np.cos}
_SMOOTH |= {"erf": erf}


def evaluate(expression: Formula, named: Arrays, shape: tuple[int, ...], axis: int, mode: Mode) -> Array:
    """The arrays broadcast to `shape`, whose features lie along `axis`."""
    zeros, found = np.zeros(shape), dict[Formula, Any]()
    with np.errstate(all="ignore"):  # a branch that is not taken may hold anything
        for part in parts_of(expression):
            if not part.operands:
                found[part] = zeros + (named[part.head] if isinstance(part.head, str) else part.head)
            else:
                found[part] = _apply(str(part.head), axis, mode, *(found[operand] for operand in part.operands))
    return found[expression]


def _apply(function: str, axis: int, mode: Mode, a: Array, *others: Array) -> Any:
    def above(left: Any, right: Any) -> Array:
        return mode.is_positive(left - right)

    def spread(each_row: Array) -> Array:
        return np.zeros(a.shape) + each_row

    operation: list[Any] = [function, *others]
    match operation:
        case "<" | ">", b:
            return 1.0 * (above(a, b) if function == ">" else above(b, a))
        case "<=" | ">=", b:
            return 1.0 * (~(above(a, b) if function == "<=" else above(b, a)) & ~np.isnan(a) & ~np.isnan(b))
        case "==" | "!=", b:
            return 1.0 * ((above(a, b) | above(b, a) | np.isnan(a) | np.isnan(b)) == (function == "!="))
        case "where", b, c:
            return np.where(above(a, 0) | above(0, a) | np.isnan(a), b, c)
        case "maximum" | "minimum", b:
            return np.where((above(b, a) if function == "maximum" else above(a, b)) | np.isnan(b), b, a)
        case "**", b:
            return a**b
        case ("abs",):
            return np.where(above(a, 0), a, np.where(above(0, a), -a, 0 * a))
        case ("sum",):
            return spread(a.sum(axis, keepdims=True))
        case ("mean",):
            return spread(a.mean(axis, keepdims=True))
        case ("max",):
            candidates = a.swapaxes(0, axis)
            return spread(np.take_along_axis(candidates, mode.argmax(candidates)[None], 0).swapaxes(0, axis))
    if function in _SMOOTH:
        return _SMOOTH[function](a, *others)
    return reference_activation(function, a, axis, mode)  # type: ignore[arg-type]
