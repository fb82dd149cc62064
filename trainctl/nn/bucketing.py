"""A network for each bucket, over one set of parameters, gradients and workspace."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from trainctl.core.errors import UsageError
from trainctl.nn.arrays import as_network
from trainctl.nn.module import Module
from trainctl.nn.network import Network
from trainctl.nn.weights import require_shareable


class BucketingModule(Module):
    """`layers` and `inputs` are as for Module, or functions of the bucket key. The other options are Module's.

    The default bucket owns the parameters, and the others share them by name. `grad_req` lives in the parameter,
    so a bucket that is bound later cannot lose it.
    """

    def __init__(
        self,
        layers: Sequence[Any] | Callable[[Any], Sequence[Any]],
        inputs: Any = None,
        *,
        default_bucket_key: Hashable,
        **options: Any,
    ) -> None:
        self._default_key = _checked_key(default_bucket_key)
        super().__init__(_for_key(layers, default_bucket_key), _for_key(inputs, default_bucket_key), **options)
        # What is no function is kept as it was read, whatever its owner does to it later.
        self._layers = layers if callable(layers) else self.network.layers
        self._inputs = inputs if callable(inputs) or callable(layers) else self.network.inputs
        self._networks = {default_bucket_key: self.network}

    @property
    def default_bucket_key(self) -> Hashable:
        return self._default_key

    def _network_of(self, key: Hashable) -> Network:
        if key not in self._networks:
            network = as_network(_for_key(self._layers, key), _for_key(self._inputs, key), self._outputs)
            if extra := [name for name in network.tensors if name not in self.tensors]:
                raise UsageError(
                    f"Bucket {key!r} has {', '.join(extra)}, which the default bucket {self._default_key!r} does not "
                    "have, so no Trainer would update them. Make the default bucket the one with every parameter."
                )
            for name, spec in network.tensors.items():
                require_shareable(f"In bucket {key!r}, {name}", spec, self.tensors[name])
            self._networks[key] = network
        return self._networks[key]

    def forward(
        self,
        data: Any,
        lengths: Any = None,
        *,
        train_mode: bool = False,
        initial_state: Mapping[str, Any] | None = None,
        epoch: int | None = None,
        bucket_key: Hashable | None = None,
    ) -> Any:
        """As Module's, in the default bucket unless another is named. A bucket is bound on first use."""
        with self.lock:
            self._passes.forget()
            network = self._network_of(self._default_key if bucket_key is None else _checked_key(bucket_key))
            return self._forward(network, data, lengths, train_mode, initial_state, epoch)


def _for_key(description: Any, key: Hashable) -> Any:
    return description(key) if callable(description) else description


def _checked_key(key: Hashable) -> Hashable:
    try:
        hash(key)
    except TypeError:
        raise UsageError(f"A bucket key must be a number, a string or a tuple of those; not {key!r}.") from None
    return key
