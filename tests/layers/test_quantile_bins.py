"""`quantile_bins`: its outputs, the edges that it takes from the data, and missing numbers from file to ONNX."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from trained_runs import run_command

import trainctl
from trainctl.core.errors import ConfigError
from trainctl.nn.layers.quantile_bins import QuantileBins
from trainctl.store.model_file import load_model

NETWORK = [{"type": "quantile_bins", "name": "bins", "bins": 4, "min_count": 5}, {"type": "dense", "units": "auto"}]


def fitted(*columns, **settings):
    return QuantileBins(**settings).fit(np.array(columns, np.float32).T)


def gappy(seed=0, shift=0, network=NETWORK):
    """The label says whether `size` is missing."""
    random = np.random.default_rng(seed)
    size = np.where(random.random(200) < 0.4, np.nan, random.normal(size=200) + shift)
    frame = pd.DataFrame({"size": size, "other": random.normal(size=200), "label": np.isnan(size)})
    frame.to_csv(f"{seed}.csv", index=False)
    return {
        "data": {"source": "table", "train": f"{seed}.csv", "target": "label", "keep_missing": True, "validation": 0.2},
        "network": network,
        "loss": "softmax_cross_entropy",
        "optimizer": {"type": "adam", "learning_rate": 0.1},
        "train": {"threads": 1},
    }


def test_its_outputs():
    layer = {"type": "quantile_bins", "edges": [[0, 1, 3]], "medians": [1], "flagged": [0]}
    x = np.float32([[-5], [0.5], [1], [2], [1e38], [np.nan]])
    z = (x[:5, 0].astype(float) - 1) / 1.5  # the edges' quartiles are 0.5 and 2
    expected = [[-1, -0.5, 0, 0, 0, 0], [0, 0, 0, 0.5, 1, 0], [*(z / np.sqrt(1 + z**2 / 9)), 0], [0, 0, 0, 0, 0, 1]]
    np.testing.assert_allclose(trainctl.Module([layer], (1,)).forward(x).T, expected, 1e-6)


def test_without_data_the_edges_are_a_standard_normals():
    (edges,) = trainctl.Module([{"type": "quantile_bins", "bins": 1}], (1,)).network.layers[0].edges
    assert edges == pytest.approx((-0.6745, 0.6745), abs=1e-4)


def test_an_outlier_moves_only_the_last_edge():
    plain, with_outlier = fitted(np.arange(1000), np.r_[np.arange(999), 1e9], bins=10)["edges"]
    assert plain[:-1] == with_outlier[:-1]
    assert np.diff(plain).max() <= 101


def test_a_value_that_repeats_leaves_the_bins_to_the_others():
    (edges,) = fitted(np.r_[np.zeros(9000), np.arange(1000) + 1], bins=10)["edges"]
    assert len(edges) >= 10
    assert fitted(np.arange(300) % 3)["edges"] == [[0, 1, 2]]


def test_columns_with_nothing_to_cut():
    found = fitted([0, 1, 0], [7, 7, 7], [np.nan] * 3)
    assert (found["medians"], found["flagged"]) == ([0, 7, 0], [2])
    module = trainctl.Module([{"type": "quantile_bins"} | found], (3,))
    assert module.forward(np.float32([[1, 7, np.nan]])).tolist() == [[1, 0, 0, 1]]


def test_a_missing_number_is_a_signal_for_every_command():
    assert trainctl.train(gappy(), "run").record["validation_accuracy"] == 1
    run_command("grad-check", "run")
    run_command("export", "run", "--out", "model.onnx")
    frame, features = pd.read_csv("0.csv"), load_model("run").preprocessing.features
    x = np.float32([(frame[feature.column] - feature.scale.mean) / feature.scale.std for feature in features]).T
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"data": x})
    np.testing.assert_allclose(exported, trainctl.load("run").predict(frame).outputs, atol=1e-5)
    run_command("explain", "run", "--data", "0.csv", "--target", "True", "--steps", 500, "--out", "why.npz")
    why = np.load("why.npz")
    assert np.abs(why["delta"]).max() < 0.02
    assert why["attributions"][frame["label"], 0].min() > 1
    assert "size = (missing)" in run_command("explain", "run", "--data", "0.csv", "--limit", 9).stdout


def test_no_other_layer_may_read_missing_numbers():
    with pytest.raises(ConfigError, match="Layer dense1 reads `data`, in which"):
        trainctl.train(gappy(network=NETWORK[1:]), "run")


def test_init_from_keeps_the_edges_that_its_weights_read():
    trainctl.train(gappy(), "first")
    trainctl.train(gappy(1, 2) | {"init_from": "first"}, "kept")
    trainctl.train(gappy(1, 2), "fresh")
    first, kept, fresh = (load_model(run).network.layers[0] for run in ("first", "kept", "fresh"))
    assert first == kept != fresh


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"edges": [[1, 1]]}, "increasing order"),
        ({"edges": [[0, 1], [0, 1]]}, "edges for 2 features, but gets 1"),
        ({"medians": [0, 1]}, "medians for 2 features"),
        ({"flagged": [1]}, "flags feature 1"),
    ],
)
def test_settings_that_do_not_fit(settings, message):
    with pytest.raises(ConfigError, match=message):
        trainctl.Module([{"type": "quantile_bins"} | settings], (1,))
