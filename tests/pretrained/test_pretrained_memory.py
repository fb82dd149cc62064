"""Frozen weights stay in bfloat16, and a LoRA run stores them once."""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import config_for, publish, trunk
from trained_runs import run_command

import trainctl
from trainctl.core import machine
from trainctl.store.model_file import load_model

RULES = [{"match": "trunk.*", "grad_req": "null"}, {"match": "trunk.layers.*", "lora": {"rank": 2}}]
EMBEDDING, SIZES = "trunk.embedding.weight", {"vocab_size": 5000, "hidden_size": 112}


def rounded(family="llama", folder="model", dtype=ml_dtypes.bfloat16, **sizes):
    tensors = publish(family, folder, **sizes)
    own = {name: (values / 4).astype(ml_dtypes.bfloat16).astype(dtype) for name, values in tensors.items()}
    save_file(own, f"{folder}/model.safetensors")


def tune(out, *overrides, model="model", **sections):
    x = np.random.default_rng(0).integers(4, 250, (8, 6))
    np.savez("data.npz", x=x, y=np.where(x % 3, x[:, ::-1], -1))
    data = {"source": "npz", "train": "data.npz", "validation": 0.25}
    config = config_for(data, trunk(model, head=True), **{"params": RULES} | sections)
    return trainctl.train(config, out, ["train.epochs=2", "train.batch_size=3", *overrides])


def outputs(model, weights="final"):
    run_command("predict", model, "--data", "data.npz", "--out", "y.npz", "--overwrite", "--weights", weights)
    return np.load("y.npz")["outputs"]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_a_run_is_that_of_the_same_values_in_float32(family):
    rounded(family), rounded(family, "wide", np.float32)
    tune("run"), tune("plain", model="wide")
    ours, plain = (load_file(f"{run}/model.safetensors") for run in ("run", "plain"))
    for name, values in plain.items():
        is_kept = values.ndim == 2 and "lora" not in name
        assert ours[name].dtype == (ml_dtypes.bfloat16 if is_kept else np.float32), name
        np.testing.assert_allclose(ours[name].astype(np.float32), values, atol=1e-5)
    np.testing.assert_allclose(outputs("run"), outputs("plain"), atol=1e-5)


def test_every_use_of_such_a_run():
    rounded()
    tune("run")
    expected, x = outputs("run"), np.load("data.npz")["x"]
    for form, out in (("onnx", "model.onnx"), ("transformers", "folder"), ("peft", "adapters")):
        run_command("export", "run", "--format", form, "--out", out)
    session = onnxruntime.InferenceSession("model.onnx")
    np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: x})[0], expected, atol=1e-5)
    for layer in (trunk("folder", head=True), trunk(head=True, adapter="adapters")):
        np.testing.assert_allclose(trainctl.Module([layer], (6,)).forward(x), expected, atol=1e-5)
    tune("again", "train.epochs=0", init_from="run")
    np.testing.assert_array_equal(outputs("again"), expected)
    assert "widening.multiply" in run_command("summary", "run/config.yaml", "--plan", "--json").stdout
    run_command("grad-check", "run")


def test_weights_that_are_trained_are_float32_and_damage_is_found():
    rounded()
    tune("run", params=[{"match": "trunk.layers.0.*", "grad_req": "null", "until_epoch": 1}])
    assert {own.dtype for own in load_file("run/model.safetensors").values()} == {np.dtype(np.float32)}
    tensors = load_file("model/model.safetensors")
    tensors["model.embed_tokens.weight"][3, 1] = np.inf
    save_file(tensors, "model/model.safetensors")
    with pytest.raises(trainctl.TrainctlError, match=r"embed_tokens\.weight' contains NaN"):
        tune("other")


def large_files(run):
    return sorted(path.name for path in Path(run).rglob("*") if path.stat().st_size > 2**20)


@pytest.mark.parametrize("stop", [0, 3])
def test_a_lora_run_stores_its_frozen_weights_once_and_resumes(stop):
    rounded(**SIZES)
    tune("unbroken"), tune("run", f"train.max_updates={stop}")
    shutil.rmtree("model")
    assert large_files("run") == ["model.safetensors"]
    run_command("train", "--resume", "run")
    assert large_files("run") == ["model.safetensors"]
    for name in ("model.safetensors", "best.safetensors"):
        assert Path("run", name).read_bytes() == Path("unbroken", name).read_bytes()


def test_the_final_model_stands_alone_and_the_best_needs_its_folder():
    rounded(**SIZES)
    tune("run")
    final, best = outputs("run"), outputs("run", "best")
    for name in ("model", "best"):
        shutil.copy(f"run/{name}.safetensors", f"{name}_copy.safetensors")
    np.testing.assert_array_equal(outputs("model_copy.safetensors"), final)
    assert "that run's folder" in run_command("predict", "best_copy.safetensors", "--data", "data.npz", status=2).stderr
    tune("again", "train.epochs=0", init_from="run/best.safetensors")
    np.testing.assert_array_equal(outputs("again"), best)

    # Once a frozen weight has been trained, the model no longer has them all.
    start = load_model("run").merged().tensors[EMBEDDING]
    thawed = "params.0.grad_req=write", "train.epochs=3"
    run_command("train", "--resume", "run", *(word for setting in thawed for word in ("--set", setting)))
    assert (load_model("run").merged().tensors[EMBEDDING] != start).any()
    run_command("train", "--resume", "run", "--set", "train.epochs=4")
    assert np.isfinite(outputs("run", "best")).all()


def test_init_recomputes_only_where_a_micro_batch_would_not_fit(monkeypatch):
    publish("llama", num_hidden_layers=60, intermediate_size=2000)
    Path("text.txt").write_text("some text " * 2000)
    for free, recomputes in ((2**33, False), (2**27, True)):
        monkeypatch.setattr(machine, "available_memory", lambda free=free: free)
        run_command("init", "--data", "text.txt", "--pretrained", "model", "--out", f"{free}.yaml")
        assert ("recompute: true" in Path(f"{free}.yaml").read_text()) == recomputes
