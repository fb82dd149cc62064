"""Losses. A target is an example, or a step of a sequence."""

from typing import ClassVar, Literal

from trainctl.core.arrays import Array
from trainctl.core.shapes import Shape
from trainctl.ir.graph import Operation, Saved, Value


class _Scored(Operation, kw_only=True):
    output: int = 0  # its place among the program's scores
    weights: Value | None = None  # for each example: how much it counts in the scores, and the factor of its gradient


class LossOperation(_Scored):
    """Adds to the program's scores. `y` has two columns for each target: the class guessed, and the loss.

    A label of −1, or numbers that start with a NaN, are no target: they are not counted, and give no gradient.
    """

    z: Value

    has_effect: ClassVar[bool] = True

    def result(self) -> Value:
        return self.z.with_width(2) if self.z.shape.has_steps else Value(Shape("vector", (2,)))


class LossGradient(Operation):
    """Of the sum over the targets, with respect to z. It is where differentiation starts."""

    forward: Saved


class SoftmaxLoss(LossOperation):
    labels: Value
    smoothing: float
    class_weights: Array | None


class SigmoidLoss(LossOperation):
    labels: Value  # classes, or an answer for each output


class RegressionLoss(LossOperation):
    labels: Value
    penalty: Literal["mse", "mae", "huber"]
    delta: float = 0.0


class FormulaLoss(LossOperation):
    """Other operations have worked out each output's loss, its slope by z, and its prediction.

    With several `levels`, the outputs are a prediction of all labels for each. In order of size, the `scored` one
    counts in the metrics.
    """

    labels: Value
    losses: Value
    slopes: Value
    predictions: Value
    levels: int = 1
    scored: int = 0


class SumLoss(LossOperation):
    pass
