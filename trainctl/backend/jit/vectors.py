"""A vector of WIDTH floats as a Numba value, with operators. It is LLVM's portable vector type underneath.

`load` and `store` take the number of floats left, and touch no memory beyond them. Loads also widen bfloat16.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from trainctl.backend.jit.pointers import FLOAT, HALF, INT32, WORD, Floats, call_llvm, inline, primitive
from trainctl.backend.jit.target import host_target

WIDTH = host_target().width
VECTOR = ir.VectorType(FLOAT, WIDTH)
INT_VECTOR = ir.VectorType(INT32, WIDTH)
MASK = ir.VectorType(ir.IntType(1), WIDTH)
_HALVES = ir.VectorType(HALF, WIDTH)

Vector: TypeAlias = Any


class _VectorType(types.Type):  # type: ignore[misc]
    pass


class _MaskType(types.Type):  # type: ignore[misc]
    pass


vector, mask = _VectorType("trainctl_vector"), _MaskType("trainctl_mask")
floats = types.CPointer(types.float32)
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))
register_model(_MaskType)(lambda manager, kind: models.PrimitiveModel(manager, kind, MASK))


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))


def emit_splat(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, WIDTH)(None), scalar, INT32(0))
    return shuffle(builder, single, single, [0] * WIDTH)


def _emit_widening(builder: Any, pointer: Any, load: Callable[[Any, Any, int], Any]) -> Any:
    """`load` takes the pointer, the type and the alignment."""
    if getattr(pointer.type, "pointee", None) != HALF:
        return load(builder.bitcast(pointer, VECTOR.as_pointer()), VECTOR, 4)
    halves = load(builder.bitcast(pointer, _HALVES.as_pointer()), _HALVES, 1)
    return builder.bitcast(builder.shl(builder.zext(halves, INT_VECTOR), INT_VECTOR([16] * WIDTH)), VECTOR)


def emit_load(builder: Any, pointer: Any) -> Any:
    return _emit_widening(builder, pointer, lambda at, kind, align: builder.load(at, align=align, typ=kind))


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)


def emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{WIDTH}f32", VECTOR, left, right, addend)


def emit_at_least(builder: Any, value: Any, floor: Any) -> Any:
    """A NaN in `value` survives."""
    return builder.select(builder.fcmp_ordered("<", value, floor), floor, value)


def emit_at_most(builder: Any, value: Any, ceiling: Any) -> Any:
    """A NaN in `value` survives."""
    return builder.select(builder.fcmp_ordered(">", value, ceiling), ceiling, value)


def _emit_first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INT_VECTOR(list(range(WIDTH))), emit_splat(builder, builder.trunc(count, INT32)))


@lower_cast(types.Number, _VectorType)
def _broadcast(context: Any, builder: Any, given: Any, wanted: Any, value: Any) -> Any:
    return emit_splat(builder, context.cast(builder, value, given, types.float32))


def _define_operator(python_operators: tuple[Any, ...], result: Any, emit: Callable[..., Any]) -> None:
    def typer(left: Any, right: Any) -> Any:
        numeric = all(isinstance(side, _VectorType | types.Number) for side in (left, right))
        return result if numeric and vector in (left, right) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sides = zip(values, signature.args, strict=True)
        return emit(builder, *(context.cast(builder, value, kind, vector) for value, kind in sides))

    for python_operator in python_operators:
        type_callable(python_operator)(lambda context: typer)
        for sides in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(python_operator, *sides)(lower)


_define_operator((operator.add, operator.iadd), vector, lambda builder, a, b: builder.fadd(a, b))
_define_operator((operator.sub, operator.isub), vector, lambda builder, a, b: builder.fsub(a, b))
_define_operator((operator.mul, operator.imul), vector, lambda builder, a, b: builder.fmul(a, b))
_define_operator((operator.truediv,), vector, lambda builder, a, b: builder.fdiv(a, b))
_define_operator((operator.lt,), mask, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_define_operator((operator.gt,), mask, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_define_operator((operator.eq,), mask, lambda builder, a, b: builder.fcmp_ordered("==", a, b))
_define_operator((operator.ne,), mask, lambda builder, a, b: builder.fcmp_unordered("!=", a, b))

splat = primitive(vector, vector)(lambda builder, value: value)
fma = primitive(vector, vector, vector, vector)(emit_fma)
at_least = primitive(vector, vector, vector)(emit_at_least)
at_most = primitive(vector, vector, vector)(emit_at_most)
where = primitive(vector, mask, vector, vector)(lambda builder, test, a, b: builder.select(test, a, b))
absolute = primitive(vector, vector)(lambda builder, x: call_llvm(builder, f"llvm.fabs.v{WIDTH}f32", VECTOR, x))
lane_numbers = primitive(vector)(lambda builder: VECTOR([float(lane) for lane in range(WIDTH)]))
load_whole = primitive(vector, None)(emit_load)
store_whole = primitive(types.void, floats, vector)(emit_store)


@primitive(vector, vector, vector)
def larger(builder: Any, best: Any, value: Any) -> Any:
    """The maximum; NaN if either is."""
    wins = builder.or_(builder.fcmp_ordered(">", value, best), builder.fcmp_unordered("uno", value, value))
    return builder.select(wins, value, best)


@primitive(vector, vector, vector)
def any_bits(builder: Any, left: Any, right: Any) -> Any:
    """Their bitwise or: zero only where both are, and NaN where either is."""
    return builder.bitcast(builder.or_(builder.bitcast(left, INT_VECTOR), builder.bitcast(right, INT_VECTOR)), VECTOR)


@primitive(types.float64, vector, types.int64)
def lane(builder: Any, value: Any, index: Any) -> Any:
    return builder.fpext(builder.extract_element(value, index), ir.DoubleType())


@primitive(mask, types.int64)
def first_lanes(builder: Any, count: Any) -> Any:
    return _emit_first_lanes(builder, count)


@primitive(types.int64, mask)
def bits(builder: Any, test: Any) -> Any:
    """Bit i is lane i."""
    return builder.zext(builder.bitcast(test, ir.IntType(WIDTH)), WORD)


def emit_load_part(builder: Any, pointer: Any, count: Any) -> Any:
    def masked(at: Any, kind: Any, align: int) -> Any:
        name = f"llvm.masked.load.v{WIDTH}{kind.element.intrinsic_name}.p0"
        return call_llvm(builder, name, kind, at, INT32(align), _emit_first_lanes(builder, count), kind(None))

    return _emit_widening(builder, pointer, masked)


def emit_load_up_to(builder: Any, pointer: Any, count: Any) -> Any:
    """Lanes from `count` on are zero."""
    result = cgutils.alloca_once(builder, VECTOR)
    with builder.if_else(builder.icmp_signed(">=", count, WORD(WIDTH)), likely=True) as (whole, part):
        with whole:
            builder.store(emit_load(builder, pointer), result)
        with part:
            builder.store(emit_load_part(builder, pointer, count), result)
    return builder.load(result)


load = primitive(vector, None, types.int64)(emit_load_up_to)


@primitive(types.float32, None)
def single(builder: Any, pointer: Any) -> Any:
    """One value, widened as a vector's are."""
    value = builder.load(pointer)
    return builder.bitcast(builder.shl(builder.zext(value, INT32), INT32(16)), FLOAT) if value.type == HALF else value


def emit_store_part(builder: Any, pointer: Any, value: Any, count: Any) -> None:
    if host_target().has_masks:
        arguments = value, builder.bitcast(pointer, VECTOR.as_pointer()), INT32(4), _emit_first_lanes(builder, count)
        call_llvm(builder, f"llvm.masked.store.v{WIDTH}f32.p0", ir.VoidType(), *arguments)
        return
    # AVX2's masked store is microcoded on AMD. Storing a half, a quarter… as the count's bits say is faster.
    size = WIDTH // 2
    while size:
        wanted = builder.icmp_signed("!=", builder.and_(count, WORD(size)), WORD(0))
        low, high = shuffle(builder, value, value, range(size)), shuffle(builder, value, value, range(size, 2 * size))
        with builder.if_then(wanted):
            emit_store(builder, pointer, low)
        value = builder.select(wanted, high, low)
        pointer = builder.gep(pointer, [builder.and_(count, WORD(size))])
        size //= 2


@primitive(types.void, floats, vector, types.int64)
def store(builder: Any, pointer: Any, value: Any, count: Any) -> None:
    """`count` is at least 1."""
    with builder.if_else(builder.icmp_signed(">=", count, WORD(WIDTH)), likely=True) as (whole, part):
        with whole:
            emit_store(builder, pointer, value)
        with part:
            emit_store_part(builder, pointer, value, count)


def _across_lanes(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        size = WIDTH // 2
        while size:
            halves = (shuffle(builder, value, value, range(start, start + size)) for start in (0, size))
            value = combine(builder, *halves)
            size //= 2
        return builder.extract_element(value, INT32(0))

    return primitive(types.float32, vector)(emit)


lane_sum = _across_lanes(lambda builder, a, b: builder.fadd(a, b))
lane_max = _across_lanes(emit_at_least)


@inline
def padded(value: Vector, count: int, filler: float) -> Vector:
    """`value` with `filler` in the lanes from `count` on."""
    return value if count >= WIDTH else where(first_lanes(count), value, filler)


@inline
def fill(out: Floats, count: int, value: float) -> None:
    for i in range(0, count, WIDTH):
        store(out + i, value, count - i)


@inline
def copy(out: Floats, source: Floats, count: int) -> None:
    for i in range(0, count, WIDTH):
        store(out + i, load(source + i, count - i), count - i)


@inline
def add_into(out: Floats, source: Floats, count: int) -> None:
    for i in range(0, count, WIDTH):
        store(out + i, load(out + i, count - i) + load(source + i, count - i), count - i)
