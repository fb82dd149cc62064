"""A network with its tensors, run from Python on NumPy arrays."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from trainctl.backend import switches
from trainctl.backend.lanes import Workload
from trainctl.backend.workspace import Workspace
from trainctl.core.errors import DataError, UsageError
from trainctl.core.examples import Array, Column, Examples
from trainctl.core.machine import available_cpus
from trainctl.core.settings.base import GradReq, Natural
from trainctl.core.settings.convert import convert
from trainctl.nn.arrays import as_array, as_examples, as_flag, as_network
from trainctl.nn.binding import Binding, Setting, States, Wanted, checked_states
from trainctl.nn.checks import checked_inputs, fits, readable
from trainctl.nn.context import Contexts, Workers
from trainctl.nn.locking import holding
from trainctl.nn.losses import Loss
from trainctl.nn.network import Network
from trainctl.nn.objective import Objective
from trainctl.nn.parameter import Parameter, checked_grad_req
from trainctl.nn.weights import Weights, require_mapping

_KEPT_BINDINGS = 16  # for each network
_WORK_PER_THREAD = 2_000_000  # multiply-adds; below this, starting a thread costs more than it saves


class LossSum(NamedTuple):
    loss: float  # summed over the targets
    targets: int


@dataclass
class _Pass:
    """The latest forward pass, with all that is needed to run it again."""

    declared: Network
    binding: Binding
    examples: Examples
    input_steps: dict[str, int]  # padded lengths
    output_steps: int
    output_lengths: Array | None
    initial_state: States
    seed: int
    epoch: int

    def run(self) -> tuple[Array, States]:
        return self.binding.forward(self.examples, self.output_steps, self.initial_state, self.seed, self.epoch)

    @property
    def output_shape(self) -> tuple[int, ...]:
        shape = self.binding.network.output
        return len(self.examples), *((self.output_steps, shape.features) if shape.has_steps else shape.dims)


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
        # The values of train_mode for which a forward pass keeps what gradients need. Backward passes add to them.
        self._modes_for_parameters, self._modes_for_inputs = {True}, set[bool]()
        self._cpus = available_cpus()
        self._forget_addresses()
        if init is not None:
            self.initialize(init)

    def _forget_addresses(self) -> None:
        self._workspace = Workspace()
        self._bindings: defaultdict[Network, dict[object, Binding]] = defaultdict(dict)
        self._latest: _Pass | None = None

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

    def _trainable(self, network: Network) -> list[Parameter]:
        reached = (name for name in network.tensors if name in self._parameters and name not in network.unreached)
        return [self._parameters[name] for name in reached if not self._parameters[name].is_frozen]

    def _expected(self, network: Network, train_mode: bool) -> Wanted:
        """The gradients that a backward pass is likely to ask for."""
        parameters = self._trainable(network) if train_mode in self._modes_for_parameters else []
        inputs = network.number_inputs if self._inputs_need_grad or train_mode in self._modes_for_inputs else []
        return Wanted(frozenset(parameter.name for parameter in parameters), frozenset(inputs))

    def _binding_for(self, declared: Network, network: Network, examples: Examples, setting: Setting) -> Binding:
        inputs = tuple(
            (c.values.dtype, c.shape.dims[c.shape.ragged :], c.shape.ragged) for c in examples.inputs.values()
        )
        key, bindings = (setting, inputs, switches.current()), self._bindings[declared]
        binding = bindings.pop(key, None) or Binding(network, self.tensors, examples, setting, self._workspace)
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
            self._latest = None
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
        output_steps = 0 if output_lengths is None else int(max(output_lengths.max(), network.output_steps(steps)))
        initial = checked_states(network, initial_state, len(examples))

        threads = self.threads or min(self._cpus, 1 + len(examples) * network.work // _WORK_PER_THREAD)
        workload = Workload.of(examples, len(examples), self.context_count, threads).rounded_up()
        frozen = frozenset(name for name, parameter in self._parameters.items() if parameter.is_frozen)
        wanted = self._expected(network, train_mode)
        # If more is asked for later, the pass is run again, and by then the caller may have changed its arrays.
        is_all = wanted.covers(Wanted(frozenset(self._parameters), frozenset(network.number_inputs)))
        setting = Setting(
            workload, train_mode, frozen if train_mode else frozenset(), wanted, not (is_all or given is data)
        )
        binding = self._binding_for(declared, network, examples, setting)
        latest = _Pass(declared, binding, examples, steps, output_steps, output_lengths, initial, self.seed, epoch)
        outputs, self.final_state = latest.run()
        self._latest = latest
        self._training_passes += train_mode
        self.output_lengths = None if output_lengths is None else output_lengths.copy()
        return outputs

    def _latest_pass(self) -> _Pass:
        if self._latest is None:
            raise UsageError("There is no forward pass to differentiate. Call forward first.")
        if self._latest.binding.setting.workload.by_examples.contexts != self.context_count:
            raise UsageError("The contexts have changed since the forward pass. Call forward again.")
        return self._latest

    def _run_again(self, latest: _Pass, wanted: Wanted) -> None:
        """For gradients that need more than the pass kept. Later passes in its mode keep that from the start."""
        network, setting = latest.binding.network, latest.binding.setting
        self._modes_for_parameters |= {setting.train_mode} if wanted.parameters else set()
        self._modes_for_inputs |= {setting.train_mode} if wanted.inputs else set()
        if setting.keeps_inputs:
            examples, copies = latest.examples, latest.binding.kept_inputs(len(latest.examples), latest.input_steps)
            columns = {
                name: Column.from_padded(copies[name], c.shape, c.lengths) if name in copies else c
                for name, c in examples.inputs.items()
            }
            latest.examples = replace(examples, inputs=columns)
        self._latest = None  # what it kept is about to be overwritten
        setting = setting._replace(wanted=self._expected(network, setting.train_mode), keeps_inputs=False)
        latest.binding = self._binding_for(latest.declared, network, latest.examples, setting)
        moving = self.tensors.keys() - self._parameters.keys() if setting.train_mode else ()
        statistics = {name: self.tensors[name].data.copy() for name in moving}
        latest.run()
        self.load_state_dict(statistics, strict=False)  # they have moved once already
        self._latest = latest

    def _differentiate(
        self, objective: Objective | None, given: Column | None, parameters: list[Parameter], with_inputs: bool
    ) -> tuple[dict[str, Array], LossSum | None]:
        latest = self._latest_pass()
        inputs = latest.binding.network.number_inputs if with_inputs else []
        wanted = Wanted(frozenset(parameter.name for parameter in parameters), frozenset(inputs))
        if not latest.binding.setting.wanted.covers(wanted):
            self._run_again(latest, wanted)
        sizes = len(latest.examples), latest.input_steps
        gradients, sums = latest.binding.backward(objective, given, parameters, inputs, *sizes)
        return gradients, sums and LossSum(sums.loss, sums.targets)

    def backward(self, output_grad: Any = None, *, labels: Any = None) -> LossSum | None:
        """Differentiates the latest forward pass, in whichever mode it ran, and obeys each parameter's `grad_req`.

        It starts from `output_grad`, or else from the module's loss on `labels`, which it then returns.
        """
        if output_grad is not None and labels is not None:
            raise UsageError("backward takes output_grad or labels, not both.")
        with self.lock, holding(self._parameters.values()):
            latest, objective = self._latest_pass(), None
            if output_grad is not None:
                given: Column | None = _checked_gradient(latest, output_grad)
            elif self._loss is None:
                raise UsageError("backward needs output_grad, since this module was made without a loss.")
            else:
                objective = Objective.for_module(self._loss, latest.binding.network.output)
                given = objective.given_labels(labels, len(latest.examples), latest.output_lengths)
            parameters = self._trainable(latest.binding.network)
            self.input_grads, loss = self._differentiate(objective, given, parameters, self._inputs_need_grad)
            return loss

    def input_gradients(self, output_grad: Any) -> dict[str, Array]:
        """The latest forward pass's gradient for each input that holds numbers. No parameter's gradient is touched."""
        with self.lock:
            return self._differentiate(None, _checked_gradient(self._latest_pass(), output_grad), [], True)[0]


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


def _checked_gradient(latest: _Pass, output_grad: Any) -> Column:
    values = as_array("output_grad", output_grad)
    if values.shape != latest.output_shape:
        raise DataError(f"output_grad has the shape {values.shape}, and the output {latest.output_shape}.")
    shape = latest.binding.network.output
    column = Column.from_padded(values.astype(np.float32, copy=False), shape, latest.output_lengths)
    return readable("output_grad", column, np.arange(len(values)))
