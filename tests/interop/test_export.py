"""Exported networks, run by ONNX Runtime on padded batches, against each example alone in float64."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import trained_runs
from trained_runs import dense, run_command

import trainctl
from trainctl.core.errors import UsageError
from trainctl.core.settings.convert import convert
from trainctl.core.shapes import Shape
from trainctl.interop.onnx.builder import signature
from trainctl.interop.onnx.model import export_network
from trainctl.interop.onnx.operations import EXPORTERS
from trainctl.ir.operations.elementwise import Map
from trainctl.nn.layers import Layer
from trainctl.nn.layers.base import Mode
from trainctl.nn.lora import Lora
from trainctl.nn.network import Network
from trainctl.nn.reference import reference_forward

BUILT_IN = {name: kind for name, kind in Layer.by_tag().items() if kind.__module__.startswith("trainctl.")}
RAGGED = Shape("sequence", (9, 4), ragged=True)
TOKENS = Shape("tokens", (9,), ragged=True, vocabulary=11)


def network_of(layers, inputs):
    return Network(convert(layers, tuple[Layer, ...]), inputs if isinstance(inputs, dict) else {"data": inputs})


def random_tensors(network):
    random = np.random.default_rng(0)
    tensors = {name: random.normal(size=spec.shape).astype(np.float32) / 2 for name, spec in network.tensors.items()}
    return {name: np.abs(values) if name.endswith("running_var") else values for name, values in tensors.items()}


def session_of(model):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def padded_with_junk(examples, steps):
    """NaN, or an id that no table has."""
    is_ids = examples[0].dtype.kind == "i"
    batch = np.full((len(examples), steps, *examples[0].shape[1:]), 10**6 if is_ids else np.nan, examples[0].dtype)
    for row, example in zip(batch, examples, strict=True):
        row[: len(example)] = example
    return batch


def check_export(network, batches=([6], [13, 5, 20, 7, 6])):
    """Each batch is its examples' lengths, which count only for ragged inputs."""
    tensors, random = random_tensors(network), np.random.default_rng(1)
    model = export_network(network, tensors, {})
    session = session_of(model)
    for lengths in batches:
        examples, feed = {}, {}
        for extra, (name, shape) in enumerate(network.inputs.items()):
            dims = [(length, *shape.dims[1:]) if shape.ragged else shape.dims for length in lengths]
            examples[name] = [
                random.integers(shape.vocabulary, size=size)
                if shape.holds_ids
                else random.normal(size=size).astype("f")
                for size in dims
            ]
            feed[name] = np.stack(examples[name]) if not shape.ragged else padded_with_junk(examples[name], 22 + extra)
            feed |= {"lengths": np.array(lengths)} if shape.ragged else {}
        (outputs,) = session.run(["output"], feed)
        exact = {name: values.astype(np.float64) for name, values in tensors.items()}
        wanted = reference_forward(network, exact, examples, Mode(examples=range(len(lengths))))
        for output, alone in zip(outputs, wanted, strict=True):
            np.testing.assert_allclose(output[: len(alone)], alone, rtol=1e-4, atol=2e-5)
            assert not output[len(alone) :].any()
    return model


def test_an_operation_without_an_exporter_is_refused(monkeypatch):
    monkeypatch.delitem(EXPORTERS, Map)
    with pytest.raises(UsageError, match="Layer scale1 cannot be exported"):
        export_network(network_of(["scale"], RAGGED), {}, {})


@pytest.mark.parametrize("type_name", BUILT_IN)
def test_layer_matches_onnx_runtime(type_name):
    for sample in BUILT_IN[type_name].samples():
        inputs = {f"in{number}": shape for number, shape in enumerate(sample.inputs)}
        check_export(network_of([{"type": type_name, "inputs": list(inputs), **sample.settings}], inputs))


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
@pytest.mark.parametrize("ending", ["last_step", "global_max_pool", "global_avg_pool"])
def test_lengths_pass_through_windows_and_both_directions(cell, ending):
    layers = [
        {"type": "embedding", "output_dim": 4},
        {"type": "conv1d", "channels": 6, "kernel": 4, "padding": "same", "dilation": 3, "activation": "softplus"},
        {"type": "avg_pool1d", "size": 3, "stride": 1, "padding": 1},
        {"type": "conv1d", "channels": 4, "kernel": 3, "stride": 2, "padding": 2, "groups": 2},
        {"type": "max_pool1d", "size": 2, "padding": 1},
        "layer_norm",
        {"type": cell, "hidden_size": 3, "num_layers": 2, "bidirectional": True},
        {"type": "dropout", "rate": 0.5},
        {"type": "activation", "function": "gelu"},
        ending,
        dense(3),
    ]
    check_export(network_of(layers, TOKENS), ([1], [2, 22, 1, 9, 14, 3, 4]))


def test_shared_tensors_are_stored_once():
    layers = [
        {"type": "embedding", "name": "table", "output_dim": 4},
        {"type": "gru", "name": "cell", "hidden_size": 4},
        {"type": "gru", "hidden_size": 4, "share": "cell"},
        dense(11, share="table"),
    ]
    network = network_of(layers, TOKENS)
    stored = [tensor for tensor in check_export(network).graph.initializer if not tensor.name.startswith("/")]
    assert sum(np.prod(tensor.dims) for tensor in stored) == sum(spec.size for spec in network.tensors.values())


def test_time_is_free_without_lengths_unless_the_network_fixes_it():
    fixed = Shape("sequence", (9, 4))
    network = network_of([{"type": "gru", "hidden_size": 3, "bidirectional": True}, "last_step"], fixed)
    tensors, x = random_tensors(network), np.random.default_rng(0).normal(size=(2, 15, 4)).astype(np.float32)
    (outputs,) = session_of(export_network(network, tensors, {})).run(None, {"data": x})
    wanted = reference_forward(network, tensors, {"data": x}, Mode(examples=[0, 1]))
    np.testing.assert_allclose(outputs, wanted, atol=1e-5)
    assert signature(check_export(network_of(["flatten"], fixed)).graph.input) == [("data", "float32", "(batch, 9, 4)")]


def test_text_columns_each_have_their_own_lengths():
    layers = [
        {"type": "global_avg_pool", "name": "a", "inputs": ["title"]},
        {"type": "global_avg_pool", "name": "b", "inputs": ["body"]},
        {"type": "concat", "inputs": ["a", "b"]},
    ]
    model = export_network(network_of(layers, {"title": RAGGED, "body": RAGGED}), {}, {}, shared_lengths=False)
    title, body = np.arange(12, dtype="f").reshape(1, 3, 4), np.arange(20, dtype="f").reshape(1, 5, 4)
    feed = {"title": title, "body": body, "title_lengths": np.array([1]), "body_lengths": np.array([4])}
    np.testing.assert_allclose(session_of(model).run(None, feed)[0], [[0, 1, 2, 3, 6, 7, 8, 9]])


def test_an_input_cannot_take_the_outputs_name():
    with pytest.raises(UsageError, match="'output'"):
        export_network(network_of([{"type": "last_step", "inputs": ["output"]}], {"output": RAGGED}), {}, {})


def test_exported_run_predicts_as_the_model_does():
    run = trained_runs.sentiment()
    assert "(batch, time)" in run_command("export", run, "--out", "model.onnx").stdout
    session = session_of(onnx.load("model.onnx"))
    metadata = session.get_modelmeta().custom_metadata_map
    tokens = json.loads(metadata["preprocessing"])["vocabularies"]["data"]["tokens"]
    texts = ["great", "the film was so " * 5 + "awful", "so very great"]
    ids = [np.array([tokens.index(word) for word in text.split()]) for text in texts]
    (outputs,) = session.run(["output"], {"data": padded_with_junk(ids, 25), "lengths": np.array([1, 21, 3])})
    np.testing.assert_allclose(outputs, trainctl.load(run).predict(texts).outputs, atol=1e-4)
    assert json.loads(metadata["class_names"]) == ["bad", "good"]


def test_adapters_are_merged_into_a_transformer():
    layers = [{"type": "embedding", "output_dim": 4}, {"type": "position", "max_length": 20}]
    network = network_of([*layers, {"type": "transformer", "name": "t", "heads": 2}, "first_step"], TOKENS)
    adapters = {"t.layers.0.self_attn.in_proj_weight": Lora(rank=2), "t.layers.0.linear2.weight": Lora(rank=1, alpha=3)}
    model = check_export(network.with_adapters(adapters))
    assert {tensor.name for tensor in model.graph.initializer if tensor.name[0] != "/"} == network.tensors.keys()
