"""A loss on a network's output: which labels fit it, and its kernel on each lane."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainctl.core.errors import ConfigError, DataError, ExampleError
from trainctl.core.examples import NO_TARGET, UNSEEN_CLASS, Array, Column
from trainctl.core.shapes import Shape
from trainctl.kernels import memory
from trainctl.kernels.constants import LOSS, TARGETS, WINDOW_SUMS
from trainctl.kernels.loader import Kernel
from trainctl.kernels.memory import Buffer, Cell
from trainctl.nn.arrays import as_array
from trainctl.nn.checks import first_outside, readable, real_values
from trainctl.nn.feed import Feed
from trainctl.nn.layers.plan import Layout, Plan, Stage, Value
from trainctl.nn.losses import Huber, Loss, SigmoidCrossEntropy, SoftmaxCrossEntropy


@dataclass(frozen=True, eq=False)
class Objective:
    loss: Loss
    output: Shape
    class_weights: Array | None = None
    top_k: tuple[int, ...] = ()
    keep_scores: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.loss, SoftmaxCrossEntropy) and self.output.kind == "image":
            raise ConfigError(
                f"takes a vector or a sequence, but the output is {self.output}. End with dense.", ("loss",)
            )
        if self.class_weights is not None and np.shape(self.class_weights) != (self.width,):
            raise ConfigError(f"has {np.size(self.class_weights)} class weights for {self.width} outputs.", ("loss",))

    @classmethod
    def for_module(cls, loss: Loss, output: Shape) -> "Objective":
        """A Module knows its classes by index only."""
        named = loss.class_weight if isinstance(loss, SoftmaxCrossEntropy) else None
        if named is None:
            return cls(loss, output)
        indices = [str(index) for index in range(output.features)]
        if isinstance(named, str) or not set(named) <= set(indices):
            raise ConfigError(f"For a Module, class_weight maps indices from 0 to {indices[-1]} to weights.", ("loss",))
        return cls(loss, output, np.array([named.get(index, 1.0) for index in indices]))

    @property
    def width(self) -> int:
        """Outputs per target."""
        return self.output.features if self.output.has_steps else self.output.size

    def _column_of(self, labels: Any, count: int, lengths: Array | None) -> Column:
        values, steps = as_array("labels", labels), int(self.output.has_steps)
        if len(values) != count:
            raise DataError(f"There are {len(values)} labels for {count} examples.")
        if lengths is not None and (values.ndim == 1 or values.shape[1] < lengths.max()):
            raise DataError(f"labels of the shape {values.shape} do not cover every step of the output.")
        each = values.shape[1 + steps :]
        if not each and self.loss.targets == "classes":
            values = values.copy()  # so that no class can change between its check and its use
            return Column.from_padded(
                values, Shape("tokens" if steps else "id", values.shape[1:], bool(steps)), lengths
            )
        if len(each) > 1 and each != self.output.dims[steps:]:
            raise DataError(f"The output is {self.output}, but the labels have the shape {values.shape}.")
        dims = (*values.shape[1 : 1 + steps], math.prod(each))
        return Column.from_padded(values.reshape(count, *dims), Shape.of_numbers(dims, bool(steps)), lengths)

    def given_labels(self, labels: Any, count: int, lengths: Array | None) -> Column | None:
        """Checked, from a Python caller's array for `count` examples, padded as the output is."""
        indices, needed = np.arange(count), labels is not None and self.loss.targets != "none"
        given = self._column_of(labels, count, lengths) if needed else None
        column = self.checked_labels(given, indices, lengths, lowest=NO_TARGET)
        if column is not None and not column.shape.holds_ids:
            for rows, owners in real_values(column, indices):
                if not (finite := np.isfinite(rows).all(axis=1)).all():
                    raise ExampleError(owners[finite.argmin()], "has a NaN or infinite label.")
        return column

    def checked_labels(
        self, labels: Column | None, indices: Array, lengths: Array | None, lowest: int = UNSEEN_CLASS
    ) -> Column | None:
        """`lengths` are the output's, and `lowest` is the lowest class label."""
        name, output = self.loss.type_name, self.output
        if self.loss.targets == "none":
            return None
        if labels is None:
            raise DataError(f"The loss {name} needs labels, and there are none.")
        column = readable("the labels", labels, indices)
        if self.loss.targets == "numbers" and column.shape.holds_ids:
            column = replace(column, shape=Shape.of_numbers((*column.shape.dims, 1), column.shape.ragged))
        shape = column.shape
        if shape.has_steps != output.has_steps:
            advice = "End the network with global_max_pool, global_avg_pool or last_step, and then dense."
            advice += " If the examples are grey pictures, set data.shape: [1, HEIGHT, WIDTH]." * (not output.ragged)
            raise DataError(
                f"The output is {output}, but each example's label is {shape}. "
                + (advice if output.has_steps else "For a label per step, the network must keep its steps.")
            )
        if column.lengths is not None and (wrong := np.flatnonzero(column.lengths[indices] != lengths)).size:
            assert lengths is not None
            raise ExampleError(
                indices[wrong[0]],
                f"has {column.lengths[indices[wrong[0]]]} labels, "
                f"but {lengths[wrong[0]]} steps of output. Use padding: same, and no pooling or stride.",
            )
        if shape.holds_ids:
            classes = max(self.width, 2) if isinstance(self.loss, SigmoidCrossEntropy) else self.width
            if outside := first_outside(column, indices, lowest, classes):
                raise ExampleError(
                    outside[0],
                    f"has the label {outside[1]}, but the output's classes "
                    f"run from 0 to {classes - 1} (and -1 is no target). Give the last layer a unit for each class.",
                )
            return column
        if isinstance(self.loss, SoftmaxCrossEntropy):
            raise DataError(f"The loss {name} takes a class index as the label, not {shape}.")
        if (shape.features if shape.has_steps else shape.size) != self.width:
            raise DataError(
                f"The output is {output}, but each example's label is {shape}. The loss {name} needs them alike."
            )
        return column if shape.has_steps else replace(column, shape=output)


class Scorer:
    """Plans the loss. Each lane keeps `sums`, `counts` and `ranks` of its own, as `kernels.losses` describes them."""

    def __init__(self, objective: Objective, labels: Column | None, lanes: int, by_place: bool = False) -> None:
        """`by_place`: the labels lie in the order in which examples are fed, not in the data's."""
        self.objective, self.labels, self._by_place = objective, labels, by_place
        self._feed = None if labels is None else Feed(labels)
        self.has_class_labels = labels is not None and labels.shape.holds_ids
        self.classes = max(objective.width, 2) if self.has_class_labels else 2 * (objective.loss.targets == "classes")
        if isinstance(objective.loss, SoftmaxCrossEntropy):
            self.classes = objective.width
        self.max_rank = min(max(objective.top_k, default=0), self.classes)
        self.sum_count = WINDOW_SUMS + 4 * objective.width * (objective.loss.targets == "numbers")
        self.sums = [memory.zeros(self.sum_count, np.float64) for _ in range(lanes)]
        self.counts = [memory.zeros(3 * self.classes + 1, np.int64) for _ in range(lanes)]
        self.ranks = [memory.zeros(self.max_rank + 1, np.int64) for _ in range(lanes)]
        # Where each target's notes and raw outputs go, if they are kept, and each example's first row there.
        self.kept_notes: Array | None = None
        self.kept_outputs: Array | None = None
        self.kept_starts = Cell()

    def restart(self, labels: Column | None = None) -> None:
        if labels is not None and self._feed is not None:
            self._feed.point_at(labels)
        for array in (*self.sums, *self.counts, *self.ranks):
            array[:] = 0

    def loss_and_targets(self) -> tuple[float, int]:
        total = np.sum(self.sums, axis=0)
        return float(total[LOSS]), int(total[TARGETS])

    def plan(self, stage: Stage, plan: Plan, output: Value) -> Buffer:
        """Returns the temporary that will hold the gradient of the output."""
        stage.label = ("loss", "forward")
        width, lane = self.objective.width, plan.lane
        targets = output.layout if output.shape.has_steps else self._one_per_example(stage, plan)
        dz, notes, labels = stage.temporary(output.capacity), stage.temporary(2 * targets.max_rows), None
        if self._feed is not None:
            holds_ids = self.has_class_labels
            labels = stage.temporary(
                targets.max_rows * (1 if holds_ids else width), np.int64 if holds_ids else np.float32
            )
            indices = plan.places if self._by_place else plan.examples
            self._feed.read(stage, plan, labels, targets if holds_ids else output.layout, indices)
        loss, start, sizes = self.objective.loss, (dz, notes, output.buffer), (targets.rows, width, self.sums[lane])
        counts = self.counts[lane], self.ranks[lane], self.max_rank
        if isinstance(loss, SoftmaxCrossEntropy):
            weights = self.objective.class_weights
            weights = None if weights is None else np.ascontiguousarray(weights, np.float32)
            stage.call("losses.softmax", *start, labels, *sizes, *counts, loss.label_smoothing, weights)
        elif isinstance(loss, SigmoidCrossEntropy):
            classes, answers = (labels, None) if self.has_class_labels else (None, labels)
            stage.call("losses.logistic", *start, classes, *sizes, *counts, answers)
        elif labels is None:
            stage.call("losses.output_sum", *start, *sizes)
        else:
            delta = loss.delta if isinstance(loss, Huber) else 0.0
            stage.call(Kernel("losses.regression", (loss.type_name,)), *start, labels, *sizes, delta)
        for kept, values, size in ((self.kept_notes, notes, 2), (self.kept_outputs, output.buffer, width)):
            if kept is not None:
                stage.call(
                    "batches.scatter", kept, self.kept_starts, values, plan.examples, plan.count, targets.starts, size
                )
        return dz

    @staticmethod
    def _one_per_example(stage: Stage, plan: Plan) -> Layout:
        starts = stage.temporary(plan.max_examples + 1, np.int64)
        stage.call("batches.lay_out", starts, Cell().array, plan.examples, plan.count, None, 1)
        return Layout(starts, plan.count, plan.max_examples)
