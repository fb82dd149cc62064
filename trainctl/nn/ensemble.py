"""Copies of one network, with tensors of their own, whose outputs are averaged."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from trainctl.nn.layers import Layer
from trainctl.nn.layers.average import Average
from trainctl.nn.layers.piecewise import Rescale
from trainctl.nn.losses import Loss
from trainctl.nn.network import Network
from trainctl.nn.outputs import score_name

Item = TypeVar("Item")


def _prefix(member: int) -> str:
    """Members count from 0, and their names from 1."""
    return f"fold{member + 1}."


def joined(members: Sequence[Mapping[str, Item]]) -> dict[str, Item]:
    return {_prefix(member) + name: item for member, items in enumerate(members) for name, item in items.items()}


def of_member(items: Mapping[str, Item], member: int) -> dict[str, Item]:
    prefix = _prefix(member)
    return {name.removeprefix(prefix): item for name, item in items.items() if name.startswith(prefix)}


def ensemble_of(
    network: Network, members: int, losses: Mapping[str, Loss], scales: Sequence[Mapping[str, Rescale]] = ()
) -> Network:
    """`losses` go by output. So do each member's `scales`, which take its own units to the ensemble's."""
    copies = [_copy(network, _prefix(member), scales[member] if scales else {}) for member in range(members)]
    averages = {
        name: Average(
            name=f"folds.{score_name(name, 'average')}",
            inputs=tuple(ends[name] for _, ends in copies),
            of="softmax" if loss.one_class else "sigmoid" if loss.yes_or_no else "numbers",
        )
        for name, loss in losses.items()
    }
    layers = [*itertools.chain.from_iterable(own for own, _ in copies), *averages.values()]
    outputs = {name: str(average.name) for name, average in averages.items()}
    adapters = joined([network.adapters] * members)
    return Network(layers, network.inputs, adapters=adapters, from_nodes=True, outputs=outputs)


def rescaled(network: Network, scales: Mapping[str, Rescale]) -> Network:
    """One member, with its outputs in the ensemble's units."""
    layers, ends = _copy(network, "", scales)
    return Network(layers, network.inputs, adapters=network.adapters, from_nodes=True, outputs=ends)


def _copy(network: Network, prefix: str, scales: Mapping[str, Rescale]) -> tuple[list[Layer], dict[str, str]]:
    """The network's layers under that prefix, and the name of each output's layer."""
    layers = list[Layer]()
    for node in network.nodes:
        inputs = tuple(name if name in network.inputs else prefix + name for name in node.inputs)
        share = node.layer.share and prefix + node.layer.share
        layers.append(replace(node.layer, name=prefix + node.name, inputs=inputs, share=share))
    ends = {name: prefix + node.name for name, node in network.output_nodes.items()}
    for name, scale in scales.items():
        width = network.output_nodes[name].shape.features  # a label may have an output for each of several levels
        factor, offset = (tuple(np.resize(own, width).tolist()) for own in (scale.factor, scale.offset))
        layers.append(Rescale(name=f"{ends[name]}.rescaled", inputs=(ends[name],), factor=factor, offset=offset))
        ends[name] += ".rescaled"
    return layers, ends
