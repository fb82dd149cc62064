"""Operations that keep a value's shape."""

from typing import Literal

from trainctl.ir.graph import Gradients, Graph, Operation, Value, Weight

Function = Literal["relu", "sigmoid", "tanh", "softplus", "leaky_relu", "gelu", "gelu_tanh", "silu", "softmax"]
# The output of these tells their slope, so their input need not be kept.
SLOPE_FROM_OUTPUT = ("relu", "leaky_relu", "sigmoid", "tanh", "softmax")


class Activation(Operation):
    """Softmax acts on each row, and the other functions on each element."""

    x: Value
    function: Function

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        at = self.y if self.function in SLOPE_FROM_OUTPUT else self.x
        yield self.x, graph.add(ActivationGradient(dy, at, self.function))


class ActivationGradient(Operation):
    dy: Value
    at: Value  # the activation's output, or else its input
    function: Function


class Add(Operation):
    left: Value
    right: Value

    def result(self) -> Value:
        return fixed_if_any(self.left, self.right).like()

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        return (self.left, dy), (self.right, dy)


class Multiply(Operation):
    left: Value
    right: Value

    def result(self) -> Value:
        return fixed_if_any(self.left, self.right).like()

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.left, graph.add(Multiply(dy, self.right))
        yield self.right, graph.add(Multiply(dy, self.left))


def fixed_if_any(*values: Value) -> Value:
    """Values that are joined are equally long, example by example: so one of fixed length fixes the result's."""
    return next((value for value in values if not value.shape.ragged), values[0])


class Scale(Operation):
    """By one weight, or by one for each feature."""

    x: Value
    weight: Weight

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        graph.add(ScaleWeightGradient(dy, self.x, self.weight))
        yield self.x, graph.add(Scale(dy, self.weight))


class ScaleWeightGradient(Operation):
    dy: Value
    x: Value
    weight: Weight

    @property
    def adds_to(self) -> tuple[Weight, ...]:
        return (self.weight,)


class Times(Operation):
    """By a constant."""

    x: Value
    factor: float

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.x, graph.add(Times(dy, self.factor))


class Dropout(Operation):
    """The mask is a hash of (seed, epoch, place, example, position), so it is computed again, never stored."""

    x: Value
    rate: float
    place: str  # names this use of dropout within the network

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.x, graph.add(Dropout(dy, self.rate, self.place))
