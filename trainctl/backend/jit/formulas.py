"""Formulas as functions that kernels call: those of a Map, and those of an update rule."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from trainctl.backend.jit.pointers import FLOAT, WORD, call_llvm, primitive
from trainctl.backend.jit.vectors import (
    VECTOR,
    WIDTH,
    emit_at_least,
    emit_at_most,
    emit_load_up_to,
    emit_splat,
    floats,
    vector,
)
from trainctl.ir.formula import PER_ELEMENT, PER_PARAMETER, Formula, UpdateRule, argument, parts_of
from trainctl.ir.functions import COMPARISONS

Emitters = Mapping[str | float, Callable[..., Any]]  # each takes the builder and its operands' values


def _intrinsic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *values: Any) -> Any:
        suffix = f"v{WIDTH}f32" if values[0].type == VECTOR else "f64"
        return call_llvm(builder, f"llvm.{name}.{suffix}", values[0].type, *values)

    return emit


def _emit_comparison(sign: str, builder: Any, a: Any, b: Any) -> Any:
    return (builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered)(sign, a, b)


_EMITTERS: Emitters = {
    "+": ir.IRBuilder.fadd,
    "-": ir.IRBuilder.fsub,
    "*": ir.IRBuilder.fmul,
    "/": ir.IRBuilder.fdiv,
    **{sign: functools.partial(_emit_comparison, sign) for sign in COMPARISONS},
    "where": ir.IRBuilder.select,
    "maximum": emit_at_least,
    "minimum": emit_at_most,
    "sqrt": _intrinsic("sqrt"),
    "**": _intrinsic("pow"),
    "fma": _intrinsic("fmuladd"),
}


def _emit(builder: Any, formula: Formula, known: dict[Formula, Any], emitters: Emitters = _EMITTERS) -> Any:
    """In float64, or in vectors of float32, as the `known` values are. A product and a sum round once."""

    def visit(part: Formula) -> Iterator[Formula]:
        """Yields each operand that must be emitted before it goes on."""
        head, operands = part.head, part.operands
        if head == "+":
            for product, addend in (operands, operands[::-1]):
                if product.head == "*" and product not in known:
                    head, operands = "fma", (*product.operands, addend)
                    break
        yield from operands
        known[part] = (
            ir.DoubleType()(head) if isinstance(head, float) else emitters[head](builder, *map(known.get, operands))
        )

    visits = [iter([formula])]  # a long formula's gradient is deeper than Python's stack
    while visits:
        if (wanted := next(visits[-1], None)) is None:
            visits.pop()
        elif wanted not in known:
            visits.append(visit(wanted))
    return known[formula]


def pointers_function(count: int) -> Any:
    """`f(table)` gives so many pointers to floats from a table of addresses, as a tuple that stays in registers."""

    @primitive(types.UniTuple(floats, count), types.CPointer(types.int64))
    def pointers(builder: Any, table: Any) -> Any:
        addresses = (builder.load(builder.gep(table, [WORD(place)])) for place in range(count))
        return cgutils.pack_array(builder, [builder.inttoptr(address, FLOAT.as_pointer()) for address in addresses])

    return pointers


def vector_function(
    formulas: Sequence[Formula], kinds: Sequence[str], reduced: Sequence[Formula], calls: Mapping[str, Any]
) -> Any:
    """`f(terms, start, j, left, known)` gives a vector of each formula, at feature j of the row that has that start.

    `known` ends with the values of the `reduced` parts. `calls` are the functions of one vector that the formulas name.
    """
    parameters = types.UniTuple(floats, len(kinds)), *[types.int64] * 3, types.UniTuple(vector, 1 + len(reduced))

    @primitive(types.UniTuple(vector, len(formulas)), *parameters, with_context=True)
    def compute(context: Any, builder: Any, terms: Any, start: Any, j: Any, left: Any, results: Any) -> Any:
        known = {part: VECTOR([part.head] * WIDTH) for part in parts_of(*formulas) if isinstance(part.head, float)}
        known |= zip(reduced, cgutils.unpack_tuple(builder, results)[1:], strict=True)
        for part in (part for part in reduced if part.head == "is_first_max"):  # its value is that feature's number
            features = builder.fadd(
                emit_splat(builder, builder.sitofp(j, FLOAT)), VECTOR(list(map(float, range(WIDTH))))
            )
            known[part] = builder.fcmp_ordered("==", features, known[part])
        for place, (kind, pointer) in enumerate(zip(kinds, cgutils.unpack_tuple(builder, terms), strict=True)):
            if kind == "one":
                number = builder.load(pointer)  # no result overwrites it, so LLVM may move its uses out of loops
                number.set_metadata("invariant.load", builder.module.add_metadata([]))
                known[argument(place)] = emit_splat(builder, number)
            else:
                first = builder.gep(pointer, [builder.add(start, j) if kind == "element" else j])
                known[argument(place)] = emit_load_up_to(builder, first, left)
        emitters = dict(_EMITTERS)
        emitters.update((name, functools.partial(_emit_call, context, each)) for name, each in calls.items())
        return cgutils.pack_array(builder, [_emit(builder, formula, known, emitters) for formula in formulas])

    return compute


def _emit_call(context: Any, function: Any, builder: Any, x: Any) -> Any:
    kind = context.typing_context.resolve_value_type(function)
    return context.get_function(kind, kind.get_call_type(context.typing_context, (vector,), {}))(builder, [x])


def rule_functions(rule: UpdateRule) -> tuple[Any, Any]:
    """`prepare(lr, decay, t, settings)` works out, in float64, what all elements of a parameter have in common.

    `apply(w, g, first, second, common)` gives a vector's new weights and states.
    """
    invariants = rule.invariants
    common = types.UniTuple(vector, len(invariants))

    @primitive(common, *[types.float64] * len(PER_PARAMETER), types.CPointer(types.float64))
    def prepare(builder: Any, *arguments: Any) -> Any:
        known = dict(zip(PER_PARAMETER, arguments[:-1], strict=True))
        for index, setting in enumerate(rule.settings):
            known[setting] = builder.load(builder.gep(arguments[-1], [WORD(index)]))
        numbers = [builder.fptrunc(_emit(builder, part, known), FLOAT) for part in invariants]
        return cgutils.pack_array(builder, [emit_splat(builder, number) for number in numbers])

    @primitive(types.UniTuple(vector, len(rule.results)), *[vector] * len(PER_ELEMENT), common)
    def apply(builder: Any, *arguments: Any) -> Any:
        known = dict(zip(PER_ELEMENT, arguments[:-1], strict=True))
        known |= zip(invariants, cgutils.unpack_tuple(builder, arguments[-1]), strict=True)
        return cgutils.pack_array(builder, [_emit(builder, result, known) for result in rule.results])

    return prepare, apply
