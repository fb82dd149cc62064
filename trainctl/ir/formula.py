"""Arithmetic that is written once in Python, recorded, and compiled by a back end: an optimizer's rule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec


def _operator(sign: str, swapped: bool = False) -> Callable[["Formula", Any], "Formula"]:
    def apply(formula: "Formula", other: Any) -> "Formula":
        other = other if isinstance(other, Formula) else Formula(float(other))
        return Formula(sign, (other, formula) if swapped else (formula, other))

    return apply


class Formula(msgspec.Struct, frozen=True):
    """An operator's sign with its operands; or, with none, a number or an argument's name."""

    head: str | float
    operands: tuple["Formula", ...] = ()

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)

    def __pow__(self, other: Any) -> "Formula":
        return Formula("sqrt", (self,)) if other == 0.5 else _operator("**")(self, other)


# The arguments of an update rule: one for each element of a parameter, and one for all of them.
WEIGHT, GRADIENT, FIRST_STATE, SECOND_STATE = PER_ELEMENT = tuple(map(Formula, ("w", "g", "first", "second")))
RATE, DECAY, UPDATES = PER_PARAMETER = tuple(map(Formula, ("lr", "decay", "t")))


class UpdateRule(NamedTuple):
    """The new weight and the two new states, from those arguments and from the `settings`."""

    results: tuple[Formula, ...]
    settings: tuple[Formula, ...]
