"""The commands on whatever platform this is, in separate processes, as a user runs them.

With TRAINCTL_RESULTS=FOLDER the runs are kept there. With TRAINCTL_REFERENCE=FOLDER they are compared with those that
another platform kept.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

RESULTS, REFERENCE = (
    Path(folder).absolute() if (folder := os.environ.get(f"TRAINCTL_{name}")) else None
    for name in ("RESULTS", "REFERENCE")
)
PATIENCE = 1800  # seconds: an emulator compiles slowly
ON_WINDOWS = sys.platform == "win32"
# Ctrl-C reaches every process of a console, so a third one joins the run's own to send it, and ignores it.
CTRL_C_IN_CONSOLE = """
import ctypes, sys
windows = ctypes.windll.kernel32
windows.FreeConsole()
assert windows.AttachConsole(int(sys.argv[1])) and windows.SetConsoleCtrlHandler(None, True)
assert windows.GenerateConsoleCtrlEvent(0, 0)
"""
NETWORKS = {
    "convolution": [
        {"type": "conv2d", "channels": 7, "kernel": 3, "padding": 1, "use_bias": False},
        "batch_norm",
        {"type": "activation", "function": "tanh"},
        {"type": "max_pool2d", "size": 2},
    ],
    "recurrence": [
        {"type": "embedding", "input_dim": 30, "output_dim": 9, "sparse_grad": True},
        {"type": "lstm", "hidden_size": 11, "bidirectional": True},
        "last_step",
        {"type": "dropout", "rate": 0.2},
    ],
    "attention": [
        {"type": "embedding", "input_dim": 30, "output_dim": 12},
        {"type": "transformer", "heads": 2, "causal": True},
        "last_step",
    ],
}

compares = pytest.mark.skipif(REFERENCE is None, reason="needs another platform's runs: make test-windows or test-arm")


def trainctl(folder, *words, status=0):
    command = [sys.executable, "-m", "trainctl", *map(str, words)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=PATIENCE)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout) if "--json" in words else done.stderr


def write_project(folder, name):
    random = np.random.default_rng(0)
    y = random.integers(0, 3, 90)
    if name == "convolution":
        arrays = {"x": (random.random((90, 2, 9, 9)) + y[:, None, None, None] / 4).astype(np.float32)}
    else:
        arrays = {"x": random.integers(0, 10, (90, 13)) + 10 * y[:, None], "lengths": random.integers(1, 14, 90)}
    np.savez(folder / "data.npz", y=y, **arrays)
    config = {
        "data": {"source": "npz", "train": "data.npz", "validation": 0.2},
        "network": [*NETWORKS[name], {"type": "dense", "units": 3}],
        "params": [{"match": "embedding1.*", "init": {"type": "normal", "sigma": 1}}] * (name != "convolution"),
        "loss": "softmax_cross_entropy",
        "optimizer": {"type": "sgd", "learning_rate": 0.1, "momentum": 0.9, "clip_global_norm": 1},
        "train": {"epochs": 10, "batch_size": 12, "threads": 2},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


@pytest.fixture(scope="module", params=NETWORKS)
def project(request, tmp_path_factory):
    """With a finished run, `whole`, and one that stopped inside its second epoch, `part`."""
    folder = (RESULTS or tmp_path_factory.mktemp("my données")) / request.param
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_project(folder, request.param)
    trainctl(folder, "train", "config.yaml", "--out", "whole")
    trainctl(folder, "train", "config.yaml", "--out", "part", "--set", "train.max_updates=8")
    trainctl(folder, "predict", "whole", "--data", "data.npz", "--out", "outputs.npz")
    return folder


@contextmanager
def endless_run(folder, run):
    """Yields its process once an epoch is done."""
    command = [sys.executable, "-m", "trainctl", "train", "config.yaml", "--out", run, "--set", "train.epochs=1000000"]
    own_console = subprocess.CREATE_NO_WINDOW if ON_WINDOWS else 0
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    with subprocess.Popen(command, cwd=folder, creationflags=own_console, **options) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while epochs_of(folder / run) < 1:
                assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
                time.sleep(0.01)
            yield process
        finally:
            process.kill()


def press_ctrl_c(process):
    if ON_WINDOWS:
        subprocess.run([sys.executable, "-c", CTRL_C_IN_CONSOLE, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)


def epochs_of(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


def assert_resumes_to_the_same_bits(folder, run):
    epochs = f"train.epochs={epochs_of(folder / run) + 2}"
    trainctl(folder, "train", "--resume", run, "--set", epochs)
    trainctl(folder, "train", "config.yaml", "--out", f"{run} unbroken", "--set", epochs)
    resumed, unbroken = (folder / name / "model.safetensors" for name in (run, f"{run} unbroken"))
    assert resumed.read_bytes() == unbroken.read_bytes()


def assert_close_weights(run, other):
    weights, expected = (load_file(folder / "model.safetensors") for folder in (run, other))
    assert weights.keys() == expected.keys()
    for name in weights:
        np.testing.assert_allclose(weights[name], expected[name], rtol=0, atol=1e-4, err_msg=name)


def test_it_learns_and_eval_and_predict_agree(project):
    trained = json.loads((project / "whole/result.json").read_text())
    scores = trainctl(project, "eval", "whole", "--split", "validation", "--json")
    assert scores["loss"] == pytest.approx(trained["validation_loss"], abs=1e-5)
    with np.load(project / "outputs.npz") as predicted, np.load(project / "data.npz") as data:
        accuracy = np.mean(predicted["outputs"].argmax(1) == data["y"])
    assert trainctl(project, "eval", "whole", "--data", "data.npz", "--json")["accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.9


def test_gradients_pass_their_check(project):
    assert trainctl(project, "grad-check", "config.yaml", "--json")["passed"]


def test_a_stopped_run_resumes_to_the_same_bits(project):
    with endless_run(project, "my run") as process:
        press_ctrl_c(process)
        errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 130, errors
    assert ('--resume "my run"' if ON_WINDOWS else "--resume 'my run'") in errors
    assert_resumes_to_the_same_bits(project, "my run")


@pytest.mark.parametrize("project", ["recurrence"], indirect=True)
def test_a_run_is_locked_until_its_process_is_killed(project):
    with endless_run(project, "killed"):
        assert "is in use" in trainctl(project, "train", "--resume", "killed", status=2)
    assert_resumes_to_the_same_bits(project, "killed")


@pytest.mark.parametrize("project", ["recurrence"], indirect=True)
def test_training_outlasts_the_reader_of_its_output(project):
    command = [sys.executable, "-m", "trainctl", "train", "config.yaml", "--out", "unread"]
    with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
        assert (process.wait(PATIENCE), epochs_of(project / "unread")) == (0, 10)


def test_a_table_from_excel_keeps_its_text(tmp_path):
    rows = [f"{size};{'Łódź' if size % 2 else 'Zürich'};{'größer' if size % 2 else '小'}" for size in range(60)]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/städte.csv").write_text("\n".join(["size;town;kind", *rows]), "utf-8-sig", newline="\r\n")
    trainctl(tmp_path, "init", "--data", Path("data/städte.csv"), "--target", "kind")
    assert "data/städte.csv" in (tmp_path / "config.yaml").read_text("utf-8")
    trainctl(tmp_path, "train", "config.yaml", "--set", "data.folds=2")
    trainctl(tmp_path, "predict", "--data", "data/städte.csv", "--out", "kinds.csv")
    predictions = [line.split(",")[0] for line in (tmp_path / "kinds.csv").read_text("utf-8").splitlines()]
    assert predictions == ["prediction", *["小", "größer"] * 30]


@compares
def test_weights_and_outputs_are_those_of_the_other_platform(project):
    reference = REFERENCE / project.name
    assert_close_weights(project / "whole", reference / "whole")
    with np.load(project / "outputs.npz") as outputs, np.load(reference / "outputs.npz") as expected:
        np.testing.assert_allclose(outputs["outputs"], expected["outputs"], rtol=0, atol=1e-4)


@compares
def test_a_run_of_the_other_platform_resumes_here(project):
    shutil.copytree(REFERENCE / project.name / "part", project / "moved")
    trainctl(project, "train", "--resume", "moved", "--set", "data.train=data.npz")
    assert_close_weights(project / "moved", REFERENCE / project.name / "whole")
