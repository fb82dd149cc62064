"""Imported models against what MXNet 1.9.1 computed, and what can be done with them afterwards."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from mxnet_files import MARKS, PARAMS, SAVED, SYMBOL, expected, params_bytes, write_model
from safetensors.numpy import load_file
from trained_runs import ACTIVE, run_command

import trainctl
from trainctl.interop.mxnet.operators import RULES
from trainctl.interop.mxnet.params import read_params
from trainctl.interop.mxnet.run import read_model

MODELS = Path(os.environ.get("TRAINCTL_MXNET_MODELS", SAVED)).absolute()
MANUAL = (Path(__file__).parents[2] / "docs" / "coming-from.md").read_text("utf-8").partition("## Importing")[2]


def imported(folder, *options, out="run"):
    x, outputs, head = expected(folder)
    shape = ",".join(map(str, x.shape[1:]))
    words = ["--input-shape", shape, "--out", out, *(["--output", head] if head else []), *options]
    return x, outputs, run_command("import", folder / SYMBOL, folder / PARAMS, *words)


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5 * np.abs(wanted).max(), strict=True)


def config_of(run="run"):
    return yaml.safe_load(Path(run, "config.yaml").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", sorted(os.listdir(MODELS)))
def test_predictions_and_the_export_are_mxnets(name):
    x, outputs, _ = imported(MODELS / name)
    assert_close(trainctl.load("run", threads=1).predict(x).outputs, outputs)
    onnxruntime = pytest.importorskip("onnxruntime")
    run_command("export", "run", "--out", "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    assert_close(onnxruntime.InferenceSession("model.onnx", options).run(None, {"data": x})[0], outputs)


def as_version(graph, key):
    """Up to 0.8, an entry had two numbers, a batch norm's statistics were no inputs, and `attr` was the user's own."""
    for node in graph["nodes"]:
        node[key] = {name: value.replace(" ", "") for name, value in node.pop("attrs", {}).items()}
        if key == "param":
            node |= {"attr": {"mood": "angry"}, "backward_source_id": -1}
            node["inputs"] = [entry[:2] for entry in node["inputs"][: 3 if node["op"] == "BatchNorm" else None]]
            old = {"elemwise_add": "_Plus", "_minus_scalar": "_MinusScalar", "_maximum_scalar": "_MaximumScalar"}
            node["op"] = old.get(node["op"], node["op"])
    return graph


@pytest.mark.parametrize(
    ("key", "version", "prefix"),
    list(zip(["param", "attr", "attrs", "attrs"], MARKS, ["arg:", "", "aux:", ""], strict=True)),
)
def test_the_files_of_every_version_give_the_same_model(key, version, prefix):
    folder = SAVED / "face"
    Path(SYMBOL).write_text(json.dumps(as_version(json.loads((folder / SYMBOL).read_text()), key)))
    arrays = read_params(str(folder / PARAMS)).arrays
    Path(PARAMS).write_bytes(params_bytes({prefix + name: array for name, array in arrays.items()}, version))
    model, original = (read_model(place / SYMBOL, place / PARAMS, (3, 8, 8)) for place in (Path(), folder))
    assert model.config == original.config
    np.testing.assert_equal(model.tensors, original.tensors)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_floats_become_float32(dtype):
    weight = np.array([[0.1, -2000.5], [6e-5, 3]], dtype)
    cast = ("Cast", "cast", ["data"], {"dtype": dtype})
    write_model([cast, ("FullyConnected", "fc", ["cast", "w"], {"num_hidden": 2, "no_bias": 1})], {"w": weight})
    tensors = read_model(Path(SYMBOL), Path(PARAMS), (2,)).tensors
    np.testing.assert_array_equal(tensors["fc.weight"], weight.astype(np.float32), strict=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_symbol_file_that_an_editor_saved(encoding):
    folder = SAVED / "defaults"
    Path(SYMBOL).write_text((folder / SYMBOL).read_text(), encoding=encoding, newline="\r\n")
    models = [read_model(path, folder / PARAMS, (2, 9, 9)) for path in (Path(SYMBOL), folder / SYMBOL)]
    assert models[0].config == models[1].config


def test_the_config_shows_mxnets_defaults_and_keeps_a_fixed_gamma_fixed():
    x, _, result = imported(SAVED / "defaults")
    assert "The final softmax, 'softmax', is dropped" in result.stderr
    lines = Path("run/config.yaml").read_text().splitlines()
    assert "- {type: batch_norm, name: bn, epsilon: 0.001}" in lines
    assert "- {type: activation, name: leakyrelu0, function: leaky_relu, slope: 0.25}" in lines
    assert "- {type: max_pool2d, name: pooling0, size: 2, stride: 1}" in lines

    np.savez("data.npz", x=x, y=[0, 1, 2])
    run_command("train", "run/config.yaml", "--set", "data.train=data.npz", "--threads", 1, "--out", "tuned")
    before, after = load_file("run/model.safetensors"), load_file("tuned/model.safetensors")
    assert (after["bn.weight"] == 1).all()
    assert 0 < np.abs(after["bn.bias"] - before["bn.bias"]).max() < 1e-3  # it went on from the imported values


def test_a_time_first_graph_comes_out_batch_first_and_takes_any_length():
    x, outputs, result = imported(SAVED / "language_model")
    assert "with time first" in result.stderr
    assert [layer["type"] for layer in config_of()["network"]] == ["embedding", "gru", "dense"]
    assert config_of()["network"][-1]["share"] == "embedding0"
    assert_close(trainctl.load("run").predict(x[:, :3]).outputs, outputs[:, :3])
    np.savez("data.npz", x=x, y=outputs.argmax(2))
    assert json.loads(run_command("eval", "run", "--data", "data.npz", "--json").stdout)["accuracy"] == 1


def test_a_sum_over_steps_is_not_given_other_lengths():
    x, _, _ = imported(SAVED / "sparse_table")
    with pytest.raises(ValueError, match="needs exactly 4"):
        trainctl.load("run").predict(x[:, :3])


@pytest.mark.parametrize(
    ("name", "options", "loss"),
    [("face", (), "mse"), ("two_heads", (), "mse"), ("gluon_gru", ("--loss", "mae"), "mae")],
)
def test_models_of_numbers_can_be_scored_and_trained(name, options, loss):
    x, outputs, _ = imported(SAVED / name, *options)
    assert config_of()["loss"] == loss
    np.savez("data.npz", x=x, y=outputs.reshape(len(x), -1) + 1)
    scores = json.loads(run_command("eval", "run", "--data", "data.npz", "--json").stdout)
    assert scores["loss"] == pytest.approx(1, 1e-4)
    trainctl.train("run/config.yaml", "tuned", ["data.train=data.npz", "train.threads=1"])
    assert json.loads(run_command("eval", "tuned", "--json").stdout)["loss"] != scores["loss"]


def test_a_logistic_output_gives_probabilities():
    layers = [("FullyConnected", "fc", ["x", "w"], {"num_hidden": 1, "no_bias": True})]
    write_model([*layers, ("LogisticRegressionOutput", "out", ["fc", "out_label"], {})], {"w": np.ones((1, 2), "f")})
    run_command("import", SYMBOL, PARAMS, "--input-shape", 2, "--out", "run")
    assert trainctl.load("run").predict([[np.log(3), 0]]).probabilities[0] == pytest.approx([0.25, 0.75])


def test_output_names_a_head_or_an_inner_node():
    folder = SAVED / "two_heads"
    words = "import", folder / SYMBOL, folder / PARAMS, "--input-shape", "3,13,12", "--out", "run", "--overwrite"
    assert "2 outputs: 'box', 'prob'. Choose one with --output" in run_command(*words, status=2).stderr
    assert "Did you mean 'prob'?" in run_command(*words, "--output", "prob1", status=2).stderr
    assert "image (4, 6, 5)" in run_command(*words, "--output", "box").stdout
    assert "image (4, 11, 10)" in run_command(*words, "--output", "leakyrelu0_output").stdout
    assert len(config_of()["network"]) == 2


def test_names_stay_text():
    names = [*ACTIVE, "a.b", "a*b", "data_fwd", "1e3", "null", "", "ж"]
    write_model([("relu", name, [before], {}) for before, name in zip(["data", *names], names, strict=False)])
    run_command("import", SYMBOL, PARAMS, "--input-shape", 2, "--out", "run")
    written = [layer["name"] for layer in config_of()["network"]]
    assert written[-7:] == ["a_b", "a_b_2", "data_2", "1e3", "null", "activation", "ж"]
    assert trainctl.load("run").predict([[-1, 2]]).outputs.tolist() == [[0, 2]]
    np.savez("data.npz", x=np.ones((1, 2)), y=np.ones((1, 2)))
    run_command("summary", "run/config.yaml", "--set", "data.train=data.npz")

    write_model([(ACTIVE[1], ACTIVE[1], ["data"], {}), ("relu", "out", [ACTIVE[1]], {})])
    assert "\x1b" not in run_command("import", SYMBOL, PARAMS, "--input-shape", 2, "--out", "other", status=2).stderr


def test_an_imported_run_says_what_it_lacks():
    imported(SAVED / "gluon_gru")
    assert "no data of its own. Give a file with --data" in run_command("eval", "run", status=2).stderr
    assert "To fine-tune it, train run/config.yaml" in run_command("train", "--resume", "run", status=2).stderr
    assert re.search(r"status +imported", run_command("compare", "run").stdout)


def test_nothing_is_replaced_unasked_or_by_a_failed_import():
    imported(SAVED / "gluon_gru")
    Path("run/notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    words = "import", SAVED / "face" / SYMBOL, SAVED / "face" / PARAMS, "--out", "run", "--input-shape"
    assert "Replace it with --overwrite" in run_command(*words, "3,8,8", status=2).stderr
    assert "Check --input-shape" in run_command(*words, "3,9,9", "--overwrite", status=2).stderr
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}

    run_command(*words, "3,8,8", "--overwrite")
    assert config_of()["loss"] == "mse"
    assert Path("run/notes.txt").exists()
    with open("run/config.yaml", "a") as file:
        file.write("# my notes\n")
    assert (
        "was not written by trainctl or has been changed"
        in run_command(*words, "3,8,8", "--overwrite", status=2).stderr
    )


def test_the_manuals_commands_work():
    """On a stand-in for its checkpoint, whose own classes are the labels."""
    random = np.random.default_rng(0)
    x, weight = random.random((64, 784), np.float32), random.standard_normal((10, 784), np.float32)
    layers = [("FullyConnected", "fc", ["data", "w"], {"num_hidden": 10, "no_bias": True})]
    write_model([*layers, ("SoftmaxOutput", "softmax", ["fc", "softmax_label"], {})], {"arg:w": weight})
    np.savez("train.npz", x=x, y=(x @ weight.T).argmax(1))
    shutil.copy("train.npz", "test.npz")
    commands = re.findall(r"^\$ trainctl (.*)", MANUAL.partition("## What is imported")[0], re.MULTILINE)
    shown = {line.split()[0]: run_command(*shlex.split(line)).stdout for line in commands}
    assert list(shown) == ["import", "eval", "train", "export"]
    assert "accuracy  1.0000" in shown["eval"]
    run_command("explain", "digits", "--data", "test.npz", "--limit", 1, "--out", "why.npz")
    assert np.load("why.npz")["attributions"].shape == (1, 784)


def test_the_manual_lists_an_operator_of_every_rule():
    listed = {RULES.get(name) for name in re.findall(r"`(\w+)`", MANUAL)}
    assert [name for name, rule in RULES.items() if rule not in listed] == []
