"""Planning one lane's passes. A lane is a share of a micro-batch, with buffers and gradients of its own.

Every value is a matrix of rows × features, examples one after another: a vector is one row, an image a row per pixel
(so channels come last), and a sequence a row per real step. Padding does not exist here.

Who writes and who adds is decided here alone: a layer always adds to a parameter's gradient and always writes an
input's gradient afresh, and `Backward.give` sums the gradients of a value that several layers read.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from trainctl.core.examples import Array
from trainctl.core.shapes import Shape
from trainctl.kernels import constants
from trainctl.kernels.loader import Kernel
from trainctl.kernels.memory import Allocator, Buffer, Cell
from trainctl.kernels.program import Pointer, Steps
from trainctl.kernels.row_set import RowSet
from trainctl.nn.layers.tensors import Tensor

MULTIPLY = Kernel("matmul.multiply")
NO_FLOOR = -math.inf
Size = int | Cell
_ROWS_PER_WINNER = 3  # with fewer, tiles are quicker than going from winner to winner


@dataclass(frozen=True, eq=False)
class Layout:
    starts: Buffer  # each example's first row, and then the number of rows
    rows: Cell
    max_rows: int


@dataclass(frozen=True, eq=False)
class Value:
    buffer: Buffer
    shape: Shape
    layout: Layout

    @property
    def rows(self) -> Cell:
        return self.layout.rows

    @property
    def width(self) -> int:
        return self.shape.features

    @property
    def capacity(self) -> int:
        return self.layout.max_rows * self.width


class Matrix(NamedTuple):
    """Element (i, j) is start[row·i + column·j]. For a left operand, tables may first map i and j."""

    start: Pointer
    row: int
    column: int = 1
    row_table: Pointer = None
    column_table: Pointer = None

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.start, self.column, self.row, self.column_table, self.row_table)


class Winners(NamedTuple):
    """A gradient that is zero but at the rows that won a maximum. All three are (windows, features)."""

    values: Buffer
    rows: Buffer  # int32
    maxima: Value


class Columns(NamedTuple):
    """Some columns of a value, for the rows of all the context's lanes. The lane's own rows start at `first_row`."""

    out: Buffer
    span: range
    all_rows: Cell
    first_row: Cell


class Team(Protocol):
    """What the lanes of one pass have in common."""

    train_mode: bool
    seed: Cell
    epoch: Cell

    def sum_over_lanes(self, steps: Steps, lane: int, key: object, size: int) -> tuple[Array, Callable[[], Array]]:
        """Doubles for this lane to fill, and a function that plans their sum over all lanes of all ranks."""

    def place_in_context(self, lane: int) -> tuple[int, int]:
        """The lane's number among those of its context, and how many they are."""

    def shared(self, lane: int, key: object, size: int, dtype: DTypeLike) -> Array:
        """Memory that the lanes of this lane's context have in common."""

    def claim_for_splitting(self, tensor: Tensor) -> bool:
        """If granted, a context's lanes all get one sink for the tensor, and each must add to a part of its own."""

    def read_from_data(self, plan: "Plan", x: Value, wanted: Columns) -> bool:
        """If `x` is an input that nothing else reads, plans to read these columns from the data in its place."""

    def state_cells(self, layer: str, slot: int) -> Sequence[Cell]:
        """Pointers to a recurrent layer's initial h and c and final h and c, each (examples, hidden) or null."""


class Stage(Steps):
    """Steps, with the memory that they work in."""

    def __init__(self, allocator: Allocator, scratch: tuple[Buffer, Buffer]) -> None:
        super().__init__()
        self.allocator = allocator
        self.scratch = scratch  # the matrix product's
        self._temporaries: list[Buffer] = []

    def temporary(self, size: int, dtype: DTypeLike = np.float32) -> Buffer:
        """Memory that later layers reuse."""
        self._temporaries.append(self.allocator.take(size, dtype))
        return self._temporaries[-1]

    def release_temporaries(self) -> None:
        while self._temporaries:
            self.allocator.release(self._temporaries.pop())

    def multiply(
        self,
        sizes: tuple[Size, Size, Size],
        a: Matrix,
        b: Matrix,
        c: Matrix,
        initial: Matrix | None = None,
        floor: float = NO_FLOOR,
    ) -> None:
        """c (m, n) = max(floor, initial + a (m, depth) · b (depth, n)), with sizes = (m, n, depth)."""
        added = (None, 0) if initial is None else initial[:2]
        self.call(MULTIPLY, *sizes, *a, *b[:3], *c[:2], *added, floor, *self.scratch)

    def packed(self, b: Matrix, depth: int, columns: int) -> Buffer:
        """A temporary copy of a right operand, for a kernel that multiplies by it many times."""
        panels = self.temporary(constants.packed_size(depth, columns))
        self.call("matmul.pack", panels, *b[:3], depth, columns)
        return panels


class _Record(NamedTuple):
    output: Value
    inputs: Sequence[Value]
    tensors: Sequence[Tensor]
    backward: "Callable[[Backward, Buffer], None]"
    from_winners: "Callable[[Backward, Winners], None] | None"
    layer: str


class Plan(Stage):
    """The forward pass. Its buffers stay as they are, so it can be differentiated more than once."""

    def __init__(self, team: Team, lane: int, max_examples: int, allocator: Allocator) -> None:
        scratch = allocator.take(constants.MULTIPLY_SCRATCH), allocator.take(constants.MULTIPLY_TABLES, np.int64)
        super().__init__(allocator, scratch)
        self.team = team
        self.lane = lane
        self.max_examples = max_examples
        self.count = Cell()  # of examples
        self.examples = allocator.take(max_examples, np.int64)  # their indices in the data
        self.places = allocator.take(max_examples, np.int64)  # and their positions in the order
        self.share = allocator.take(3, np.int64)  # where they lie among their context's
        self.records: list[_Record] = []
        self._even_layouts: dict[int, Layout] = {}

    def keep(self, size: int, dtype: DTypeLike = np.float32) -> Buffer:
        """Memory that the backward pass can read."""
        return self.allocator.take(size, dtype)

    def new_layout(self, max_rows: int) -> Layout:
        return Layout(self.keep(self.max_examples + 1, np.int64), Cell(), max_rows)

    def even_layout(self, shape: Shape) -> Layout:
        """For a shape whose examples all have one size."""
        rows = shape.size // shape.features
        if rows not in self._even_layouts:
            layout = self._even_layouts[rows] = self.new_layout(self.max_examples * rows)
            self.call("batches.lay_out", layout.starts, layout.rows.array, self.examples, self.count, None, rows)
        return self._even_layouts[rows]

    def new_value(self, shape: Shape, layout: Layout) -> Value:
        return Value(
            self.keep(layout.max_rows * shape.features, np.int64 if shape.holds_ids else np.float32), shape, layout
        )

    def record(
        self,
        output: Value,
        inputs: Sequence[Value],
        tensors: Iterable[Tensor | None],
        backward: "Callable[[Backward, Buffer], None]",
        from_winners: "Callable[[Backward, Winners], None] | None" = None,
    ) -> Value:
        """`backward(back, dy)` plans the way back from `output`. It may overwrite dy, or give it on.

        `from_winners` does the same for a gradient that comes from max pooling alone, without its zeros.
        """
        present = [tensor for tensor in tensors if tensor is not None]
        self.records.append(_Record(output, inputs, present, backward, from_winners, self.label[0]))
        self.release_temporaries()
        return output


class Backward(Stage):
    """The backward pass of a plan. It does only the work that `sinks` and `wanted` need.

    `sinks` maps a parameter's name to where this lane adds its gradient. `wanted` are inputs that need a gradient.
    """

    def __init__(self, plan: Plan, sinks: Mapping[str, Array | RowSet], wanted: Iterable[Value] = ()) -> None:
        super().__init__(plan.allocator.fork(), plan.scratch)
        self.plan = plan
        self.gradients: dict[Value, Buffer] = {}
        self.sinks = sinks
        self._wanted = set(wanted)
        self._winners: dict[Value, Winners] = {}
        readers = Counter(value for record in plan.records for value in record.inputs)
        self._take_winners = {r.output for r in plan.records if r.from_winners and readers[r.output] == 1}
        for record in plan.records:
            if any(map(self.wants, record.inputs)) or any(tensor.name in sinks for tensor in record.tensors):
                self._wanted.add(record.output)

    def wants(self, value: Value) -> bool:
        return value in self._wanted

    def sink(self, tensor: Tensor | None) -> Array | None:
        """The dense gradient to add to, laid out like the tensor's storage; None for an absent or frozen tensor."""
        sink = None if tensor is None else self.sinks.get(tensor.name)
        assert not isinstance(sink, RowSet)
        return sink

    def give(self, value: Value, gradient: Buffer) -> None:
        """Hands over a temporary, or dy, as this layer's part of the gradient of `value`."""
        if not self.wants(value):
            return
        if value in self.gradients:
            total = self.gradients[value]
            self.call("elementwise.add", total, total, gradient, value.rows, value.width)
        else:
            self._temporaries.remove(gradient)
            self.gradients[value] = gradient

    def give_winners(self, value: Value, winners: Winners) -> None:
        """As `give`. The zeros are written out unless they are many and the value's maker can do without them."""
        maxima = winners.maxima
        self.compile_ahead("winners.spread", "winners.convolve_back", "elementwise.copy_columns")
        if value in self._take_winners and value.layout.max_rows >= _ROWS_PER_WINNER * maxima.layout.max_rows:
            self._temporaries.remove(winners.values)
            self._winners[value] = winners
        else:
            dx = self.temporary(value.capacity)
            self.call("winners.spread", dx, value.rows, winners.values, winners.rows, maxima.rows, maxima.width)
            self.give(value, dx)

    def add_bias_gradient(self, bias: Tensor | None, dy: Buffer, rows: Size) -> None:
        if bias is not None and (sink := self.sink(bias)) is not None:
            self.call("elementwise.add_column_sums", sink, dy, rows, bias.size)

    def differentiate(self, output: Value, dy: Buffer) -> None:
        """`dy` is a temporary of this stage."""
        self.give(output, dy)
        self.release_temporaries()
        for record in reversed(self.plan.records):
            self.label = (record.layer, "backward")
            if record.from_winners and record.output in self._winners:
                self._temporaries.append(self._winners[record.output].values)
                record.from_winners(self, self._winners[record.output])
            elif record.output in self.gradients:
                self._temporaries.append(self.gradients.pop(record.output))
                record.backward(self, self._temporaries[-1])
            self.release_temporaries()
