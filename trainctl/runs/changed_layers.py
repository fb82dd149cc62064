"""Refuses to load tensors into layers that would compute something else with them than where they were trained."""

from collections.abc import Collection
from typing import Any

from trainctl.core.errors import ConfigError
from trainctl.core.settings.convert import to_plain
from trainctl.nn.layers.base import Node
from trainctl.nn.network import Network

# Layers that pass their input on in eval mode. A dense layer flattens by itself.
_TRANSPARENT = ("dropout", "random_flip", "random_crop", "random_erase", "flatten")
# Settings that matter only in training, or that only decide which tensors there are.
_HARMLESS = (
    "name", "inputs", "share", "dropout", "momentum", "sparse_grad", "use_bias", "num_layers", "bidirectional",
)  # fmt: skip


def check_same_layers(old: Network, new: Network, loaded: Collection[str]) -> None:
    """Compares each loaded layer, and the layers before it as far back as the next one that has tensors."""
    olds, news = ({node.name: node for node in network.nodes} for network in (old, new))

    def is_loaded(node: Node) -> bool:
        return any(tensor in loaded for tensor in node.tensors.values())

    waiting = [(olds[node.name], node) for node in new.live_nodes if is_loaded(node) and node.name in olds]
    for before, now in waiting:
        _compare(before, now, ("activation",) * (now.layer.type_name != "rnn"))  # which comes after its tensors
    seen = {(before.name, now.name) for before, now in waiting}
    while waiting:
        reader = (pair := waiting.pop())[1]
        if len(pair[0].inputs) != len(reader.inputs):
            raise _changed(reader, "inputs", list(pair[0].inputs), list(reader.inputs))
        for old_name, new_name in zip(pair[0].inputs, reader.inputs, strict=True):
            earlier, later = _source(olds, old_name), _source(news, new_name)
            if later and (later.layer.type_name == "quantile_bins" or (later.tensors and not is_loaded(later))):
                continue  # it is fitted to this run's data, or learns to feed the reader
            if earlier is None and later is None:
                continue  # the data, whose encoding is inherited
            if earlier is None or later is None or (later.tensors and earlier.name != later.name):
                raise _changed(
                    reader, "inputs", earlier.name if earlier else old_name, later.name if later else new_name
                )
            _compare(earlier, later)
            if (earlier.name, later.name) not in seen:
                seen.add((earlier.name, later.name))
                waiting.append((earlier, later))


def _source(nodes: dict[str, Node], name: str) -> Node | None:
    """None for an input of the data."""
    while name in nodes and nodes[name].layer.type_name in _TRANSPARENT:
        name = nodes[name].inputs[0]
    return nodes.get(name)


def _compare(old: Node, new: Node, skipped: tuple[str, ...] = ()) -> None:
    before, now = ({k: v for k, v in to_plain(node.layer).items() if v != "none"} for node in (old, new))
    for key in before | now:
        if key not in (*_HARMLESS, *skipped) and before.get(key) != now.get(key):
            raise _changed(new, key, before.get(key), now.get(key))


def _changed(node: Node, key: str, before: Any, now: Any) -> ConfigError:
    before, now = ("none" if value is None else value for value in (before, now))
    return ConfigError(
        f"Layer {node.name} has {key}: {now}, but init_from's tensors were trained with {key}: {before}, so they "
        "would mean something else here. Restore that, or set init_from.allow_changes: true.",
        node.key,
    )
