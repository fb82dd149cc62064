"""How long a starter config will train, from its sizes and the rates of a recent x86-64 core."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainctl.core.examples import longest_lengths
from trainctl.core.machine import available_cpus
from trainctl.core.settings.convert import convert
from trainctl.core.wording import counted
from trainctl.data.dataset import Dataset
from trainctl.nn.layers import Layer
from trainctl.nn.network import Network
from trainctl.runs.fitted_layers import fitted_layers

_MULTIPLY_ADDS = 45e9  # a second
_UPDATED_VALUES = 1.2e9
_UPDATES = 30e3
_USEFUL_CORES = 8


class Cost(NamedTuple):
    example: float  # the multiply-adds of an average one's forward pass
    trained_values: int
    passes: float = 3  # as long as a forward pass: that, and the gradients of the inputs and of the weights

    @classmethod
    def of(cls, layers: Sequence[Any], dataset: Dataset) -> "Cost":
        fitted, _ = fitted_layers(convert(list(layers), tuple[Layer, ...], ("network",)), dataset, None)
        network = Network(fitted, dataset.preprocessing.inputs, dataset.preprocessing.output_size)
        lengths, steps = (
            longest_lengths(dataset.splits["train"]),
            [s.dims[0] for s in network.inputs.values() if s.has_steps],
        )
        share = 1 if lengths is None or not steps else float(lengths.mean()) / max(steps)
        return cls(network.work * share, sum(spec.size for spec in network.tensors.values() if not spec.sparse_grad))

    def epoch_seconds(self, trained: int, scored: int, batch: int) -> float:
        """On one core."""
        updates = math.ceil(trained / batch) * (1 / _UPDATES + self.trained_values / _UPDATED_VALUES)
        return (self.passes * trained + scored) * self.example / _MULTIPLY_ADDS + updates


def time_note(core_seconds: float, stops_early: bool) -> str:
    cores = available_cpus()
    seconds = 1 + core_seconds / min(cores, _USEFUL_CORES) ** 0.75
    amount, unit = (
        (seconds, "s") if seconds < 90 else (seconds / 60, "min") if seconds < 5400 else (seconds / 3600, "h")
    )
    rounded = round(amount, -int(math.log10(amount)))
    return (
        f"Training should take about {rounded:.0f} {unit} on {counted(cores, 'core')}"
        f"{', or less if it stops early' * stops_early}."
    )
