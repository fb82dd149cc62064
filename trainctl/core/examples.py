"""Examples as the engine reads them: arrays that stay where they are, and indices into them."""

from collections.abc import Callable

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import OUTPUT
from trainctl.core.shapes import Shape

NO_TARGET = -1  # a class label that is left out of the loss and the metrics
UNSEEN_CLASS = -2  # a held-out label that training lacks: left out of the loss, and counted as wrong


class Column(msgspec.Struct, frozen=True):
    """One input, or the labels, of every example.

    Without steps, `values` is (N, *dims). With steps it is (rows,) or (rows, F), and example i is the
    `lengths[i]` rows from `starts[i]`, which covers padded arrays, packed ones and pieces of one text.
    Any boolean, integer or float type will do; native C-ordered arrays, memory-mapped too, are never copied.
    """

    values: Array
    shape: Shape
    starts: Array | None = None  # int64 (N,), exactly when the shape has steps
    lengths: Array | None = None  # as `starts`, also when they are all equal
    scale: float = 1.0  # applied to numbers as they are read, so that images can stay uint8

    @classmethod
    def from_padded(cls, values: Array, shape: Shape, lengths: Array | None = None, scale: float = 1.0) -> "Column":
        """From (N, *dims), where sequences are padded to T."""
        if not shape.has_steps:
            return cls(values, shape, scale=scale)
        count, steps = values.shape[:2]
        real = np.full(count, steps, np.int64) if lengths is None else np.ascontiguousarray(lengths, np.int64)
        starts = np.arange(count, dtype=np.int64) * steps
        return cls(values.reshape(count * steps, *values.shape[2:]), shape, starts, real, scale)

    def __len__(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    def padded(self, indices: Array, fill: int = 0) -> Array:
        """A copy of some examples, (n, *dims), scaled, and padded to the longest of them."""
        if self.starts is None or self.lengths is None:
            chosen = self.values[indices]
            return chosen if self.scale == 1 else chosen.astype(np.float32) * np.float32(self.scale)
        lengths = self.lengths[indices]
        steps = np.arange(lengths.max(initial=1))
        real = steps < lengths[:, None]
        rows = self.values[(self.starts[indices, None] + steps)[real]]
        if self.scale != 1:
            rows = rows.astype(np.float32) * np.float32(self.scale)
        kind = np.promote_types(rows.dtype, np.int8) if fill < 0 else rows.dtype
        result = np.full((*real.shape, *rows.shape[1:]), fill, kind)
        result[real] = rows
        return result


class Examples(msgspec.Struct, frozen=True):
    """A split. Splits may share columns: `indices` (int64) says which examples are this one's, in file order.

    Class labels have the kind `id`, or `tokens` with one per step; numeric ones `vector` or `sequence`. With several
    outputs, the labels are `by_output`, and there a target whose numbers are NaN is missing.
    """

    inputs: dict[str, Column]
    labels: Column | None
    indices: Array
    by_output: dict[str, Column] = {}
    weights: Array | None = None  # float32, for each example of the columns

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def all_labels(self) -> list[Column]:
        return list(self.by_output.values()) if self.labels is None else [self.labels]

    def of_output(self, name: str) -> "Examples":
        return replace(self, labels=self.by_output.get(name, self.labels), by_output={})

    def with_labels(self, change: Callable[[str, Column], Column]) -> "Examples":
        """`change` is given each output's name and labels."""
        labels = None if self.labels is None else change(OUTPUT, self.labels)
        return replace(self, labels=labels, by_output={name: change(name, own) for name, own in self.by_output.items()})

    def subset(self, indices: Array) -> "Examples":
        return replace(self, indices=np.ascontiguousarray(indices, np.int64))


def longest_lengths(examples: Examples) -> Array | None:
    """Each example's length, the longest of its inputs'; None without sequences."""
    lengths = [column.lengths[examples.indices] for column in examples.inputs.values() if column.lengths is not None]
    return np.max(lengths, axis=0) if lengths else None
