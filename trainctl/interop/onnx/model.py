"""A whole network as an ONNX model: its inputs, its outputs and its metadata."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import OUTPUT, UsageError
from trainctl.core.settings.convert import to_plain
from trainctl.core.shapes import Shape
from trainctl.data.encoders.subwords import SubwordEncoder
from trainctl.inference.batches import with_free_lengths
from trainctl.inference.targets import Targets
from trainctl.interop.onnx import attention, formulas, tables  # noqa: F401  (they register their exporters)
from trainctl.interop.onnx.builder import OPSET, Builder, Dims, Padded
from trainctl.interop.onnx.operations import EXPORTERS
from trainctl.interop.onnx.recipe import recipe, target_recipe
from trainctl.nn.lora import merged
from trainctl.nn.losses import Formula, Poisson, Quantile
from trainctl.nn.network import Network
from trainctl.store.model_file import StoredModel

LENGTHS = "lengths"
_MOST_TENSOR_BYTES = 2_000_000_000  # a protobuf message holds 2 GiB


def export_model(model: StoredModel) -> Any:
    """An onnx.ModelProto of the network, with all that is needed to feed it and read it in its metadata."""
    stored = model.preprocessing
    views = model.each_output()
    metadata = {"preprocessing": recipe(stored if len(views) == 1 else stored.with_targets({}, {}))}
    for name, own in views.items():
        described = _described(own) | (
            {"targets": json.dumps(target_recipe(own.preprocessing))} if len(views) > 1 else {}
        )
        metadata |= {of_output(key, name): text for key, text in described.items()}
    # A tokenizer cuts its own texts, since it keeps their closing tokens.
    most = None if any(isinstance(found, SubwordEncoder) for found in stored.encoders.values()) else stored.max_length
    # An .npz has one `lengths` for all its sequences; a table's text columns each have their own.
    return export_network(model.network, model.tensors, metadata, stored.format == "npz", stored.word_features, most)


def _described(model: StoredModel) -> dict[str, str]:
    """How to read one output."""
    metadata = {"loss": model.loss.type_name}
    if isinstance(loss := model.loss, Quantile):
        metadata["levels"] = json.dumps(loss.levels)
    elif isinstance(loss, Formula | Poisson):
        metadata["prediction"] = loss.prediction
    if (targets := Targets(model)).has_probabilities:
        metadata["class_names"] = json.dumps(targets.names)
    if targets.scoring.has_threshold:  # the graph decides no class
        metadata["threshold"] = repr(targets.scoring.threshold)
        metadata |= {"threshold_class": targets.names[targets.scoring.positive]} if targets.has_classes else {}
    if widening := targets.scoring.widening:
        metadata["widening"] = json.dumps(to_plain(widening))
    return metadata


def of_output(key: str, output: str) -> str:
    return key if output == OUTPUT else f"{key}_{output}"


def export_network(
    network: Network,
    tensors: Mapping[str, Array],
    metadata: dict[str, str],
    shared_lengths: bool = True,
    texts: Mapping[str, str] | None = None,
    max_length: int | None = None,
) -> Any:
    """`texts` gives each word feature's text, whose lengths it has."""
    graph, free = builder_for(network, tensors), with_free_lengths(network)
    values = _input_values(network, shared_lengths, texts or {})
    for name, shape in free.inputs.items():
        steps = (values[name].lengths or f"{name}_{LENGTHS}").removesuffix(LENGTHS) + "time"
        dims = dims_of(shape, steps if len(values) > 1 else "time")
        graph.input(name, np.int64 if shape.holds_ids else np.float32, dims)
    for name in dict.fromkeys(value.lengths for value in values.values() if value.lengths):
        graph.input(name, np.int64, ["batch"])
    for name, value in add_network(graph, network, values, max_length).items():
        own = of_output(OUTPUT, name)
        dims = dims_of(free.output_nodes[name].shape, f"{own}_time")
        graph.output(own, graph.masked(value, graph.number(0.0)), np.float32, dims)
    return graph.model(metadata)


def builder_for(network: Network, tensors: Mapping[str, Array], opset: int = OPSET) -> Builder:
    tensors = merged(tensors, network.adapters)
    if (size := sum(tensor.nbytes for tensor in tensors.values())) > _MOST_TENSOR_BYTES:
        raise UsageError(f"The model's tensors take {size / 1e9:.1f} GB, but an ONNX file is limited to 2 GB.")
    return Builder(tensors, opset)


def add_network(
    graph: Builder, network: Network, inputs: Mapping[str, Padded], max_length: int | None
) -> dict[str, Padded]:
    """Returns its raw outputs."""
    forward, shapes = network.with_adapters({}).forward(), with_free_lengths(network).inputs
    for name in network.live_inputs:
        value = inputs[name]
        graph.values[forward.values[name]] = (
            _cut(graph, value, max_length) if max_length and shapes[name].ragged else value
        )
    for operation in forward.graph.operations:
        if operation.y not in graph.values:
            graph.scope = name = operation.label[0]
            if type(operation) not in EXPORTERS:
                kind = type(operation).__name__
                raise UsageError(f"Layer {name} cannot be exported: its operation {kind} has no ONNX form.")
            graph.values[operation.y] = EXPORTERS[type(operation)](graph, operation)
    return {name: graph[forward.values[node.name]] for name, node in network.output_nodes.items()}


def _input_values(network: Network, shared_lengths: bool, texts: Mapping[str, str]) -> dict[str, Padded]:
    ragged = {name: texts.get(name, name) for name, shape in network.inputs.items() if shape.ragged}
    shared_lengths |= len(set(ragged.values())) == 1
    lengths = {name: LENGTHS if shared_lengths else f"{text}_{LENGTHS}" for name, text in ragged.items()}
    return {name: Padded(name, lengths.get(name)) for name in network.inputs}


def _cut(graph: Builder, value: Padded, most: int) -> Padded:
    """The first `most` steps of each sequence, as `predict` reads them."""
    steps = graph.op("Slice", value.name, *map(graph.integers, ([0], [most], [1])))
    return Padded(steps, value.lengths and graph.op("Min", value.lengths, graph.integers(most)))


def dims_of(shape: Shape, steps: str) -> Dims:
    return ["batch", steps, *shape.dims[1:]] if shape.ragged else ["batch", *shape.dims]
