"""A whole network as an ONNX model: its inputs, its outputs and its metadata."""

import json
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from trainctl.core.arrays import Array
from trainctl.core.errors import OUTPUT, UsageError
from trainctl.core.extras import require
from trainctl.core.settings.convert import to_plain
from trainctl.core.shapes import Shape
from trainctl.data.encoders.subwords import SubwordEncoder
from trainctl.inference.batches import with_free_lengths
from trainctl.inference.targets import Targets
from trainctl.interop.onnx import attention, formulas, tables  # noqa: F401  (they register their exporters)
from trainctl.interop.onnx.builder import Builder, Padded
from trainctl.interop.onnx.operations import EXPORTERS
from trainctl.interop.onnx.recipe import recipe, target_recipe
from trainctl.nn.lora import merged
from trainctl.nn.losses import Formula, Poisson, Quantile
from trainctl.nn.network import Network
from trainctl.store.model_file import StoredModel

LENGTHS = "lengths"
# The oldest operator set with LayerNormalization, and the file format of its time, so that older runtimes load it.
OPSET, IR_VERSION = 17, 8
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
        metadata |= {_of_output(key, name): text for key, text in described.items()}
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


def _of_output(key: str, output: str) -> str:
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
    network, tensors = network.with_adapters({}), merged(tensors, network.adapters)
    if (size := sum(tensor.nbytes for tensor in tensors.values())) > _MOST_TENSOR_BYTES:
        raise UsageError(f"The model's tensors take {size / 1e9:.1f} GB, but an ONNX file is limited to 2 GB.")
    graph, free = Builder(tensors), with_free_lengths(network)
    helper, types = graph.onnx.helper, graph.onnx.TensorProto
    values = _input_values(network, shared_lengths, texts or {})
    declared = []
    for name, shape in free.inputs.items():
        steps = (values[name].lengths or f"{name}_{LENGTHS}").removesuffix(LENGTHS) + "time"
        kind = types.INT64 if shape.holds_ids else types.FLOAT
        declared.append(helper.make_tensor_value_info(name, kind, _dims(shape, steps if len(values) > 1 else "time")))
    for name in dict.fromkeys(value.lengths for value in values.values() if value.lengths):
        declared.append(helper.make_tensor_value_info(name, types.INT64, ["batch"]))

    forward = network.forward()
    graph.values = {
        forward.values[name]: _cut(graph, values[name], max_length)
        if max_length and free.inputs[name].ragged
        else values[name]
        for name in network.live_inputs
    }
    for operation in forward.graph.operations:
        if operation.y not in graph.values:
            graph.scope = name = operation.label[0]
            if type(operation) not in EXPORTERS:
                kind = type(operation).__name__
                raise UsageError(f"Layer {name} cannot be exported: its operation {kind} has no ONNX form.")
            graph.values[operation.y] = EXPORTERS[type(operation)](graph, operation)
    outputs = []
    for name, node in free.output_nodes.items():
        own = _of_output(OUTPUT, name)
        graph.op("Identity", graph.masked(graph[forward.values[node.name]], graph.number(0.0)), output=own)
        outputs.append(helper.make_tensor_value_info(own, types.FLOAT, _dims(node.shape, f"{own}_time")))

    used = {name for onnx_node in graph.nodes for name in onnx_node.input}
    initializers = [tensor for name, tensor in graph.initializers.items() if name in used]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "network", declared, outputs, initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="trainctl",
        producer_version=version("trainctl"),
    )
    helper.set_model_props(model, metadata)
    return model


def _input_values(network: Network, shared_lengths: bool, texts: Mapping[str, str]) -> dict[str, Padded]:
    ragged = {name: texts.get(name, name) for name, shape in network.inputs.items() if shape.ragged}
    shared_lengths |= len(set(ragged.values())) == 1
    lengths = {name: LENGTHS if shared_lengths else f"{text}_{LENGTHS}" for name, text in ragged.items()}
    outputs = (_of_output(OUTPUT, name) for name in network.output_nodes)
    if taken := network.inputs.keys() & {*outputs, *lengths.values(), *network.tensors}:
        raise UsageError(
            f"The name {min(taken)!r} is reserved in the ONNX file, but an input of this network uses it. "
            "Rename that column or array, and train again."
        )
    return {name: Padded(name, lengths.get(name)) for name in network.inputs}


def _cut(graph: Builder, value: Padded, most: int) -> Padded:
    """The first `most` steps of each sequence, as `predict` reads them."""
    steps = graph.op("Slice", value.name, *map(graph.integers, ([0], [most], [1])))
    return Padded(steps, value.lengths and graph.op("Min", value.lengths, graph.integers(most)))


def _dims(shape: Shape, steps: str) -> list[str | int]:
    return ["batch", steps, *shape.dims[1:]] if shape.ragged else ["batch", *shape.dims]


def signature(model: Any) -> list[tuple[str, str, str]]:
    """The name, type and shape of each input of an exported model, and last of its outputs."""
    helper, rows = require("onnx.helper", "onnx"), []
    for value in (*model.graph.input, *model.graph.output):
        tensor = value.type.tensor_type
        dims = ", ".join(dim.dim_param or str(dim.dim_value) for dim in tensor.shape.dim)
        rows.append((value.name, str(helper.tensor_dtype_to_np_dtype(tensor.elem_type)), f"({dims})"))
    return rows
