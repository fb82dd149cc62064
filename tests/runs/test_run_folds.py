"""`data.folds`: one run whose members each leave a fold out, and whose model is their mean."""

import json
import signal
from pathlib import Path

import numpy as np
import onnxruntime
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
    tagger,
    tensors,
    write_config,
    write_vectors,
)
from trained_runs import run_command

import trainctl
from trainctl.config import load_config
from trainctl.core.errors import ConfigError, DataError, UsageError
from trainctl.data.splits import deal_folds
from trainctl.runs import saving
from trainctl.runs.folds import side_by_side
from trainctl.runs.observer import Observer
from trainctl.runs.setup import prepare

FOLDS = {"validation": None, "folds": 3}


def folded(**sections):
    return classifier(**{"data": FOLDS} | sections)


def scores_of_members(run, x):
    """(members, examples, outputs), from the stored tensors alone."""
    stored = {name: values.astype(float) for name, values in tensors(run).items()}

    def scores(fold):
        hidden = np.tanh(x @ stored[f"{fold}.hidden.weight"].T + stored[f"{fold}.hidden.bias"])
        return hidden @ stored[f"{fold}.out.weight"].T + stored[f"{fold}.out.bias"]

    return np.array([scores(f"fold{number}") for number in (1, 2, 3)])


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)


def test_folds_are_even_in_size_and_in_each_class():
    classes = np.random.default_rng(0).choice(4, 103, p=[0.6, 0.3, 0.07, 0.03])
    fold_of = deal_folds(103, 5, 0, classes)
    for chosen in (classes >= 0, *(classes == number for number in range(4))):
        assert np.ptp(np.bincount(fold_of[chosen], minlength=5)) <= 1
    np.testing.assert_array_equal(deal_folds(103, 5, 0, 3 - classes), fold_of)
    assert (deal_folds(103, 5, 1, classes) != fold_of).any()


def test_the_model_is_the_mean_and_validation_is_out_of_fold():
    config = folded(train={"epochs": 30, "early_stopping": {"patience": 2}})
    trainctl.train(config, "run")
    x, y = np.load("data.npz").values()
    each, fold_of = softmax(scores_of_members("run", x)), prepare(load_config(config))[0].fold_of
    found = trainctl.load("run").predict(x)
    np.testing.assert_allclose(found.outputs, np.log(each.mean(0)), atol=1e-5)

    out_of_fold = -np.log(each[fold_of, np.arange(len(y)), y]).mean()
    scored = json.loads(run_command("eval", "run", "--split", "validation", "--json").stdout)
    assert (scored["loss"], scored["examples"], scored["out_of_fold"]) == (pytest.approx(out_of_fold, 1e-5), 130, True)
    assert result("run")["validation_loss"] == pytest.approx(out_of_fold, 1e-5)
    assert result("run")["test_loss"] == pytest.approx(-np.log(each.mean(0)[np.arange(len(y)), y]).mean(), 1e-5)
    compared = json.loads(run_command("compare", "run", "--json").stdout)["results"]
    assert compared["validation_loss"] == [result("run")["validation_loss"]]
    run_command("report", "run", "--split", "validation")
    assert "out of fold" in Path("run/report.html").read_text()

    epochs = [[record for record in records("run") if record["fold"] == fold] for fold in (1, 2, 3)]
    losses = np.array([[record["validation_loss"] for record in own] for own in epochs])  # they stop together
    chosen = [np.log(np.delete(losses, fold, 0)).mean(0).argmin() for fold in range(3)]
    assert np.average(losses[range(3), chosen], weights=np.bincount(fold_of)) == pytest.approx(out_of_fold, 1e-5)
    assert (result("run")["epoch"], result("run")["last_epoch"]) == (max(chosen) + 1, max(chosen) + 3)


@pytest.mark.parametrize("loss", ["softmax_cross_entropy", "sigmoid_cross_entropy", "mse"])
def test_every_command_takes_the_ensemble(loss):
    config, x = folded(loss=loss), np.load("data.npz")["x"]
    if loss != "softmax_cross_entropy":
        np.savez("data.npz", x=x, y=np.float32(x[:, :2] > 0))
    trainctl.train(config, "run")
    scores = scores_of_members("run", x)
    yes = (1 / (1 + np.exp(-scores))).mean(0)
    expected = {"softmax": np.log(softmax(scores).mean(0)), "sigmoid": np.log(yes / (1 - yes)), "mse": scores.mean(0)}
    run_command("export", "run", "--out", "model.onnx")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"data": x})
    for outputs in (exported, trainctl.load("run").predict(x).outputs):
        np.testing.assert_allclose(outputs, expected[loss.partition("_")[0]], atol=1e-5)
    run_command("explain", "run", "--out", "why.npz")
    assert np.abs(np.load("why.npz")["delta"]).max() < 1e-3
    run_command("grad-check", "run")
    predict = ("predict", "run", "--data", "data.npz", "--out", "one.npz", "--layer")
    assert "--layer fold1.out" in run_command(*predict, "out", status=2).stderr
    run_command(*predict, "fold2.out")
    np.testing.assert_allclose(np.load("one.npz")["outputs"], scores[1], atol=1e-5)


def test_members_side_by_side_are_those_that_train_in_turn():
    config = tagger()
    config["data"] |= FOLDS
    trainctl.train(config, "in_turn")
    trainctl.train(config, "side_by_side", ["train.threads=3"])
    assert records("in_turn") == records("side_by_side")
    assert largest_difference("in_turn", "side_by_side") == 0


@pytest.mark.ranks
def test_ranks_train_the_same_members():
    path = write_config(folded())
    trainctl.train(path, "alone")
    done = run_process(MPIEXEC, "-n", 2, *TRAINCTL, "train", path, "--out", "ranks")
    assert done.returncode == 0, done.stderr
    assert largest_difference("alone", "ranks") < 1e-5
    assert result("ranks")["validation_loss"] == pytest.approx(result("alone")["validation_loss"], 1e-5)


@pytest.mark.parametrize("stop", [3, 8, 11])
def test_it_resumes_to_the_same_bits(stop):
    config = folded(train={"epochs": 6, "early_stopping": {"patience": 1}, "checkpoint_every": 2})
    trainctl.train(config, "unbroken")
    assert trainctl.train(config, "run", [f"train.max_updates={stop}"]).status == "max_updates"
    trainctl.train(out="run", resume=True)
    assert_same_bits("run", "unbroken")
    assert "already finished" in run_command("train", "--resume", "run").stdout


@pytest.mark.parametrize("after", [1, 2, 5])
def test_a_signal_between_two_members_loses_nothing(after):
    class Interrupting(Observer):
        calls = 0

        def advanced(self, position, loss):
            self.calls += 1
            if self.calls == after:
                signal.raise_signal(signal.SIGINT)

    trainctl.train(folded(), "unbroken")
    with pytest.raises(KeyboardInterrupt):
        trainctl.train(folded(), "run", observer=Interrupting())
    trainctl.train(out="run", resume=True)
    assert_same_bits("run", "unbroken")


def test_a_long_run_saves_as_it_goes(monkeypatch):
    class Failing(Observer):
        def epoch_ended(self, record, is_best):
            if record["epoch"] == 2:
                raise RuntimeError

    monkeypatch.setattr(saving, "ENSEMBLE_SECONDS", 0)
    with pytest.raises(RuntimeError):
        trainctl.train(folded(), "run", observer=Failing())
    assert "after update 16" in run_command("train", "--resume", "run").stderr


def test_init_from_goes_member_to_member_or_takes_the_first(caplog):
    caplog.set_level("INFO", "trainctl")
    trainctl.train(folded(), "source")
    start, source = {"init_from": "source", "train": {"epochs": 0}}, tensors("source")
    trainctl.train(folded(**start), "alike")
    assert largest_difference("alike", "source") == 0
    assert "each fold starts from the matching one" in caplog.text
    trainctl.train(classifier(**start), "single")
    trainctl.train(folded(**start, data=FOLDS | {"folds": 2}), "fewer")
    for taken in (tensors("single")["out.weight"], tensors("fewer")["fold2.out.weight"]):
        np.testing.assert_array_equal(taken, source["fold1.out.weight"])
    assert "starts from the first" in caplog.text


@pytest.mark.parametrize("change", ["split_seed: 0>split_seed: 1", "folds: 3>folds: 4", "the data"])
def test_other_folds_than_trainings_are_not_scored(change):
    trainctl.train(folded(), "run")
    if change == "the data":
        write_vectors(seed=1)
    else:
        Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace(*change.split(">")))
    assert "has changed since training" in run_command("eval", "run", "--split", "validation", status=2).stderr


def test_an_exempt_fold_keeps_its_last_epoch_also_when_resumed():
    def weights(run, stopping, *overrides):
        config = folded(optimizer={"type": "adam", "learning_rate": 0.3}, train={"epochs": 12})
        trainctl.train(config, run, [f"train.early_stopping={stopping}", *overrides])
        return [tensors(run)[f"fold{number}.out.weight"] for number in (1, 2, 3)]

    last, best = weights("last", "null"), weights("best", "{patience: 12}")
    assert not any(map(np.array_equal, last, best))
    exempt = weights("exempt", "{patience: 1, exempt_folds: 1}")
    assert all(map(np.array_equal, exempt, [last[0], *best[1:]]))
    weights("cut", "{patience: 1, exempt_folds: 1}", f"train.max_updates={result('exempt')['updates'] // 2 + 1}")
    with pytest.raises(UsageError, match="exempt_folds"):
        trainctl.train(None, "cut", ["train.early_stopping.exempt_folds=2"], resume=True)
    trainctl.train(None, "cut", resume=True)
    assert largest_difference("cut", "exempt") == 0
    with pytest.raises(ConfigError, match=r"less than data\.folds"):
        load_config(folded(), ["train.early_stopping.exempt_folds=3"])


def test_set_swaps_folds_and_validation():
    assert load_config(classifier(), ["data.folds=3"]).config == load_config(folded()).config
    assert load_config(folded(), ["data.validation=0.2"]).config == load_config(classifier()).config


def test_what_folds_do_not_go_with():
    with pytest.raises(ConfigError, match="cannot be used with `validation`"):
        trainctl.train(classifier(data={"folds": 3}))
    with pytest.raises((ConfigError, DataError), match="too few for 3 folds"):
        trainctl.train(folded(data=FOLDS | {"limit": 2}))
    with pytest.raises(ConfigError, match="order_by"):
        load_config(folded(data=FOLDS | {"source": "table", "order_by": "day"}))


@pytest.mark.parametrize(
    ("members", "threads", "work", "at_once"), [(5, 2, 10**6, 2), (5, 2, 10**9, 1), (5, 16, 10**9, 5), (1, 8, 1, 1)]
)
def test_spare_threads_train_other_members(members, threads, work, at_once):
    assert side_by_side(members, threads, work) == at_once
