"""Functions of each element that are straight lines, or made of them."""

from trainctl.ir.graph import Gradients, Graph, Operation, Value, Weight


class PReLU(Operation):
    """Values that are not positive are multiplied by a constant, by one weight, or by one for each feature."""

    x: Value
    slopes: Weight | float

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.x, graph.add(PReLUGradient(dy, self.x, self.slopes))


class PReLUGradient(Operation):
    """Of the input and the slopes, in one pass. It reads x, as a negative slope hides the sign in y."""

    dy: Value
    x: Value
    slopes: Weight | float

    @property
    def adds_to(self) -> tuple[Weight, ...]:
        return (self.slopes,) if isinstance(self.slopes, Weight) else ()


class Clip(Operation):
    """A bound may be infinite. On a bound the slope is 0, as a ReLU's is."""

    x: Value
    low: float
    high: float

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.x, graph.add(ClipGradient(dy, self.y, self.low, self.high))


class ClipGradient(Operation):
    dy: Value
    clipped: Value
    low: float
    high: float


class Affine(Operation):
    """x·factor + offset, by constants: each is one number, or one for each feature."""

    x: Value
    factors: tuple[float, ...]
    offsets: tuple[float, ...]

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.x, graph.add(Affine(dy, self.factors, (0.0,)))
