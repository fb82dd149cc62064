"""A formula such as GELU keeps its slope in place of its input: the two share their costly exponential."""

import functools

from trainctl.backend.cpu.lowering.elementwise import call_formulas
from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.rewrites.context import RewriteContext
from trainctl.ir import functions
from trainctl.ir.formula import Formula, argument, parts_of
from trainctl.ir.functions import REDUCTIONS, expanded
from trainctl.ir.graph import Graph, Operation, Saved, Value
from trainctl.ir.operations.elementwise import Map


class MapWithSlope(Map):
    pass


class TimesSlope(Operation):
    dy: Value
    forward: Saved


_COSTLY = {"exp", "log", "sin", "cos", "sigmoid", "tanh", "softplus", "normal_cdf"}


@functools.cache
def _slope(formula: Formula) -> Formula | None:
    """By argument 0, if it is worth keeping."""
    slope = functions.slope(formula, argument(0))
    heads = {part.head for part in parts_of(expanded(slope))}
    return slope if heads & _COSTLY and heads.isdisjoint(REDUCTIONS) else None


def keep_slope(graph: Graph, context: RewriteContext) -> Graph:
    changes: dict[Operation, list[Operation]] = {}
    for operation in graph.operations:
        if type(operation) is not Map or list(operation.terms) != operation.values[:1] or operation in changes:
            continue
        match graph.readers(operation.values[0]):
            case [first, Map() as back] if first is operation and _slope(operation.formula):
                for dy in back.values:
                    if (back.formula, back.terms) == operation.gradient(0, dy):
                        changes[operation] = [operation.recast(MapWithSlope)]
                        changes[back] = [TimesSlope(dy, operation.saved, y=back.y, label=back.label)]
    return graph.replaced(changes)


@lowers(MapWithSlope, divided=1)
def _forward(lane: Lane, operation: MapWithSlope) -> None:
    x, formula = lane[operation.values[0]], _slope(operation.formula)
    assert formula is not None
    y, slope = lane.result(operation, x), x._replace(buffer=lane.buffer(x.rows.most * x.width))
    lane.saved[operation.saved] = slope
    call_formulas(lane, [(operation.formula, y), (formula, slope)], [x])


@lowers(TimesSlope, divided=1)
def _backward(lane: Lane, operation: TimesSlope) -> None:
    dy = lane[operation.dy]
    call_formulas(lane, [(argument(0) * argument(1), lane.result(operation, dy))], [dy, lane.saved[operation.forward]])
