"""The cases for a user's network: each layer alone at its real size, which places a fault, the loss, and the whole."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from msgspec.structs import replace as replace_settings

from trainctl.core.examples import Array
from trainctl.core.machine import require_memory
from trainctl.gradcheck.case import MOSTLY_ZEROS, Case, input_names, loss_cases
from trainctl.nn.layers.base import Node
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.embedding import Embedding
from trainctl.nn.losses import Loss
from trainctl.nn.network import Network
from trainctl.runs.task import Task

WHOLE_TOLERANCE = 1e-3  # rounding compounds from layer to layer
TABLE_ROWS = 1000
_BYTES_PER_VALUE = 64  # float32 and float64 copies of a tensor, its gradients, and their differences


def network_cases(task: Task, trained: Mapping[str, Array]) -> tuple[list[Case], list[str]]:
    """Also returns notes on what is left out. With nothing `trained`, the weights are drawn."""
    network = _with_short_tables(task.network)
    size = sum(spec.size for spec in network.tensors.values())
    require_memory(_BYTES_PER_VALUE * size, "Checking this network", "Check a narrower one, with --set.")
    tensors = {name: values[: network.tensors[name].shape[0]] for name, values in trained.items()}
    notes = [
        f"{name} is sampled: the first {TABLE_ROWS:,} of its {spec.shape[0]:,} rows stand for the table."
        for name, spec in task.network.tensors.items()
        if spec.shape != network.tensors[name].shape
    ]
    notes += [
        f"{node.name} is not checked: the output does not depend on it." for node in network.nodes if not node.live
    ]
    types = ", ".join(dict.fromkeys(node.layer.type_name for node in network.live_nodes))
    return [
        *(case for node in network.live_nodes for case in _layer_alone(node, tensors)),
        *loss_cases(_loss_by_index(task), network.output, f"loss ({task.loss.type_name})", sampled=True),
        Case(f"whole network ({types})", "network", network, tensors=tensors, sampled=True, tolerance=WHOLE_TOLERANCE),
    ], notes


def _with_short_tables(network: Network) -> Network:
    """A batch reads a few rows, so a float64 copy of millions would show nothing more."""
    read_whole = {
        name for node in network.nodes if not isinstance(node.layer, Embedding) for name in node.tensors.values()
    }
    layers = [
        replace_settings(node.layer, input_dim=min(node.layer.input_dim or TABLE_ROWS, TABLE_ROWS))
        if isinstance(node.layer, Embedding) and node.tensors["weight"] not in read_whole
        else node.layer
        for node in network.nodes
    ]
    return Network(layers, {name: replace_settings(shape, vocabulary=None) for name, shape in network.inputs.items()})


def _layer_alone(node: Node, tensors: Mapping[str, Array]) -> Iterator[Case]:
    names, kind = input_names(len(node.inputs)), node.layer.type_name
    layer = replace_settings(node.layer, inputs=names, share=None)
    network = Network([layer], dict(zip(names, node.input_shapes, strict=True)))
    own = {f"{node.name}.{local}": tensors[stored] for local, stored in node.tensors.items() if stored in tensors}
    case = Case(f"{node.name} ({kind})", kind, network, tensors=own, initial_state=True, sampled=True)
    yield case
    if isinstance(layer, Dense):
        yield replace(case, name=f"{case.name}, mostly zeros", zeros=MOSTLY_ZEROS)


def _loss_by_index(task: Task) -> Loss:
    """A Module knows classes by index, where a config has names or `balanced`."""
    if task.class_weights is None:
        return task.loss
    weights = {str(index): float(weight) for index, weight in enumerate(task.class_weights)}
    return replace_settings(task.loss, class_weight=weights)
