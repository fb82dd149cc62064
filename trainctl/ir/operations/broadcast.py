"""A weight as a value."""

from trainctl.ir.graph import Gradients, Graph, Operation, Value, Weight


class Broadcast(Operation):
    """The table's row 0, for each row of `rows_of`, whose numbers are not read."""

    rows_of: Value
    table: Weight

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        graph.add(BroadcastGradient(dy, self.table))
        return ()


class BroadcastGradient(Operation):
    dy: Value
    table: Weight

    @property
    def adds_to(self) -> tuple[Weight, ...]:
        return (self.table,)
