"""The losses' settings. Each takes the network's raw output, and is averaged over the window's targets."""

from typing import Annotated, ClassVar, Literal

import msgspec

from trainctl.core.settings.base import Choice, NonNegative, Positive

Targets = Literal["classes", "numbers", "none"]


class Loss(Choice, frozen=True, kw_only=True):
    """What training minimises. It decides whether labels are classes or numbers."""

    targets: ClassVar[Targets] = "numbers"


class SoftmaxCrossEntropy(Loss, tag="softmax_cross_entropy", frozen=True, kw_only=True):
    """One class out of as many as there are outputs."""

    targets: ClassVar[Targets] = "classes"

    label_smoothing: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    class_weight: Literal["balanced"] | dict[str, NonNegative] | None = None  # by class name, or index as text


class SigmoidCrossEntropy(Loss, tag="sigmoid_cross_entropy", frozen=True, kw_only=True):
    """Yes or no for each output."""

    targets: ClassVar[Targets] = "classes"


class MSE(Loss, tag="mse", frozen=True, kw_only=True):
    """The mean squared error."""


class MAE(Loss, tag="mae", frozen=True, kw_only=True):
    """The mean absolute error."""


class Huber(Loss, tag="huber", frozen=True, kw_only=True):
    """Quadratic for errors up to `delta`, and linear beyond."""

    delta: Positive = 1.0


class OutputSum(Loss, tag="output_sum", frozen=True, kw_only=True):
    """The sum of the outputs. Needs no labels."""

    targets: ClassVar[Targets] = "none"
