"""Copies of one network, with tensors of their own, whose outputs are averaged."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from trainctl.nn.layers import Layer
from trainctl.nn.layers.average import Average
from trainctl.nn.layers.piecewise import Rescale
from trainctl.nn.losses import Loss
from trainctl.nn.network import Network

Item = TypeVar("Item")


def _prefix(member: int) -> str:
    """Members count from 0, and their names from 1."""
    return f"fold{member + 1}."


def joined(members: Sequence[Mapping[str, Item]]) -> dict[str, Item]:
    return {_prefix(member) + name: item for member, items in enumerate(members) for name, item in items.items()}


def of_member(items: Mapping[str, Item], member: int) -> dict[str, Item]:
    prefix = _prefix(member)
    return {name.removeprefix(prefix): item for name, item in items.items() if name.startswith(prefix)}


def ensemble_of(network: Network, members: int, loss: Loss, scales: Sequence[Rescale] = ()) -> Network:
    """`scales`, if any, take each member's output from its own units to the ensemble's."""
    copies = [_copy(network, _prefix(member), scales[member] if scales else None) for member in range(members)]
    average = Average(
        name="folds.average",
        inputs=tuple(str(layers[-1].name) for layers in copies),
        of="softmax" if loss.one_class else "sigmoid" if loss.yes_or_no else "numbers",
    )
    adapters = joined([network.adapters] * members)
    return Network([*itertools.chain(*copies), average], network.inputs, adapters=adapters, from_nodes=True)


def rescaled(network: Network, scale: Rescale) -> Network:
    """One member, with its output in the ensemble's units."""
    return Network(_copy(network, "", scale), network.inputs, adapters=network.adapters, from_nodes=True)


def _copy(network: Network, prefix: str, scale: Rescale | None) -> list[Layer]:
    layers = list[Layer]()
    for node in network.nodes:
        inputs = tuple(name if name in network.inputs else prefix + name for name in node.inputs)
        share = node.layer.share and prefix + node.layer.share
        layers.append(replace(node.layer, name=prefix + node.name, inputs=inputs, share=share))
    last = prefix + network.nodes[-1].name
    return [*layers, replace(scale, name=f"{last}.rescaled", inputs=(last,))] if scale else layers
