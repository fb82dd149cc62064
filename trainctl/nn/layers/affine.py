"""y = x · W + b: with tiles or by skipping zeros, and with the lanes split by examples or by inputs."""

import numpy as np

from trainctl.core.examples import Array
from trainctl.kernels import memory
from trainctl.kernels.constants import CACHED_WEIGHTS, MARKS_PER_WORD, NOTICE, SMALLEST_SPLIT
from trainctl.kernels.memory import Buffer, Cell
from trainctl.kernels.program import Barrier, Pointer
from trainctl.nn.layers.plan import NO_FLOOR, Backward, Columns, Matrix, Plan, Value
from trainctl.nn.layers.tensors import Tensor

# Skipping zeros wins if no more than these shares of steps remain: for weights that fit the L2 cache, and larger ones.
_DENSITY_CACHED, _DENSITY_UNCACHED = 0.7, 0.25
_NARROWEST = 32  # fewer units do not repay listing the nonzeros
_MOST_ROWS_SPLIT = 128  # of a lane: with more, the products dwarf the traffic
_FEWEST_INPUTS = 16  # for each lane of a split layer


class _Product:
    """x (rows, width) times the weights of the inputs in `span`. Each micro-batch's zeros decide which kernel runs."""

    def __init__(self, plan: Plan, x: Buffer, rows: Cell, max_rows: int, weight: Tensor, span: range) -> None:
        self._units, self._width, self._rows = weight.shape[0], len(span), rows
        self._stretch = slice(span.start * self._units, span.stop * self._units)
        self._by_input = weight.axes == (1, 0)  # a table shared with an embedding lies by unit instead
        self._storage = weight.storage[self._stretch]
        self._weights = Matrix(self._storage, *((self._units, 1) if self._by_input else (1, self._width)))
        self._inputs = Matrix(x, self._width)

        density = _DENSITY_CACHED if self._storage.size <= CACHED_WEIGHTS else _DENSITY_UNCACHED
        self._may_skip = self._by_input and self._units >= _NARROWEST
        sparse_rows, self._dense_rows = Cell(), Cell() if self._may_skip else rows
        marks = plan.keep(max_rows * -(-self._width // MARKS_PER_WORD), np.int64)
        choice = sparse_rows.array, self._dense_rows.array, density
        plan.call_if(self._may_skip, "sparse_matmul.mark_nonzeros", marks, x, rows, self._width, *choice)
        steps = plan.keep(max(max_rows, self._width), np.int64)
        self._sparse = x, marks, sparse_rows, self._width, self._units, steps

    def forward(self, plan: Plan, y: Pointer, bias: Array | None, floor: float) -> None:
        sizes = self._dense_rows, self._units, self._width
        plan.multiply(sizes, self._inputs, self._weights, Matrix(y, self._units), Matrix(bias, 0), floor)
        plan.call_if(self._may_skip, "sparse_matmul.forward", y, self._storage, *self._sparse, bias, floor)

    def add_weight_gradient(self, back: Backward, dy: Pointer, sink: Array | None) -> None:
        if sink is None:
            return
        units, width, outputs, sink = self._units, self._width, Matrix(dy, self._units), sink[self._stretch]
        if not self._by_input:
            total = Matrix(sink, width)
            back.multiply((units, width, self._rows), outputs.transposed, self._inputs, total, total)
            return
        total = Matrix(sink, units)
        back.multiply((width, units, self._dense_rows), self._inputs.transposed, outputs, total, total)
        back.call_if(self._may_skip, "sparse_matmul.add_weight_gradient", sink, dy, *self._sparse)

    def input_gradient(self, back: Backward, dy: Pointer, dx: Pointer) -> None:
        sizes = self._rows, self._width, self._units
        back.multiply(sizes, Matrix(dy, self._units), self._weights.transposed, Matrix(dx, self._width))


def affine(plan: Plan, x: Value, weight: Tensor, bias: Tensor | None, floor: float) -> Value:
    (units, width), lanes = weight.shape, plan.team.place_in_context(plan.lane)[1]
    y = plan.new_value(x.shape.with_features(units), x.layout)
    plan.compile_ahead(*(f"sharing.{name}" for name in ("announce", "collect", "add_parts", "hand_in", "join_columns")))
    # Either the weights and their gradient travel between the cores' caches, or the rows do. Move the smaller.
    moves_less = lanes * x.layout.max_rows * (width + 2 * units) < 2 * weight.size
    matters = weight.size >= SMALLEST_SPLIT and x.layout.max_rows <= _MOST_ROWS_SPLIT
    can_split = 1 < lanes <= width // _FEWEST_INPUTS and weight.axes == (1, 0)
    if moves_less and matters and can_split and plan.team.claim_for_splitting(weight):
        return _split_by_inputs(plan, x, y, weight, bias, floor)
    product = _Product(plan, x.buffer, x.rows, x.layout.max_rows, weight, range(width))
    product.forward(plan, y.buffer, None if bias is None else bias.storage, floor)

    def backward(back: Backward, dy: Buffer) -> None:
        back.add_bias_gradient(bias, dy, x.rows)
        product.add_weight_gradient(back, dy, back.sink(weight))
        if back.wants(x):
            dx = back.temporary(x.capacity)
            product.input_gradient(back, dy, dx)
            back.give(x, dx)

    return plan.record(y, [x], [weight, bias], backward)


def _split_by_inputs(plan: Plan, x: Value, y: Value, weight: Tensor, bias: Tensor | None, floor: float) -> Value:
    """Each lane takes all lanes' rows of some inputs, so their weights, gradient and optimizer state stay with it."""
    (units, width), (lane, lanes) = weight.shape, plan.team.place_in_context(plan.lane)
    edges, max_rows = [width * part // lanes for part in range(lanes + 1)], lanes * x.layout.max_rows
    span = range(edges[lane], edges[lane + 1])

    def shared(name: str, sizes: list[int], dtype: type = np.float32) -> list[Array]:
        return [plan.team.shared(plan.lane, (weight.name, name, part), size, dtype) for part, size in enumerate(sizes)]

    partial_sums, all_rows, first_row = shared("y", [max_rows * units] * lanes), Cell(), Cell()
    columns = plan.keep(max_rows * len(span))
    if not plan.team.read_from_data(plan, x, Columns(columns, span, all_rows, first_row)):
        (notices,) = shared("notices", [lanes * NOTICE], np.int64)
        plan.call("sharing.announce", notices[lane * NOTICE :], x.buffer, x.rows)
        plan.add(Barrier())
        found = all_rows.array, first_row.array
        plan.call("sharing.collect", columns, *found, notices, lane, lanes, width, span.start, len(span))
    # Without the barrier above, backward's keeps the next micro-batch out of `partial_sums` while they are read.
    # A loop of micro-batches always has it, since only a trainable weight is split.
    product = _Product(plan, columns, all_rows, max_rows, weight, span)
    product.forward(plan, partial_sums[lane], None, NO_FLOOR)
    plan.add(Barrier())
    own_rows, biases = (first_row, x.rows), None if bias is None else bias.storage
    plan.call("sharing.add_parts", y.buffer, memory.addresses(partial_sums), lanes, *own_rows, units, biases, floor)

    def backward(back: Backward, dy: Buffer) -> None:
        (everyones,) = shared("dy", [max_rows * units])
        back.call("sharing.hand_in", everyones, dy, *own_rows, units)
        back.add_bias_gradient(bias, dy, x.rows)
        back.add(Barrier())
        if back.wants(x):
            parts = shared("dx", (max_rows * np.diff(edges)).tolist())
            product.input_gradient(back, everyones, parts[lane])
        product.add_weight_gradient(back, everyones, back.sink(weight))
        if back.wants(x):
            dx = back.temporary(x.capacity)
            back.add(Barrier())
            back.call("sharing.join_columns", dx, memory.addresses(parts), memory.table(edges), lanes, *own_rows)
            back.give(x, dx)

    return plan.record(y, [x], [weight, bias], backward)
