"""Arithmetic that is written once in Python, recorded, and compiled by a back end: a Map, or an optimizer's rule."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec


def _operator(sign: str, swapped: bool = False) -> Callable[["Formula", Any], "Formula"]:
    def apply(formula: "Formula", other: Any) -> "Formula":
        return call(sign, other, formula) if swapped else call(sign, formula, other)

    return apply


class Formula(msgspec.Struct, frozen=True, cache_hash=True):
    """An operator's sign or a function's name with its operands; or, with none, a number or an argument's name."""

    head: str | float
    operands: tuple["Formula", ...] = ()

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __lt__, __gt__ = _operator("<"), _operator(">")

    def __pow__(self, other: Any) -> "Formula":
        return Formula("sqrt", (self,)) if other == 0.5 else _operator("**")(self, other)


def call(function: str, *operands: Formula | float) -> Formula:
    return Formula(function, tuple(each if isinstance(each, Formula) else Formula(float(each)) for each in operands))


@functools.cache
def argument(place: int) -> Formula:
    return Formula(f"#{place}")


def parts_of(*formulas: Formula) -> list[Formula]:
    """Each once, and after its own operands."""
    found: dict[Formula, None] = {}

    def visit(part: Formula) -> None:
        if part not in found:
            for operand in part.operands:
                visit(operand)
            found[part] = None

    for formula in formulas:
        visit(formula)
    return list(found)


def rebuilt(formula: Formula, change: Callable[[Formula], Formula]) -> Formula:
    """With each part changed, once its operands have been."""
    new: dict[Formula, Formula] = {}
    for part in parts_of(formula):
        new[part] = change(Formula(part.head, tuple(new[operand] for operand in part.operands)))
    return new[formula]


# The arguments of an update rule: one for each element of a parameter, and one for all of them.
WEIGHT, GRADIENT, FIRST_STATE, SECOND_STATE = PER_ELEMENT = tuple(map(Formula, ("w", "g", "first", "second")))
RATE, DECAY, UPDATES = PER_PARAMETER = tuple(map(Formula, ("lr", "decay", "t")))


class UpdateRule(NamedTuple):
    """The new weight and the two new states, from those arguments and from the `settings`."""

    results: tuple[Formula, ...]
    settings: tuple[Formula, ...]
