"""Runs a network for its outputs alone: in eval mode, and with nothing kept for a backward pass."""

import threading
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trainctl.backend.devices import compile_graph
from trainctl.backend.interface import Executable
from trainctl.backend.lanes import Workload
from trainctl.backend.workspace import Workspace
from trainctl.core.arrays import Array
from trainctl.core.device import CPU
from trainctl.core.examples import Column, Examples, longest_lengths
from trainctl.core.machine import available_cpus
from trainctl.core.shapes import Shape
from trainctl.ir.operations.data import Output
from trainctl.nn.batch_size import forward_batch, threads_for
from trainctl.nn.binding import collected
from trainctl.nn.checks import are_within, checked_inputs
from trainctl.nn.layers.activation import activate
from trainctl.nn.weights import Weights

_KEPT_PROGRAMS = 32
_MOST_STAGED, _MOST_STAGED_VALUES = 64, 2**16  # examples, and the values of their inputs and outputs
_FIRST = np.zeros(1, np.int64)

Result = tuple[Array, Array | None, Array | None]  # an output's values, their lengths, and their softmax


class _Stage(NamedTuple):
    """A program that always reads and writes the same arrays. These are their first rows, for so many examples."""

    program: Executable
    order: Array
    inputs: list[tuple[str, Array, int]]  # each with the number of ids that its readers know, if it holds ids
    outputs: list[tuple[str, Array, Array | None]]


class Runner:
    """The program also takes the softmax of the outputs in `softmax`, if they are vectors. Threads take turns."""

    def __init__(self, weights: Weights, threads: int | None, softmax: Collection[str] = ()) -> None:
        self._weights, self._threads, self._cpus = weights, threads, available_cpus()
        self._network = network = weights.network
        self._shapes = {name: node.shape for name, node in network.output_nodes.items()}
        self._softmax = {name: f"softmax of {name}" for name in softmax if self._shapes[name].kind == "vector"}
        self._inputs = {name: network.inputs[name] for name in network.live_inputs}
        self._has_steps = any(shape.has_steps for shape in self._inputs.values())
        self._lock, self._workspace, self._device = threading.Lock(), Workspace(), weights.device
        self._programs: dict[object, Executable] = {}
        self._stages: dict[int, _Stage] = {}  # by the number of examples
        values = sum(shape.size for shape in (*self._inputs.values(), *self._shapes.values()))
        gives_vectors = self._device == CPU and all(shape.kind == "vector" for shape in self._shapes.values())
        self.most_staged = min(_MOST_STAGED, _MOST_STAGED_VALUES // values) * (gives_vectors and not self._has_steps)
        self._reads_texts = gives_vectors and [shape.kind for shape in self._inputs.values()] == ["tokens"]
        self._text_programs: dict[int, object] = {}  # by the length of a single text that has run: its program's key

    def run(self, examples: Examples) -> dict[str, Result]:
        """By output. One with steps is padded to the longest example's."""
        network = self._network
        examples, lengths = checked_inputs(network, examples)
        if len(examples) <= self.most_staged:  # so that they get the same bits either way
            few = {
                name: replace(own, values=own.values[examples.indices].reshape(-1, *own.shape.dims))
                for name, own in examples.inputs.items()
            }
            if results := self.run_few(few):
                return results
        workload, batch = self._workload(examples)
        key = workload, tuple(column.values.dtype for column in examples.inputs.values())
        with self._lock:
            program = self._programs.pop(key) if key in self._programs else self._compiled(examples, workload)
            self._programs[key] = program
            if len(self._programs) > _KEPT_PROGRAMS:  # the most recent comes last
                del self._programs[next(iter(self._programs))]
            if self._reads_texts and len(examples) == 1 and key[1] == (np.dtype(np.int32),):
                self._text_programs[int(longest_lengths(examples)[0])] = key  # type: ignore[index]
            return self._results(program, examples, batch, lengths)

    def _results(
        self, program: Executable, examples: Examples, batch: int, lengths: Mapping[str, Array | None]
    ) -> dict[str, Result]:
        steps = {name: int(own.max()) for name, own in lengths.items() if own is not None}
        wanted = {name: (shape, steps.get(name, 0)) for name, shape in self._shapes.items()}
        wanted |= {key: wanted[name] for name, key in self._softmax.items()}
        for name, column in examples.inputs.items():
            program.read_from(name, column)
        program.start(examples.indices, len(examples), batch)
        found = collected(program, wanted, len(examples))
        return {name: (found[name], lengths.get(name), found.get(self._softmax.get(name, ""))) for name in self._shapes}

    def run_few(self, inputs: Mapping[str, Column]) -> dict[str, Result] | None:
        """As `run`, on all the examples of the columns. None unless they are few, or one text, and suit the network.

        Copying a few values takes less time than checking where they lie, and pointing a program at them.
        """
        if self._reads_texts:
            return self._run_text(inputs)
        for column in inputs.values():
            count = len(column.values)
        if not 0 < count <= self.most_staged:
            return None
        with self._lock:
            program, order, staged_inputs, staged_outputs = self._stages.get(count) or self._stage(count)
            for name, staged, known_ids in staged_inputs:
                values, scale = (column := inputs[name]).values, column.scale
                if values.shape != staged.shape:
                    return None
                staged[...] = values
                if scale != 1:
                    staged *= np.float32(scale)
                if known_ids and not are_within(staged, 0, known_ids):
                    return None
            program.start(order, count, count)
            program.run()
            results: dict[str, Result] = {}
            for name, values, softmax in staged_outputs:
                results[name] = values.copy(), None, None if softmax is None else softmax.copy()
            return results

    def _run_text(self, inputs: Mapping[str, Column]) -> dict[str, Result] | None:
        """Once a length has passed `run`'s checks, only the ids need them again."""
        (name,) = self._inputs
        ids = (column := inputs[name]).values
        if len(column) != 1 or ids.dtype != np.int32 or column.lengths is None or ids.shape != (column.lengths[0],):
            return None
        with self._lock:
            program = self._programs.get(self._text_programs.get(len(ids)))
            if not (program and are_within(ids, 0, self._known_ids(name))):
                return None
            column = Column(np.ascontiguousarray(ids), column.shape, _FIRST, np.array([len(ids)], np.int64))
            return self._results(program, Examples({name: column}, None, _FIRST), 1, {})

    def _known_ids(self, name: str) -> int:
        """By all layers that read an input; 0 if it holds no ids."""
        return min((node.layer.id_count for node in self._network.id_readers if node.inputs[0] == name), default=0)

    def _stage(self, count: int) -> _Stage:
        """Sizes up to a power of two share a program."""
        if count == (most := min(1 << (count - 1).bit_length(), self.most_staged)):
            stage = self._new_stage(count)
        else:
            program, order, inputs, outputs = self._stages.get(most) or self._stage(most)
            inputs = [(name, values[:count], known_ids) for name, values, known_ids in inputs]
            outputs = [(name, own[:count], None if other is None else other[:count]) for name, own, other in outputs]
            stage = _Stage(program, order[:count], inputs, outputs)
        self._stages[count] = stage
        return stage

    def _new_stage(self, count: int) -> _Stage:
        def zeros(shape: Shape) -> Array:
            return np.zeros((count, *shape.dims), np.int32 if shape.holds_ids else np.float32)

        examples = Examples(
            {name: Column(zeros(own), own) for name, own in self._inputs.items()},
            None,
            np.arange(count, dtype=np.int64),
        )
        workload = Workload.of(examples, count, 1, self._threads_for(count), device=self._device)
        stage = _Stage(program := self._compiled(examples, workload), examples.indices, [], [])
        for name, column in examples.inputs.items():
            stage.inputs.append((name, column.values, self._known_ids(name)))
        for name, shape in self._shapes.items():
            program.write_to(name, values := zeros(shape))
            if (softmax := zeros(shape) if name in self._softmax else None) is not None:
                program.write_to(self._softmax[name], softmax)
            stage.outputs.append((name, values, softmax))
        return stage

    def _threads_for(self, count: int) -> int:
        return self._threads or threads_for(self._network, count, self._cpus)

    def _workload(self, examples: Examples) -> tuple[Workload, int]:
        """With the size of its micro-batches. Sequences come in batches that fit in memory at once."""
        count = len(examples)
        threads = self._threads_for(count)
        batch = count if self._has_steps else min(count, forward_batch(self._network, threads))
        return Workload.of(examples, batch, 1, threads, rounded=True, device=self._device), batch

    def _compiled(self, examples: Examples, workload: Workload) -> Executable:
        graph, values, _ = self._network.forward()
        for name, node in self._network.output_nodes.items():
            graph.add(Output(name, values[node.name]))
            if name in self._softmax:
                graph.add(Output(self._softmax[name], activate(graph, values[node.name], "softmax")))
        columns: dict[Hashable, Column] = {**examples.inputs}  # type: ignore[dict-item]
        return compile_graph(graph, self._weights.tensors, columns, workload, self._workspace)
