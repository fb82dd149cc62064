"""Reported scores are those of the saved model, on examples that had no say in it."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from small_runs import assert_same_bits, classifier, records, result, tensors, write_config
from trained_runs import run_command

import trainctl
from trainctl.config import load_config
from trainctl.runs.setup import prepare

NOISY = {"optimizer": {"learning_rate": 0.2}, "train": {"epochs": 30, "early_stopping": {"patience": 3}}}


def scored(run, *options):
    return json.loads(run_command("eval", run, "--split", "validation", "--json", *options).stdout)


def write_table(path="table.csv", **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path(path).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def regressor(**data):
    return {
        "data": {"source": "table", "train": "table.csv", "target": "y"} | data,
        "network": [{"type": "dense", "units": 16, "activation": "tanh"}, {"type": "dense", "name": "out", "units": 1}],
        "loss": {"type": "huber", "delta": 0.5},
        "optimizer": {"type": "sgd", "learning_rate": 0.3},
        "train": {"epochs": 12, "batch_size": 8, "threads": 1, "early_stopping": {"patience": 12}},
    }


def first_member(run):
    return {name: values for name, values in tensors(run).items() if name.startswith("fold1.")}


def test_the_result_is_the_saved_epochs():
    said = run_command("train", write_config(classifier(**NOISY)), "--out", "run", "--json")
    found = json.loads(said.stdout)
    assert found["epoch"] == found["best_epoch"] == found["last_epoch"] - 3 == len(records("run")) - 3
    assert found["train_loss"] == records("run")[found["epoch"] - 1]["train_loss"]
    assert found["validation_loss"] == pytest.approx(scored("run")["loss"], 1e-6)
    assert f"Saved model: validation_loss {found['validation_loss']:.4f}" in said.stderr
    assert f"stopping early, after {found['last_epoch']} epochs" in run_command("train", "--resume", "run").stdout
    assert trainctl.train(out="run", resume=True).record["validation_loss"] == found["validation_loss"]


def test_a_model_saved_within_an_epoch_is_scored_as_it_is():
    ending = trainctl.train(classifier(train={"max_updates": 14}), "run")
    assert ending.record["validation_loss"] == pytest.approx(scored("run")["loss"], 1e-6)
    assert ending.record["validation_loss"] != records("run")[-1]["validation_loss"]
    compared = json.loads(run_command("compare", "run", "--json").stdout)["results"]
    assert compared["validation_loss"] == [ending.record["validation_loss"]]


def test_early_stopping_finds_nothing_in_noise():
    scores = []
    for seed in range(6):
        random = np.random.default_rng(seed)
        write_table(**{name: random.normal(size=40).round(3) for name in "abcy"})
        scores.append(trainctl.train(regressor(folds=10), f"run{seed}").record["validation_r2"])
        assert scored(f"run{seed}")["r2"] == pytest.approx(scores[-1], abs=1e-5)
    assert np.mean(scores) < 0


def test_a_member_is_blind_to_its_folds_targets():
    x, config = np.random.default_rng(0).normal(size=60).round(3), regressor(folds=3)
    del config["train"]["early_stopping"]
    config["params"] = [{"match": "out.*", "init": "least_squares"}]
    config["network"] = config["network"][1:]
    write_table(x=x, y=50 + 10 * x + x**2)
    trainctl.train(config, "run")
    write_table(x=x, y=50 + 10 * x + x**2 + 200 * (prepare(load_config(config))[0].fold_of == 0))
    trainctl.train(config, "changed")
    for name, values in first_member("run").items():
        np.testing.assert_allclose(first_member("changed")[name], values, atol=1e-4)


def test_a_member_balances_the_classes_that_it_trains_on():
    loss = {"type": "softmax_cross_entropy", "class_weight": "balanced"}
    config = classifier(data={"validation": None, "folds": 2}, loss=loss, optimizer={"type": "sgd"})
    x = np.load("data.npz")["x"][:9]
    np.savez("data.npz", x=x, y=np.array([0] * 6 + [1] * 3))
    trainctl.train(config, "run")
    counts = np.bincount(np.load("data.npz")["y"][prepare(load_config(config))[0].fold_of != 0])
    own = {str(label): float(counts.sum() / (2 * count)) for label, count in enumerate(counts)}
    assert own != {"0": 0.75, "1": 1.5}
    trainctl.train(config | {"loss": loss | {"class_weight": own}}, "explicit")
    for name, values in first_member("run").items():
        np.testing.assert_allclose(first_member("explicit")[name], values, atol=1e-6)
    assert result("run")["validation_loss"] == pytest.approx(scored("run")["loss"], 1e-6)


def test_the_ensemble_undoes_each_members_standardisation():
    x = np.random.default_rng(0).exponential(size=30).round(3)
    write_table(x=x, y=700 + 40 * x)
    config = regressor(folds=3, test="table.csv") | {"params": [{"match": "out.*", "init": "least_squares"}]}
    config["network"], config["train"] = config["network"][1:], {"epochs": 0}
    ending = trainctl.train(config, "run")
    assert max(ending.record["validation_rmse"], ending.test["test_rmse"], scored("run")["rmse"]) < 0.01
    run_command("report", "run", "--split", "validation")
    run_command("grad-check", "run")
    del config["params"]
    trainctl.train(config | {"init_from": "run"}, "alike")
    trainctl.train(config | {"init_from": "run"}, "single", ["data.folds=null"])
    trainctl.train(config | {"init_from": "run"}, "fewer", ["data.folds=2"])
    for run in ("run", "alike", "single", "fewer"):
        np.testing.assert_allclose(trainctl.load(run).predict({"x": x}).predictions.ravel(), 700 + 40 * x, atol=0.01)
    run_command("export", "run", "--out", "model.onnx")
    standardised = np.float32((x - x.mean()) / x.std())[:, None]
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"data": standardised})
    np.testing.assert_allclose(exported, trainctl.load("run").predict({"x": x}).outputs, atol=1e-4)


@pytest.mark.parametrize("stop", [5, 11, 17])
def test_members_of_unequal_epochs_resume_to_the_same_bits(stop):
    x = np.random.default_rng(0).normal(size=(2, 61)).round(3)
    write_table(x=x[0], y=x.sum(0))  # 40, 41 and 41 training examples: 5, 6 and 6 updates
    trainctl.train(regressor(folds=3, test="table.csv"), "unbroken")
    assert trainctl.train(regressor(folds=3, test="table.csv"), "run", [f"train.max_updates={stop}"]).updates == stop
    trainctl.train(out="run", resume=True)
    assert_same_bits("run", "unbroken")


def shops(**data):
    network = [
        {"type": "embedding", "name": "ids", "output_dim": 16},
        {"type": "dense", "units": 32, "activation": "relu"},
        {"type": "dense", "units": 1},
    ]
    adam = {"type": "adam", "learning_rate": 0.01}
    return regressor(id_columns=["shop"], **data) | {"network": network, "optimizer": adam, "loss": "mse"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("train", [{"epochs": 5}, {"max_updates": 40}])
def test_an_unseen_id_gets_the_mean(seed, train):
    shop = np.arange(800) % 40
    write_table(shop=[f"s{number}" for number in shop], y=100 + 100 * (shop % 5 == 0))
    trainctl.train(shops(validation=0.1) | {"seed": seed, "train": train}, "run")
    for weights in ("final", "best"):
        assert abs(trainctl.load("run", weights=weights).predict({"shop": ["new"]}).predictions.item() - 120) < 5


@pytest.mark.parametrize("seed", range(3))
def test_an_unseen_id_gets_the_classes_shares(seed):
    shop, config = np.arange(800) % 40, shops() | {"seed": seed, "train": {}, "loss": "softmax_cross_entropy"}
    write_table(shop=[f"s{number}" for number in shop], y=np.where(shop % 4, "open", "closed"))
    config["network"][2:] = [config["network"][1], {"type": "dense", "units": 2}]
    trainctl.train(config, "run")
    np.testing.assert_allclose(trainctl.load("run").predict({"shop": ["new"]}).probabilities, [[0.25, 0.75]], atol=0.05)


@pytest.mark.parametrize("data", [{"validation": 0.2}, {"folds": 4}])
def test_ids_that_only_validation_has_all_get_one_answer(data):
    write_table(shop=[f"s{number}" for number in range(40)], y=np.arange(40))
    ending = trainctl.train(shops(test="table.csv", **data), "run")
    assert ending.record["validation_loss"] == pytest.approx(scored("run")["loss"], 1e-6)
    compared = json.loads(run_command("compare", "run", "--json").stdout)["results"]
    assert compared["validation_loss"] == [ending.record["validation_loss"]]
    table = next(values for name, values in tensors("run").items() if name.endswith("ids.weight"))
    assert (table == table[0]).all(1).sum() == 1 + 10 * ("folds" in data)
    assert "already finished" in run_command("train", "--resume", "run").stdout
    trainctl.train(shops(test="table.csv", **data), "stopped", ["train.max_updates=10"])
    trainctl.train(out="stopped", resume=True)
    assert_same_bits("stopped", "run")


def test_the_unknown_token_is_the_mean_of_the_others():
    Path("lines.txt").write_text("good a b\nbad c d\n" * 4)
    network = [
        {"type": "embedding", "name": "words", "output_dim": 4},
        "global_avg_pool",
        {"type": "dense", "units": 2},
    ]
    data = {"source": "lines", "train": "lines.txt", "min_count": 1}
    trainctl.train({"data": data, "network": network, "loss": "softmax_cross_entropy", "optimizer": "adam"}, "run")
    table = tensors("run")["words.weight"]
    np.testing.assert_allclose(table[0], table[1:].mean(0), atol=1e-7)


def test_training_examples_without_a_label_are_an_error():
    config = classifier(data={"validation": None, "test": None})
    config["network"][-1]["units"] = 3
    np.savez("data.npz", x=np.load("data.npz")["x"], y=np.full(130, -1))
    assert "label" in run_command("train", write_config(config), status=2).stderr


def test_rows_that_were_loaded_or_trained_are_left_alone():
    write_table(shop=["a", "b", "c", "c", "d", "d"], y=range(6))
    trainctl.train(shops(min_count=2) | {"train": {}}, "run")
    table = tensors("run")["ids.weight"]
    assert np.abs(table[0] - table[1:].mean(0)).max() > 0.01
    write_table(shop=["c", "c"], y=[1, 2])
    trainctl.train(shops() | {"train": {}, "init_from": "run"}, "tuned")
    np.testing.assert_array_equal(tensors("tuned")["ids.weight"][[0, 2]], table[[0, 2]])
