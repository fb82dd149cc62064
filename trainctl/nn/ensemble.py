"""Copies of one network, with tensors of their own, whose outputs are averaged."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from trainctl.nn.layers import Layer
from trainctl.nn.layers.average import Average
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


def ensemble_of(network: Network, members: int, loss: Loss) -> Network:
    layers, outputs = list[Layer](), []
    for prefix in map(_prefix, range(members)):
        for node in network.nodes:
            inputs = tuple(name if name in network.inputs else prefix + name for name in node.inputs)
            share = node.layer.share and prefix + node.layer.share
            layers.append(replace(node.layer, name=prefix + node.name, inputs=inputs, share=share))
        outputs.append(prefix + network.nodes[-1].name)
    average = Average(
        name="folds.average",
        inputs=tuple(outputs),
        of="softmax" if loss.one_class else "sigmoid" if loss.yes_or_no else "numbers",
    )
    return Network([*layers, average], network.inputs, adapters=joined([network.adapters] * members), from_nodes=True)
