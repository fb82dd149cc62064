"""The losses formula, poisson and quantile: their gradients, and their predictions in the target's units."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from trained_runs import read_csv, run_command, write_csv

import trainctl
from trainctl import Module
from trainctl.core.errors import ConfigError, DataError

LEVELS = [0.1, 0.5, 0.9]
QUANTILE = {"type": "quantile", "levels": LEVELS}
GAMMA = {"type": "formula", "expression": "z + y * exp(-z)", "prediction": "exp(z)"}


def pinball(z, y):
    errors, levels = np.tile(y, 3) - z, np.repeat(LEVELS, y.shape[1])
    return np.maximum(levels * errors, (levels - 1) * errors), (errors < 0) - levels


@pytest.mark.parametrize(
    ("loss", "levels", "plain"),
    [
        ("poisson", 1, lambda z, y: (np.exp(z) - y * z, np.exp(z) - y)),
        (QUANTILE, 3, pinball),
        (GAMMA, 1, lambda z, y: (z + y * np.exp(-z), 1 - y * np.exp(-z))),
    ],
)
def test_the_loss_and_its_gradient(loss, levels, plain):
    random = np.random.default_rng(0)
    z, y = random.standard_normal((9, 19 * levels), np.float32), random.poisson(3, (9, 19)).astype(np.float32)
    module = Module(["scale"], z.shape[1:], loss=loss)
    module.forward(z)
    found = module.backward(labels=y)
    losses, slopes = plain(z.astype(np.float64), y.astype(np.float64))
    assert (found.loss, found.targets) == (pytest.approx(losses.mean(1).sum(), rel=1e-5), 9)
    assert module.parameters["scale1.weight"].grad[0] == pytest.approx((slopes * z).mean(1).sum(), rel=1e-5)


def table(**changed):
    """Counts around 20, and amounts around 1,000 and 5 with noise."""
    random = np.random.default_rng(0)
    x = random.normal(size=400).round(3)
    columns = {"x": x, "count": random.poisson(np.exp(3 + x / 2))}
    columns |= {
        "big": (1000 + 100 * x + 30 * random.normal(size=400)).round(1),
        "small": 5 - x + random.normal(size=400),
    }
    for name, (row, cell) in changed.items():
        columns[name] = [*columns[name][:row], cell, *columns[name][row + 1 :]]
    write_csv("table.csv", [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])
    return columns


def write_config(data, epochs=60, **settings):
    data = {"source": "table", "train": "table.csv", "features": ["x"], **data}
    config = {"data": data, "network": [{"type": "dense", "units": "auto"}], **settings}
    config |= {"optimizer": {"type": "adam", "learning_rate": 0.03}, "train": {"epochs": epochs, "threads": 1}}
    Path("config.yaml").write_text(json.dumps(config))
    return "config.yaml"


def predictions_and_scores():
    run_command("predict", "run", "--data", "table.csv", "--out", "found.csv")
    rows, scores = read_csv("found.csv"), run_command("eval", "run", "--data", "table.csv", "--json").stdout
    return {name: np.array([float(row[name]) for row in rows]) for name in rows[0]}, json.loads(scores)


def rmse(found, wanted):
    return np.sqrt(np.mean((found - wanted) ** 2))


@pytest.mark.parametrize("loss", ["poisson", GAMMA])
def test_counts_are_predicted_and_scored_as_counts(loss):
    columns = table()
    run_command("train", write_config({"target": "count"}, loss=loss), "--out", "run")
    found, scores = predictions_and_scores()
    np.testing.assert_allclose(found["prediction"], np.exp(3 + columns["x"] / 2), rtol=0.1)
    assert scores["rmse"] == pytest.approx(rmse(found["prediction"], columns["count"]), rel=1e-4)
    assert scores["baseline"]["rmse"] == pytest.approx(columns["count"].std(), rel=1e-4)
    run_command("export", "run", "--out", "m.onnx")
    assert onnxruntime.InferenceSession("m.onnx").get_modelmeta().custom_metadata_map["prediction"] == "exp(z)"


def test_counts_start_at_their_mean_unless_a_rule_says_otherwise():
    mean = table()["big"].mean()
    for run, rule, expected in (("first", {}, mean), ("second", {"init": "ones"}, np.e)):
        params = [{"match": "*.bias", "grad_req": "null", **rule}]
        run_command("train", write_config({"target": "big"}, 1, loss="poisson", params=params), "--out", run)
        bias = trainctl.load(run).predict([{"x": table()["x"].mean()}]).predictions
        assert bias == pytest.approx([expected], rel=1e-4)


def test_quantiles_of_two_targets_hold_their_shares_with_folds():
    columns = table()
    run_command("train", write_config({"target": ["big", "small"], "folds": 2}, loss=QUANTILE), "--out", "run")
    found, scores = predictions_and_scores()
    for name in ("big", "small"):
        shares = [(columns[name] < found[f"prediction_{name}_q{level}"]).mean() for level in LEVELS]
        assert shares == pytest.approx(LEVELS, abs=0.05)
    errors = [rmse(found[f"prediction_{name}_q0.5"], columns[name]) for name in ("big", "small")]
    assert scores["rmse"] == pytest.approx(np.mean(errors), rel=1e-4)
    run_command("report", "run", "--out", "report.html")


def test_quantiles_of_a_barely_trained_model_never_cross():
    columns = table()
    run_command(
        "train", write_config({"target": "big"}, 1, loss=QUANTILE, init={"type": "normal", "sigma": 3}), "--out", "run"
    )
    assert (np.diff(trainctl.load("run").predict(Path("table.csv")).outputs) < 0).any()
    found, scores = predictions_and_scores()
    assert list(found) == ["prediction_q0.1", "prediction_q0.5", "prediction_q0.9"]
    assert (np.diff(list(found.values()), axis=0) >= 0).all()
    assert scores["rmse"] == pytest.approx(rmse(found["prediction_q0.5"], columns["big"]), rel=1e-4)


def test_weighted_outputs_with_missing_labels_pass_grad_check():
    table(count=(3, ""), big=(5, ""))
    rows = [row | {"trust": 1 + place % 3} for place, row in enumerate(read_csv("table.csv")[:40])]
    write_csv("table.csv", rows)
    network = [{"type": "dense", "name": name, "inputs": ["data"], "units": "auto"} for name in ("a", "b")]
    outputs = [{"layer": "a", "target": "count", "loss": "poisson"}, {"layer": "b", "target": "big", "loss": QUANTILE}]
    config = write_config({"weight": "trust"}, 1, network=network, outputs=outputs)
    checks = json.loads(run_command("grad-check", config, "--json", "--jobs", 1).stdout)["checks"]
    assert {"poisson", "quantile"} < {check["operator"] for check in checks if check["passed"]}


def test_a_negative_count_is_refused_with_its_line():
    table(count=(6, -2))
    said = run_command("train", write_config({"target": "count"}, loss="poisson"), status=2).output
    assert "table.csv, line 8" in said and "has the label -2" in said
    module = Module(["scale"], (1,), loss="poisson")
    module.forward(np.ones((2, 1), np.float32))
    with pytest.raises(DataError, match=r"Example 2 .* not negative"):
        module.backward(labels=np.array([1.0, -1.0]))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ({"type": "formula", "expression": "(z - t) ** 2"}, "unknown name 't' at character 6"),
        ({"type": "formula", "expression": "y"}, "does not use z"),
        (GAMMA | {"prediction": "z * y"}, "unknown name 'y' at character 5 of its prediction"),
        ({"type": "quantile", "levels": [0.9, 0.1]}, "must increase"),
        ({"type": "quantile", "levels": [0, 0.5]}, "levels"),
        (QUANTILE, "3 outputs for each label"),
    ],
)
def test_bad_settings_are_explained(loss, message):
    with pytest.raises(ConfigError, match=message):
        module = Module(["scale"], (4,), loss=loss)
        module.backward(labels=module.forward(np.ones((1, 4), np.float32)))
