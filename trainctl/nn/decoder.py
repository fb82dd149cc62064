"""Reading one sequence of tokens in pieces, without going over the earlier ones again."""

import numpy as np

from trainctl.backend.devices import compile_graph
from trainctl.backend.interface import Executable
from trainctl.backend.lanes import Workload
from trainctl.backend.mirror import Mirror
from trainctl.backend.workspace import Workspace
from trainctl.core.arrays import Array
from trainctl.core.examples import Column, Examples
from trainctl.core.machine import require_memory
from trainctl.ir.operations.attention import Attention
from trainctl.ir.operations.data import Output
from trainctl.ir.operations.pooling import LastStep
from trainctl.nn.checks import checked_inputs
from trainctl.nn.weights import Weights

_STEPS_AT_ONCE = 256


class Decoder:
    """Recurrent layers carry their state over, and attention keeps a key-value cache, for up to `most_steps` steps.

    A network with a layer that does not stream can read only one piece after each `restart`.
    """

    def __init__(self, weights: Weights, most_steps: int, threads: int) -> None:
        self._weights, self._most_steps, self._threads = weights, most_steps, threads
        self._network = network = weights.network
        (self._input,) = network.live_inputs
        self.streams = all(node.layer.streams for node in network.live_nodes)
        operations = network.forward().graph.operations
        sizes = {item.place: most_steps * 2 * item.heads.kv_width for item in operations if isinstance(item, Attention)}
        require_memory(4 * sum(sizes.values()), f"The key-value cache of {most_steps:,} tokens", "Ask for fewer.")
        self._caches = {place: Mirror(size) for place, size in sizes.items()}
        self._states = {
            node.name: [np.zeros(shape, np.float32) for shape in shapes]
            for node in network.live_nodes
            if (shapes := node.layer.state_shapes(1))
        }
        self._scores = np.zeros(network.output.features, np.float32)
        self._programs: dict[int, Executable] = {}  # by their most steps
        self._workspace = Workspace()
        self.steps = 0  # read so far

    def restart(self) -> None:
        self.steps = 0
        for parts in self._states.values():
            for part in parts:
                part[:] = 0

    def back_to(self, steps: int) -> None:
        """Forgets the later steps; or all of them, since a recurrent state cannot go back."""
        if steps < self.steps and self._states:
            self.restart()
        self.steps = min(steps, self.steps)

    def read(self, ids: list[int]) -> Array:
        """The output at the last of these steps."""
        assert self.steps + len(ids) <= self._most_steps and (self.streams or not self.steps)
        at_once = min(_STEPS_AT_ONCE, self._most_steps) if self.streams else self._most_steps
        for first in range(0, len(ids), at_once):
            piece = ids[first : first + at_once]
            program = self._program(1 if len(piece) == 1 else at_once)
            program.read_from(self._input, self._examples(piece).inputs[self._input])
            program.carry_caches(self._caches, self.steps)
            program.start(np.zeros(1, np.int64), 1, 1)
            program.run()
            self.steps += len(piece)
        return self._scores.copy()

    def _examples(self, ids: list[int]) -> Examples:
        """Checked, as all that reaches a kernel."""
        shape = self._network.inputs[self._input]
        column = Column.from_padded(np.array([ids], np.int64), shape, np.array([len(ids)]))
        return checked_inputs(self._network, Examples({self._input: column}, None, np.arange(1)))[0]

    def _program(self, steps: int) -> Executable:
        if steps not in self._programs:
            graph, _, output = self._network.forward()
            graph.cached_steps = self._most_steps
            graph.add(Output("scores", graph.add(LastStep(output, output.width))))
            examples = self._examples([0] * steps)
            workload = Workload.of(examples, 1, 1, self._threads, device=self._weights.device)
            # However little there is to multiply, each thread can fetch its share of the weights from memory.
            workload = workload._replace(by_examples=workload.by_operations)
            column = examples.inputs[self._input]
            program = compile_graph(graph, self._weights.tensors, {self._input: column}, workload, self._workspace)
            program.write_to("scores", self._scores)
            for name, parts in self._states.items():
                for slot, state in enumerate(zip(*parts, strict=True)):
                    program.carry_state((name, slot), state, state)
            self._programs[steps] = program
        return self._programs[steps]
