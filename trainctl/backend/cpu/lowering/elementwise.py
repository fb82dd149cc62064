"""Passes over each element or row. Their kernels may write where they read."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from trainctl.backend.cpu.jit.loader import Kernel
from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import COUNT, FIRST, Operand
from trainctl.core.arrays import Array
from trainctl.ir.constants import MOST_TERMS
from trainctl.ir.formula import Formula
from trainctl.ir.functions import expanded
from trainctl.ir.graph import Value, Weight
from trainctl.ir.operations.elementwise import Dropout, Map, Reduce, Term


def _located(lane: Lane, term: Term) -> Operand | Array:
    if isinstance(term, Value):
        return lane[term]
    return lane.storage(term) if isinstance(term, Weight) else np.array(term, np.float32, ndmin=1)


def _arguments(terms: Sequence[Operand | Array]) -> tuple[tuple[str, ...], list[Operand | Array | None]]:
    """Their kinds, and what the kernels take."""
    kinds = ("element" if isinstance(term, Operand) else "feature" if len(term) > 1 else "one" for term in terms)
    return tuple(kinds), [*terms, *[None] * (MOST_TERMS - len(terms))]


def call_formulas(lane: Lane, results: Mapping[Formula, Operand], terms: Sequence[Operand | Array]) -> None:
    """One pass for one result, or two."""
    (y, z, *_), (kinds, arguments) = (*results.values(), None), _arguments(terms)
    assert y is not None
    kernel = Kernel("formulas.each", (tuple(map(expanded, results)), kinds))
    lane.divide(y.rows, kernel, y, z, *arguments, COUNT, y.width)


@lowers(Map, divided=1)
def _map(lane: Lane, operation: Map) -> None:
    y = lane.result(operation, *(lane[value] for value in operation.values))
    call_formulas(lane, {operation.formula: y}, [_located(lane, term) for term in operation.terms])


@lowers(Reduce, divided=1)
def _reduce(lane: Lane, operation: Reduce) -> None:
    kinds, arguments = _arguments([_located(lane, term) for term in operation.terms])
    kernel, weight = Kernel("formulas.add_sums", (expanded(operation.formula), kinds)), operation.weight
    sums = lane.own_gradients(weight), weight.shape[0]
    lane.divide(lane.rows(operation.y), kernel, *sums, *arguments, COUNT, operation.y.width)


@lowers(Dropout, divided=1)
def _dropout(lane: Lane, operation: Dropout) -> None:
    x, ports = lane[operation.x], lane.job.ports
    y = lane.result(operation, x)
    examples = lane.examples, lane.count, y.rows.starts, y.width
    key = ports.seed, ports.epoch, zlib.crc32(operation.place.encode())
    lane.divide(y.rows, "dropout.apply", y.buffer, x.buffer, FIRST, COUNT, *examples, operation.rate, *key)
