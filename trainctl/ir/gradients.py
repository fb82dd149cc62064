"""Reverse-mode differentiation of a graph. Each operation has its own rule, `differentiate`."""

from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.elementwise import Add
from trainctl.ir.operations.losses import LossGradient, LossOperation


def differentiate(graph: Graph, output: Value, dy: Value) -> dict[Value, Value]:
    """Adds the backward pass from `output`, whose gradient is `dy`. Returns the gradient of each value before it.

    No rule needs to know of forks or shared weights: the parts of a value's gradient are summed here, and a weight's
    gradient is always added to.
    """
    gradients = {output: dy}
    for operation in graph.operations[::-1]:
        if operation.y in gradients and operation.inputs:
            graph.label = (operation.label[0], "backward")
            for x, part in operation.differentiate(graph, gradients[operation.y]):
                gradients[x] = graph.add(Add(gradients[x], part)) if x in gradients else part
    return gradients


def differentiate_loss(graph: Graph, loss: LossOperation) -> dict[Value, Value]:
    graph.label = (loss.label[0], "backward")
    return differentiate(graph, loss.z, graph.add(LossGradient(loss.saved, y=loss.z.like())))
