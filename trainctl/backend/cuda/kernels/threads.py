"""What a GPU's threads can do: find their place, meet, exchange values, and move floats in fours.

All 32 threads of a warp must reach an exchange, and all threads of a block must reach a barrier.
It must be the same one. Python 3.12 copies a function's last call into the branches that lead to it, so none may
follow a branch directly.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trainctl.backend.cuda.arguments import WARP, Ints, Rows
from trainctl.backend.cuda.jit import inline
from trainctl.backend.jit.pointers import FLOAT, INT32, WORD, call_llvm, primitive

_GLOBAL_MEMORY, _SHARED_MEMORY = 1, 3  # address spaces
_EVERY_LANE = INT32(-1)


def _register(name: str) -> Any:
    return primitive(types.int64)(
        lambda builder: builder.zext(call_llvm(builder, f"llvm.nvvm.read.ptx.sreg.{name}.x", INT32), WORD)
    )


thread, block = _register("tid"), _register("ctaid")  # within its block; and that block's number
_block_size = _register("ntid")


@inline
def position() -> int:
    """Among all threads of the launch."""
    return block() * _block_size() + thread()


@inline
def lane() -> int:
    return thread() & (WARP - 1)


@inline
def warp() -> int:
    """Among all warps of the launch."""
    return position() >> 5


def _divider(kind: Any) -> Any:
    @primitive(types.UniTuple(types.int64, 2), types.int64, types.int64)
    def divide(builder: Any, *given: Any) -> Any:
        number, by = (builder.trunc(each, kind) for each in given)
        quotient = builder.udiv(number, by)
        found = quotient, builder.sub(number, builder.mul(quotient, by))
        return cgutils.pack_array(builder, [builder.zext(each, WORD) for each in found])

    return divide


# `divmod` for numbers that are not negative, which is much quicker; and for those below 2**32, in fewer registers.
divide, divide_small = _divider(WORD), _divider(INT32)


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
    if rows.each:
        example, step = divide(row, rows.each)
        return example, row - step, rows.each
    example = last_up_to(rows.starts, 1, rows.examples, row)
    return example, rows.starts[example], rows.starts[example + 1] - rows.starts[example]


def shared(name: str, element: Any, count: int = 0) -> Callable[[], Any]:
    """A function that gives an array of the block's. Call it in one function only, and pass the pointer on.

    Without a `count`, the launch gives its size.
    """

    @primitive(types.CPointer(element), with_context=True)
    def pointer(context: Any, builder: Any) -> Any:
        kind = ir.ArrayType(context.get_data_type(element), count)
        array = ir.GlobalVariable(builder.module, kind, name, _SHARED_MEMORY)
        array.align = 16
        if count:
            array.linkage, array.initializer = "internal", kind(ir.Undefined)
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
    merit = -place if value == best else -(2**62)
    return best, -warp_max(merit)


_floats = types.CPointer(types.float32)


def emit_neighbours(builder: Any, pointer: Any, count: int) -> list[Any]:
    """Reads them with one instruction, so they must be aligned. LLVM fails on some uses of a vector of one."""
    if count == 1:
        return [builder.load(pointer)]
    kind = ir.VectorType(pointer.type.pointee, count)
    values = builder.load(builder.bitcast(pointer, kind.as_pointer()), align=4 * count)
    return [builder.extract_element(values, INT32(at)) for at in range(count)]


def emit_vector(builder: Any, kind: Any, values: list[Any]) -> Any:
    """With these in its first lanes."""
    found = kind(None)
    for at, value in enumerate(values):
        found = builder.insert_element(found, value, INT32(at))
    return found


@functools.cache
def loader(count: int, element: Any = types.float32) -> Any:
    """A function that reads a tuple of aligned neighbours."""
    return primitive(types.UniTuple(element, count), types.CPointer(element))(
        lambda builder, pointer: cgutils.pack_array(builder, emit_neighbours(builder, pointer, count))
    )


@functools.cache
def storer(count: int) -> Any:
    @primitive(types.void, _floats, types.UniTuple(types.float32, count))
    def store(builder: Any, pointer: Any, given: Any) -> None:
        own = cgutils.unpack_tuple(builder, given)
        values = own[0] if count == 1 else emit_vector(builder, ir.VectorType(FLOAT, count), own)
        builder.store(values, builder.bitcast(pointer, values.type.as_pointer()), align=4 * count)

    return store


@functools.cache
def fetcher(count: int) -> Any:
    """`f(shared, source, is_real)` starts to copy 1 or 4 floats, or zeros if they are not real."""

    @primitive(types.void, _floats, _floats, types.boolean)
    def fetch(builder: Any, target: Any, source: Any, is_real: Any) -> None:
        target = builder.addrspacecast(target, ir.IntType(8).as_pointer(_SHARED_MEMORY))
        source = builder.addrspacecast(source, ir.IntType(8).as_pointer(_GLOBAL_MEMORY))
        name = f"llvm.nvvm.cp.async.{'cg' if count == 4 else 'ca'}.shared.global.{4 * count}.s"
        call_llvm(builder, name, ir.VoidType(), target, source, builder.select(is_real, INT32(4 * count), INT32(0)))

    return fetch


def _statement(text: str) -> Any:
    @primitive(types.void)
    def emit(builder: Any) -> None:
        call = builder.asm(ir.FunctionType(ir.VoidType(), []), text, "~{memory}", [], side_effect=True)
        call.attributes.add("convergent")

    return emit


barrier = _statement("bar.sync 0;")  # what the block's threads wrote before it, they all see after it
end_group = _statement("cp.async.commit_group;")  # of this thread's fetches


def awaiter(spared: int) -> Any:
    """A function that waits for all groups of this thread's fetches but the latest few."""
    return _statement(f"cp.async.wait_group {spared};")
