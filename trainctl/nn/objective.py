"""A loss on a network's output: which labels fit it, and its place in a graph."""

import enum
import math
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.backend.scores import Scores
from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError, DataError, ExampleError
from trainctl.core.examples import NO_TARGET, UNSEEN_CLASS, Column
from trainctl.core.shapes import Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.data import Input
from trainctl.ir.operations.losses import LossOperation
from trainctl.nn.arrays import as_array
from trainctl.nn.checks import first_outside, readable, real_values
from trainctl.nn.losses import Loss


class Given(enum.Enum):
    """Names of inputs that no data input can have."""

    LABELS, OUTPUT_GRADIENT = range(2)


class Objective(msgspec.Struct, frozen=True, eq=False):
    loss: Loss
    output: Shape
    class_weights: Array | None = None
    top_k: tuple[int, ...] = ()
    keep_scores: bool = False

    def __post_init__(self) -> None:
        if self.output.kind not in self.loss.accepts:
            kinds = " or ".join(f"a {kind}" for kind in self.loss.accepts)
            raise ConfigError(
                f"takes {kinds}, but the output is {self.output}. End the network with a dense layer.", ("loss",)
            )
        if self.class_weights is not None and np.shape(self.class_weights) != (self.width,):
            raise ConfigError(f"has {np.size(self.class_weights)} class weights for {self.width} outputs.", ("loss",))

    @classmethod
    def for_module(cls, loss: Loss, output: Shape) -> "Objective":
        """A Module knows its classes by index only."""
        named = loss.class_weighting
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
        if (shape.features if shape.has_steps else shape.size) != self.width:
            raise DataError(
                f"The output is {output}, but each example's label is {shape}. The loss {name} needs the same shape "
                "for both."
            )
        return column if shape.has_steps else replace(column, shape=output)

    def add_to(self, graph: Graph, z: Value, labels: Column | None, by_place: bool = False) -> LossOperation:
        """For checked `labels`, which it reads as `Given.LABELS`."""
        graph.label, given = ("loss", "forward"), z
        if labels is not None:
            ids = Shape("tokens", z.shape.dims[:1], z.shape.ragged) if z.shape.has_steps else Shape("id", ())
            given = graph.add(Input(Given.LABELS, by_place, y=z.like(ids if labels.shape.holds_ids else None)))
        graph.add(operation := self.loss.operation(z, given, self.class_weights))
        return operation

    def new_scores(self, labels: Column | None) -> Scores:
        classes = self.loss.class_count(self.width, labels is not None and labels.shape.holds_ids)
        columns = self.width * (self.loss.targets == "numbers")
        return Scores(classes, columns, min(max(self.top_k, default=0), classes))
