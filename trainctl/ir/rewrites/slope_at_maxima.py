"""Under max pooling only the maxima have a gradient, so an activation's slope is applied to them alone.

It is applied before the gradient is spread out, and the activation's whole output need not be kept.
"""

from msgspec.structs import replace

from trainctl.ir.functions import SLOPE_FROM_OUTPUT
from trainctl.ir.graph import Graph, Operation
from trainctl.ir.operations.elementwise import Map
from trainctl.ir.operations.pooling import MaxPoolGradient

_AT_EACH_OUTPUT = {f"{function}'" for function in SLOPE_FROM_OUTPUT if function != "softmax"}


def slope_at_maxima(graph: Graph) -> Graph:
    changes: dict[Operation, list[Operation]] = {}
    for spread in graph.operations:
        if not isinstance(spread, MaxPoolGradient):
            continue
        pool, slope = graph.producer(spread.forward), graph.only_reader(spread.y)
        if isinstance(slope, Map) and slope.function in _AT_EACH_OUTPUT and slope.values[1] in pool.inputs:
            at_maxima = Map.of(slope.function, spread.dy, pool.y, label=slope.label)
            changes |= {spread: [], slope: [at_maxima, replace(spread, dy=at_maxima.y, y=slope.y)]}
    return graph.replaced(changes)
