"""Recurrent layers."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, cast

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.settings.base import Count, Fraction
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.recurrent import CellType, Recurrence
from trainctl.ir.operations.shapes import Concat
from trainctl.nn.layers.activation import reference_activation, reference_sigmoid
from trainctl.nn.layers.base import SEQUENCE, Arrays, Layer, LayerWeights, Mode, Node, Sample
from trainctl.nn.layers.dropout import drop, reference_dropout
from trainctl.nn.layers.tensors import TensorSpec

_TENSORS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
State = tuple[Array, ...]


class Recurrent(Layer, frozen=True, kw_only=True):
    hidden_size: Count
    num_layers: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 1
    bidirectional: bool = False
    dropout: Fraction = 0.0

    accepts: ClassVar[tuple[Kind, ...]] = ("sequence",)
    streams: ClassVar[bool] = True
    gates: ClassVar[int]
    state_parts: ClassVar[int] = 1

    @classmethod
    def samples(cls) -> list[Sample]:
        stacked = {"hidden_size": 3, "num_layers": 2, "bidirectional": True, "dropout": 0.3}
        return [Sample({"hidden_size": 9}, (SEQUENCE,)), Sample(stacked, (SEQUENCE,))]

    @property
    def cell(self) -> CellType:
        return cast(CellType, self.type_name)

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

    def state_shapes(self, examples: int) -> tuple[tuple[int, int, int], ...]:
        return ((self.num_layers * len(self.directions), examples, self.hidden_size),) * self.state_parts

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        x = inputs[0]
        for level in range(self.num_layers):
            if level:
                x = drop(graph, x, self.dropout, f"{node.name}.{level}")
            halves = []
            for direction, suffix in enumerate(self.directions):
                input_weight, state_weight, *biases = (weights[f"{name}_l{level}{suffix}"] for name in _TENSORS)
                state = node.name, level * len(self.directions) + direction
                operands = x, self.cell, input_weight, state_weight, biases[0], biases[1]
                halves.append(graph.add(Recurrence(*operands, reverse=bool(direction), state=state)))
            x = graph.add(Concat(tuple(halves))) if self.bidirectional else halves[0]
        return x

    def reference_step(self, from_input: Array, from_state: Array, state: State, mode: Mode) -> State:
        """The gates' two shares are (examples, gates × size), and each part of the state is (examples, size)."""
        raise NotImplementedError

    def _reference_direction(self, xs: list[Array], tensors: Sequence[Array], state: State, mode: Mode) -> list[Array]:
        """Each step takes the examples that have not yet ended."""
        input_weight, state_weight, input_bias, state_bias = tensors
        lengths = np.array([len(x) for x in xs])
        starts, going, rows, outputs = np.cumsum(lengths) - lengths, np.arange(len(xs)), [], []
        projected = mode.multiply(np.concatenate(xs), input_weight) + input_bias
        for step in range(lengths.max()):
            if not (left := lengths[going] > step).all():
                going, state = going[left], tuple(part[left] for part in state)
            rows.append(starts[going] + step)
            from_state = mode.multiply(state[0], state_weight, stepwise=True) + state_bias
            state = self.reference_step(projected[rows[-1]], from_state, state, mode)
            outputs.append(state[0])
        return np.split(np.concatenate(outputs)[np.argsort(np.concatenate(rows))], starts[1:])

    def reference(self, node: Node, batch: Sequence[Sequence[Array]], tensors: Arrays, mode: Mode) -> list[Array]:
        initial = mode.initial_state.get(node.name, tuple(map(np.zeros, self.state_shapes(len(batch)))))
        xs = [x for (x,) in batch]
        for level in range(self.num_layers):
            if level:
                place = f"{node.name}.{level}"
                xs = [reference_dropout(x, self.dropout, place, mode.examples[i], mode) for i, x in enumerate(xs)]
            halves = []
            for direction, suffix in enumerate(self.directions):
                own = [tensors[f"{name}_l{level}{suffix}"] for name in _TENSORS]
                state = tuple(part[level * len(self.directions) + direction].astype(np.float64) for part in initial)
                order = slice(None, None, -1 if direction else 1)
                halves.append([y[order] for y in self._reference_direction([x[order] for x in xs], own, state, mode)])
            xs = [np.concatenate(both, axis=1) for both in zip(*halves, strict=True)]
        return xs


class LSTM(Recurrent, frozen=True, kw_only=True, tag="lstm"):
    """Long short-term memory. Returns every step."""

    gates: ClassVar[int] = 4
    state_parts: ClassVar[int] = 2

    def reference_step(self, from_input: Array, from_state: Array, state: State, mode: Mode) -> State:
        admit, forget, candidate, emit = np.split(from_input + from_state, 4, axis=1)
        memory = reference_sigmoid(forget) * state[1] + reference_sigmoid(admit) * np.tanh(candidate)
        return reference_sigmoid(emit) * np.tanh(memory), memory


class GRU(Recurrent, frozen=True, kw_only=True, tag="gru"):
    """Gated recurrent units. Returns every step."""

    gates: ClassVar[int] = 3

    def reference_step(self, from_input: Array, from_state: Array, state: State, mode: Mode) -> State:
        x, h = np.split(from_input, 3, axis=1), np.split(from_state, 3, axis=1)
        reset, keep = reference_sigmoid(x[0] + h[0]), reference_sigmoid(x[1] + h[1])
        return ((1 - keep) * np.tanh(x[2] + reset * h[2]) + keep * state[0],)


class RNN(Recurrent, frozen=True, kw_only=True, tag="rnn"):
    """A plain recurrent layer. Returns every step."""

    activation: Literal["tanh", "relu"] = "tanh"

    gates: ClassVar[int] = 1

    @classmethod
    def samples(cls) -> list[Sample]:
        return [*super().samples(), Sample({"hidden_size": 5, "activation": "relu"}, (SEQUENCE,))]

    @property
    def cell(self) -> CellType:
        return self.activation

    def reference_step(self, from_input: Array, from_state: Array, state: State, mode: Mode) -> State:
        return (reference_activation(self.activation, from_input + from_state, -1, mode),)
