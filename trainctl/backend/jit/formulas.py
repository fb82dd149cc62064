"""An update rule's formulas as functions that kernels call."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from trainctl.backend.jit.pointers import FLOAT, WORD, call_llvm, primitive
from trainctl.backend.jit.vectors import VECTOR, WIDTH, emit_splat, vector
from trainctl.ir.formula import PER_ELEMENT, PER_PARAMETER, Formula, UpdateRule

_INSTRUCTIONS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
_INTRINSICS = {"sqrt": "sqrt", "**": "pow"}


def _varies(formula: Formula) -> bool:
    return formula in PER_ELEMENT or any(map(_varies, formula.operands))


def _invariants(formula: Formula) -> Iterator[Formula]:
    """Its largest parts that are the same for every element."""
    if _varies(formula):
        for operand in formula.operands:
            yield from _invariants(operand)
    else:
        yield formula


def _emit(builder: Any, formula: Formula, known: dict[Formula, Any]) -> Any:
    """In float64, or in vectors of float32, as the `known` values are. A product and a sum round once."""
    if formula in known:
        return known[formula]
    if isinstance(formula.head, float):
        return ir.DoubleType()(formula.head)
    instruction, operands = _INTRINSICS.get(formula.head), formula.operands
    if formula.head == "+":
        for product, addend in (operands, operands[::-1]):
            if product.head == "*" and product not in known:
                instruction, operands = "fmuladd", (*product.operands, addend)
                break
    values = [_emit(builder, operand, known) for operand in operands]
    if instruction is None:
        known[formula] = getattr(builder, _INSTRUCTIONS[formula.head])(*values)
    else:
        suffix = f"v{WIDTH}f32" if values[0].type == VECTOR else "f64"
        known[formula] = call_llvm(builder, f"llvm.{instruction}.{suffix}", values[0].type, *values)
    return known[formula]


def rule_functions(rule: UpdateRule) -> tuple[Any, Any]:
    """`prepare(lr, decay, t, settings)` works out, in float64, what all elements of a parameter have in common.

    `apply(w, g, first, second, common)` gives a vector's new weights and states.
    """
    invariants = list(dict.fromkeys(part for result in rule.results for part in _invariants(result)))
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
