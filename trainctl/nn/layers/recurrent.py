"""Recurrent layers. The input's projection and the weights' gradients are each one product over all steps."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np

from trainctl.core.examples import Array
from trainctl.core.settings.base import Count, Fraction
from trainctl.core.shapes import Kind, Shape
from trainctl.kernels.loader import Kernel
from trainctl.kernels.memory import Buffer, Cell
from trainctl.nn.layers.activation import reference_activation, sigmoid
from trainctl.nn.layers.base import SEQUENCE, Arrays, Layer, Mode, Node, Sample, Tensors
from trainctl.nn.layers.combine import concatenate
from trainctl.nn.layers.dropout import drop, reference_dropout
from trainctl.nn.layers.plan import MULTIPLY, Backward, Matrix, Plan, Value
from trainctl.nn.layers.tensors import Tensor, TensorSpec

_TENSORS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
State = tuple[Array, ...]


def _read(plan: Plan, x: Value, cell: str, tensors: Sequence[Tensor], reverse: bool, states: Sequence[Cell]) -> Value:
    """One layer in one direction. It works in time order: step 0 of every example, longest first, then step 1…"""
    input_weight, state_weight, input_bias, state_bias = tensors
    gate_count, hidden = state_weight.shape
    rows, max_rows, max_examples = x.rows, x.layout.max_rows, plan.max_examples
    # For each row in time order: its row in x, and the row of `history` that holds the state before it.
    source, previous, active = (plan.keep(size, np.int64) for size in (max_rows, max_rows, max_rows + 1))
    by_length, counters = plan.keep(max_examples, np.int64), plan.temporary(max_rows + 1, np.int64)
    plan.call(
        "recurrent.schedule", source, previous, active, by_length, counters, x.layout.starts, plan.count, int(reverse)
    )

    gates = plan.keep(max_rows * gate_count)
    history = plan.keep((max_examples + max_rows) * hidden)  # the initial states, then each step's
    memory = plan.keep((max_examples + max_rows) * hidden if cell in ("lstm", "gru") else 0)
    inputs, input_weights = Matrix(x.buffer, x.width, 1, source), Matrix(input_weight.storage, gate_count)
    state_weights = Matrix(state_weight.storage, gate_count)
    plan.multiply(
        (rows, gate_count, x.width), inputs, input_weights, Matrix(gates, gate_count), Matrix(input_bias.storage, 0)
    )
    y = plan.new_value(x.shape.with_features(hidden), x.layout)
    common = gates, history, memory, source, previous, active, plan.count, hidden, MULTIPLY, *plan.scratch
    recurrence = (
        plan.packed(state_weights, hidden, gate_count),
        state_bias.storage,
        plan.temporary(max_examples * gate_count),
    )
    plan.call(Kernel("recurrent.forward", (cell,)), y.buffer, *common, *recurrence, by_length, plan.places, *states)

    def backward(back: Backward, dy: Buffer) -> None:
        from_input = back.temporary(max_rows * gate_count)  # the gradient of the input's share of the gates
        from_state = back.temporary(max_rows * gate_count) if cell == "gru" else from_input
        weights, carried = (
            back.packed(state_weights.transposed, gate_count, hidden),
            back.temporary(2 * max_examples * hidden),
        )
        sums = back.temporary(2 * gate_count)
        back.call(Kernel("recurrent.backward", (cell,)), dy, *common, weights, from_input, from_state, carried, sums)
        back.add_bias_gradient(input_bias, sums, 1)
        back.add_bias_gradient(state_bias, sums + gate_count if cell == "gru" else sums, 1)
        states_before = Matrix(history, hidden, 1, previous)
        for weight, seen, gradient in ((input_weight, inputs, from_input), (state_weight, states_before, from_state)):
            if (sink := back.sink(weight)) is not None:
                total = Matrix(sink, gate_count)
                back.multiply(
                    (weight.shape[1], gate_count, rows), seen.transposed, Matrix(gradient, gate_count), total, total
                )
        if back.wants(x):
            in_time_order, dx = back.temporary(x.capacity), back.temporary(x.capacity)
            gradients, result = Matrix(from_input, gate_count), Matrix(in_time_order, x.width)
            back.multiply((rows, x.width, gate_count), gradients, input_weights.transposed, result)
            back.call("recurrent.restore_order", dx, in_time_order, source, rows, x.width)
            back.give(x, dx)

    return plan.record(y, [x], tensors, backward)


class Recurrent(Layer, frozen=True, kw_only=True):
    hidden_size: Count
    num_layers: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 1
    bidirectional: bool = False
    dropout: Fraction = 0.0

    accepts: ClassVar[tuple[Kind, ...]] = ("sequence",)
    gates: ClassVar[int]
    state_parts: ClassVar[int] = 1

    @classmethod
    def samples(cls) -> list[Sample]:
        stacked = {"hidden_size": 3, "num_layers": 2, "bidirectional": True, "dropout": 0.3}
        return [Sample({"hidden_size": 9}, (SEQUENCE,)), Sample(stacked, (SEQUENCE,))]

    @property
    def cell(self) -> str:
        return self.type_name

    @property
    def directions(self) -> tuple[str, ...]:
        """Their tensors' suffixes."""
        return ("", "_reverse") if self.bidirectional else ("",)

    @property
    def looks_ahead(self) -> bool:
        return self.bidirectional

    def gives_both_directions(self, after_bidirectional: bool) -> bool:
        return self.bidirectional

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0].with_features(self.hidden_size * len(self.directions))

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        specs, gate_count = {}, self.gates * self.hidden_size
        for level in range(self.num_layers):
            width = self.output_shape(shapes).features if level else shapes[0].features
            for suffix in self.directions:
                for side, size in (("ih", width), ("hh", self.hidden_size)):
                    specs[f"weight_{side}_l{level}{suffix}"] = TensorSpec((gate_count, size), "weight", axes=(1, 0))
                for side in ("ih", "hh"):
                    specs[f"bias_{side}_l{level}{suffix}"] = TensorSpec((gate_count,), "zeros")
        return specs

    def multiply_adds(self, node: Node) -> int:
        weights = [spec.shape for spec in self.tensor_specs(node.input_shapes).values() if spec.initial == "weight"]
        return node.shape.dims[0] * sum(rows * columns for rows, columns in weights)

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        x = inputs[0]
        for level in range(self.num_layers):
            if level:
                x = drop(plan, x, self.dropout, f"{node.name}.{level}")
            halves = []
            for direction, suffix in enumerate(self.directions):
                own = [tensors[f"{name}_l{level}{suffix}"] for name in _TENSORS]
                states = plan.team.state_cells(node.name, level * len(self.directions) + direction)
                halves.append(_read(plan, x, self.cell, own, bool(direction), states))
            x = concatenate(plan, halves) if self.bidirectional else halves[0]
        return x

    def reference_step(self, from_input: Array, from_state: Array, state: State, mode: Mode) -> State:
        raise NotImplementedError

    def _reference_direction(self, x: Array, tensors: Sequence[Array], state: State, mode: Mode) -> Array:
        input_weight, state_weight, input_bias, state_bias = tensors
        outputs = []
        for projected in x @ input_weight.T + input_bias:
            state = self.reference_step(projected, state_weight @ state[0] + state_bias, state, mode)
            outputs.append(state[0])
        return np.stack(outputs)

    def reference(self, node: Node, batch: Sequence[Sequence[Array]], tensors: Arrays, mode: Mode) -> list[Array]:
        zero = np.zeros((self.num_layers * len(self.directions), len(batch), self.hidden_size))
        initial, results = mode.initial_state.get(node.name, (zero,) * self.state_parts), []
        for position, (x,) in enumerate(batch):
            for level in range(self.num_layers):
                if level:
                    x = reference_dropout(x, self.dropout, f"{node.name}.{level}", mode.examples[position], mode)
                halves = []
                for direction, suffix in enumerate(self.directions):
                    own = [tensors[f"{name}_l{level}{suffix}"] for name in _TENSORS]
                    state = tuple(part[level * len(self.directions) + direction, position] for part in initial)
                    order = slice(None, None, -1 if direction else 1)
                    halves.append(self._reference_direction(x[order], own, state, mode)[order])
                x = np.concatenate(halves, axis=1)
            results.append(x)
        return results


class LSTM(Recurrent, frozen=True, kw_only=True, tag="lstm"):
    """Long short-term memory. Returns every step."""

    gates: ClassVar[int] = 4
    state_parts: ClassVar[int] = 2

    def reference_step(self, from_input: Array, from_state: Array, state: State, mode: Mode) -> State:
        admit, forget, candidate, emit = (from_input + from_state).reshape(4, -1)
        memory = sigmoid(forget) * state[1] + sigmoid(admit) * np.tanh(candidate)
        return sigmoid(emit) * np.tanh(memory), memory


class GRU(Recurrent, frozen=True, kw_only=True, tag="gru"):
    """Gated recurrent units. Returns every step."""

    gates: ClassVar[int] = 3

    def reference_step(self, from_input: Array, from_state: Array, state: State, mode: Mode) -> State:
        from_input, from_state = from_input.reshape(3, -1), from_state.reshape(3, -1)
        reset, keep = sigmoid(from_input[:2] + from_state[:2])
        return ((1 - keep) * np.tanh(from_input[2] + reset * from_state[2]) + keep * state[0],)


class RNN(Recurrent, frozen=True, kw_only=True, tag="rnn"):
    """A plain recurrent layer. Returns every step."""

    activation: Literal["tanh", "relu"] = "tanh"

    gates: ClassVar[int] = 1

    @classmethod
    def samples(cls) -> list[Sample]:
        return [*super().samples(), Sample({"hidden_size": 5, "activation": "relu"}, (SEQUENCE,))]

    @property
    def cell(self) -> str:
        return self.activation

    def reference_step(self, from_input: Array, from_state: Array, state: State, mode: Mode) -> State:
        return (reference_activation(self.activation, from_input + from_state, -1, mode),)
