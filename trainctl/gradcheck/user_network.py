"""The cases for a user's network: each layer alone, which places a fault; the loss; the whole; and a micro-batch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace as replace_settings

from trainctl.config import Config
from trainctl.core.arrays import Array
from trainctl.core.examples import Column, Examples
from trainctl.core.machine import available_cpus, available_memory, require_memory
from trainctl.gradcheck.case import (
    LARGE,
    MOSTLY_ZEROS,
    NETWORK,
    ORDINARY,
    TIES,
    Case,
    Workers,
    input_names,
    label_forms,
    loss_cases,
)
from trainctl.gradcheck.point import id_limit
from trainctl.nn.checks import checked_inputs
from trainctl.nn.layers.base import Node
from trainctl.nn.losses import Loss
from trainctl.nn.network import Network
from trainctl.store.task import Task

WHOLE_TOLERANCE = 1e-3  # rounding compounds from layer to layer
TABLE_ROWS = 1000
_SMOOTH_EPSILON = 1e-7
_BYTES_PER_VALUE = 100  # float32 and float64 copies of a tensor, its gradients, and the directions through it
_BYTES_PER_OUTPUT = 400  # for each value of the largest layer: its copies, and the references' temporaries


class Training(NamedTuple):
    """How the network is trained, as far as that is known."""

    batch_size: int = 32
    workers: Workers = Workers(2)
    examples: Examples | None = None

    @classmethod
    def of(cls, config: Config) -> "Training":
        return cls(config.train.batch_size, Workers(config.train.threads or available_cpus(), config.kvstore.contexts))

    def on(self, examples: Examples, network: Network) -> "Training":
        checked, _ = checked_inputs(network, examples)
        return self._replace(batch_size=min(self.batch_size, len(examples)), examples=checked)


def user_cases(task: Task, trained: Mapping[str, Array], training: Training) -> tuple[list[Case], list[str]]:
    """Also returns notes on what is left out. With nothing `trained`, the weights are drawn."""
    network, loss = _with_short_tables(task.network), _loss_by_index(task)
    size = sum(spec.size for spec in network.tensors.values())
    require_memory(_BYTES_PER_VALUE * size, "Checking this network", "Check a narrower one, with --set.")
    largest = max(shape.size for node in network.live_nodes for shape in (node.shape, *node.input_shapes))
    count = max(1, min(training.batch_size, available_memory() // (_BYTES_PER_OUTPUT * largest)))
    tensors = {name: values[: network.tensors[name].shape[0]] for name, values in trained.items()}
    notes = [
        f"{name} is sampled: only the first {TABLE_ROWS:,} of its {spec.shape[0]:,} rows are checked."
        for name, spec in task.network.tensors.items()
        if spec.shape != network.tensors[name].shape
    ]
    notes += [
        f"{node.name} is not checked: the output does not depend on it." for node in network.nodes if not node.live
    ]
    if count < training.batch_size:
        notes.append(f"In float64 there is memory for {count:,} of a micro-batch's {training.batch_size:,} examples.")

    workers = (training.workers,)
    parts = [_layer_alone(network, node, tensors) for node in network.live_nodes]
    parts += loss_cases(loss, network.output, f"loss ({loss.type_name})")
    values = ORDINARY, MOSTLY_ZEROS, TIES, LARGE
    parts = [replace(case, examples=max(count, case.examples), values=values, workers=workers) for case in parts]
    # A norm with almost no epsilon, as BERT's, all but jumps at a row of equal values, where differences show nothing.
    for place, node in enumerate(network.live_nodes):
        if getattr(node.layer, "epsilon", 1) < _SMOOTH_EPSILON:
            parts[place] = replace(parts[place], values=(ORDINARY, LARGE))
    types = ", ".join(dict.fromkeys(node.layer.type_name for node in network.live_nodes))
    whole = Case(f"whole network ({types})", NETWORK, network, tensors=tensors, tolerance=WHOLE_TOLERANCE)
    micro_batch = replace(
        whole,
        name=f"a micro-batch of {count:,} {training.workers} ({types})",
        loss=loss,
        classes=label_forms(loss, network.output)[0],
        inputs={} if training.examples is None else _micro_batch(network, training.examples, count),
        examples=count,
        workers=workers,
        input_gradients=False,
    )
    return [*parts, whole, micro_batch], notes


def _micro_batch(network: Network, examples: Examples, count: int) -> dict[str, Column]:
    """Examples from all over the split, the longest among them, stored as the data stores them."""
    places = np.linspace(0, len(examples) - 1, count).astype(np.int64)
    if lengths := [column.lengths for column in examples.inputs.values() if column.lengths is not None]:
        places[-1] = np.argmax(np.sum(lengths, 0)[examples.indices])
    chosen, columns = examples.indices[places], {}
    for name in network.live_inputs:
        column = examples.inputs[name]
        values = replace_settings(column, scale=1.0).padded(chosen)
        if column.shape.holds_ids:  # into the shortened table
            values = (values.astype(np.int64) % id_limit(network, name)).astype(values.dtype)
        own_lengths = None if column.lengths is None else column.lengths[chosen]
        columns[name] = Column.from_padded(values, network.inputs[name], own_lengths, column.scale)
    return columns


def _with_short_tables(network: Network) -> Network:
    """A batch reads a few rows, so a float64 copy of millions would show nothing more."""
    lookups = {node.name for node in network.nodes if node.input_shapes[0].holds_ids}
    read_whole = {name for node in network.nodes if node.name not in lookups for name in node.tensors.values()}
    layers = [
        replace_settings(node.layer, input_dim=min(network.tensors[node.tensors["weight"]].shape[0], TABLE_ROWS))
        if node.name in lookups and node.tensors["weight"] not in read_whole
        else node.layer
        for node in network.nodes
    ]
    inputs = {name: replace_settings(shape, vocabulary=None) for name, shape in network.inputs.items()}
    return Network(layers, inputs, adapters=network.adapters, from_nodes=True)


def _layer_alone(whole: Network, node: Node, tensors: Mapping[str, Array]) -> Case:
    names, kind = input_names(len(node.inputs)), node.layer.type_name
    layer = replace_settings(node.layer, inputs=names, share=None)
    adapters = {
        f"{node.name}.{local}": whole.adapters[name] for local, name in node.tensors.items() if name in whole.adapters
    }
    network = Network([layer], dict(zip(names, node.input_shapes, strict=True)), adapters=adapters, from_nodes=True)
    own = {f"{node.name}.{local}": tensors[stored] for local, stored in node.tensors.items() if stored in tensors}
    return Case(f"{node.name} ({kind})", kind, network, tensors=own)


def _loss_by_index(task: Task) -> Loss:
    """A Module knows classes by index, where a config has names or `balanced`."""
    if task.class_weights is None:
        return task.loss
    weights = {str(index): float(weight) for index, weight in enumerate(task.class_weights)}
    return replace_settings(task.loss, class_weight=weights)
