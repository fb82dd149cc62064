"""A warp's matrix product on the tensor cores, of fragments that its threads hold in tuples.

With g, t = divmod(lane, 4), a thread has some of the rows of each operand that belong to g, and of those the four
steps of the depth that belong to t. Which they are is up to the caller, if both operands agree on the steps.
`sums[r][2j + h]` is for the left's row r of g, and the right's row j of g′ = 2t + h.

A float32 is the sum of two TF32 numbers, so three products of those keep its accuracy. The tensor cores truncate
their sums, so the long sum is made outside them.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from trainctl.backend.jit.pointers import FLOAT, INT32, call_llvm, primitive

DEPTH = 16  # of a fragment


def _kind(rows: int, columns: int) -> Any:
    return types.UniTuple(types.UniTuple(types.float32, columns), rows)


def _unpacked(builder: Any, rows: Any) -> list[list[Any]]:
    return [cgutils.unpack_tuple(builder, row) for row in cgutils.unpack_tuple(builder, rows)]


def _packed(builder: Any, rows: list[list[Any]]) -> Any:
    return cgutils.pack_array(builder, [cgutils.pack_array(builder, row) for row in rows])


def _high_and_low(builder: Any, row: list[Any]) -> list[list[Any]]:
    """The bits of the nearest TF32 numbers, and of what they leave."""
    high = [builder.and_(builder.add(builder.bitcast(x, INT32), INT32(0x1000)), INT32(-0x2000)) for x in row]
    low = [builder.fsub(x, builder.bitcast(bits, FLOAT)) for x, bits in zip(row, high, strict=True)]
    return [high, [builder.bitcast(x, INT32) for x in low]]


def _in_bfloat16(builder: Any, row: list[Any]) -> list[list[Any]]:
    """Two to a word."""
    kind, text = ir.FunctionType(INT32, [FLOAT, FLOAT]), "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return [[builder.asm(kind, text, "=r,f,f", row[at : at + 2], side_effect=False) for at in (0, 2)]]


@functools.cache
def zeros(rows: int, columns: int) -> Any:
    """A function that gives empty sums, for operands of so many rows."""
    return primitive(_kind(rows, 2 * columns))(lambda builder: _packed(builder, [[FLOAT(0)] * 2 * columns] * rows))


@functools.cache
def multiplier(rows: int, columns: int, rounds: bool = False, is_mirrored: bool = False) -> Any:
    """`f(sums, left, right)` gives the sums with the product. One that `is_mirrored` has the bits of right · left."""
    split, shape = (_in_bfloat16, "m16n8k16.row.col.bf16") if rounds else (_high_and_low, "m16n8k8.row.col.tf32")
    terms = [(0, 0)] if rounds else [(0, 1), (1, 0), (0, 0)] if is_mirrored else [(1, 0), (0, 1), (0, 0)]
    result = ir.LiteralStructType([FLOAT] * 4)

    @primitive(_kind(rows, 2 * columns), _kind(rows, 2 * columns), _kind(rows, 4), _kind(columns, 4))
    def multiply(builder: Any, given: Any, *operands: Any) -> Any:
        sums = _unpacked(builder, given)
        left, right = ([split(builder, row) for row in _unpacked(builder, operand)] for operand in operands)
        for r in range(0, rows, 2):
            for j in range(columns):
                c = [FLOAT(0)] * 4
                for own, other in terms:  # the small ones first
                    upper, lower, b = left[r][own], left[r + 1][own], right[j][other]
                    for k in range(0, len(b), 2):
                        factors = upper[k], lower[k], upper[k + 1], lower[k + 1], b[k], b[k + 1]
                        found = call_llvm(builder, f"llvm.nvvm.mma.{shape}", result, *factors, *c)
                        c = [builder.extract_value(found, at) for at in range(4)]
                for at, value in enumerate(c):
                    row, place = sums[r + at // 2], 2 * j + at % 2
                    row[place] = builder.fadd(row[place], value)
        return _packed(builder, sums)

    return multiply
