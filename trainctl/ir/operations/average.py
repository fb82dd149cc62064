"""The mean of several models' probabilities, as the raw scores that would give it."""

from typing import Literal

from trainctl.ir.graph import Gradients, Graph, Operation, Value


class MeanProbability(Operation):
    """A row of `x` holds the members' scores side by side."""

    x: Value
    members: int
    function: Literal["softmax", "sigmoid"]

    def result(self) -> Value:
        return self.x.with_width(self.x.width // self.members)

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.x, graph.add(MeanProbabilityGradient(self.x, dy, self.y, self.members, self.function))


class MeanProbabilityGradient(Operation):
    x: Value
    dy: Value
    mean: Value
    members: int
    function: Literal["softmax", "sigmoid"]
