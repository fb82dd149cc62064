"""A model with its preprocessing, as one ONNX graph from raw columns to what `predict` gives."""

import json
from typing import Any

from trainctl.core.errors import UsageError
from trainctl.core.wording import quoted
from trainctl.data.encoders.image import ImageColumnEncoder
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Pipeline
from trainctl.inference.batches import with_free_lengths
from trainctl.inference.targets import Targets
from trainctl.interop.onnx.builder import STRINGS_OPSET
from trainctl.interop.onnx.encoders import to_onnx, vector
from trainctl.interop.onnx.model import add_network, builder_for, of_output
from trainctl.interop.onnx.predictions import add_predictions
from trainctl.interop.onnx.texts import TokenizerFile, text_inputs
from trainctl.nn.network import Network
from trainctl.store.model_file import StoredModel


def export_with_preprocessing(model: StoredModel, stem: str) -> tuple[Any, list[TokenizerFile]]:
    """An onnx.ModelProto, and the tokenizers for its texts, whose files' names start with `stem`."""
    pipeline = model.preprocessing.with_inputs(model.network.live_inputs)
    if reason := _why_not(pipeline, model.network):
        raise UsageError(f"{reason} Without --with-preprocessing, export writes the network alone.")
    graph = builder_for(model.network, model.tensors, STRINGS_OPSET)
    inputs = {DEFAULT_INPUT: vector(graph, pipeline)} if pipeline.features else {}
    texts, tokenizers = text_inputs(graph, pipeline, stem)
    shapes = with_free_lengths(model.network).inputs
    for name, encoder in pipeline.encoders.items():
        inputs[name] = texts.get(name) or to_onnx(encoder, graph, pipeline, shapes[name])
    outputs = add_network(graph, model.network, inputs, pipeline.max_length)
    metadata: dict[str, Any] = {"tokenizers": {own.input: own.name for own in tokenizers}} if tokenizers else {}
    for name, own in model.each_output().items():
        add_predictions(graph, own, name, outputs[name].name)
        targets = Targets(own)
        metadata[of_output("class_names" if targets.has_probabilities else "names", name)] = targets.form.names
    return graph.model({key: json.dumps(value) for key, value in metadata.items()}), tokenizers


def _why_not(pipeline: Pipeline, network: Network) -> str:
    images = "ONNX has no operators that decode and resize them as trainctl does."
    for encoder in pipeline.encoders.values():
        if isinstance(encoder, ImageColumnEncoder):
            return f"The column {quoted(encoder.column)} names image files, and {images}"
        if pipeline.format == "images" or getattr(encoder, "framing", None):
            return f"The model reads images, and {images}"
    if pipeline.forecast:
        return "A forecast reads a history of rows, and --with-preprocessing gives each row an answer of its own."
    if pipeline.next_token or any(node.shape.has_steps for node in network.output_nodes.values()):
        return "The model predicts each step of a sequence, and --with-preprocessing gives one answer for each example."
    return ""
