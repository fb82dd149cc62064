"""Whole runs against reference values: PyTorch's in float64, and Captum's for integrated gradients.

A folder under cases/ holds a config, its data, its initial tensors, and what training on them must give.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

from trainctl.cli.main import main

CASES = sorted(path.parent for path in Path(__file__).parent.glob("cases/*/config.yaml"))
LAYOUTS = {
    "three threads": ["--threads", 3],
    "sharded contexts": ["--threads", 2, "--set", "kvstore.contexts=3", "--set", "kvstore.update_on_kvstore=true"],
}


def trainctl(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_close(got, wanted, share):
    """Within a share of the largest wanted value."""
    np.testing.assert_allclose(np.asarray(got, float), wanted, rtol=0, atol=share * np.abs(wanted).max(), strict=True)


def assert_trained_as_expected(case):
    expected, start = np.load(case / "expected.npz"), load_file(case / "init.safetensors")
    trained = load_file("run/model.safetensors")
    assert trained.keys() == start.keys()
    for name, first in start.items():
        wanted = expected[f"tensor:{name}"]
        moved = np.abs(wanted - first).max()
        allowed = 2e-3 * moved + 2e-6 if moved else 0  # a frozen tensor must not move at all
        np.testing.assert_allclose(trained[name].astype(float), wanted, rtol=0, atol=allowed, strict=True, err_msg=name)
    if len(expected["train_loss"]):
        records = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
        assert_close([record["train_loss"] for record in records], expected["train_loss"], 2e-4)
        assert records[-1]["updates"] == expected["updates"]


def test_every_group_has_cases():
    assert {case.name.partition("-")[0] for case in CASES} == {"core", "layers", "sparse", "trainer", "kvstore"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_train_eval_predict_and_explain(case):
    expected, data = np.load(case / "expected.npz"), case / "data.npz"
    trainctl("train", case / "config.yaml", "--out", "run", "--threads", 1)
    assert_trained_as_expected(case)
    assert_close(json.loads(trainctl("eval", "run", "--json"))["loss"], expected["test_loss"], 5e-4)
    trainctl("predict", "run", "--data", data, "--out", "outputs.npz")
    assert_close(np.load("outputs.npz")["outputs"], expected["outputs"], 1e-3)
    for method in ("gradient", "integrated-gradients"):
        if method in expected:
            trainctl("explain", "run", "--data", data, "--method", method, "--target", 1, "--out", f"{method}.npz")
            assert_close(np.load(f"{method}.npz")["attributions"], expected[method], 2e-3)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_grad_check_passes_what_is_right(case):
    report = json.loads(trainctl("grad-check", case / "config.yaml", "--mode", "train", "--json"))
    assert {check["passed"] for check in report["checks"] if check["operator"] == "update"} == {True}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", [case for case in CASES if "kvstore" not in case.name], ids=lambda case: case.name)
def test_the_layout_changes_nothing(case, layout):
    trainctl("train", case / "config.yaml", "--out", "run", *LAYOUTS[layout])
    assert_trained_as_expected(case)
