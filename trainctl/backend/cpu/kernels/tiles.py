"""The innermost loops of the matrix products, written as vector IR so that their sums stay in registers."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from trainctl.backend.jit.pointers import INT32, WORD, call_llvm, primitive
from trainctl.backend.jit.vectors import (
    VECTOR,
    WIDTH,
    emit_at_least,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    floats,
    shuffle,
    vector,
)

_ints, _int = types.CPointer(types.int64), types.int64
_READ_INTO_L2 = 0, 2, 1


def _sum_loop(builder: Any, count: Any, sums: list[Any], advance: Callable[[Any, list[Any]], list[Any]]) -> list[Any]:
    """sums = advance(i, sums) for i in range(count), where count ≥ 1."""
    before, body, after = builder.block, builder.append_basic_block("sum"), builder.append_basic_block("summed")
    builder.branch(body)
    builder.position_at_end(body)
    index, running = builder.phi(WORD), [builder.phi(VECTOR) for _ in sums]
    advanced, following = advance(index, running), builder.add(index, WORD(1))
    for phi, first, later in zip([index, *running], [WORD(0), *sums], [following, *advanced], strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(later, body)
    branch = builder.cbranch(builder.icmp_signed("<", following, count), body, after)
    # Unrolling gains nothing here, and LLVM's would multiply the compile time. A loop's metadata names itself.
    hint = builder.module.add_metadata([ir.MetaDataString(builder.module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(builder.module, [hint], name=str(len(builder.module.metadata)))
    loop.operands = (loop, hint)
    branch.set_metadata("llvm.loop", loop)
    builder.position_at_end(after)
    return advanced


def _places(builder: Any, start: Any, stride: Any, rows: int, vectors: int) -> list[Any]:
    starts = [builder.gep(start, [builder.mul(stride, WORD(row))]) for row in range(rows)]
    return [builder.gep(row, [WORD(column * WIDTH)]) for row in starts for column in range(vectors)]


def _finish(builder: Any, sums: list[Any], targets: list[Any], initial: Any, addends: list[Any], floor: Any) -> None:
    with builder.if_else(cgutils.is_not_null(builder, initial)) as (adding, writing):
        with adding:
            # All is read before any is written, so that a row may be repeated.
            added = [builder.fadd(total, emit_load(builder, place)) for total, place in zip(sums, addends, strict=True)]
            for total, target in zip(added, targets, strict=True):
                emit_store(builder, target, emit_at_least(builder, total, floor))
        with writing:
            for total, target in zip(sums, targets, strict=True):
                emit_store(builder, target, emit_at_least(builder, total, floor))


def dense_tile(
    rows: int, vectors: int, multiply_add: Callable[..., Any] = emit_fma, fetched: Sequence[int] = ()
) -> Any:
    """c[i, j] = max(floor, initial[i, j] + Σₖ a[row_offsets[i] + step_offsets[k]] · b[k, j]), for one whole tile.

    With `fetched` columns it also takes `coming`, which lies as b does, and asks for those of its row k at step k.
    """
    more = [floats] * bool(fetched)

    @primitive(types.void, floats, _ints, _ints, _int, floats, _int, floats, _int, floats, _int, vector, *more)
    def tile(builder: Any, a: Any, row_offsets: Any, step_offsets: Any, depth: Any, b: Any, *rest: Any) -> None:
        b_row, c, c_row, initial, initial_row, floor, *coming = rest
        a_rows = [builder.gep(a, [builder.load(builder.gep(row_offsets, [WORD(row)]))]) for row in range(rows)]

        def advance(step: Any, sums: list[Any]) -> list[Any]:
            offset = builder.load(builder.gep(step_offsets, [step]))
            b_start = builder.gep(b, [builder.mul(step, b_row)])
            b_values = [emit_load(builder, place) for place in _places(builder, b_start, b_row, 1, vectors)]
            advanced: list[Any] = []
            for a_row in a_rows:
                a_value = emit_splat(builder, builder.load(builder.gep(a_row, [offset])))
                for b_value in b_values:
                    advanced.append(multiply_add(builder, a_value, b_value, sums[len(advanced)]))
            for column in fetched:
                place = builder.gep(coming[0], [builder.add(builder.mul(step, b_row), WORD(column))])
                line = builder.bitcast(place, cgutils.voidptr_t)
                call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, *map(INT32, _READ_INTO_L2))
            return advanced

        sums = _sum_loop(builder, depth, [VECTOR(None)] * (rows * vectors), advance)
        targets, addends = (
            _places(builder, c, c_row, rows, vectors),
            _places(builder, initial, initial_row, rows, vectors),
        )
        _finish(builder, sums, targets, initial, addends, floor)

    return tile


def skipping_tile(vectors: int) -> Any:
    """As `dense_tile`, from column j on, for three rows that each have their own pointers, and the listed steps."""

    @primitive(types.void, *[floats] * 3, _int, _ints, _int, floats, _int, *[floats] * 6, _int, vector)
    def tile(builder: Any, *arguments: Any) -> None:
        a_rows, (a_step, steps, count, b, b_row), c_rows = arguments[:3], arguments[3:8], arguments[8:11]
        initial_rows, (j, floor) = arguments[11:14], arguments[14:]

        def from_j(rows: Any) -> list[Any]:
            return [place for row in rows for place in _places(builder, builder.gep(row, [j]), j, 1, vectors)]

        def advance(entry: Any, sums: list[Any]) -> list[Any]:
            step = builder.load(builder.gep(steps, [entry]))
            offset = builder.mul(step, a_step)
            a_values = [emit_splat(builder, builder.load(builder.gep(row, [offset]))) for row in a_rows]
            advanced = list(sums)
            for column, place in enumerate(from_j([builder.gep(b, [builder.mul(step, b_row)])])):
                b_value = emit_load(builder, place)
                for row, a_value in enumerate(a_values):
                    at = row * vectors + column
                    advanced[at] = emit_fma(builder, a_value, b_value, sums[at])
            return advanced

        sums = _sum_loop(builder, count, [VECTOR(None)] * (3 * vectors), advance)
        _finish(builder, sums, from_j(c_rows), initial_rows[0], from_j(initial_rows), floor)

    return tile


def marked_tile(vectors: int) -> Any:
    """c[j] += Σ a[k] · b[k, j] for one row, over each step k whose bit is set in `marks`. One at least must be."""

    @primitive(types.void, floats, floats, _int, floats)
    def tile(builder: Any, c: Any, a: Any, marks: Any, b: Any) -> None:
        left, places = cgutils.alloca_once_value(builder, marks), _places(builder, c, WORD(0), 1, vectors)

        def advance(entry: Any, sums: list[Any]) -> list[Any]:
            word = builder.load(left)
            builder.store(builder.and_(word, builder.sub(word, WORD(1))), left)
            step = call_llvm(builder, "llvm.cttz.i64", WORD, word, ir.IntType(1)(1))
            a_value = emit_splat(builder, builder.load(builder.gep(a, [step])))
            row = _places(builder, builder.gep(b, [builder.mul(step, WORD(vectors * WIDTH))]), WORD(0), 1, vectors)
            return [
                emit_fma(builder, a_value, emit_load(builder, at), total) for at, total in zip(row, sums, strict=True)
            ]

        count = call_llvm(builder, "llvm.ctpop.i64", WORD, marks)
        sums = _sum_loop(builder, count, [emit_load(builder, place) for place in places], advance)
        for place, total in zip(places, sums, strict=True):
            emit_store(builder, place, total)

    return tile


@primitive(types.void, floats, _int, None, _int)
def transpose_square(builder: Any, out: Any, out_row: Any, source: Any, source_row: Any) -> None:
    """WIDTH × WIDTH floats, by swapping ever smaller blocks across the diagonal."""
    rows = [emit_load(builder, place) for place in _places(builder, source, source_row, WIDTH, 1)]
    size = WIDTH // 2
    while size:
        low = [WIDTH + lane - size if lane & size else lane for lane in range(WIDTH)]
        high = [WIDTH + lane if lane & size else lane + size for lane in range(WIDTH)]
        for row in range(WIDTH):
            if not row & size:
                pair = rows[row], rows[row + size]
                rows[row], rows[row + size] = shuffle(builder, *pair, low), shuffle(builder, *pair, high)
        size //= 2
    for place, row in zip(_places(builder, out, out_row, WIDTH, 1), rows, strict=True):
        emit_store(builder, place, row)
