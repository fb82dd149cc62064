"""Two bfloat16 numbers in each 32-bit lane of a vector. Loads, stores and shuffles move them as they move floats."""

from typing import Any

from llvmlite import ir

from trainctl.backend.jit.pointers import call_llvm, primitive
from trainctl.backend.jit.vectors import INT_VECTOR, VECTOR, WIDTH, emit_fma, vector

_HIGH, _HALF = INT_VECTOR([-(1 << 16)] * WIDTH), INT_VECTOR([16] * WIDTH)


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT_VECTOR = ir.VectorType(_BFloat(), 2 * WIDTH)


def _rounded(builder: Any, value: Any) -> Any:
    """To the nearest bfloat16, ties to even, in the high half. A NaN stays one, whatever its low bits."""
    word = builder.bitcast(value, INT_VECTOR)
    is_odd = builder.and_(builder.lshr(word, _HALF), INT_VECTOR([1] * WIDTH))
    nearest = builder.add(builder.add(word, INT_VECTOR([0x7FFF] * WIDTH)), is_odd)
    return builder.select(builder.fcmp_unordered("uno", value, value), INT_VECTOR([0x7FC00000] * WIDTH), nearest)


@primitive(vector, vector, vector)
def pair(builder: Any, low: Any, high: Any) -> Any:
    halves = builder.lshr(_rounded(builder, low), _HALF), builder.and_(_rounded(builder, high), _HIGH)
    return builder.bitcast(builder.or_(*halves), VECTOR)


def _emit_high(builder: Any, pairs: Any) -> Any:
    return builder.bitcast(builder.and_(builder.bitcast(pairs, INT_VECTOR), _HIGH), VECTOR)


def _emit_low(builder: Any, pairs: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(pairs, INT_VECTOR), _HALF), VECTOR)


high_of, low_of = primitive(vector, vector)(_emit_high), primitive(vector, vector)(_emit_low)


def _emit_native(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    operands = (builder.bitcast(side, _BFLOAT_VECTOR) for side in (left, right))
    return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, addend, *operands)


def _emit_emulated(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    for half in (_emit_high, _emit_low):
        addend = emit_fma(builder, half(builder, left), half(builder, right), addend)
    return addend


# addend + left · right, in each arithmetic. In the last two, both operands hold pairs, and both products are added.
MULTIPLY_ADDS = {"float32": emit_fma, "native": _emit_native, "emulated": _emit_emulated}
