"""Recurrent layers. The input's projection and each weight's gradient are one product over all steps.

Rows are in time order: step 0 of every example, longest first, then step 1, and so on. One thread takes the steps.
"""

from typing import NamedTuple

import numpy as np

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.matmul import MULTIPLY, Matrix, multiply, packed
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import LaneArgument, Rows
from trainctl.backend.cpu.runtime.buffers import Buffer
from trainctl.backend.jit.loader import Kernel
from trainctl.ir.operations.recurrent import GateGradients, Recurrence, RecurrentInputGradient, RecurrentWeightGradient


class _Unrolled(NamedTuple):
    cell: str
    rows: Rows
    source: Buffer  # for each row in time order, its row in x
    previous: Buffer  # and the row of `history` that holds the state before it
    history: Buffer  # the initial states, then each step's
    arguments: tuple[LaneArgument, ...]  # that both passes' kernels take


class _Gates(NamedTuple):
    """The gradients of the input's and the state's shares of the gates. Only a GRU's two differ."""

    forward: _Unrolled
    from_input: Matrix
    from_state: Matrix


@lowers(Recurrence)
def _recurrence(lane: Lane, operation: Recurrence) -> None:
    x, y, cell = lane[operation.x], lane.result(operation), operation.cell
    (gate_count, hidden), most_rows, examples = operation.state_weight.shape, x.rows.most, lane.capacity.examples
    source, previous, active, by_length, counters = (
        lane.buffer(size, np.int64) for size in (most_rows, most_rows, most_rows + 1, examples, most_rows + 1)
    )
    order = source, previous, active, by_length, counters
    lane.call("recurrent.schedule", *order, x.rows.starts, lane.count, int(operation.reverse))

    gates, history = lane.buffer(most_rows * gate_count), lane.buffer((examples + most_rows) * hidden)
    memory = lane.buffer(history.size if cell in ("lstm", "gru") else 0)
    inputs, weights = Matrix(x.buffer, x.width, 1, source), Matrix(lane.storage(operation.input_weight), gate_count)
    bias = Matrix(lane.storage(operation.input_bias), 0)
    multiply(lane, (x.rows, gate_count, x.width), inputs, weights, Matrix(gates, gate_count), bias)

    arguments: tuple[LaneArgument, ...]
    arguments = gates, history, memory, source, previous, active, lane.count, hidden, MULTIPLY, *lane.scratch
    lane.saved[operation.saved] = _Unrolled(cell, x.rows, source, previous, history, arguments)
    state_weights = packed(lane, Matrix(lane.storage(operation.state_weight), gate_count), hidden, gate_count)
    step = state_weights, lane.storage(operation.state_bias), lane.buffer(examples * gate_count), by_length, lane.places
    states = lane.job.ports.states[operation.state]
    lane.call(Kernel("recurrent.forward", (cell,)), y, *arguments, *step, *states)


@lowers(GateGradients)
def _gate_gradients(lane: Lane, operation: GateGradients) -> None:
    forward: _Unrolled = lane.saved[operation.forward]
    (gate_count, hidden), is_gru = operation.state_weight.shape, forward.cell == "gru"
    from_input = lane.buffer(forward.rows.most * gate_count)
    from_state = lane.buffer(from_input.size) if is_gru else from_input
    lane.saved[operation.saved] = _Gates(forward, Matrix(from_input, gate_count), Matrix(from_state, gate_count))
    weights = packed(lane, Matrix(lane.storage(operation.state_weight), 1, gate_count), gate_count, hidden)
    carried, sums = lane.buffer(2 * lane.capacity.examples * hidden), lane.buffer(2 * gate_count)
    kernel = Kernel("recurrent.backward", (forward.cell,))
    lane.call(kernel, lane[operation.dy], *forward.arguments, weights, from_input, from_state, carried, sums)
    for bias, own in ((operation.input_bias, sums), (operation.state_bias, sums[gate_count:] if is_gru else sums)):
        if lane.trains(bias):
            lane.call("elementwise.add_column_sums", lane.gradient(bias), own, 1, gate_count)


@lowers(RecurrentWeightGradient, divided=1)
def _weight_gradient(lane: Lane, operation: RecurrentWeightGradient) -> None:
    (forward, from_input, from_state), (gate_count, width) = lane.saved[operation.gates], operation.weight.shape
    seen, gates = Matrix(forward.history, width, 1, forward.previous), from_state
    if operation.x:
        seen, gates = Matrix(lane[operation.x].buffer, width, 1, forward.source), from_input
    total = Matrix(lane.gradient(operation.weight), gate_count)
    multiply(lane, (width, gate_count, forward.rows), seen.transposed, gates, total, total)


@lowers(RecurrentInputGradient, divided=1)
def _input_gradient(lane: Lane, operation: RecurrentInputGradient) -> None:
    (forward, from_input, _), (gate_count, width) = lane.saved[operation.gates], operation.weight.shape
    dx, weights = lane.result(operation), Matrix(lane.storage(operation.weight), 1, gate_count)
    in_time_order = lane.buffer(dx.buffer.size)
    multiply(lane, (forward.rows, width, gate_count), from_input, weights, Matrix(in_time_order, width))
    lane.call("recurrent.restore_order", dx, in_time_order, forward.source, forward.rows.count, width)
