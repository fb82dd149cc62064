"""`train.refit`: scores from held-out rows, and a model that has learnt from them all."""

import json
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from launchers import MPIEXEC
from small_runs import (
    TRAINCTL,
    assert_same_bits,
    classifier,
    largest_difference,
    records,
    result,
    run_process,
    snapshot,
    tensors,
    write_config,
)
from trained_runs import run_command

import trainctl
from trainctl.config import load_config
from trainctl.core.errors import ConfigError
from trainctl.runs.observer import Observer

STOPPING = {"epochs": 6, "early_stopping": {"patience": 1}}
both_kinds = pytest.mark.parametrize("folds", [None, 3])


def refitted(folds=None, **train):
    train = STOPPING | {"refit": True} | train
    return classifier(data={"folds": folds}, train=train, optimizer={"learning_rate": 0.1, "lr_scheduler": "cosine"})


def evaluated(*words):
    return json.loads(run_command("eval", *words, "--json").stdout)


@both_kinds
def test_it_is_two_plain_runs(folds):
    ending, first = trainctl.train(refitted(folds), "run"), trainctl.train(refitted(refit=False), "first")
    assert first.best_epoch < first.last_epoch
    own = {} if folds else {"epochs": first.best_epoch, "early_stopping": None}
    second = trainctl.train(refitted(folds, refit=False, **own), "second", ["data.validation=null"])
    assert largest_difference("run", "second") == 0
    assert (records("run"), records("run/checkpoints/refit")) == (records("first"), records("second"))
    assert (ending.test, ending.updates) == (second.test, first.updates + second.updates)
    assert result("run")["validation_loss"] == first.record["validation_loss"]
    assert (result("run")["refit"]["examples"], result("run")["refit"].get("folds")) == (130, folds)


@both_kinds
def test_every_command_says_which_model_it_scored(folds, caplog):
    said = run_command("train", write_config(refitted(folds)), "--out", "run").stdout
    found = result("run")
    assert f"Before the refit: validation_loss {found['validation_loss']:.4f}" in said
    for words in (["run"], ["run/model.safetensors"], ["run", "--weights", "best"]):
        scored = evaluated(*words, "--split", "validation")
        assert (scored["refit"], scored["examples"]) == ("before", 26)
        assert scored["loss"] == pytest.approx(found["validation_loss"], 1e-6)
    assert (evaluated("run")["refit"], evaluated("run")["loss"]) == ("after", pytest.approx(found["test_loss"], 1e-6))
    trained = evaluated("run", "--split", "train")
    assert (trained["examples"], trained["data_changed"]) == (130, False)
    assert "before the refit" in run_command("eval", "run", "--split", "validation").stdout
    compared = json.loads(run_command("compare", "run", "--json").stdout)["results"]
    assert compared["validation_loss"] == [found["validation_loss"]] and compared["refit"][0]
    run_command("report", "run", "--split", "validation")
    assert "before the refit" in Path("run/report.html").read_text()
    run_command("explain", "run", "--out", "why.npz")
    assert "folds" not in json.loads(run_command("summary", "config.yaml", "--json").stdout)
    Path("run/before_refit.safetensors").unlink()
    assert "was refitted" in run_command("eval", "run", "--split", "validation", status=2).stderr
    trainctl.train(out="run", resume=True)
    assert evaluated("run", "--split", "validation")["loss"] == pytest.approx(found["validation_loss"], 1e-6)


def test_later_rows_are_scored_and_then_learnt():
    day = np.arange(100)
    frame = pd.DataFrame({"day": day, "kind": np.where(day < 80, "old", "new"), "y": 10.0 * (day >= 80) + day % 2})
    config = {
        "data": {"source": "table", "train": frame, "target": "y", "order_by": "day", "validation": 0.2, "folds": 2},
        "network": [{"type": "dense", "units": 1}],
        "loss": "mse",
        "optimizer": {"type": "adam", "learning_rate": 0.1},
        "train": {"epochs": 30, "refit": True, "max_updates": 100},
    }
    assert trainctl.train(config, "run").refit
    Path("run").rename("moved")
    ending = trainctl.train(out="moved", resume=True)
    assert ending.record["validation_rmse"] == pytest.approx(evaluated("moved")["rmse"], 1e-5)
    assert ending.record["validation_rmse"] > 5
    assert np.abs(trainctl.load("moved").predict(frame).predictions.ravel() - frame.y).max() < 1.5


@both_kinds
def test_it_resumes_from_max_updates_to_the_same_bits(folds):
    whole = trainctl.train(refitted(folds), "unbroken")
    first = whole.updates - whole.refit["updates"]
    for stop in (4, first, first + 3):
        ending = trainctl.train(refitted(folds, max_updates=stop), "run", overwrite=True)
        assert (ending.status, ending.updates, bool(ending.refit)) == ("max_updates", stop, stop > first)
        assert trainctl.train(out="run", resume=True).refit == whole.refit
        assert_same_bits("run", "unbroken")
    before = snapshot("run")
    assert "already finished" in run_command("train", "--resume", "run").stdout
    assert snapshot("run") == before


@both_kinds
@pytest.mark.parametrize("event", ["began", "advanced", "evaluating"])
def test_a_signal_in_the_refit_loses_nothing(folds, event):
    class Interrupting(Observer):
        is_refit = False

        def began(self, plan):
            self.is_refit = plan.is_refit
            self.note("began")

        def advanced(self, position, loss):
            self.note("advanced")

        def evaluating(self, split):
            self.note("evaluating")

        def note(self, name):
            if self.is_refit and name == event:
                self.is_refit = False
                signal.raise_signal(signal.SIGINT)

    trainctl.train(refitted(folds), "unbroken")
    with pytest.raises(KeyboardInterrupt, match="--resume run"):
        trainctl.train(refitted(folds), "run", observer=Interrupting())
    trainctl.train(out="run", resume=True)
    assert_same_bits("run", "unbroken")


@pytest.mark.parametrize("in_refit", [False, True])
def test_a_callback_stops_either_training(in_refit):
    trainctl.train(refitted(), "unbroken")
    ending = trainctl.train(refitted(), "run", callbacks=[lambda record: ("refit" in record) == in_refit])
    assert bool(ending.refit) == in_refit
    trainctl.train(out="run", resume=True)
    assert_same_bits("run", "unbroken")


def test_training_for_longer_refits_again():
    trainctl.train(classifier(train={"refit": True, "epochs": 4}), "unbroken")
    trainctl.train(classifier(train={"refit": True, "epochs": 2}), "run")
    assert trainctl.train(out="run", overrides=["train.epochs=4"], resume=True).refit["epoch"] == 4
    assert_same_bits("run", "unbroken")
    trainctl.train(classifier(), "run", overwrite=True)
    assert not list(Path("run").rglob("*refit*"))


@pytest.mark.ranks
def test_ranks_refit_and_resume_alike():
    path = write_config(refitted(3))
    alone = trainctl.train(path, "alone")
    stop = f"train.max_updates={alone.updates - alone.refit['updates'] + 3}"
    for words in ([path, "--out", "ranks", "--set", stop], ["--resume", "ranks"]):
        done = run_process(MPIEXEC, "-n", 2, *TRAINCTL, "train", *words)
        assert done.returncode == 0, done.stderr
    assert largest_difference("alone", "ranks") < 1e-4
    assert result("ranks")["refit"] == alone.refit


def test_a_sweep_ranks_by_the_scores_from_before():
    tries = "--try", "optimizer.learning_rate=0.01,0.1", "--out", "sweep", "--json"
    found = json.loads(run_command("sweep", write_config(refitted(3)), *tries).stdout)
    assert found["score"] == pytest.approx(evaluated(found["best_run"], "--split", "validation")["loss"], 1e-6)
    assert found["test_loss"] == pytest.approx(evaluated(found["best_run"])["loss"], 1e-6)
    assert "fold3.out.weight" in tensors(found["best_run"])


def test_set_keeps_validation_beside_folds():
    assert load_config(refitted(), ["data.folds=3"]).config == load_config(refitted(3)).config
    assert load_config(classifier(), ["data.folds=3", "train.refit=yes"]).config.data.validation == 0.2


@pytest.mark.parametrize("validation", ["null", "0", "other.npz"])
def test_it_needs_a_validation_fraction(validation):
    with pytest.raises(ConfigError, match="to be a fraction"):
        load_config(refitted(), [f"data.validation={validation}"])


def test_a_forecast_cannot_have_folds():
    config = refitted(3)
    config["data"] |= {"source": "table", "order_by": "day", "forecast": {"history": 3}}
    with pytest.raises(ConfigError, match="cannot be used with `forecast`"):
        load_config(config)
