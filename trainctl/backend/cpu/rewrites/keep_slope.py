"""An activation such as GELU keeps its slope in place of its input: the two share their costly exponential."""

from trainctl.backend.cpu.lowering.elementwise import call_formulas
from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.rewrites.context import RewriteContext
from trainctl.ir.formula import argument, call
from trainctl.ir.functions import SLOPE_FROM_OUTPUT
from trainctl.ir.graph import Graph, Operation, Saved, Value
from trainctl.ir.operations.elementwise import Map, function_of


class MapWithSlope(Map):
    pass


class TimesSlope(Operation):
    dy: Value
    forward: Saved


def keep_slope(graph: Graph, context: RewriteContext) -> Graph:
    changes: dict[Operation, list[Operation]] = {}
    for operation in graph.operations:
        if isinstance(operation, Map) and len(operation.terms) == 1 and operation.function not in SLOPE_FROM_OUTPUT:
            match graph.readers(operation.values[0]):
                case [first, Map() as slope] if first is operation and function_of(slope) == f"{operation.function}'":
                    changes[operation] = [operation.recast(MapWithSlope)]
                    changes[slope] = [TimesSlope(slope.values[0], operation.saved, y=slope.y, label=slope.label)]
    return graph.replaced(changes)


@lowers(MapWithSlope, divided=1)
def _forward(lane: Lane, operation: MapWithSlope) -> None:
    x = lane[operation.values[0]]
    y, slope = lane.result(operation, x), x._replace(buffer=lane.buffer(x.rows.most * x.width))
    lane.saved[operation.saved] = slope
    call_formulas(lane, [(operation.formula, y), (call(f"{operation.function}'", 1.0, argument(0)), slope)], [x])


@lowers(TimesSlope, divided=1)
def _backward(lane: Lane, operation: TimesSlope) -> None:
    dy = lane[operation.dy]
    call_formulas(lane, [(argument(0) * argument(1), lane.result(operation, dy))], [dy, lane.saved[operation.forward]])
