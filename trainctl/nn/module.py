"""A network with its tensors, run from Python on NumPy arrays."""

import functools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError, UsageError, about_output
from trainctl.core.examples import Column, Examples
from trainctl.core.machine import available_cpus
from trainctl.core.settings.base import GradReq, Natural
from trainctl.core.settings.convert import convert
from trainctl.ir.graph import Precision
from trainctl.nn.arrays import Pass, States, as_examples, as_flag, as_network, as_states
from trainctl.nn.batch_size import threads_for
from trainctl.nn.checks import checked_inputs, fits
from trainctl.nn.context import Contexts, Workers
from trainctl.nn.contrast import check_pair, contrast
from trainctl.nn.locking import holding
from trainctl.nn.losses import Contrastive, Loss
from trainctl.nn.network import Network
from trainctl.nn.objective import WEIGHTS, Given, Objective
from trainctl.nn.outputs import OutputLoss, output_names
from trainctl.nn.parameter import checked_grad_req
from trainctl.nn.weights import Weights, require_mapping

if TYPE_CHECKING:
    from trainctl.nn.passes import Passes


class LossSum(NamedTuple):
    loss: float  # summed over the targets
    targets: int  # with several outputs, the examples


class Module(Weights):
    """`layers` are a config's `network`; `inputs` is one example's shape, or a dict of them by input.

    `outputs` takes the place of `loss`, as in a config, and results then go by layer where there are several.
    `shared` lends its tensors of the same names, with their gradients. `init=None` leaves all zero, for loading.
    """

    def __init__(
        self,
        layers: Network | Sequence[Any],
        inputs: Any = None,
        *,
        loss: Any = None,
        outputs: Any = (),
        contexts: Contexts = 1,
        threads: int | None = None,
        seed: int = 0,
        init: Any = "xavier",
        shared: "Module | None" = None,
    ) -> None:
        if not isinstance(shared, Module | None):
            raise UsageError(f"shared must be another Module, not {type(shared).__name__}.")
        self._loss: Loss | None = convert(loss, Loss | None, ("loss",))
        self._outputs: tuple[OutputLoss, ...] = convert(outputs, tuple[OutputLoss, ...], ("outputs",))
        if self._loss is not None and self._outputs:
            raise UsageError("A Module takes loss or outputs, not both.")
        self._outputs = self._outputs if self._loss is None else (OutputLoss(loss=self._loss),)
        self.threads, self.precision = threads, "float32"
        super().__init__(as_network(layers, inputs, self._outputs), contexts, seed, shared.tensors if shared else {})
        self.input_grads: dict[str, Array] = {}
        self.output_lengths: Any = None  # an array or None; for several outputs, a dict of those
        self._pair: dict[str, Array] = {}  # the latest outputs, for a contrastive loss
        self.final_state: States = {}
        self._inputs_need_grad = False
        self._training_passes = 0
        self._cpus = available_cpus()
        if init is not None:
            self.start_from([] if isinstance(layers, Network) else self.network.saved_weights(), init)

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
    ) -> Any:
        """The raw output, with zeros at padding. `data` is an array of examples, or a dict of such arrays by input.

        Each training pass draws new dropout masks, unless it is given the `epoch` of an earlier one.
        """
        with self.lock:
            self._passes.forget()
            return self._forward(self.network, data, lengths, train_mode, initial_state, epoch)

    def _forward(
        self, declared: Network, data: Any, lengths: Any, train_mode: bool, initial_state: Any, epoch: int | None
    ) -> Any:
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
        output_steps = {
            name: 0 if own is None else int(max(own.max(), network.output_steps(steps, network.output_nodes[name])))
            for name, own in output_lengths.items()
        }
        initial = as_states(network, initial_state, len(examples))
        threads = self.threads or threads_for(network, len(examples), self._cpus)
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
        self.output_lengths = _plain(
            {name: None if own is None else own.copy() for name, own in output_lengths.items()}
        )
        self._pair = {name: own.copy() for name, own in outputs.items()} if isinstance(self._loss, Contrastive) else {}
        return _plain(outputs)

    def backward(self, output_grad: Any = None, *, labels: Any = None, weights: Any = None) -> LossSum | None:
        """Differentiates the latest forward pass, in whichever mode it ran, and obeys each parameter's `grad_req`.

        It starts from `output_grad`, or else from the module's loss on `labels`, which it then returns. `weights`
        multiply each example's loss.
        """
        if output_grad is not None and (labels is not None or weights is not None):
            raise UsageError("backward takes output_grad or labels, not both.")
        with self.lock, holding(self._parameters.values()):
            latest = self._passes.latest
            if output_grad is not None:
                self.input_grads = self._from_gradients(latest, output_grad, True, self._inputs_need_grad)
                return None
            if not self._outputs:
                raise UsageError("backward needs output_grad, since this module was made without a loss.")
            if isinstance(self._loss, Contrastive):
                return self._from_pairs(latest, self._loss, latest.checked_weights(weights))
            return self._from_labels(latest, labels, weights)

    def _from_labels(self, latest: Pass, labels: Any, weights: Any) -> LossSum:
        objectives, given, count = [], dict[Hashable, Column](), len(latest.examples)
        labels = latest.by_output("labels", labels)
        weights = (
            latest.by_output("weights", weights)
            if isinstance(weights, Mapping)
            else dict.fromkeys(latest.output_steps, weights)
        )
        for name, output in zip(output_names(self._outputs), self._outputs, strict=True):
            objective = Objective.for_module(output.loss, latest.network.output_nodes[name].shape, name, output.weight)
            with about_output(name):
                column = objective.given_labels(labels.get(name), count, latest.output_lengths[name])
            given |= {} if column is None else {(Given.LABELS, name): column}
            if weights.get(name) is not None or output.weight != 1:
                factors = np.outer(output.weight * latest.checked_weights(weights.get(name)), [1, 1])
                given[Given.WEIGHTS, name] = Column(factors.astype(np.float32), WEIGHTS)
            objectives.append(objective)
        self.input_grads, sums = self._passes.backward(latest, objectives, given, True, self._inputs_need_grad)
        return LossSum(sum(own.loss for own in sums), sums[0].targets if len(sums) == 1 else count)

    def _from_pairs(self, latest: Pass, loss: Contrastive, weights: Array) -> LossSum:
        """The batch is the window."""
        check_pair(latest.network)
        first, second = self._pair.values()
        losses, *gradients = contrast(first, second, loss.scale, weights)
        given = dict(zip(self._pair, gradients, strict=True))
        self.input_grads = self._from_gradients(latest, given, True, self._inputs_need_grad)
        return LossSum(float(losses @ weights), len(losses))

    def _from_gradients(
        self, latest: Pass, output_grad: Any, with_parameters: bool, with_inputs: bool
    ) -> dict[str, Array]:
        columns = latest.checked_gradients(output_grad).items()
        given: dict[Hashable, Column] = {(Given.OUTPUT_GRADIENT, name): column for name, column in columns}
        return self._passes.backward(latest, (), given, with_parameters, with_inputs)[0]

    def input_gradients(self, output_grad: Any) -> dict[str, Array]:
        """The latest forward pass's gradient for each input that holds numbers. No parameter's gradient is touched."""
        with self.lock:
            return self._from_gradients(self._passes.latest, output_grad, False, True)


def _plain(by_output: dict[str, Any]) -> Any:
    """The only output needs no dict."""
    return next(iter(by_output.values())) if len(by_output) == 1 else by_output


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
