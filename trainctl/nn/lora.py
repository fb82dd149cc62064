"""Low-rank adapters. A matrix W with one is used as W + (alpha / rank)·B·A."""

from collections.abc import Mapping

from trainctl.core.arrays import Array
from trainctl.core.bfloat16 import widened
from trainctl.core.settings.base import Count, Positive, Settings
from trainctl.nn.layers.tensors import ADAPTER_SUFFIXES, TensorSpec


class Lora(Settings, frozen=True, kw_only=True):
    """Freeze the matched matrices, and train a low-rank change to each. `alpha` defaults to twice the rank."""

    rank: Count
    alpha: Positive | None = None

    @property
    def factor(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank

    def tensor_specs(self, matrix: TensorSpec) -> dict[str, TensorSpec]:
        """By suffix. B starts at zero, so that the network starts as it was."""
        outputs, inputs = matrix.shape
        specs = TensorSpec((self.rank, inputs), "adapter", (1, 0)), TensorSpec((outputs, self.rank), "zeros", (1, 0))
        return dict(zip(ADAPTER_SUFFIXES, specs, strict=True))


def merged(tensors: Mapping[str, Array], adapters: Mapping[str, Lora]) -> dict[str, Array]:
    """The tensors of the same network without adapters. Only the adapted matrices are copies."""
    result = dict(tensors)
    for name, lora in adapters.items():
        a, b = (result.pop(name + suffix) for suffix in ADAPTER_SUFFIXES)
        result[name] = widened(result[name]) + lora.factor * b @ a
    return result
