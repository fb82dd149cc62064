"""Under max pooling only the maxima have a gradient, so an activation's slope is applied to them alone.

It is applied before the gradient is spread out, and the activation's whole output need not be kept.
"""

from msgspec.structs import replace

from trainctl.ir.graph import Graph, Operation
from trainctl.ir.operations.elementwise import SLOPE_FROM_OUTPUT, ActivationGradient
from trainctl.ir.operations.pooling import MaxPoolGradient


def slope_at_maxima(graph: Graph) -> Graph:
    changes: dict[Operation, list[Operation]] = {}
    for spread in graph.operations:
        if not isinstance(spread, MaxPoolGradient):
            continue
        pool, slope = graph.producer(spread.forward), graph.only_reader(spread.y)
        if not isinstance(slope, ActivationGradient) or slope.at not in pool.inputs:
            continue
        if slope.function in SLOPE_FROM_OUTPUT and slope.function != "softmax":
            at_maxima = ActivationGradient(spread.dy, pool.y, slope.function, label=slope.label)
            changes |= {spread: [], slope: [at_maxima, replace(spread, dy=at_maxima.y, y=slope.y)]}
    return graph.replaced(changes)
