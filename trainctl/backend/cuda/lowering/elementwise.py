"""Formulas of each element or row, sums over the rows, and dropout. Other families are made of these too."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainctl.backend.cuda.arguments import NO_MATRIX, THREADS, WARP, Matrix, Parts, Rows
from trainctl.backend.cuda.loader import Kernel
from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.lowering.rules import lowers
from trainctl.backend.cuda.memory import Buffer
from trainctl.ir.formula import Formula, argument, parts_of
from trainctl.ir.functions import REDUCTIONS, expanded
from trainctl.ir.graph import Value, Weight
from trainctl.ir.operations.elementwise import Dropout, Map, Reduce, Term

_FEWEST_ROWS_IN_A_PART = 256
_SUMMING_BLOCKS = 512  # enough to fill a large GPU


def compute(
    lane: Lane,
    results: Sequence[Matrix],
    formulas: Callable[..., Sequence[Formula]],
    terms: Sequence[Matrix | float],
    rows: Rows,
    width: int,
) -> None:
    """One pass, which writes the formulas of the terms to the results."""
    own = tuple(map(expanded, formulas(*map(argument, range(len(terms))))))
    matrices = (term if isinstance(term, Matrix) else Matrix(lane.constant(term), 0, 0) for term in terms)
    by_row = any(part.head in REDUCTIONS for part in parts_of(*own))
    kernel = Kernel("formulas.each_row" if by_row else "formulas.each_element", (own, len(terms)))
    lane.launch(kernel, rows.most * (WARP if by_row else width), *results, *matrices, rows.total, width)


def copy(lane: Lane, out: Matrix, source: Matrix | float, rows: Rows, width: int) -> None:
    compute(lane, [out], lambda x: [x], [source], rows, width)


def column_sums(
    lane: Lane, x: Matrix, rows: Rows, width: int, factor: Matrix = NO_MATRIX, into: Buffer | None = None
) -> Parts:
    """Of x · factor, in parts for a later kernel to sum. With `into`, they are added to that."""
    strips = -(-width // WARP)
    count = max(1, min(rows.most // _FEWEST_ROWS_IN_A_PART, _SUMMING_BLOCKS // strips))
    parts, at_once = Parts(lane.buffer(count * width, np.float64), count, width), count == 1
    lane.launch("sums.columns", count * strips * THREADS, parts, into if at_once else None, x, factor, rows.total)
    if into and not at_once:
        lane.launch("sums.totals", width, into, parts, 1)
    return parts


def column_totals(lane: Lane, x: Matrix, rows: Rows, width: int) -> Buffer:
    lane.launch("sums.totals", width, totals := lane.buffer(width), column_sums(lane, x, rows, width), 0)
    return totals


def add_to_gradient(lane: Lane, weight: Weight, x: Matrix, rows: Rows, width: int, factor: Matrix = NO_MATRIX) -> None:
    """The sums of x · factor over the rows, if the weight is trained."""
    if lane.trains(weight):
        column_sums(lane, x, rows, width, factor, lane.gradient_of(weight)[0])


def located(lane: Lane, term: Term) -> Matrix:
    if isinstance(term, Value):
        return lane[term].matrix
    if isinstance(term, Weight):
        return Matrix(lane.storage(term), 0, int(term.shape != (1,)))
    return Matrix(lane.constant(term), 0, int(np.size(term) > 1))


def add_formula_to_gradient(lane: Lane, weight: Weight, formula: Formula, terms: Sequence[Matrix], like: Value) -> None:
    """Its sum over the rows; over the features too, if the weight has one number."""
    rows, width = lane.rows(like), like.width
    values = Matrix(lane.buffer(rows.most * width), width)
    compute(lane, [values], lambda *_: [formula], terms, rows, width)
    if weight.shape == (1,) and width > 1:
        values, rows, width = Matrix(column_totals(lane, values, rows, width), 1), fixed_rows(width), 1
    add_to_gradient(lane, weight, values, rows, width)


def fixed_rows(count: int) -> Rows:
    """That belong to no example."""
    return Rows(None, 0, count, count)


@lowers(Map, fields="formula terms")
def _map(lane: Lane, operation: Map) -> None:
    y, terms = lane.result(operation), [located(lane, term) for term in operation.terms]
    compute(lane, [y.matrix], lambda *_: [operation.formula], terms, y.rows, y.width)


@lowers(Reduce, fields="formula terms weight")
def _reduce(lane: Lane, operation: Reduce) -> None:
    terms = [located(lane, term) for term in operation.terms]
    add_formula_to_gradient(lane, operation.weight, operation.formula, terms, operation.y)


@lowers(Dropout, fields="x rate place")
def _dropout(lane: Lane, operation: Dropout) -> None:
    y, rate = lane.result(operation), operation.rate
    settings: tuple[Any, ...] = rate, 1 / (1 - rate), lane.draws(operation.place)
    lane.launch("random.dropout", y.most, y, lane[operation.x].buffer, *settings)
