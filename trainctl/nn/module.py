"""A network with its tensors, run from Python on NumPy arrays."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError, UsageError
from trainctl.core.examples import Column, Examples
from trainctl.core.machine import available_cpus
from trainctl.core.settings.base import GradReq, Natural
from trainctl.core.settings.convert import convert
from trainctl.ir.graph import Precision
from trainctl.nn.arrays import Pass, States, as_examples, as_flag, as_network, as_states
from trainctl.nn.checks import checked_inputs, fits
from trainctl.nn.context import Contexts, Workers
from trainctl.nn.locking import holding
from trainctl.nn.losses import Loss
from trainctl.nn.network import Network
from trainctl.nn.objective import Objective
from trainctl.nn.parameter import checked_grad_req
from trainctl.nn.weights import Weights, require_mapping

if TYPE_CHECKING:
    from trainctl.nn.passes import Passes

_WORK_PER_THREAD = 2_000_000  # multiply-adds; below this, starting a thread costs more than it saves


class LossSum(NamedTuple):
    loss: float  # summed over the targets
    targets: int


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
            raise UsageError(f"shared must be another Module, not {type(shared).__name__}.")
        self._loss: Loss | None = convert(loss, Loss | None, ("loss",))
        self.threads, self.precision = threads, "float32"
        super().__init__(as_network(layers, inputs), contexts, seed, shared.tensors if shared else {})
        self.input_grads: dict[str, Array] = {}
        self.output_lengths: Array | None = None
        self.final_state: States = {}
        self._inputs_need_grad = False
        self._training_passes = 0
        self._cpus = available_cpus()
        if init is not None:
            self.initialize(init)
            if not isinstance(layers, Network):
                for source in self.network.saved_weights():
                    source.load(self.tensors, skipped=shared.tensors if shared else ())

    @functools.cached_property
    def _passes(self) -> "Passes":
        from trainctl.nn.passes import Passes  # late: the training loop has programs of its own

        return Passes(weakref.proxy(self))

    def _forget_addresses(self) -> None:
        vars(self).pop("_passes", None)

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

    @property
    def precision(self) -> Precision:
        """Of the operands of matrix products in train mode, as `train.precision`."""
        return self._precision

    @precision.setter
    def precision(self, value: Precision) -> None:
        self._precision: Precision = convert(value, Precision, ("precision",))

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
            self._passes.forget()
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
        initial = as_states(network, initial_state, len(examples))
        threads = self.threads or min(self._cpus, 1 + len(examples) * network.work // _WORK_PER_THREAD)
        forward = Pass(declared, network, examples, steps, output_steps, output_lengths, initial, self.seed, epoch)
        outputs, self.final_state = self._passes.forward(
            forward,
            threads,
            train_mode,
            self.precision if train_mode else "float32",
            self._inputs_need_grad,
            given is not data,
        )
        self._training_passes += train_mode
        self.output_lengths = None if output_lengths is None else output_lengths.copy()
        return outputs

    def backward(self, output_grad: Any = None, *, labels: Any = None) -> LossSum | None:
        """Differentiates the latest forward pass, in whichever mode it ran, and obeys each parameter's `grad_req`.

        It starts from `output_grad`, or else from the module's loss on `labels`, which it then returns.
        """
        if output_grad is not None and labels is not None:
            raise UsageError("backward takes output_grad or labels, not both.")
        with self.lock, holding(self._parameters.values()):
            latest, objective = self._passes.latest, None
            if output_grad is not None:
                given: Column | None = latest.checked_gradient(output_grad)
            elif self._loss is None:
                raise UsageError("backward needs output_grad, since this module was made without a loss.")
            else:
                objective = Objective.for_module(self._loss, latest.network.output)
                given = objective.given_labels(labels, len(latest.examples), latest.output_lengths)
            self.input_grads, sums = self._passes.backward(latest, objective, given, True, self._inputs_need_grad)
            return None if sums is None else LossSum(sums.loss, sums.targets)

    def input_gradients(self, output_grad: Any) -> dict[str, Array]:
        """The latest forward pass's gradient for each input that holds numbers. No parameter's gradient is touched."""
        with self.lock:
            latest = self._passes.latest
            return self._passes.backward(latest, None, latest.checked_gradient(output_grad), False, True)[0]


def _network_for(declared: Network, examples: Examples) -> Network:
    """Other lengths and image sizes than the declared ones will do, if they need the same tensors."""
    given = {name: examples.inputs[name].shape for name in declared.live_inputs if name in examples.inputs}
    wanted = declared.inputs
    if all(fits(shape, wanted[name]) and shape.ragged <= wanted[name].ragged for name, shape in given.items()):
        return declared
    shown = (", ".join(str(shapes[name]) for name in given) for shapes in (given, wanted))
    mismatch = "Each example is {}; the network is for {}.".format(*shown)
    try:
        network = declared.with_inputs(wanted | given)
    except UsageError as problem:
        raise DataError(f"{mismatch} {problem}") from None
    if network.tensors != declared.tensors:
        raise DataError(mismatch)
    return network
