"""A network's tensors: making, sharing, initialising, saving and loading them."""

import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from trainctl.backend.tensor import Tensor
from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.core.machine import require_memory
from trainctl.core.settings.base import Natural
from trainctl.core.settings.convert import convert
from trainctl.nn.arrays import as_flag
from trainctl.nn.context import Context, Contexts, context_list
from trainctl.nn.initializers import Initializer
from trainctl.nn.layers.composite import SavedWeights
from trainctl.nn.layers.tensors import TensorSpec
from trainctl.nn.locking import Lockable
from trainctl.nn.network import Network
from trainctl.nn.parameter import GradStype, Parameter, common_contexts
from trainctl.nn.torch_state import aliases, by_own_names


def require_mapping(what: str, value: object) -> None:
    if not isinstance(value, Mapping):
        raise UsageError(f"{what} must be a dict, not {type(value).__name__}.")


def require_shareable(name: str, spec: TensorSpec, tensor: Tensor) -> None:
    if tensor.shape != spec.shape:
        raise UsageError(f"{name} has the shape {spec.shape} here, so it cannot share one of the shape {tensor.shape}.")
    if not spec.can_use(tensor.axes):
        raise UsageError(
            f"{name} cannot be shared, since it belongs to a different type of layer in the other network."
        )


def _new_tensor(name: str, spec: TensorSpec, contexts: list[Context]) -> Tensor:
    if spec.is_statistic:
        return Tensor(name, spec.shape)
    stype: GradStype = "row_sparse" if spec.sparse_grad else "default"
    return Parameter(name, spec.shape, grad_stype=stype, contexts=contexts, _axes=spec.axes or ())


class Weights(Lockable):
    """The part of a Module that runs nothing. `lent` tensors are used in place of new ones of the same names."""

    def __init__(self, network: Network, contexts: Contexts, seed: int, lent: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.network, self.seed = network, seed
        self._contexts = context_list(contexts)
        self._own = [name for name in network.tensors if name not in lent]
        self._tensors: dict[str, Tensor] = {}
        for name, spec in network.tensors.items():
            if name in lent:
                require_shareable(name, spec, lent[name])
            self._tensors[name] = lent[name] if name in lent else _new_tensor(name, spec, self._contexts)
        self._parameters = {name: tensor for name, tensor in self._tensors.items() if isinstance(tensor, Parameter)}

    @property
    def seed(self) -> int:
        """Of initial values and dropout masks."""
        return self._seed

    @seed.setter
    def seed(self, value: int) -> None:
        self._seed: int = convert(value, Natural, ("seed",))

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The parameters and running statistics."""
        return MappingProxyType(self._tensors)

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """By name. None can be replaced, since programs hold their addresses."""
        return MappingProxyType(self._parameters)

    @property
    def contexts(self) -> list[Context]:
        return list(common_contexts(self._parameters, "A module") or self._contexts)

    @property
    def context_count(self) -> int:
        return len(self.contexts)

    @property
    def device(self) -> str:
        return next((parameter.device for parameter in self._parameters.values()), self._contexts[0].device)

    def _by_parameter(self, by_glob: Mapping[str, Any]) -> dict[str, Any]:
        """As in a config's `params`, each glob must match something, and later ones win."""
        found: dict[str, Any] = {}
        for glob, value in by_glob.items():
            names = [name for name in self._parameters if name == glob or fnmatch.fnmatchcase(name, str(glob))]
            if not names:
                raise _unknown([glob], self._parameters)
            found |= dict.fromkeys(names, value)
        return found

    def initialize(self, init: Any = "xavier", overrides: Mapping[str, Any] | None = None) -> None:
        """`init` is for the matrices and filters of layers; `overrides` are for parameters by name or glob."""
        self.start_from((), init, overrides)

    def start_from(
        self,
        sources: Sequence[SavedWeights],
        init: Any,
        overrides: Mapping[str, Any] | None = None,
        coming: Collection[str] = (),
    ) -> None:
        """Loads what the `sources` have, unless it is overridden. Draws the rest, but for those that are `coming`."""
        for_weights, saved = convert(init, Initializer, ("init",)), {name for own in sources for name in own.names}
        chosen = {name: self.network.tensors[name].default_initializer(for_weights) for name in self._own}
        chosen = {name: initializer for name, initializer in chosen.items() if name not in saved}
        if overrides is not None:
            require_mapping("overrides", overrides)
            for name, given in self._by_parameter(overrides).items():
                chosen[name] = convert(given, Initializer, ("init",))
        halved = {name for own in sources for name in own.in_bfloat16} - chosen.keys()
        size = sum((2 if name in halved else 4) * self._tensors[name].size for name in self._own if name not in coming)
        require_memory(size, "The network", "Make its largest layers smaller.")
        for name, initializer in chosen.items():
            if name not in coming:
                initializer.fill(self._tensors[name], self.seed)
        for source in sources:
            source.load({name: self._tensors[name] for name in self._own if name not in chosen})

    def stored(self) -> dict[str, Array]:
        """The tensors as a file takes them, read-only. Those in float32 follow training."""
        return {name: tensor.stored() for name, tensor in self._tensors.items()}

    def state_dict(self, *, copy: bool = True, tied: bool = False) -> dict[str, Array]:
        """The parameters and running statistics, with torch.nn's names and shapes.

        Without `copy` they are views, which follow training and need not be in C order.
        With `tied`, a shared tensor is there under the name of each layer that uses it, as PyTorch wants.
        """
        owners = {name: name for name in self._tensors} | (aliases(self.network) if as_flag("tied", tied) else {})
        tensors = {name: self._tensors[owner] for name, owner in owners.items()}
        return {name: tensor.read().copy() if copy else tensor.data for name, tensor in tensors.items()}

    def load_state_dict(self, tensors: Mapping[str, Any], strict: bool = True) -> None:
        """Takes PyTorch's too. Changes nothing unless all is well. Without `strict`, names may be missing or extra."""
        require_mapping("The tensors", tensors)
        strict = as_flag("strict", strict)
        tensors = by_own_names(tensors, self.network, strict)
        if strict and (extra := [name for name in tensors if name not in self._tensors]):
            raise _unknown(extra, self._tensors)
        if strict and (missing := [name for name in self._tensors if name not in tensors]):
            raise UsageError(f"These tensors are missing: {', '.join(missing)}.")
        checked = {name: tensor.checked(tensors[name]) for name, tensor in self._tensors.items() if name in tensors}
        for name, values in checked.items():
            self._tensors[name].data = values

    def adopt(self, tensors: dict[str, Array]) -> None:
        """Loads checked tensors, and leaves views of its own in their place, so that each is held in memory once."""
        for name in tensors:
            self._tensors[name].data = tensors[name]
            tensors[name] = self._tensors[name].stored()


def _unknown(names: Iterable[object], known: Iterable[str]) -> UsageError:
    return UsageError(f"The network has no {', '.join(map(str, names))}. It has {', '.join(known) or 'no tensors'}.")
