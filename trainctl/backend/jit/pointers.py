"""Raw pointers for Numba: their types, arithmetic, null tests, prefetching and indirect calls.

A kernel is a plain function whose annotations give its C signature. Nothing here checks bounds.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import lower_builtin, type_callable

from trainctl.backend.jit.frontend import lowered

Floats: TypeAlias = Annotated[Any, types.CPointer(types.float32)]
Doubles: TypeAlias = Annotated[Any, types.CPointer(types.float64)]
Ints: TypeAlias = Annotated[Any, types.CPointer(types.int64)]
Int32s: TypeAlias = Annotated[Any, types.CPointer(types.int32)]
Bytes: TypeAlias = Annotated[Any, types.CPointer(types.uint8)]

WORD = ir.IntType(64)
INT32 = ir.IntType(32)
HALF = ir.IntType(16)  # the bits of a bfloat16
FLOAT = ir.FloatType()

Function = TypeVar("Function", bound=Callable[..., Any])


def inline(function: Function) -> Function:
    """Marks a function that kernels call. It is compiled into each of them."""

    def typer(*arguments: Any) -> Any:
        return lowered(function, tuple(map(types.unliteral, arguments))).signature

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = lowered(function, signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, result.signature, values)

    typer.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    type_callable(function)(lambda context: typer)
    lower_builtin(function, types.VarArg(types.Any))(lower)
    return function


def primitive(result: Any, *parameters: Any, with_context: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Turns `emit(builder, *values)`, which writes LLVM IR, into a function that kernels can call.

    A parameter of None takes any type. One `with_context` first takes Numba's, through which it can call other such
    functions.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def handle(*arguments: Any) -> Any:
            raise TypeError(f"{emit.__name__} exists only inside kernels")

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            typed = zip(values, signature.args, parameters, strict=True)
            arguments = [context.cast(builder, value, given, wanted or given) for value, given, wanted in typed]
            emitted = emit(*[context] * with_context, builder, *arguments)
            return context.get_dummy_value() if emitted is None else emitted

        def typer(context: Any) -> Any:
            return _with_arity(len(parameters), result)

        handle.__name__ = emit.__name__
        type_callable(handle)(typer)
        lower_builtin(handle, *[types.Any] * len(parameters))(lower)
        return handle

    return decorate


def _with_arity(count: int, result: Any) -> Any:
    """Numba folds a call's arguments by the typer's Python signature, so `*args` would arrive as one tuple."""

    def typer(*arguments: Any) -> Any:
        return result

    names = [inspect.Parameter(f"argument{index}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for index in range(count)]
    typer.__signature__ = inspect.Signature(names)  # type: ignore[attr-defined]
    return typer


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


@type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    def typer(pointer: Any, offset: Any) -> Any:
        return pointer if isinstance(pointer, types.CPointer) and isinstance(offset, types.Integer) else None

    return typer


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


@numba_intrinsic
def given(typing_context: Any, pointer: Any) -> Any:
    """False for a null pointer, which stands for an argument left out."""
    return types.boolean(pointer), lambda context, builder, signature, values: cgutils.is_not_null(builder, values[0])


def _pointer_at(element: Any, llvm_element: Any) -> Any:
    return primitive(types.CPointer(element), types.int64)(
        lambda builder, address: builder.inttoptr(address, llvm_element.as_pointer())
    )


floats_at = _pointer_at(types.float32, FLOAT)
doubles_at = _pointer_at(types.float64, ir.DoubleType())
halves_at = _pointer_at(types.uint16, HALF)
ints_at = _pointer_at(types.int64, WORD)


@numba_intrinsic
def address(typing_context: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, signature, values: builder.ptrtoint(values[0], WORD)


@numba_intrinsic
def prefetch(typing_context: Any, pointer: Any) -> Any:
    """Asks for a cache line. Any address will do."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        line = builder.bitcast(values[0], cgutils.voidptr_t)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, INT32(0), INT32(3), INT32(1))
        return context.get_dummy_value()

    return types.void(pointer), lower


@numba_intrinsic
def call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Calls the C function at `address` with a tuple of 64-bit integers, doubles and pointers."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unpacked = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), unpacked)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), lower


@primitive(types.int64, types.int64)
def trailing_zeros(builder: Any, word: Any) -> Any:
    return call_llvm(builder, "llvm.cttz.i64", WORD, word, ir.IntType(1)(0))


@primitive(types.int64, types.int64)
def count_ones(builder: Any, word: Any) -> Any:
    return call_llvm(builder, "llvm.ctpop.i64", WORD, word)
