"""The losses. Each has what a layer has: settings, samples for `grad-check`, an operation and a plain NumPy version.

A loss takes the network's raw output, and is averaged over the window's targets.
"""

import itertools
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Choice, NonNegative, Positive
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.expression import as_map, names_in, parse
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.elementwise import Term
from trainctl.ir.operations.losses import FormulaLoss, LossOperation, RegressionLoss, SigmoidLoss, SoftmaxLoss, SumLoss
from trainctl.ir.operations.shapes import Columns, Concat, View
from trainctl.nn.layers.activation import log_sum_exp, sigmoid
from trainctl.nn.layers.base import NUMBERS, SEQUENCE, VECTOR, Mode, Sample
from trainctl.nn.layers.expressions import evaluate

Targets = Literal["classes", "numbers", "none"]
SMALLEST_NORM = 1e-12  # of a vector whose cosine is taken
_LEAST_COUNT = 1e-7  # so that a baseline's expected count of 0 has a finite loss
_Level = Annotated[float, msgspec.Meta(gt=0, lt=1)]


class Loss(Choice, frozen=True, kw_only=True):
    """What training minimises. It decides whether labels are classes or numbers."""

    targets: ClassVar[Targets] = "numbers"
    accepts: ClassVar[tuple[Kind, ...]] = NUMBERS
    one_class: ClassVar[bool] = False  # the outputs compete: a target has exactly one of their classes
    yes_or_no: ClassVar[bool] = False  # each output is a question of its own, so labels may also be numbers
    takes_raw_labels: ClassVar[bool] = False  # they are never standardised
    takes_counts: ClassVar[bool] = False  # no label may be negative

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (VECTOR,)), Sample({}, (SEQUENCE,))]

    @property
    def class_weighting(self) -> Literal["balanced"] | Mapping[str, float] | None:
        return None

    @property
    def level_names(self) -> list[str]:
        """Empty unless each label has several predictions. The outputs are then laid out as (levels, labels)."""
        return []

    @property
    def outputs_per_label(self) -> int:
        return len(self.level_names) or 1

    @property
    def quantiles(self) -> list[float | None]:
        """For each level, the share of the labels that should lie below its prediction; None for their mean."""
        return [None]

    def label_shape(self, output: Shape) -> Shape:
        """The shape of labels that are numbers."""
        return output.with_features(output.features // self.outputs_per_label)

    def class_count(self, outputs: int, class_labels: bool = True) -> int:
        """The number of classes that labels name and that metrics count."""
        return 0

    def operation(self, graph: Graph, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        """`labels` is `z` itself if the loss takes none. What else the operation reads is added to the graph."""
        raise NotImplementedError

    def probabilities(self, outputs: Array) -> Array:
        """For a loss on classes: from the last axis's raw outputs."""
        raise NotImplementedError

    def numbers(self, outputs: Array) -> Array:
        """For a loss on numbers: what the last axis's raw outputs predict, in the units of its labels."""
        return outputs

    def scored_numbers(self, outputs: Array) -> Array:
        """The predictions that the metrics compare with the labels."""
        return self.numbers(outputs)

    def outputs_for(self, numbers: Array) -> Array:
        """The raw outputs that would predict these numbers, or NaN where that is not known."""
        return numbers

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

    def operation(self, graph: Graph, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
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

    def operation(self, graph: Graph, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        return SigmoidLoss(z, labels)

    def probabilities(self, outputs: Array) -> Array:
        """A single output gives those of no and of yes."""
        return sigmoid(outputs if outputs.shape[-1] > 1 else np.concatenate([-outputs, outputs], axis=-1))

    def reference_targets(self, outputs: Array, answers: Array, mode: Mode) -> Array:
        return (np.logaddexp(0, outputs) - outputs * answers).mean(1)


class MSE(Loss, tag="mse", frozen=True, kw_only=True):
    """The mean squared error."""

    def operation(self, graph: Graph, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        return RegressionLoss(z, labels, "mse")

    def reference_targets(self, outputs: Array, answers: Array, mode: Mode) -> Array:
        return ((outputs - answers) ** 2).mean(1)


class MAE(Loss, tag="mae", frozen=True, kw_only=True):
    """The mean absolute error."""

    def operation(self, graph: Graph, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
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

    def operation(self, graph: Graph, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        return RegressionLoss(z, labels, "huber", self.delta)

    def reference_targets(self, outputs: Array, answers: Array, mode: Mode) -> Array:
        distance, delta = np.abs(outputs - answers), self.delta
        return np.where(distance <= delta, distance**2 / 2, delta * (distance - delta / 2)).mean(1)


class ByFormula(Loss, frozen=True, kw_only=True):
    """A loss that is made of Maps. Each subclass's reference is written apart from its expressions."""

    def formula_loss(
        self, graph: Graph, z: Value, labels: Value, loss: str, prediction: str = "z", **others: Term
    ) -> FormulaLoss:
        """From the expressions for one output."""
        row, y = (self._as_rows(graph, value) for value in (z, labels))
        y = graph.add(Concat((y,) * self.outputs_per_label)) if self.outputs_per_label > 1 else y
        each = as_map(parse(loss), {"z": row, "y": y, **others}, row.width)
        losses, slopes = graph.add(each), graph.add(each.slope(0))
        predictions = row if prediction == "z" else graph.add(as_map(parse(prediction), {"z": row}, row.width))
        return FormulaLoss(z, labels, losses, slopes, predictions)

    @staticmethod
    def _as_rows(graph: Graph, value: Value) -> Value:
        """A whole image is one target, so `sum` and `mean` cover all of it."""
        is_image = value.shape.kind == "image"
        return graph.add(View(value, y=Value(Shape("vector", (value.shape.size,))))) if is_image else value


class Formula(ByFormula, tag="formula", frozen=True, kw_only=True):
    """An expression of each raw output z and its label y, which is never standardised."""

    expression: str
    prediction: str = "z"  # an expression of z, in the labels' units

    takes_raw_labels: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for key, names in (("expression", ("z", "y")), ("prediction", ("z",))):
            if "z" not in names_in(parse(getattr(self, key), names, key)):
                raise ConfigError("does not use z, the network's output.", (key,))

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({"expression": "abs(z - y) / sqrt(mean(z * z) + 1)"}, (shape,)) for shape in (VECTOR, SEQUENCE)]

    def operation(self, graph: Graph, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        return self.formula_loss(graph, z, labels, self.expression, self.prediction)

    def numbers(self, outputs: Array) -> Array:
        return evaluate(parse(self.prediction), {"z": outputs}, outputs.shape, -1, Mode()).astype(outputs.dtype)

    def outputs_for(self, numbers: Array) -> Array:
        return numbers if self.prediction == "z" else np.full(numbers.shape, np.nan)

    def reference_targets(self, outputs: Array, answers: Array, mode: Mode) -> Array:
        return evaluate(parse(self.expression), {"z": outputs, "y": answers}, outputs.shape, -1, mode).mean(1)


ON_SHARES = Formula(expression="softplus(z) - y * z", prediction="sigmoid(z)")  # sigmoid_cross_entropy, as numbers


class Poisson(ByFormula, tag="poisson", frozen=True, kw_only=True):
    """For counts. Each output is the logarithm of the expected count."""

    prediction: ClassVar[str] = "exp(z)"
    takes_raw_labels: ClassVar[bool] = True
    takes_counts: ClassVar[bool] = True

    def operation(self, graph: Graph, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        return self.formula_loss(graph, z, labels, "exp(z) - y * z", self.prediction)

    def numbers(self, outputs: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.exp(outputs)

    def outputs_for(self, numbers: Array) -> Array:
        return np.log(numbers.clip(_LEAST_COUNT))

    def reference_targets(self, outputs: Array, answers: Array, mode: Mode) -> Array:
        return (np.exp(outputs) - answers * outputs).mean(1)


class Quantile(ByFormula, tag="quantile", frozen=True, kw_only=True):
    """The pinball loss. For each of the `levels`, it predicts the value that such a share of labels lie below."""

    levels: Annotated[tuple[_Level, ...], msgspec.Meta(min_length=1, max_length=100)] = (0.1, 0.5, 0.9)

    accepts: ClassVar[tuple[Kind, ...]] = ("vector", "sequence")

    def __post_init__(self) -> None:
        if any(low >= high for low, high in itertools.pairwise(self.levels)):
            raise ConfigError("must increase, as in [0.1, 0.5, 0.9].", ("levels",))

    @classmethod
    def samples(cls) -> list[Sample]:
        several = Sample({"levels": [0.05, 0.2, 0.5, 0.7, 0.9]}, (SEQUENCE.with_features(10),))
        return [Sample({"levels": [0.8]}, (VECTOR,)), several]

    @property
    def level_names(self) -> list[str]:
        return [f"q{level}" for level in self.levels] if len(self.levels) > 1 else []

    @property
    def quantiles(self) -> list[float | None]:
        return list(self.levels)

    @property
    def scored_level(self) -> int:
        """The index of the level that is nearest to the median."""
        return int(np.abs(np.array(self.levels) - 0.5).round(12).argmin())

    def operation(self, graph: Graph, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        each = tuple(np.repeat(self.levels, labels.width).tolist())
        operation = self.formula_loss(graph, z, labels, "(y - z) * (level - (y < z))", level=each)
        return replace(operation, levels=len(self.levels), scored=self.scored_level)

    def _by_level(self, outputs: Array) -> Array:
        """(…, levels, labels). Sorting those that cross never raises the loss."""
        return np.sort(
            outputs.reshape(*outputs.shape[:-1], len(self.levels), outputs.shape[-1] // len(self.levels)), -2
        )

    def numbers(self, outputs: Array) -> Array:
        return self._by_level(outputs).reshape(outputs.shape)

    def scored_numbers(self, outputs: Array) -> Array:
        return self._by_level(outputs)[..., self.scored_level, :]

    def outputs_for(self, numbers: Array) -> Array:
        return np.tile(numbers, len(self.levels))

    def reference_targets(self, outputs: Array, answers: Array, mode: Mode) -> Array:
        over, levels = outputs - self.outputs_for(answers), np.repeat(self.levels, answers.shape[1])
        return np.where(mode.is_positive(over), (1 - levels) * over, -levels * over).mean(1)


class Interval(ByFormula, tag="interval", frozen=True, kw_only=True):
    """The squared error, and the pinball losses of two bounds that hold a `share` of the labels between them."""

    share: _Level = 0.9
    median: bool | None = None  # predict that, by its pinball loss, and not the mean

    accepts: ClassVar[tuple[Kind, ...]] = ("vector", "sequence")

    @classmethod
    def samples(cls) -> list[Sample]:
        return [
            Sample({}, (VECTOR.with_features(3),)),
            Sample({"share": 0.5, "median": True}, (SEQUENCE.with_features(6),)),
        ]

    @property
    def level_names(self) -> list[str]:
        return ["prediction", "lower", "upper"]

    @property
    def quantiles(self) -> list[float | None]:
        return [0.5 if self.median else None, (1 - self.share) / 2, (1 + self.share) / 2]

    def operation(self, graph: Graph, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        each = tuple(np.repeat([level or 0.0 for level in self.quantiles], labels.width).tolist())
        loss = "3 * (y - z) * where(level > 0, level - (y < z), y - z)"  # the outputs' mean is the three losses' sum
        mean = graph.add(Columns(z, 0, y=labels.like()))  # the metrics score it, wherever the bounds lie
        return replace(
            self.formula_loss(graph, z, labels, loss, level=each), levels=3, predictions=graph.add(Concat((mean,) * 3))
        )

    def scored_numbers(self, outputs: Array) -> Array:
        return outputs[..., : outputs.shape[-1] // 3]

    def outputs_for(self, numbers: Array) -> Array:
        return np.tile(numbers, 3)

    def reference_targets(self, outputs: Array, answers: Array, mode: Mode) -> Array:
        width, tail = answers.shape[1], (1 - self.share) / 2
        bounds = Quantile(levels=(tail, 1 - tail)).reference_targets(outputs[:, width:], answers, mode)
        if self.median:
            return Quantile(levels=(0.5,)).reference_targets(outputs[:, :width], answers, mode) + 2 * bounds
        return ((outputs[:, :width] - answers) ** 2).mean(1) + 2 * bounds


class OutputSum(Loss, tag="output_sum", frozen=True, kw_only=True):
    """The sum of the outputs. Needs no labels."""

    targets: ClassVar[Targets] = "none"

    def operation(self, graph: Graph, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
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

    def operation(self, graph: Graph, z: Value, labels: Value, class_weights: Array | None) -> LossOperation:
        """`z` has each example's loss, from `nn.contrast`."""
        return SumLoss(z)

    def reference(self, outputs: Array, labels: Array, mode: Mode) -> Array:
        """`outputs` has a window's first vectors and then its second ones."""
        units = outputs / np.sqrt((outputs * outputs).sum(1, keepdims=True) + SMALLEST_NORM**2)
        first, second = units[: len(units) // 2], units[len(units) // 2 :]
        return log_sum_exp(self.scale * (first @ second.T), 1)[:, 0] - self.scale * (first * second).sum(1)
