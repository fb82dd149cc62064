import re
from pathlib import Path

import numpy as np
import pytest
import trained_runs
from trained_runs import dense, fruit, run_command, write_csv

import trainctl
from trainctl.inference.batches import lengths_of
from trainctl.inference.explain import attribution
from trainctl.nn import batch_size
from trainctl.nn.layers.base import Mode
from trainctl.nn.reference import reference_forward
from trainctl.store.model_file import load_model


def explained(run, *options):
    run_command("explain", run, *options, "--out", "found.npz")
    with np.load("found.npz") as arrays:
        return dict(arrays)


def exact_output(model, example, changed=None):
    tensors = {name: values.astype(np.float64) for name, values in model.tensors.items()} | (changed or {})
    return reference_forward(model.network, tensors, {"data": [example]}, Mode(examples=[0]))[0]


def central_differences(function, x):
    steps = 1e-5 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(function(x + step) - function(x - step)) / 2e-5 for step in steps], x.shape)


def untrained(network, **arrays):
    np.savez("data.npz", **arrays)
    config = {"data": {"source": "npz", "train": "data.npz"}, "network": network, "loss": "output_sum"}
    return trainctl.train(config | {"optimizer": "sgd", "train": {"epochs": 0}}).run


def test_a_linear_model_gives_its_weights():
    x = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    run = untrained([dense(4)], x=x)
    weight = load_model(run).tensors["dense1.weight"]
    gradient = explained(run, "--method", "gradient", "--target", 2)
    np.testing.assert_allclose(gradient["attributions"], np.tile(weight[2], (5, 1)), rtol=1e-6)
    np.testing.assert_allclose(gradient["delta"], weight[2].sum() - x @ weight[2], atol=1e-5)
    integrated = explained(run)
    assert integrated["target"].tolist() == (x @ weight.T).argmax(axis=1).tolist()
    np.testing.assert_allclose(integrated["attributions"], x * weight[integrated["target"]], atol=1e-5)
    for baseline in (x[:1], x[::-1]):
        np.savez("baseline.npz", x=baseline)
        found = explained(run, "--baseline", "baseline.npz", "--target", 1)
        np.testing.assert_allclose(found["attributions"], (x - baseline) * weight[1], atol=1e-5)
    np.savez("baseline.npz", x=x[:2])
    assert "2 baselines" in run_command("explain", run, "--baseline", "baseline.npz", status=2).stderr


def test_image_gradients_match_differences():
    run = trained_runs.pictures()
    model, found = load_model(run), explained(run, "--method", "gradient", "--target", 1, "--limit", 2)
    x = np.load(run.parent / "data.npz")["x"][1].astype(np.float64)
    wanted = central_differences(lambda image: exact_output(model, image)[1], x)
    assert found["attributions"].shape == (2, *x.shape)
    np.testing.assert_allclose(found["attributions"][1], wanted, atol=1e-4)


@pytest.mark.parametrize(("options", "steps"), [((), slice(None)), (("--step", -1), [-1]), (("--step", 0), [0])])
def test_sequence_gradients_match_differences_and_keep_the_files_shape(options, steps):
    run = trained_runs.series()
    model, data = load_model(run), np.load(run.parent / "data.npz")
    found = explained(run, "--data", run.parent / "data.npz", "--method", "gradient", "--target", 1, *options)
    assert found["attributions"].shape == data["x"].shape
    for x, length, attributions in zip(data["x"][:4], data["lengths"], found["attributions"], strict=False):
        wanted = central_differences(lambda x: exact_output(model, x)[steps, 1].sum(), x[:length].astype(np.float64))
        np.testing.assert_allclose(attributions[:length], wanted, atol=1e-4)
        assert not attributions[length:].any()


def test_a_token_gets_the_sum_over_its_embeddings():
    network = [
        {"type": "embedding", "name": "a", "input_dim": 6, "output_dim": 3},
        {"type": "embedding", "name": "b", "input_dim": 6, "output_dim": 2, "inputs": ["data"]},
        {"type": "concat", "inputs": ["a", "b"]},
        {"type": "lstm", "hidden_size": 4},
        "global_max_pool",
    ]
    ids = np.array([4, 1, 5])
    run = untrained(network, x=[[*ids, 0]], lengths=[3])
    model, wanted = load_model(run), np.zeros(4)
    for name in ("a.weight", "b.weight"):
        table = model.tensors[name].astype(np.float64)
        by_row = central_differences(lambda table, name=name: exact_output(model, ids, {name: table})[2], table)
        wanted[:3] += by_row[ids].sum(axis=1)
    np.testing.assert_allclose(
        explained(run, "--method", "gradient", "--target", 2)["attributions"][0], wanted, atol=1e-5
    )


def test_inputs_beside_data_have_arrays_of_their_own():
    network = [
        {"type": "embedding", "name": "items", "input_dim": 3, "output_dim": 2, "inputs": ["item"]},
        {"type": "multiply", "inputs": ["items", "data"]},
    ]
    x = np.float32([[2, 3], [4, 5]])
    run = untrained(network, x=x, item=[2, 0])
    found, products = explained(run, "--target", 0), x[:, 0] * load_model(run).tensors["items.weight"][[2, 0], 0]
    np.testing.assert_allclose(found["attributions"], np.c_[products / 2, [0, 0]], atol=1e-6)
    np.testing.assert_allclose(found["attributions_item"], products / 2, atol=1e-6)


def test_a_tied_output_layer_keeps_its_table_along_the_path():
    run = trained_runs.language_model()
    Path("new.txt").write_text("abcabd")
    found, model = explained(run, "--data", "new.txt"), load_model(run)
    scores = trainctl.load(run).predict(Path("new.txt"))
    last = scores.outputs[0, scores.lengths[0] - 1]
    # With no table, the last layer gives its bias alone; so the baseline's output is found from the layer before.
    before = trainctl.Module(model.network.layers[1:-1], (None, 12))
    before.load_state_dict(model.tensors, strict=False)
    hidden = before.forward(np.zeros((1, scores.lengths[0], 12)))[0, -1]
    at_baseline = model.tensors["letters.weight"] @ hidden + model.tensors["dense1.bias"]
    assert found["target"].tolist() == [last.argmax()]
    assert found["attributions"].sum() == pytest.approx((last - at_baseline)[last.argmax()], rel=1e-3)


def test_batching_changes_nothing(monkeypatch):
    run = trained_runs.sentiment()
    whole = explained(run, "--limit", 7, "--steps", 9)
    monkeypatch.setattr(batch_size, "_MOST_AT_ONCE", 4)
    for name, values in explained(run, "--limit", 7, "--steps", 9).items():
        np.testing.assert_allclose(values, whole[name], atol=1e-4)


@pytest.mark.parametrize("name", ["classifier", "sentiment", "series"])
def test_examples_get_more_steps_until_their_attributions_add_up(monkeypatch, name):
    run = getattr(trained_runs, name)()
    monkeypatch.setattr(attribution, "STEPS", (1, 50))
    rough, found, fine = (explained(run, *words) for words in (["--steps", 1], [], ["--steps", 50]))
    kept = found["delta"] == rough["delta"]
    refined = np.isclose(found["attributions"], fine["attributions"], atol=1e-4).reshape(len(kept), -1).all(axis=1)
    assert (kept | refined).all() and not kept.all()
    assert "error is above" not in run_command("explain", run, "--out", "found.npz").stderr
    monkeypatch.setattr(attribution, "STEPS", (1,))
    assert "give --steps" in run_command("explain", run, "--out", "never.npz", status=2).stderr
    assert not Path("never.npz").exists()


@pytest.mark.parametrize("name", ["sentiment", "tagger"])
def test_a_short_example_can_get_more_steps_than_the_rest_of_its_batch(monkeypatch, name):
    run, seen = getattr(trained_runs, name)(), set()

    def shortest_once(found):
        (lengths,), is_new = lengths_of(found.batch.examples).values(), found.batch.first not in seen
        seen.add(found.batch.first)
        return (lengths == lengths.min()) & is_new

    usual = explained(run, "--steps", 50)
    monkeypatch.setattr(attribution, "STEPS", (50, 50))
    monkeypatch.setattr(attribution.Attributions, "is_rough", property(shortest_once))
    np.testing.assert_allclose(explained(run)["attributions"], usual["attributions"], atol=1e-4)


def test_a_large_error_brings_advice_and_more_steps_fix_it():
    rough = run_command("explain", trained_runs.classifier(), "--steps", 1, "--out", "found.npz")
    assert "Completeness error over 40 examples" in rough.stdout
    assert "--steps 4" in rough.stderr
    fine = run_command("explain", trained_runs.classifier(), "--out", "found.npz")
    assert "Completeness error" in fine.stdout
    assert "--steps" not in fine.stderr
    assert np.abs(np.load("found.npz")["delta"]).max() < 1e-4


def test_bars_are_by_original_column_in_the_targets_units():
    run, row = trained_runs.regressor(), {"weight": 200, "farm": "south", "noise": 0.5}
    shown = run_command("explain", run, "--data", write_csv("new.csv", [row])).stdout
    bars = re.findall(r"^ +(\w+ = \S+) +([+-][\d.]+)", shown, re.MULTILINE)
    assert [label for label, _ in bars] == ["weight = 200", "farm = south", "noise = 0.5"]
    mean_weight = load_model(run).preprocessing.features[0].scale.mean
    assert float(bars[0][1]) == pytest.approx(2 * (200 - mean_weight), rel=0.05)


def test_the_error_is_in_the_units_of_what_is_shown():
    run, options = trained_runs.regressor(), ("--method", "gradient", "--limit", 1)
    shown = run_command("explain", run, *options).stdout
    raw = abs(explained(run, *options)["delta"][0])
    errors = [float(text) for text in re.findall(r"(?:\(completeness error|largest) (\d+(?:\.\d+)?)", shown)]
    assert errors == pytest.approx([raw * load_model(run).preprocessing.target_std[0]] * 2, rel=0.05)


def test_the_telling_word_is_the_strongest_and_words_keep_their_spelling():
    Path("new.txt").write_text("the Film was awful\n")
    shown = run_command("explain", trained_runs.sentiment(), "--data", "new.txt", "--target", "good").stdout
    assert "the Film was awful" in shown
    assert "strongest: 'awful' -" in shown


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        (trained_runs.classifier, ["--target", "3"], "from 0 to 2"),
        (trained_runs.classifier, ["--target", "peer"], "Did you mean 'pear'"),
        (trained_runs.binary, ["--target", "no"], "one output"),
        (trained_runs.classifier, ["--step", "1"], "one per example"),
        (trained_runs.series, ["--step", "8"], "too few"),
        (trained_runs.sentiment, ["--baseline", "new.csv"], "zero vector"),
        (trained_runs.classifier, ["--out", "found.pdf"], ".html, .png or .npz"),
    ],
)
def test_bad_options_are_explained(run, options, message):
    write_csv("new.csv", fruit(1))
    assert message in run_command("explain", run(), *options, status=2).stderr
