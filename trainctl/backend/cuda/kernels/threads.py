"""What a GPU's threads can do: find their place, meet, exchange values, and multiply matrices together.

All 32 threads of a warp must reach an exchange or a product, and all threads of a block must reach a barrier.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trainctl.backend.cpu.jit.pointers import FLOAT, INT32, WORD, call_llvm, primitive
from trainctl.backend.cuda.arguments import THREADS, WARP, Ints, Rows
from trainctl.backend.cuda.jit import inline

_SHARED_MEMORY = 3  # an address space
_EVERY_LANE = INT32(-1)
_FOUR = types.UniTuple(types.float32, 4)


def _register(name: str) -> Any:
    return primitive(types.int64)(
        lambda builder: builder.zext(call_llvm(builder, f"llvm.nvvm.read.ptx.sreg.{name}.x", INT32), WORD)
    )


thread, block = _register("tid"), _register("ctaid")  # within its block; and that block's number


@inline
def position() -> int:
    """Among all threads of the launch."""
    return block() * THREADS + thread()


@inline
def lane() -> int:
    return thread() & (WARP - 1)


@inline
def warp() -> int:
    """Among all warps of the launch."""
    return position() >> 5


@primitive(types.UniTuple(types.int64, 2), types.int64, types.int64)
def divide(builder: Any, number: Any, by: Any) -> Any:
    """`divmod` for numbers that are not negative, which is much quicker."""
    quotient = builder.udiv(number, by)
    return cgutils.pack_array(builder, [quotient, builder.sub(number, builder.mul(quotient, by))])


@inline
def last_up_to(table: Ints, stride: int, count: int, number: int) -> int:
    """The place of the last of some ascending entries that is not above `number`."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if table[middle * stride] <= number else (low, middle)
    return low


@inline
def example_of(rows: Rows, row: int) -> tuple[int, int, int]:
    """Its number in the micro-batch, its first row, and how many it has."""
    example = last_up_to(rows.starts, 1, rows.examples, row)
    return example, rows.starts[example], rows.starts[example + 1] - rows.starts[example]


@primitive(types.void)
def barrier(builder: Any) -> None:
    """What the block's threads wrote before it, they all see after it."""
    call = builder.asm(ir.FunctionType(ir.VoidType(), []), "bar.sync 0;", "~{memory}", [], side_effect=True)
    call.attributes.add("convergent")


def shared(name: str, element: Any, count: int) -> Callable[[], Any]:
    """A function that gives an array of the block's. Call it in one function only, and pass the pointer on."""

    @primitive(types.CPointer(element), with_context=True)
    def pointer(context: Any, builder: Any) -> Any:
        kind = ir.ArrayType(context.get_data_type(element), count)
        array = ir.GlobalVariable(builder.module, kind, name, _SHARED_MEMORY)
        array.linkage, array.initializer, array.align = "internal", kind(ir.Undefined), 16
        return builder.addrspacecast(array, kind.element.as_pointer())

    return pointer


@intrinsic
def from_lane(typing_context: Any, value: Any, source: Any) -> Any:
    """The `value` of another thread of the warp: a float32, a float64 or an int64."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        halves = ir.VectorType(INT32, value.bitwidth // 32)
        bits, index = builder.bitcast(values[0], halves), builder.trunc(values[1], INT32)
        for half in map(INT32, range(halves.count)):
            arguments = _EVERY_LANE, builder.extract_element(bits, half), index, INT32(WARP - 1)
            bits = builder.insert_element(
                bits, call_llvm(builder, "llvm.nvvm.shfl.sync.idx.i32", INT32, *arguments), half
            )
        return builder.bitcast(bits, values[0].type)

    return value(value, types.int64), lower


@primitive(types.int64, types.boolean)
def lanes_where(builder: Any, test: Any) -> Any:
    """A bit for each thread of the warp."""
    return builder.zext(call_llvm(builder, "llvm.nvvm.vote.ballot.sync", INT32, _EVERY_LANE, test), WORD)


@inline
def warp_sum(value: Any) -> Any:
    """Every thread gets the same bits."""
    for step in range(5):
        value += from_lane(value, lane() ^ (1 << step))
    return value


@inline
def warp_max(value: Any) -> Any:
    """NaN if any is."""
    for step in range(5):
        other = from_lane(value, lane() ^ (1 << step))
        value = other if other > value or other != other else value
    return value


@inline
def warp_argmax(value: Any, place: int) -> tuple[Any, int]:
    """The largest value, and the lowest place that has it. No value may be NaN."""
    best = warp_max(value)
    return best, -warp_max(-place if value == best else -(2**62))


@primitive(_FOUR, _FOUR, types.UniTuple(types.float32, 2), _FOUR)
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """A warp's (16, 8) · (8, 8) + (16, 8), on the tensor cores, which read only 10 bits of each factor's fraction.

    With g, t = divmod(lane, 4), a thread has a[g, t], a[g + 8, t], a[g, t + 4] and a[g + 8, t + 4]; b[t, g] and
    b[t + 4, g]; and c[g, 2t], c[g, 2t + 1], c[g + 8, 2t] and c[g + 8, 2t + 1].
    """
    factors = [builder.bitcast(x, INT32) for part in (a, b) for x in cgutils.unpack_tuple(builder, part)]
    kind, name = ir.LiteralStructType([FLOAT] * 4), "llvm.nvvm.mma.m16n8k8.row.col.tf32"
    result = call_llvm(builder, name, kind, *factors, *cgutils.unpack_tuple(builder, c))
    return cgutils.pack_array(builder, [builder.extract_value(result, index) for index in range(4)])
