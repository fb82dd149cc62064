"""The two ends of a pass: reading a column into a lane, and writing a lane's value out."""

import numpy as np

from trainctl.core.examples import Array, Column
from trainctl.core.shapes import Shape
from trainctl.kernels.loader import Kernel
from trainctl.kernels.memory import Buffer, Cell
from trainctl.nn.layers.plan import Columns, Layout, Plan, Stage
from trainctl.nn.layers.reshape import CHANNELS_LAST, moves_values, plan_permutation


class Feed:
    """Reads a checked column. It can be pointed at another of the same shape and type without planning again."""

    def __init__(self, column: Column) -> None:
        self.shape, self._type = column.shape, column.values.dtype.name
        self._values, self._starts, self._lengths, self._scale = Cell(), Cell(), Cell(), Cell(1.0)
        self.point_at(column)

    def point_at(self, column: Column) -> None:
        assert column.values.dtype.name == self._type
        self._values.point_at(column.values)
        self._starts.point_at(column.starts)
        self._lengths.point_at(column.lengths)
        self._scale.set(column.scale)

    def lay_out(self, plan: Plan, max_rows: int) -> Layout:
        if not self.shape.ragged:
            return plan.even_layout(self.shape)
        layout = plan.new_layout(max_rows)
        plan.call("batches.lay_out", layout.starts, layout.rows.array, plan.examples, plan.count, self._lengths, 0)
        return layout

    def read(self, stage: Stage, plan: Plan, out: Buffer, layout: Layout, indices: Buffer) -> None:
        """`indices` says which of the column's examples the lane's are."""
        is_image = self.shape.kind == "image"
        gathered = stage.temporary(out.size) if is_image and moves_values(self.shape.dims, CHANNELS_LAST) else out
        kernel = Kernel("batches.gather", (self._type, out.dtype.name))
        source = self._values, self._starts, indices, plan.count
        stage.call(kernel, gathered, *source, layout.starts, self.shape.features, self._scale)
        if is_image:
            plan_permutation(stage, plan, out, gathered, self.shape.dims, CHANNELS_LAST)

    @property
    def columns_kernel(self) -> Kernel:
        return Kernel("batches.gather_columns", (self._type,))

    def read_columns(self, plan: Plan, wanted: Columns, order: Cell) -> None:
        found = wanted.all_rows.array, wanted.first_row.array
        columns = self.shape.size, wanted.span.start, len(wanted.span)
        plan.call(self.columns_kernel, wanted.out, *found, self._values, order, plan.share, *columns, self._scale)


class Drain:
    """Collects a value from the lanes into a new array, padded with zeros, in the order in which it was fed."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._values, self._starts = Cell(), Cell()
        self._array = np.zeros(0, np.float32)

    def write(self, stage: Stage, plan: Plan, buffer: Buffer, layout: Layout) -> None:
        rows = plan.places, plan.count, layout.starts, self._shape.features
        stage.call("batches.scatter", self._values, self._starts, buffer, *rows)

    def open(self, count: int, steps: int) -> None:
        """`steps` is the padded length, if the value has steps."""
        shape = self._shape
        if shape.has_steps:
            dims = (steps, shape.features)
            self._starts.point_at(np.arange(count, dtype=np.int64) * steps)
        else:
            dims = (*shape.dims[1:], shape.dims[0])  # type: ignore[assignment]
        self._array = np.zeros((count, *dims), np.float32)
        self._values.point_at(self._array)

    def result(self) -> Array:
        return np.ascontiguousarray(np.moveaxis(self._array, -1, 1)) if self._shape.kind == "image" else self._array
