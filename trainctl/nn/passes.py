"""A Module's forward and backward passes: which program runs, and what it keeps.

A forward pass keeps only what the expected gradients need. If others are asked for, it is run again, keeping more.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from msgspec.structs import replace

from trainctl.backend import switches
from trainctl.backend.lanes import Workload
from trainctl.backend.scores import Sums
from trainctl.backend.workspace import Workspace
from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.core.examples import Column, Examples
from trainctl.ir.graph import Precision
from trainctl.nn.arrays import Pass, States
from trainctl.nn.binding import Binding, Setting, Trained, Wanted
from trainctl.nn.network import Network
from trainctl.nn.objective import Objective
from trainctl.nn.parameter import edition
from trainctl.nn.weights import Weights

_KEPT_BINDINGS = 16  # for each network


class _Parameters:
    """What passes through one network need to know of the parameters, as they are set now."""

    def __init__(self, weights: Weights, network: Network) -> None:
        self.network, self.edition, parameters = network, edition(), weights.parameters
        self.contexts, self.device = weights.context_count, weights.device
        self.names = frozenset(parameters)
        self.frozen = frozenset(name for name, parameter in parameters.items() if parameter.is_frozen)
        self.trainable = self.names.intersection(network.tensors).difference(self.frozen, network.unreached)
        self._parameters = parameters

    @functools.cached_property
    def trained(self) -> Trained:
        """Late, since it allocates their gradients."""
        return Trained.of([parameter for name, parameter in self._parameters.items() if name in self.trainable])


class Passes:
    def __init__(self, weights: Weights) -> None:
        self._weights, self._workspace = weights, Workspace()
        self._bindings: defaultdict[Network, dict[object, Binding]] = defaultdict(dict)
        self._latest: Pass | None = None
        self._known: _Parameters | None = None
        self._binding: Binding  # of the latest pass
        # The values of train_mode for which gradients are expected. Each backward pass adds its own.
        self._modes_for_parameters, self._modes_for_inputs = {True}, set[bool]()

    def forget(self) -> None:
        self._latest = None

    @property
    def latest(self) -> Pass:
        if self._latest is None:
            raise UsageError("There is no forward pass to differentiate. Call forward first.")
        if self._binding.setting.workload.by_examples.contexts != self._parameters(self._latest.network).contexts:
            raise UsageError("The contexts have changed since the forward pass. Call forward again.")
        return self._latest

    def _parameters(self, network: Network) -> _Parameters:
        if not self._known or self._known.edition is not edition() or self._known.network is not network:
            self._known = _Parameters(self._weights, network)
        return self._known

    def _expected(self, network: Network, train_mode: bool, with_inputs: bool = False) -> Wanted:
        names = self._parameters(network).trainable if train_mode in self._modes_for_parameters else frozenset()
        inputs = network.number_inputs if with_inputs or train_mode in self._modes_for_inputs else []
        return Wanted(names, frozenset(inputs))

    def forward(
        self,
        forward: Pass,
        threads: int,
        train_mode: bool,
        precision: Precision,
        with_inputs: bool,
        arrays_may_change: bool,
    ) -> tuple[dict[str, Array], States]:
        """`with_inputs`: their gradients are expected. `arrays_may_change`: before the backward pass."""
        network, examples, parameters = forward.network, forward.examples, self._parameters(forward.network)
        sharing = len(examples), parameters.contexts, threads
        workload = Workload.of(examples, *sharing, rounded=True, device=parameters.device)
        frozen = parameters.frozen if train_mode else frozenset()
        wanted = self._expected(network, train_mode, with_inputs)
        may_run_again = not wanted.covers(Wanted(parameters.names, frozenset(network.number_inputs)))
        keeps_inputs = may_run_again and arrays_may_change
        return self._run(forward, Setting(workload, train_mode, precision, frozen, wanted, keeps_inputs))

    def _run(self, forward: Pass, setting: Setting) -> tuple[dict[str, Array], States]:
        self.forget()  # what the latest pass kept is about to be overwritten
        examples, bindings = forward.examples, self._bindings[forward.declared]
        inputs = tuple(
            (c.values.dtype, c.shape.dims[c.shape.ragged :], c.shape.ragged) for c in examples.inputs.values()
        )
        key = setting, inputs, switches.overridden()
        binding = bindings.pop(key, None) or Binding(
            forward.network, self._weights.tensors, examples, setting, self._workspace
        )
        bindings[key] = binding  # the most recent comes last
        if len(bindings) > _KEPT_BINDINGS:
            del bindings[next(iter(bindings))]
        results = binding.forward(examples, forward.output_steps, forward.initial_state, forward.seed, forward.epoch)
        self._latest, self._binding = forward, binding
        return results

    def _run_again(self, forward: Pass) -> None:
        binding, weights = self._binding, self._weights
        setting, columns = binding.setting, dict(forward.examples.inputs)
        if setting.keeps_inputs:
            for name, copy in binding.kept_inputs(len(forward.examples), forward.input_steps).items():
                columns[name] = Column.from_padded(copy, columns[name].shape, columns[name].lengths)
        moving = weights.tensors.keys() - weights.parameters.keys() if setting.train_mode else ()
        statistics = {name: weights.tensors[name].read().copy() for name in moving}
        setting = setting._replace(wanted=self._expected(forward.network, setting.train_mode), keeps_inputs=False)
        self._run(replace(forward, examples=Examples(columns, None, forward.examples.indices)), setting)
        weights.load_state_dict(statistics, strict=False)  # they have moved once already

    def backward(
        self,
        forward: Pass,
        objectives: Sequence[Objective],
        given: Mapping[Hashable, Column],
        with_parameters: bool,
        with_inputs: bool,
    ) -> tuple[dict[str, Array], list[Sums]]:
        """As `Binding.backward`, for the pass that `latest` gave."""
        binding = self._binding
        trained = self._parameters(forward.network).trained if with_parameters else Trained()
        inputs = forward.network.number_inputs if with_inputs else []
        if not binding.setting.wanted.covers(Wanted(trained.names, frozenset(inputs))):
            self._modes_for_parameters |= {binding.setting.train_mode} if trained.names else set()
            self._modes_for_inputs |= {binding.setting.train_mode} if inputs else set()
            self._run_again(forward)
        return self._binding.backward(objectives, given, trained, inputs, len(forward.examples), forward.input_steps)
