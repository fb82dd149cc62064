"""The kernels of any formula, with a variant for each. Terms and results are matrices of one shape."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from trainctl.backend.cpu.jit.formulas import vector_function
from trainctl.backend.cpu.jit.pointers import primitive
from trainctl.backend.cpu.jit.vectors import splat
from trainctl.backend.cpu.kernels.formulas import CALLS
from trainctl.backend.cuda.arguments import WARP, Count, Matrix, Single
from trainctl.backend.cuda.jit import inline, numba_type
from trainctl.backend.cuda.kernels.singles import LOWEST, ZERO, single
from trainctl.backend.cuda.kernels.threads import divide, lane, position, warp, warp_argmax, warp_max, warp_sum
from trainctl.ir.formula import Formula, parts_of
from trainctl.ir.functions import REDUCTIONS


def _matrices(count: int) -> Any:
    return tuple[(Matrix,) * count]  # type: ignore[misc]


def _addresses(count: int) -> Any:
    """`f(matrices, row, j)` points at that element of each."""

    @primitive(types.UniTuple(types.CPointer(types.float32), count), numba_type(_matrices(count)), *[types.int64] * 2)
    def addresses(builder: Any, matrices: Any, row: Any, j: Any) -> Any:
        pointers = []
        for matrix in cgutils.unpack_tuple(builder, matrices):
            values, down, across = cgutils.unpack_tuple(builder, matrix)
            pointers.append(builder.gep(values, [builder.add(builder.mul(row, down), builder.mul(j, across))]))
        return cgutils.pack_array(builder, pointers)

    return addresses


def _evaluator(formulas: tuple[Formula, ...], count: int, reduced: list[Formula]) -> Any:
    """`f(terms, row, j, known)` gives a vector of each formula. `known` ends with the `reduced` parts."""
    addresses, compute = _addresses(count), vector_function(formulas, ("one",) * count, reduced, CALLS)
    return inline(lambda terms, row, j, known: compute(addresses(terms, row, j), 0, j, 1, known))


def _writer(formulas: tuple[Formula, ...], count: int, reduced: list[Formula]) -> Any:
    evaluate, addresses, results = _evaluator(formulas, count, reduced), _addresses(len(formulas)), len(formulas)

    @inline
    def write(out: Any, terms: Any, row: int, j: int, known: Any) -> None:
        found, places = evaluate(terms, row, j, known), addresses(out, row, j)
        for place in range(results):
            places[place][0] = single(found[place])

    return write


def each_element(formulas: tuple[Formula, ...], count: int) -> Callable[..., None]:
    """Of `count` terms, with a thread for each element."""
    write = _writer(formulas, count, [])

    def kernel(out: _matrices(len(formulas)), terms: _matrices(count), rows: Count, width: int) -> None:  # type: ignore[valid-type]
        row, j = divide(position(), width)
        if row < rows:
            write(out, terms, row, j, (splat(ZERO),))

    return kernel


def _sum(operand: Any) -> Any:
    @inline
    def of_row(terms: Any, row: int, width: int, known: Any) -> Single:
        total = ZERO
        for j in range(lane(), width, WARP):
            total += single(operand(terms, row, j, known)[0])
        return warp_sum(total)

    return of_row


def _max(operand: Any) -> Any:
    @inline
    def of_row(terms: Any, row: int, width: int, known: Any) -> Single:
        best = LOWEST
        for j in range(lane(), width, WARP):
            value = single(operand(terms, row, j, known)[0])
            best = value if value > best or value != value else best
        return warp_max(best)

    return of_row


def _first_max(operand: Any) -> Any:
    @inline
    def of_row(terms: Any, row: int, width: int, known: Any) -> int:
        best, place = LOWEST, lane()
        for j in range(lane(), width, WARP):
            value = single(operand(terms, row, j, known)[0])
            if value > best:
                best, place = value, j
        return warp_argmax(best, place)[1]

    return of_row


_PASSES = {"sum": _sum, "max": _max, "is_first_max": _first_max}


def _and_then(earlier: Any, of_row: Any) -> Any:
    @inline
    def reduce(terms: Any, row: int, width: int) -> Any:
        known = earlier(terms, row, width)
        return known + (splat(of_row(terms, row, width, known)),)  # noqa: RUF005 (Numba lacks the star)

    return reduce


def each_row(formulas: tuple[Formula, ...], count: int) -> Callable[..., None]:
    """Of `count` terms, with a warp for each row. It makes a pass for each reduction, and then the one that writes."""
    reductions = [part for part in parts_of(*formulas) if part.head in REDUCTIONS]
    reduce, write = inline(lambda terms, row, width: (splat(ZERO),)), _writer(formulas, count, reductions)
    for place, reduction in enumerate(reductions):
        operand = _evaluator(reduction.operands, count, reductions[:place])
        reduce = _and_then(reduce, _PASSES[str(reduction.head)](operand))

    def kernel(out: _matrices(len(formulas)), terms: _matrices(count), rows: Count, width: int) -> None:  # type: ignore[valid-type]
        if warp() < rows:
            known = reduce(terms, warp(), width)
            for j in range(lane(), width, WARP):
                write(out, terms, warp(), j, known)

    return kernel
