"""Passes over each element or row. Their kernels may write where they read."""

import zlib
from collections.abc import Sequence
from typing import cast

import numpy as np

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import COUNT, FIRST, Operand, PerThread
from trainctl.backend.cpu.runtime.buffers import Addresses
from trainctl.backend.jit.loader import Kernel
from trainctl.backend.jit.target import host_target
from trainctl.core.arrays import Array
from trainctl.ir.formula import Formula, parts_of
from trainctl.ir.functions import REDUCTIONS, expanded
from trainctl.ir.graph import Value, Weight
from trainctl.ir.operations.elementwise import Dropout, Map, Reduce, Term


def located(lane: Lane, term: Term) -> Operand | Array:
    if isinstance(term, Value):
        return lane[term]
    return lane.storage(term) if isinstance(term, Weight) else np.array(term, np.float32, ndmin=1)


def _kind(term: Operand | Array) -> str:
    return "element" if isinstance(term, Operand) else "feature" if len(term) > 1 else "one"


def call_formulas(
    lane: Lane,
    results: Sequence[tuple[Formula, Operand]],
    terms: Sequence[Operand | Array],
    sums: Sequence[tuple[Formula, Weight]] = (),
) -> None:
    """One pass, which writes the `results`, and adds the `sums` over the rows to their weights' gradients."""
    like = next(term for term in (*(y for _, y in results), *terms) if isinstance(term, Operand))
    variant = tuple(expanded(formula) for formula, _ in (*results, *sums)), tuple(map(_kind, terms))
    places = [term.buffer if isinstance(term, Operand) else term for term in (*terms, *(y for _, y in results))]
    if not sums:
        lane.divide(like.rows, Kernel("formulas.each", variant), Addresses(places), FIRST, COUNT, like.width)
        return
    kernel = Kernel("formulas.add_sums", (*variant, tuple(_kind(lane.storage(weight)) for _, weight in sums)))
    gradients = [cast(PerThread, lane.own_gradients(weight)).each for _, weight in sums]
    tables = PerThread([Addresses([*places, *own]) for own in zip(*gradients, strict=True)])
    pitch = -(-like.width // host_target().width) * host_target().width
    lane.divide(like.rows, kernel, tables, FIRST, COUNT, like.width, lane.own_buffers(len(sums) * pitch), pitch)


@lowers(Map, divided=1)
def _map(lane: Lane, operation: Map) -> None:
    # In place, a row that is narrower than a vector would wait for the store of the row before it.
    is_narrow = operation.y.width < host_target().width and any(
        part.head in REDUCTIONS for part in parts_of(expanded(operation.formula))
    )
    y = lane.result(operation, *(lane[value] for value in operation.values if not is_narrow))
    call_formulas(lane, [(operation.formula, y)], [located(lane, term) for term in operation.terms])


@lowers(Reduce, divided=1)
def _reduce(lane: Lane, operation: Reduce) -> None:
    terms = [located(lane, term) for term in operation.terms]
    call_formulas(lane, [], terms, [(operation.formula, operation.weight)])


@lowers(Dropout, divided=1)
def _dropout(lane: Lane, operation: Dropout) -> None:
    x, ports = lane[operation.x], lane.job.ports
    y = lane.result(operation, x)
    examples = lane.examples, lane.count, y.rows.starts, y.width
    key = ports.seed, ports.epoch, zlib.crc32(operation.place.encode())
    lane.divide(y.rows, "dropout.apply", y.buffer, x.buffer, FIRST, COUNT, *examples, operation.rate, *key)
