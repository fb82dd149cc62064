"""A loss on a network's output: which labels fit it, and its place in a graph."""

import enum
import math
from collections.abc import Hashable, Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.backend.scores import Counted
from trainctl.core.arrays import Array
from trainctl.core.errors import OUTPUT, ConfigError, DataError, ExampleError
from trainctl.core.examples import NO_TARGET, UNSEEN_CLASS, Column
from trainctl.core.shapes import Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.data import Input
from trainctl.ir.operations.losses import LossOperation
from trainctl.nn.arrays import as_array
from trainctl.nn.checks import first_outside, readable, real_values
from trainctl.nn.losses import Loss

WEIGHTS = Shape("vector", (2,))  # of an example, as a LossOperation takes them


class Given(enum.Enum):
    """With an output's name, the names of inputs that no data input can have."""

    LABELS, WEIGHTS, OUTPUT_GRADIENT, LOSSES = range(4)


class Objective(msgspec.Struct, frozen=True, eq=False):
    loss: Loss
    output: Shape
    class_weights: Array | None = None
    top_k: tuple[int, ...] = ()
    keep_scores: bool = False
    name: str = OUTPUT
    weight: float = 1.0  # of this output's mean loss, in the total
    window: int = 0  # the examples that a contrastive loss compares
    tags: tuple[str, ...] = ()  # the classes' names, if entities are counted

    def __post_init__(self) -> None:
        if self.output.kind not in self.loss.accepts:
            kinds = " or ".join(f"a {kind}" for kind in self.loss.accepts)
            raise ConfigError(
                f"takes {kinds}, but the output is {self.output}. End the network with a dense layer.", ("loss",)
            )
        if self.width % (each := self.loss.outputs_per_label):
            problem = f"takes {each} outputs for each label, but the output is {self.output}. Write units: auto."
            raise ConfigError(problem, ("loss",))
        if self.class_weights is not None and np.shape(self.class_weights) != (self.width,):
            raise ConfigError(f"has {np.size(self.class_weights)} class weights for {self.width} outputs.", ("loss",))

    @classmethod
    def for_module(cls, loss: Loss, output: Shape, name: str = OUTPUT, weight: float = 1.0) -> "Objective":
        """A Module knows its classes by index only."""
        named = loss.class_weighting
        if named is None:
            return cls(loss, output, name=name, weight=weight)
        indices = [str(index) for index in range(output.features)]
        if isinstance(named, str) or not set(named) <= set(indices):
            raise ConfigError(f"For a Module, class_weight maps indices from 0 to {indices[-1]} to weights.", ("loss",))
        return cls(loss, output, np.array([named.get(index, 1.0) for index in indices]), name=name, weight=weight)

    @property
    def width(self) -> int:
        """Outputs per target."""
        return self.output.step_size

    @property
    def label_width(self) -> int:
        """Labels per target, if they are numbers."""
        return self.width // self.loss.outputs_per_label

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
                are_missing = np.isnan(rows).all(axis=1) & (self.name != OUTPUT)
                if not (finite := np.isfinite(rows).all(axis=1) | are_missing).all():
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
            raise DataError(f"The loss {name} needs labels, but there are none.")
        column = readable("the labels", labels, indices)
        if self.loss.targets == "numbers" and column.shape.holds_ids:
            column = replace(column, shape=Shape.of_numbers((*column.shape.dims, 1), column.shape.ragged))
        shape = column.shape
        if shape.has_steps != output.has_steps:
            advice = "End the network with global_max_pool, global_avg_pool or last_step, and then dense."
            advice += " If the examples are grey images, set data.shape: [1, HEIGHT, WIDTH]." * (not output.ragged)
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
            classes = self.loss.class_count(self.width)
            if outside := first_outside(column, indices, lowest, classes):
                raise ExampleError(
                    outside[0],
                    f"has the label {outside[1]}, but the output's classes run from 0 to {classes - 1} (and -1 means "
                    "unlabelled). Give the last layer a unit for each class.",
                )
            return column
        if self.loss.one_class:
            raise DataError(f"The loss {name} takes a class index as the label, not {shape}.")
        if shape.step_size != self.label_width:
            each = self.loss.outputs_per_label
            needed = "the same shape for both" if each == 1 else f"{each} outputs for each label"
            raise DataError(
                f"The output is {output}, but each example's label is {shape}. The loss {name} needs {needed}."
            )
        for rows, owners in real_values(column, indices) if self.loss.takes_counts else ():
            if (negative := np.argwhere(rows < 0)).size:
                problem = (
                    f"has the label {rows[tuple(negative[0])] * column.scale:g}, but the loss {name} is for counts"
                )
                raise ExampleError(owners[negative[0, 0]], f"{problem}, which are not negative. Fix it, or use mse.")
        return column if shape.has_steps else replace(column, shape=self.loss.label_shape(output))

    def target_counts(self, labels: Column | None, indices: Array, lengths: Array | None) -> Array:
        """How many targets each of these examples has, from checked `labels`."""
        if labels is None:
            return np.ones(len(indices), np.int64) if lengths is None else lengths
        firsts = (rows.reshape(len(rows), -1)[:, 0] for rows, _ in real_values(labels, indices))
        known = np.concatenate([first >= 0 if labels.shape.holds_ids else ~np.isnan(first) for first in firsts])
        return (
            known.astype(np.int64)
            if lengths is None
            else np.add.reduceat(known, np.cumsum(lengths) - lengths, dtype=np.int64)
        )

    def add_to(
        self, graph: Graph, z: Value, given: Mapping[Hashable, Column], place: int = 0, by_place: bool = False
    ) -> LossOperation:
        """Reads the checked labels and the weights that are `given` under its name. `place` is that of its scores."""
        graph.label, labels, weights = ("loss", "forward"), z, None
        if (column := given.get(key := (Given.LABELS, self.name))) is not None:
            ids = Shape("tokens", z.shape.dims[:1], z.shape.ragged) if z.shape.has_steps else Shape("id", ())
            numbers = self.loss.label_shape(z.shape)
            labels = graph.add(Input(key, by_place, y=z.like(ids if column.shape.holds_ids else numbers)))
        if (key := (Given.WEIGHTS, self.name)) in given:
            weights = graph.add(Input(key, by_place=True, y=Value(WEIGHTS)))
        operation = self.loss.operation(graph, z, labels, self.class_weights)
        graph.add(operation := replace(operation, output=place, weights=weights))
        return operation

    def counted(self, labels: Column | None) -> Counted:
        classes = self.loss.class_count(self.width, labels is not None and labels.shape.holds_ids)
        columns = self.label_width * (self.loss.targets == "numbers")
        return Counted(classes, columns, min(max(self.top_k, default=0), classes))
