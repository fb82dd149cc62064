"""The programs behind a Module's `forward` and `backward`, planned once for batches of about one size."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainctl.core.errors import DataError, UsageError
from trainctl.core.examples import Array, Examples
from trainctl.kernels import memory
from trainctl.kernels.memory import Buffer
from trainctl.kernels.program import Barrier, Steps
from trainctl.kernels.row_set import RowSet
from trainctl.kernels.runner import Program
from trainctl.nn.arrays import as_array
from trainctl.nn.executor import Executor, Workspace, even_slice
from trainctl.nn.feed import Drain
from trainctl.nn.layers.plan import Backward, Plan, Value
from trainctl.nn.layers.recurrent import Recurrent
from trainctl.nn.parameter import Gradient, Parameter, clear

_KEPT_PASSES = 8

States = dict[str, tuple[Array, ...]]
# Plans the gradient of the output, on one lane, and returns the temporary that will hold it.
Source = Callable[[Backward, Plan, Value], Buffer]


@dataclass
class Batch:
    """What the latest forward pass ran on."""

    binding: "Binding"
    examples: Examples
    input_steps: dict[str, int]  # padded lengths
    output_lengths: Array | None
    output_shape: tuple[int, ...] = ()


@dataclass
class _Pass:
    program: Program
    source: Any
    drains: dict[str, Drain] = field(default_factory=dict)


@contextlib.contextmanager
def planning(workspace: Workspace) -> Iterator[None]:
    """A plan that is refused, for want of memory above all, leaves no claim on the workspace."""
    needed = {lane: block.needed for lane, block in workspace.blocks.items()}
    try:
        yield
    except UsageError:
        for lane, block in workspace.blocks.items():
            block.needed = needed.get(lane, 0)
        raise


class Binding:
    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._output = Drain(executor.network.output)
        for plan, output in zip(executor.plans, executor.outputs, strict=True):
            self._output.write(plan, plan, output.buffer, output.layout)
        executor.workspace.check_memory()
        self._forward = Program(executor.plans, executor.lanes.threads)
        self._passes: dict[Hashable, _Pass] = {}

    def forward(self, examples: Examples, output_steps: int, initial: Mapping[str, Any]) -> tuple[Array, States]:
        executor, count = self.executor, len(examples)
        for name, feed in executor.feeds.items():
            feed.point_at(examples.inputs[name])
        final = self._point_at_states(initial, count)
        executor.start(examples.indices, count, count)
        self._output.open(count, output_steps)
        self._forward.run()
        return self._output.result(), final

    def _point_at_states(self, initial: Mapping[str, Any], count: int) -> States:
        layers = {
            node.name: node.layer for node in self.executor.network.live_nodes if isinstance(node.layer, Recurrent)
        }
        if unknown := [name for name in initial if name not in layers]:
            raise DataError(f"initial_state names {unknown[0]!r}, but the recurrent layers are {list(layers)}.")
        final: States = {}
        for name, layer in layers.items():
            shape = (layer.num_layers * len(layer.directions), count, layer.hidden_size)
            given = initial.get(name)
            parts = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
            parts = [np.ascontiguousarray(as_array("initial_state", part), np.float32) for part in parts]
            if given is not None and [part.shape for part in parts] != [shape] * layer.state_parts:
                raise DataError(
                    f"The initial state of {name} is {'(h, c), each' if layer.state_parts == 2 else '(h,),'} of the "
                    f"shape {shape}: layers × directions, examples, hidden size. Not {[part.shape for part in parts]}."
                )
            final[name] = tuple(memory.zeros(shape) for _ in range(layer.state_parts))
            arrays = [*(*parts, None, None)[:2], *(*final[name], None)[:2]]
            for slot in range(shape[0]):
                for cell, array in zip(self.executor.states[name, slot], arrays, strict=True):
                    cell.point_at(None if array is None else array[slot])
        return final

    def backward_pass(
        self, kind: Hashable, make_source: Callable[[], Any], parameters: Sequence[Parameter], inputs: Sequence[str]
    ) -> _Pass:
        """`make_source()` gives an object whose `plan` is a Source. `kind` tells such objects apart."""
        key = kind, tuple((parameter.name, parameter.version) for parameter in parameters), tuple(inputs)
        if key not in self._passes:
            executor, source = self.executor, make_source()
            drains = {name: Drain(executor.network.inputs[name]) for name in inputs}
            for parameter in parameters:
                if parameter.is_sparse:
                    executor.touched_rows(parameter)
            with planning(executor.workspace):
                lanes = [self._plan_lane(lane, source.plan, parameters, drains) for lane in range(executor.lanes.count)]
                executor.workspace.check_memory()
            if len(self._passes) == _KEPT_PASSES:  # old ones may hold gradients that have been replaced
                del self._passes[next(iter(self._passes))]
            self._passes[key] = _Pass(Program(lanes, executor.lanes.threads), source, drains)
        return self._passes[key]

    def _plan_lane(
        self, lane: int, source: Source, parameters: Sequence[Parameter], drains: Mapping[str, Drain]
    ) -> Steps:
        executor = self.executor
        back, plan, output = executor.backward(lane, parameters, drains), executor.plans[lane], executor.outputs[lane]
        back.differentiate(output, source(back, plan, output))
        for name, drain in drains.items():
            value = executor.values[lane][name]
            drain.write(back, plan, back.gradients[value], value.layout)
        back.add(Barrier())
        context, within = divmod(lane, executor.lanes.per_context)
        for parameter in parameters:
            total, *spares = executor.gradients(parameter)[context]
            _plan_collecting(back, total, spares, within)
        return back

    def run_backward(self, planned: _Pass, batch: Batch, parameters: Sequence[Parameter]) -> dict[str, Array]:
        """Returns the input gradients that the pass was planned for."""
        executor = self.executor
        for parameter in parameters:
            for gradients in executor.gradients(parameter):
                if parameter.grad_req == "write":
                    clear(gradients[0])
                for lane, gradient in enumerate(gradients):
                    if isinstance(gradient, RowSet):  # the first one collects the others
                        gradient.reserve(executor.touched_rows(parameter) * (1 if lane else len(gradients)))
        for name, drain in planned.drains.items():
            drain.open(len(batch.examples), batch.input_steps.get(name, 0))
        planned.program.run()
        for parameter in parameters:
            parameter.fresh = [True] * len(parameter.fresh)
        return {name: drain.result() for name, drain in planned.drains.items()}


def _plan_collecting(steps: Steps, total: Gradient, spares: Sequence[Any], lane: int) -> None:
    """One lane's part of moving the spare gradients of a context into its own."""
    if not isinstance(total, RowSet):
        part = even_slice(0, len(total), lane, len(spares) + 1)
        sources = memory.addresses(spares), len(spares), part.start, part.stop - part.start
        steps.call_if(bool(spares), "sums.drain", total[part], 1, *sources, None)
    elif lane == 0:
        for spare in spares:
            steps.call("rows.merge", total.header, spare.header, 0, 1, 0, 1)
            steps.call("rows.clear", spare.header)
