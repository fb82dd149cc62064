"""An activation such as GELU keeps its slope in place of its input: the two share their costly exponential."""

from trainctl.backend.jit.loader import Kernel
from trainctl.backend.lowering.lane import Lane
from trainctl.backend.lowering.rules import lowers
from trainctl.backend.lowering.team import COUNT
from trainctl.backend.rewrites.context import RewriteContext
from trainctl.ir.graph import Graph, Operation, Saved, Value
from trainctl.ir.operations.elementwise import SLOPE_FROM_OUTPUT, Activation, ActivationGradient


class ActivationWithSlope(Activation):
    pass


class TimesSlope(Operation):
    dy: Value
    forward: Saved


def keep_slope(graph: Graph, context: RewriteContext) -> Graph:
    changes: dict[Operation, list[Operation]] = {}
    for operation in graph.operations:
        if isinstance(operation, Activation) and operation.function not in SLOPE_FROM_OUTPUT:
            match graph.readers(operation.x):
                case [_, ActivationGradient() as gradient] if gradient.function == operation.function:
                    changes[operation] = [operation.recast(ActivationWithSlope)]
                    changes[gradient] = [TimesSlope(gradient.dy, operation.saved, y=gradient.y, label=gradient.label)]
    return graph.replaced(changes)


@lowers(ActivationWithSlope, divided=1)
def _forward(lane: Lane, operation: ActivationWithSlope) -> None:
    x = lane[operation.x]
    y, slope = lane.result(operation, x), x._replace(buffer=lane.buffer(x.rows.most * x.width))
    lane.saved[operation.saved] = slope
    lane.divide(y.rows, Kernel("activations.with_slope", (operation.function,)), y, slope, x, COUNT, y.width)


@lowers(TimesSlope, divided=1)
def _backward(lane: Lane, operation: TimesSlope) -> None:
    dy = lane[operation.dy]
    dx = lane.result(operation, dy)
    lane.divide(dx.rows, "elementwise.multiply", dx, dy, lane.saved[operation.forward], COUNT, dx.width)
