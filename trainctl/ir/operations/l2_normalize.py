"""Scaling each row to a length of one."""

from trainctl.ir.graph import Gradients, Graph, Operation, Saved, Value


class L2Normalize(Operation):
    """x / √(Σx² + ε)"""

    x: Value
    epsilon: float

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.x, graph.add(L2NormalizeGradient(dy, self.x, self.saved))


class L2NormalizeGradient(Operation):
    dy: Value
    x: Value
    forward: Saved
