import json

import pytest
import trained_runs
from trained_runs import dense, run_command

import trainctl


def train(name, *overrides, **sections):
    trained_runs.write_csv("fruit.csv", trained_runs.fruit(60))
    config = {
        "data": {"source": "table", "train": "fruit.csv", "target": "kind", "validation": 0.3},
        "network": [dense(4, "tanh"), dense("auto")],
        "loss": "softmax_cross_entropy",
        "optimizer": {"type": "sgd"},
        "train": {"epochs": 2, "threads": 1},
    }
    return trainctl.train(config | sections, f"runs/{name}", overrides)


def test_only_the_settings_that_differ_are_shown():
    results = [train("a"), train("b", "network.dense1.units=9"), train("c", "seed=4", "train.epochs=3")]
    found = json.loads(run_command("compare", "--json").stdout)
    assert found["runs"] == ["runs/a", "runs/b", "runs/c"]
    assert found["settings"] == {"network.dense1.units": [4, 9, 4], "seed": [0, 0, 4], "train.epochs": [2, 2, 3]}
    losses = [result.record["validation_loss"] for result in results]
    assert found["results"]["validation_loss"] == losses
    shown = run_command("compare", "runs/a", "runs/b", "runs/c").stdout
    assert f"{min(losses):.4f} *" in shown
    assert "batch_size" not in shown


def test_defaults_that_come_with_a_type_are_left_out():
    train("a")
    train("b", "seed=1", optimizer={"type": "adam", "beta1": 0.5, "lr_scheduler": "cosine"})
    assert json.loads(run_command("compare", "--json").stdout)["settings"] == {
        "seed": [0, 1],
        "optimizer.type": ["sgd", "adam"],
        "optimizer.learning_rate": [0.01, 0.001],
        "optimizer.beta1": [None, 0.5],
        "optimizer.lr_scheduler.type": [None, "cosine"],
    }


def test_no_score_is_called_best_across_different_data_or_losses():
    train("a")
    train("b", "data.split_seed=1")
    train("c", "loss.label_smoothing=0.3", "optimizer.learning_rate=1")
    assert "*" not in run_command("compare", "runs/a", "runs/b").stdout
    starred = [
        line.split()[0] for line in run_command("compare", "runs/a", "runs/c").stdout.splitlines() if " *" in line
    ]
    assert starred == ["train_accuracy", "validation_accuracy"]


def test_a_file_that_changed_between_runs_is_noticed():
    first = train("a")
    train("b", "data.ignore=noise")
    assert json.loads(run_command("compare", "--json").stdout)["data"] == {}
    assert "*" in run_command("compare").stdout
    trained_runs.write_csv("fruit.csv", [row | {"noise": row["price"]} for row in trained_runs.fruit(60)])
    trainctl.train(first.run / "config.yaml", "runs/c")
    found = json.loads(run_command("compare", "runs/a", "runs/c", "--json").stdout)
    assert (found["settings"], found["data"]) == ({}, {"train": [1, 2], "validation": [1, 2]})
    shown = run_command("compare", "runs/a", "runs/c").stdout
    assert "data differs" in shown and "*" not in shown


def test_different_networks_are_shown_whole():
    train("a")
    train("b", network=[dense("auto")])
    (networks,) = json.loads(run_command("compare", "--json").stdout)["settings"].values()
    assert [network.count("dense") for network in networks] == [2, 1]
    assert networks[0].startswith("dense units=4 activation=tanh\n")


def test_early_stopping_shows_the_epoch_that_was_kept():
    result = train("a", "optimizer.learning_rate=30", "train.epochs=30", "train.early_stopping.patience=2")
    found = json.loads(run_command("compare", result.run, "--json").stdout)["results"]
    assert found["kept_epoch"] == [result.best_epoch] == [found["epochs"][0] - 2]
    loss = json.loads(run_command("eval", result.run, "--json").stdout)["loss"]
    assert found["validation_loss"] == [pytest.approx(loss, rel=1e-4)]


def test_runs_with_different_metrics_and_none_at_all():
    assert "no run" in run_command("compare", status=2).stderr
    train("a", "train.epochs=0")
    found = json.loads(run_command("compare", "runs/a", trained_runs.regressor(), "--json").stdout)["results"]
    assert found["validation_rmse"][0] is None
    assert "validation_rmse" in run_command("compare", "runs/a", trained_runs.regressor()).stdout
