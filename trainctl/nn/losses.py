"""The losses. Each has what a layer has: settings, samples for `grad-check`, an operation and a plain NumPy version.

A loss takes the network's raw output, and is averaged over the window's targets.
"""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Choice, NonNegative, Positive
from trainctl.core.shapes import Kind
from trainctl.ir.graph import Value
from trainctl.ir.operations.losses import LossOperation, RegressionLoss, SigmoidLoss, SoftmaxLoss, SumLoss
from trainctl.nn.layers.activation import log_sum_exp, sigmoid
from trainctl.nn.layers.base import NUMBERS, SEQUENCE, VECTOR, Mode, Sample

Targets = Literal["classes", "numbers", "none"]
SMALLEST_NORM = 1e-12  # of a vector whose cosine is taken


class Loss(Choice, frozen=True, kw_only=True):
    """What training minimises. It decides whether labels are classes or numbers."""

    targets: ClassVar[Targets] = "numbers"
    accepts: ClassVar[tuple[Kind, ...]] = NUMBERS
    one_class: ClassVar[bool] = False  # the outputs compete: a target has exactly one of their classes
    yes_or_no: ClassVar[bool] = False  # each output is a question of its own, so labels may also be numbers

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (VECTOR,)), Sample({}, (SEQUENCE,))]

    @property
    def class_weighting(self) -> Literal["balanced"] | Mapping[str, float] | None:
        return None

    def class_count(self, outputs: int, class_labels: bool = True) -> int:
        """Of the classes that labels name and that metrics count."""
        return 0

    def operation(self, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        """`labels` is `z` itself if the loss takes none."""
        raise NotImplementedError

    def probabilities(self, outputs: Array) -> Array:
        """For a loss on classes: from the last axis's raw outputs."""
        raise NotImplementedError

    def reference(self, outputs: Array, labels: Array, mode: Mode) -> Array:
        """Each target's loss in float64. `outputs` is (targets, width); `labels` is alike, or (targets,) classes."""
        if labels.ndim == 1:  # −1 is no target
            outputs, classes, width = outputs[labels >= 0], labels[labels >= 0], outputs.shape[1]
            labels = 1.0 * (classes[:, None] == np.arange(self.class_count(width))[-width:])
        return self.reference_targets(outputs, labels, mode)

    def reference_targets(self, outputs: Array, answers: Array, mode: Mode) -> Array:
        raise NotImplementedError


class SoftmaxCrossEntropy(Loss, tag="softmax_cross_entropy", frozen=True, kw_only=True):
    """One class out of as many as there are outputs."""

    label_smoothing: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    class_weight: Literal["balanced"] | dict[str, NonNegative] | None = None  # by class name, or index as text

    targets: ClassVar[Targets] = "classes"
    accepts: ClassVar[tuple[Kind, ...]] = ("vector", "sequence")
    one_class: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        settings = {"label_smoothing": 0.2, "class_weight": {"0": 3.0, "2": 0.25}}
        return [Sample({}, (VECTOR,)), Sample(settings, (SEQUENCE,))]

    @property
    def class_weighting(self) -> Literal["balanced"] | Mapping[str, float] | None:
        return self.class_weight

    def class_count(self, outputs: int, class_labels: bool = True) -> int:
        return outputs

    def operation(self, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        return SoftmaxLoss(z, labels, self.label_smoothing, class_weights)

    def probabilities(self, outputs: Array) -> Array:
        powers = np.exp(outputs - outputs.max(axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)

    def reference_targets(self, outputs: Array, answers: Array, mode: Mode) -> Array:
        by_index = self.class_weight if isinstance(self.class_weight, dict) else {}
        weights = np.array([by_index.get(str(index), 1.0) for index in answers.argmax(1)])
        wanted = answers * (1 - self.label_smoothing) + self.label_smoothing / outputs.shape[1]
        return weights * (wanted * (log_sum_exp(outputs, 1) - outputs)).sum(1)


class SigmoidCrossEntropy(Loss, tag="sigmoid_cross_entropy", frozen=True, kw_only=True):
    """Yes or no for each output."""

    targets: ClassVar[Targets] = "classes"
    yes_or_no: ClassVar[bool] = True

    def class_count(self, outputs: int, class_labels: bool = True) -> int:
        return max(outputs, 2) if class_labels else 2

    def operation(self, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        return SigmoidLoss(z, labels)

    def probabilities(self, outputs: Array) -> Array:
        """A single output gives those of no and of yes."""
        return sigmoid(outputs if outputs.shape[-1] > 1 else np.concatenate([-outputs, outputs], axis=-1))

    def reference_targets(self, outputs: Array, answers: Array, mode: Mode) -> Array:
        return (np.logaddexp(0, outputs) - outputs * answers).mean(1)


class MSE(Loss, tag="mse", frozen=True, kw_only=True):
    """The mean squared error."""

    def operation(self, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        return RegressionLoss(z, labels, "mse")

    def reference_targets(self, outputs: Array, answers: Array, mode: Mode) -> Array:
        return ((outputs - answers) ** 2).mean(1)


class MAE(Loss, tag="mae", frozen=True, kw_only=True):
    """The mean absolute error."""

    def operation(self, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        return RegressionLoss(z, labels, "mae")

    def reference_targets(self, outputs: Array, answers: Array, mode: Mode) -> Array:
        error = outputs - answers
        return (error * mode.is_positive(error) - error * mode.is_positive(-error)).mean(1)


class Huber(Loss, tag="huber", frozen=True, kw_only=True):
    """Quadratic for errors up to `delta`, and linear beyond."""

    delta: Positive = 1.0

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (VECTOR,)), Sample({"delta": 0.4}, (SEQUENCE,))]

    def operation(self, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        return RegressionLoss(z, labels, "huber", self.delta)

    def reference_targets(self, outputs: Array, answers: Array, mode: Mode) -> Array:
        distance, delta = np.abs(outputs - answers), self.delta
        return np.where(distance <= delta, distance**2 / 2, delta * (distance - delta / 2)).mean(1)


class OutputSum(Loss, tag="output_sum", frozen=True, kw_only=True):
    """The sum of the outputs. Needs no labels."""

    targets: ClassVar[Targets] = "none"

    def operation(self, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        return SumLoss(z)

    def reference(self, outputs: Array, labels: Array, mode: Mode) -> Array:
        return outputs.sum(1)


class Contrastive(Loss, tag="contrastive", frozen=True, kw_only=True):
    """Tells each example's second vector from those of the other examples in its window. Needs no labels."""

    layers: tuple[str, str]
    scale: Positive = 20.0

    targets: ClassVar[Targets] = "none"
    accepts: ClassVar[tuple[Kind, ...]] = ("vector",)

    def __post_init__(self) -> None:
        if self.layers[0] == self.layers[1]:
            raise ConfigError("name two different layers, one for each side of a pair", ("layers",))

    @classmethod
    def samples(cls) -> list[Sample]:
        return []  # it belongs to a window, so it is checked in a config's updates

    def operation(self, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        """`z` has each example's loss, from `nn.contrast`."""
        return SumLoss(z)

    def reference(self, outputs: Array, labels: Array, mode: Mode) -> Array:
        """`outputs` has a window's first vectors and then its second ones."""
        units = outputs / np.sqrt((outputs * outputs).sum(1, keepdims=True) + SMALLEST_NORM**2)
        first, second = units[: len(units) // 2], units[len(units) // 2 :]
        return log_sum_exp(self.scale * (first @ second.T), 1)[:, 0] - self.scale * (first * second).sum(1)
