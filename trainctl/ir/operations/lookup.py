"""Rows of a table, by id."""

from trainctl.core.shapes import Shape
from trainctl.ir.graph import Gradients, Graph, Operation, Value, Weight


class Lookup(Operation):
    ids: Value
    table: Weight

    def result(self) -> Value:
        return self.ids.like(Shape.of_numbers((*self.ids.shape.dims, self.table.shape[1]), self.ids.shape.ragged))

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        graph.add(LookupGradient(dy, self.ids, self.table))
        return ()


class LookupGradient(Operation):
    """It alone can add to a sparse gradient."""

    dy: Value
    ids: Value
    table: Weight

    @property
    def adds_to(self) -> tuple[Weight, ...]:
        return (self.table,)


class StepNumbers(Operation):
    """As ids: each step's place in its example, counted from `first`."""

    x: Value
    first: int = 0

    def result(self) -> Value:
        return self.x.like(Shape("tokens", self.x.shape.dims[:1], self.x.shape.ragged))
