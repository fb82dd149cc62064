"""A network with its tensors, run from Python on NumPy arrays."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from trainctl.core.errors import DataError, UsageError
from trainctl.core.examples import Array, Column, Examples
from trainctl.core.machine import available_cpus
from trainctl.core.settings.base import GradReq, Natural
from trainctl.core.settings.convert import convert
from trainctl.kernels.memory import Buffer
from trainctl.nn.arrays import as_array, as_examples, as_flag, as_network
from trainctl.nn.binding import Batch, Binding, States, planning
from trainctl.nn.checks import checked_inputs, fits, readable
from trainctl.nn.context import Contexts, Workers
from trainctl.nn.executor import Executor, Lanes, Workspace, most_rows
from trainctl.nn.feed import Feed
from trainctl.nn.layers.plan import Backward, Plan, Value
from trainctl.nn.locking import holding
from trainctl.nn.losses import Loss
from trainctl.nn.network import Network
from trainctl.nn.objective import Objective, Scorer
from trainctl.nn.parameter import Parameter, checked_grad_req
from trainctl.nn.weights import Weights, require_mapping

_KEPT_BINDINGS = 16  # for each network
_WORK_PER_THREAD = 2_000_000  # multiply-adds; below this, starting a thread costs more than it saves


class LossSum(NamedTuple):
    loss: float  # summed over the targets
    targets: int


class _GivenGradient(Feed):
    def plan(self, back: Backward, plan: Plan, output: Value) -> Buffer:
        dy = back.temporary(output.capacity)
        self.read(back, plan, dy, output.layout, plan.places)
        return dy


class Module(Weights):
    """`layers` are a config's `network`; `inputs` is one example's shape, or a dict of them by input.

    `shared` lends its tensors of the same names, with their gradients. `init=None` leaves all zero, for loading.
    """

    def __init__(
        self,
        layers: Network | Sequence[Any],
        inputs: Any = None,
        *,
        loss: Any = None,
        contexts: Contexts = 1,
        threads: int | None = None,
        seed: int = 0,
        init: Any = "xavier",
        shared: "Module | None" = None,
    ) -> None:
        if not isinstance(shared, Module | None):
            raise UsageError(f"shared is another Module, not {type(shared).__name__}.")
        self._loss: Loss | None = convert(loss, Loss | None, ("loss",))
        self.threads = threads
        super().__init__(as_network(layers, inputs), contexts, seed, shared.tensors if shared else {})
        self.input_grads: dict[str, Array] = {}
        self.output_lengths: Array | None = None
        self.final_state: States = {}
        self._inputs_need_grad = False
        self._training_passes = 0
        self._cpus = available_cpus()
        self._forget_addresses()
        if init is not None:
            self.initialize(init)

    def _forget_addresses(self) -> None:
        self._workspace = Workspace()
        self._bindings: defaultdict[Network, dict[Hashable, Binding]] = defaultdict(dict)
        self._batch: Batch | None = None

    @property
    def loss(self) -> Loss | None:
        return self._loss

    @property
    def threads(self) -> int | None:
        """None: as many as the machine allows and the batch repays."""
        return self._threads

    @threads.setter
    def threads(self, value: int | None) -> None:
        self._threads: int | None = convert(value, Workers | None, ("threads",))

    def bind(
        self,
        grad_req: GradReq | Mapping[str, GradReq | None] | None = MappingProxyType({}),
        inputs_need_grad: bool | None = None,
    ) -> None:
        """`grad_req` is for every parameter, or a dict by name or glob. What is not given stays as it is.

        With `inputs_need_grad`, `backward` sets `input_grads`.
        """
        given = self._by_parameter(grad_req) if isinstance(grad_req, Mapping) else None
        requests = dict.fromkeys(self._parameters, grad_req) if given is None else given
        checked = {name: checked_grad_req(name, request) for name, request in requests.items()}
        if inputs_need_grad is not None:
            self._inputs_need_grad = as_flag("inputs_need_grad", inputs_need_grad)
        for name, request in checked.items():
            self._parameters[name].grad_req = request

    def _binding_for(self, declared: Network, network: Network, examples: Examples, train_mode: bool) -> Binding:
        count = len(examples)
        threads = self.threads or min(self._cpus, 1 + count * network.work // _WORK_PER_THREAD)
        lanes = Lanes.for_batch(count, self.context_count, threads)
        max_examples = _rounded_up(lanes.max_examples(count))
        max_rows = {name: _rounded_up(rows) for name, rows in most_rows(examples, lanes.max_examples(count)).items()}
        inputs = tuple(
            (c.values.dtype, c.shape.dims[c.shape.ragged :], c.shape.ragged) for c in examples.inputs.values()
        )
        frozen = tuple(parameter.is_frozen for parameter in self.parameters.values()) if train_mode else None
        key = lanes, max_examples, tuple(max_rows.values()), inputs, frozen
        bindings, workspace = self._bindings[declared], self._workspace
        with planning(workspace):
            binding = bindings.pop(key, None) or Binding(
                Executor(network, self.tensors, examples, lanes, (max_examples, max_rows), train_mode, workspace)
            )
        bindings[key] = binding  # the most recent comes last
        if len(bindings) > _KEPT_BINDINGS:
            del bindings[next(iter(bindings))]
        return binding

    def forward(
        self,
        data: Any,
        lengths: Any = None,
        *,
        train_mode: bool = False,
        initial_state: Mapping[str, Any] | None = None,
        epoch: int | None = None,
    ) -> Array:
        """The raw output, with zeros at padding. `data` is an array of examples, or a dict of such arrays by input.

        Each training pass draws new dropout masks, unless it is given the `epoch` of an earlier one.
        """
        with self.lock:
            self._batch = None
            return self._forward(self.network, data, lengths, train_mode, initial_state, epoch)

    def _forward(
        self, declared: Network, data: Any, lengths: Any, train_mode: bool, initial_state: Any, epoch: int | None
    ) -> Array:
        train_mode = as_flag("train_mode", train_mode)
        initial_state = {} if initial_state is None else initial_state
        require_mapping("initial_state, by layer name,", initial_state)
        epoch = self._training_passes + train_mode if epoch is None else convert(epoch, Natural, ("epoch",))
        live = {name: declared.inputs[name] for name in declared.live_inputs}
        given = data if isinstance(data, Examples) else as_examples(data, lengths, live)
        if not len(given):
            raise DataError("There are no examples.")
        network = _network_for(declared, given)
        examples, output_lengths = checked_inputs(network, given)
        # Arrays keep their padding; columns get as much as their longest example needs.
        steps = {
            name: int(column.lengths[examples.indices].max()) if given is data else given.inputs[name].shape.dims[0]
            for name, column in examples.inputs.items()
            if column.lengths is not None
        }
        output_steps = 0 if output_lengths is None else max(output_lengths.max(), network.output_steps(steps))
        binding = self._binding_for(declared, network, examples, train_mode)
        binding.executor.seed.set(self.seed)
        binding.executor.epoch.set(epoch)
        outputs, self.final_state = binding.forward(examples, int(output_steps), initial_state)
        self._training_passes += train_mode
        self.output_lengths = None if output_lengths is None else output_lengths.copy()
        self._batch = Batch(binding, examples, steps, output_lengths, outputs.shape)
        return outputs

    def _latest(self) -> Batch:
        if self._batch is None:
            raise UsageError("There is no forward pass to differentiate. Call forward first.")
        if self._batch.binding.executor.lanes.contexts != self.context_count:
            raise UsageError("The contexts have changed since the forward pass. Call forward again.")
        return self._batch

    def backward(self, output_grad: Any = None, *, labels: Any = None) -> LossSum | None:
        """Differentiates the latest forward pass, in whichever mode it ran, and obeys each parameter's `grad_req`.

        It starts from `output_grad`, or else from the module's loss on `labels`, which it then returns.
        """
        if output_grad is not None and labels is not None:
            raise UsageError("backward takes output_grad or labels, not both.")
        with self.lock, holding(self._parameters.values()):
            batch = self._latest()
            network = batch.binding.executor.network
            reached = [name for name in network.tensors if name in self._parameters and name not in network.unreached]
            parameters = [self._parameters[name] for name in reached if not self._parameters[name].is_frozen]
            inputs = _number_inputs(network) if self._inputs_need_grad else []
            if output_grad is not None:
                self.input_grads = _from_gradient(batch, output_grad, parameters, inputs)
                return None
            if self._loss is None:
                raise UsageError("backward needs output_grad, since this module was made without a loss.")
            self.input_grads, result = _from_loss(batch, self._loss, labels, parameters, inputs)
            return result

    def input_gradients(self, output_grad: Any) -> dict[str, Array]:
        """The latest forward pass's gradient for each input that holds numbers. No parameter's gradient is touched."""
        with self.lock:
            batch = self._latest()
            return _from_gradient(batch, output_grad, [], _number_inputs(batch.binding.executor.network))


def _network_for(declared: Network, examples: Examples) -> Network:
    """Other lengths and image sizes than the declared ones will do, if they need the same tensors."""
    given = {name: examples.inputs[name].shape for name in declared.live_inputs if name in examples.inputs}
    wanted = declared.inputs
    if all(fits(shape, wanted[name]) and shape.ragged <= wanted[name].ragged for name, shape in given.items()):
        return declared
    shown = (", ".join(str(shapes[name]) for name in given) for shapes in (given, wanted))
    mismatch = "Each example is {}; the network is for {}.".format(*shown)
    try:
        network = Network(declared.layers, wanted | given)
    except UsageError as problem:
        raise DataError(f"{mismatch} {problem}") from None
    if network.tensors != declared.tensors:
        raise DataError(mismatch)
    return network


def _number_inputs(network: Network) -> list[str]:
    return [name for name in network.live_inputs if not network.inputs[name].holds_ids]


def _from_gradient(batch: Batch, output_grad: Any, parameters: list[Parameter], inputs: list[str]) -> dict[str, Array]:
    values = as_array("output_grad", output_grad)
    if values.shape != batch.output_shape:
        raise DataError(f"output_grad has the shape {values.shape}, and the output {batch.output_shape}.")
    shape = batch.binding.executor.network.output
    column = Column.from_padded(values.astype(np.float32, copy=False), shape, batch.output_lengths)
    column = readable("output_grad", column, np.arange(len(values)))
    planned = batch.binding.backward_pass("gradient", lambda: _GivenGradient(column), parameters, inputs)
    planned.source.point_at(column)
    return batch.binding.run_backward(planned, batch, parameters)


def _from_loss(
    batch: Batch, loss: Loss, labels: Any, parameters: list[Parameter], inputs: list[str]
) -> tuple[dict[str, Array], LossSum]:
    executor = batch.binding.executor
    objective = Objective.for_module(loss, executor.network.output)
    column = objective.given_labels(labels, len(batch.examples), batch.output_lengths)
    kind = "loss", None if column is None else (column.values.dtype, column.shape.kind)
    planned = batch.binding.backward_pass(
        kind, lambda: Scorer(objective, column, executor.lanes.count, by_place=True), parameters, inputs
    )
    planned.source.restart(column)
    return batch.binding.run_backward(planned, batch, parameters), LossSum(*planned.source.loss_and_targets())


def _rounded_up(size: int) -> int:
    """To one of four sizes per doubling, so that batches of similar sizes share a plan."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step
