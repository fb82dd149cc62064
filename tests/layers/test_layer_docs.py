"""The layer reference agrees with the registry, and the page on adding a layer works when followed."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np
import pytest
import yaml

import trainctl
from trainctl.gradcheck.library import sample_case
from trainctl.nn.layers import Layer
from trainctl.nn.layers.activation import Function

DOCS = Path(__file__).parents[2] / "docs"
REFERENCE = (DOCS / "layers.md").read_text(encoding="utf-8")
SECTIONS = {
    name: body
    for title, body in re.findall(r"^### (.*?)$(.*?)(?=^#|\Z)", REFERENCE, re.MULTILINE | re.DOTALL)
    for name in re.findall(r"`(\w+)`", title)
}
BUILT_IN = {name: layer for name, layer in Layer.by_tag().items() if layer.__module__.startswith("trainctl.")}


def test_the_reference_has_every_type_and_no_other():
    assert sorted(SECTIONS) == sorted(BUILT_IN), "Describe the layer in docs/layers.md."
    assert all(f"- `{key}` (" in REFERENCE for key in Layer.__struct_fields__)
    assert all(f"`{function}`" in SECTIONS["activation"] for function in get_args(Function))


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_reference_has_every_key_default_and_tensor(name):
    rows = re.findall(r"^- `(\w+)` \((.*?)\)(?:: (`[\w` ]+`) only)?", SECTIONS[name], re.MULTILINE)
    shown = {key: default for key, default, only in rows if not only or f"`{name}`" in only}
    fields = [field for field in msgspec.structs.fields(BUILT_IN[name]) if field.name not in Layer.__struct_fields__]
    assert sorted(shown) == sorted(field.name for field in fields)
    for field in fields:
        default = shown[field.name]
        assert (default == "required") == field.required
        if isinstance(field.default, bool | str):
            assert default == str(field.default).lower()
        elif isinstance(field.default, int | float):
            assert float(default) == field.default
    for sample in BUILT_IN[name].samples():
        for tensor in {} if BUILT_IN[name].is_composite else sample_case(name, sample).network.nodes[0].tensors:
            assert f"`{re.sub(r'_l[0-9].*', '_l0', tensor)}`" in SECTIONS[name].partition("Tensors")[2]


def test_the_references_network_runs():
    layers = yaml.safe_load(re.search(r"```yaml\n(.*?)```", REFERENCE, re.DOTALL)[1])["network"]
    assert trainctl.Module(layers, (None,)).forward(np.ones((2, 5), int), [5, 1]).shape == (2, 6)


def test_following_the_page_adds_a_layer():
    """In a copy of the package, which `python -m` finds first, so that no other test meets the layer."""
    page = (DOCS / "adding-a-layer.md").read_text(encoding="utf-8")
    shutil.copytree(Path(trainctl.__file__).parent, "trainctl")
    for path, code in re.findall(r"```python\n# (?:add to )?(\S+)\n(.*?)```", page, re.DOTALL):
        with open(path, "a", encoding="utf-8") as file:
            file.write(code)

    def run(command, status=0):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
        done = subprocess.run([sys.executable, "-m", *command.split()], capture_output=True, text=True, env=environment)
        assert done.returncode == status, done.stderr
        return done.stdout

    check = re.search(r"```sh\n(.*?)\n```", page)[1]
    assert {found["operator"] for found in json.loads(run(f"{check} --json"))["checks"]} == {"gate", "learned_slope"}

    x = np.random.default_rng(0).standard_normal((16, 2, 3, 3), np.float32)
    np.savez("data.npz", x=x, y=(x * np.where(x > 0, 1, 0.5)).reshape(16, -1))
    Path("config.yaml").write_text(
        "{data: {source: npz, train: data.npz}, network: [learned_slope, flatten], loss: mse,"
        " optimizer: {type: sgd, learning_rate: 1}, train: {epochs: 20, threads: 1}}"
    )
    assert json.loads(run("trainctl train config.yaml --out run --json"))["train_loss"] < 1e-6
    run("trainctl export run --out learned_slope.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession("learned_slope.onnx")
    np.testing.assert_allclose(session.run(None, {"data": x})[0], np.load("data.npz")["y"], atol=1e-3)

    run("trainctl train config.yaml --out gated --set network=[flatten,gate] --set train.epochs=1")
    run("trainctl export gated --out gate.onnx")

    kernel = Path("trainctl/backend/cpu/kernels/learned_slope.py")
    kernel.write_text(kernel.read_text().replace("+=", "="))
    assert "FAILED learned_slope" in run(check, status=1)
