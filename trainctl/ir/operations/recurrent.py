"""One recurrent layer in one direction."""

from typing import Literal

from trainctl.ir.graph import Gradients, Graph, Operation, Saved, Value, Weight
from trainctl.ir.operations.product import multiply_adds

CellType = Literal["lstm", "gru", "tanh", "relu"]


class Recurrence(Operation):
    """Gives every step's h. A caller can give its initial state and take its final one, under the name `state`."""

    x: Value
    cell: CellType
    input_weight: Weight
    state_weight: Weight
    input_bias: Weight
    state_bias: Weight
    reverse: bool
    state: tuple[str, int]  # the layer, and the number of this level and direction in it

    def result(self) -> Value:
        return self.x.with_width(self.state_weight.shape[1])

    @property
    def multiply_adds(self) -> int:
        return multiply_adds(self.y, self.input_weight) + multiply_adds(self.y, self.state_weight)

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        through_time = GateGradients(dy, self.state_weight, self.input_bias, self.state_bias, self.saved)
        graph.add(through_time)
        graph.add(RecurrentWeightGradient(self.x, self.input_weight, through_time.saved, y=dy.like()))
        graph.add(RecurrentWeightGradient(None, self.state_weight, through_time.saved, y=dy.like()))
        yield self.x, graph.add(RecurrentInputGradient(self.input_weight, through_time.saved, y=self.x.like()))


class GateGradients(Operation):
    """Backpropagation through time. It saves the gradient of every step's gates, whose sums are the biases'."""

    dy: Value
    state_weight: Weight
    input_bias: Weight
    state_bias: Weight
    forward: Saved

    @property
    def adds_to(self) -> tuple[Weight, ...]:
        return self.input_bias, self.state_bias

    @property
    def multiply_adds(self) -> int:
        return multiply_adds(self.dy, self.state_weight)


class RecurrentWeightGradient(Operation):
    """Of the weight that multiplied x or, without x, the state."""

    x: Value | None
    weight: Weight
    gates: Saved

    @property
    def adds_to(self) -> tuple[Weight, ...]:
        return (self.weight,)

    @property
    def multiply_adds(self) -> int:
        return multiply_adds(self.y, self.weight)


class RecurrentInputGradient(Operation):
    weight: Weight
    gates: Saved

    @property
    def multiply_adds(self) -> int:
        return multiply_adds(self.y, self.weight)
