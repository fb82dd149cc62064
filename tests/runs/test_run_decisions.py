"""Baselines and thresholds, against scikit-learn."""

import json
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from safetensors.numpy import save_file
from sklearn import metrics as reference
from trained_runs import run_command

import trainctl
from trainctl import TrainctlError, train
from trainctl.runs.baseline import verdict
from trainctl.runs.evaluate import evaluate_run
from trainctl.sklearn import Classifier
from trainctl.training.ranking import Ranking
from trainctl.training.scoring import Scoring
from trainctl.training.tally import Tally

TWO_CLASS_METRICS = ["accuracy", "f1", "macro_f1", "auc", "average_precision"]


def table(path, count, seed, rare="fraud"):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(count, 3)).round(3), columns=["a", "b", "c"])
    frame["y"] = np.where(1.5 * frame.a + random.logistic(size=count) > 2.6, rare, "ok")
    for label in "bc":
        frame[f"is_{label}"] = 1 * (2 * frame[label] + random.logistic(size=count) > (3 if label == "b" else 4))
    frame["amount"] = (50 + 9 * frame.a + random.normal(size=count)).round(2)
    frame.to_csv(path, index=False)
    return frame


def config(target="y", loss="softmax_cross_entropy", data=None, train=None, **sections):
    targets = [target] if isinstance(target, str) else target
    ignored = [name for name in ("y", "is_b", "is_c", "amount") if name not in targets]
    held_out = {"validation": "valid.csv"} if data is None else data
    return {
        "data": {"source": "table", "train": "train.csv", "target": target, "ignore": ignored} | held_out,
        "network": [{"type": "dense", "units": "auto"}],
        "loss": loss,
        "optimizer": {"type": "adam", "learning_rate": 0.05},
        "train": {"epochs": 4, "threads": 1} | (train or {}),
    } | sections


def best_f1(truth, probabilities):
    precision, recall, _ = reference.precision_recall_curve(np.ravel(truth), np.ravel(probabilities))
    return (2 * precision * recall / (precision + recall).clip(1e-9)).max()


def scores_of(*words):
    return json.loads(run_command("eval", "run", "--json", "--threads", 1, *words).stdout)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_rankings_with_ties(is_weighted):
    random = np.random.default_rng(0)
    truth = 1 * (random.random((200, 3)) < 0.2)
    scores = (truth + random.normal(size=truth.shape)).round(1).astype(np.float32)
    weights = random.integers(0, 4, 200) / 2 if is_weighted else None
    given = {"sample_weight": weights.repeat(3)} if is_weighted else {}
    for positive in (0, 1):
        ranking = Ranking(scores, truth, weights, positive)
        wanted, signed = truth.ravel() == positive, scores.ravel() * (1 if positive else -1)
        assert ranking.auc() == pytest.approx(reference.roc_auc_score(wanted, signed, **given))
        assert ranking.average_precision() == pytest.approx(reference.average_precision_score(wanted, signed, **given))
        every = [reference.f1_score(wanted, signed >= level, **given) for level in np.unique(signed)]
        assert reference.f1_score(wanted, signed > ranking.best_cut(), **given) == pytest.approx(max(every))


@pytest.mark.parametrize("loss", ["softmax_cross_entropy", "sigmoid_cross_entropy"])
def test_the_baseline_of_two_classes_ignores_the_threshold(loss):
    known, new = table("train.csv", 400, 0, "worse"), table("valid.csv", 300, 1, "worse")
    result = train(config(loss=loss, metrics=TWO_CLASS_METRICS, threshold=0.01), "run")
    share, truth = (known.y == "worse").mean(), new.y == "worse"
    expected = {
        "loss": reference.log_loss(truth, np.full(300, share)),
        "accuracy": 1 - truth.mean(),
        "f1": 0,
        "macro_f1": reference.f1_score(truth, truth & False, average="macro"),
        "auc": 0.5,
        "average_precision": truth.mean(),
    }
    assert result.baseline == pytest.approx({f"validation_{name}": value for name, value in expected.items()})
    Path("train.csv").unlink()
    assert scores_of("--data", "valid.csv")["baseline"] == pytest.approx(expected)
    assert "does not beat the baseline on accuracy" in run_command("eval", "run", "--data", "valid.csv").stdout


def test_the_baselines_of_numbers_and_of_labels():
    known, new = table("train.csv", 400, 0), table("valid.csv", 300, 1)
    train(config("amount", "mae"), "run")
    errors = new.amount - known.amount.mean()
    expected = {
        "loss": errors.abs().mean() / known.amount.std(ddof=0),
        "rmse": (errors**2).mean() ** 0.5,
        "mae": errors.abs().mean(),
        "r2": reference.r2_score(new.amount, new.amount - errors),
    }
    assert evaluate_run("run").baseline == pytest.approx(expected, abs=1e-5)

    labels = ["is_b", "is_c"]
    train(config(labels, "sigmoid_cross_entropy", metrics=["accuracy", "auc", "average_precision"]), "labels")
    truth, shares = new[labels].to_numpy().ravel(), np.tile(known[labels].mean(), 300)
    expected = {
        "loss": reference.log_loss(truth, shares),
        "accuracy": 1 - truth.mean(),
        "auc": reference.roc_auc_score(truth, shares),
        "average_precision": reference.average_precision_score(truth, shares),
    }
    assert evaluate_run("labels", data="valid.csv").baseline == pytest.approx(expected)


def test_the_baseline_is_what_a_network_that_gives_the_shares_scores():
    x, y = np.zeros((60, 2), np.float32), np.repeat([0, 1, 2], [10, 30, 20])
    np.savez("data.npz", x=x, y=y)
    loss = {"type": "softmax_cross_entropy", "label_smoothing": 0.1, "class_weight": {"0": 3}}
    metrics = ["accuracy", "macro_recall", "perplexity", {"type": "top_k_accuracy", "k": 2}]
    save_file({"out.bias": np.log(np.array([10, 30, 20], np.float32))}, "shares.safetensors")
    given = config(loss=loss, metrics=metrics, train={"epochs": 0}, init_from={"path": "shares.safetensors"})
    given |= {"data": {"source": "npz", "train": "data.npz"}, "network": [{"type": "dense", "name": "out", "units": 3}]}
    given["init_from"]["match"] = "out.bias"
    train(given, "run")
    evaluation = evaluate_run("run")
    assert evaluation.baseline == pytest.approx(evaluation.metrics, rel=1e-5)


@pytest.mark.parametrize(("frequency", "season"), [("D", 7), ("h", 24), ("B", 5), ("MS", 12), ("YS", 1)])
def test_a_forecasts_baseline_is_the_last_season(frequency, season):
    values = np.random.default_rng(0).normal(100, 5, 120).round(2)
    pd.DataFrame({"day": pd.date_range("1920", periods=120, freq=frequency), "v": values}).to_csv("d.csv", index=False)
    data = {"source": "table", "train": "d.csv", "target": "v", "order_by": "day", "validation": 0.25}
    given = config(loss="mse") | {"data": data | {"forecast": {"history": 4, "horizon": 9}}}
    result = train(given | {"network": ["flatten", {"type": "dense", "units": "auto"}]}, "run")
    ahead = np.arange(1, 10)
    ends = np.arange(89, 111)[:, None]
    errors = values[ends + ahead] - values[ends + ahead - season * np.ceil(ahead / season).astype(int)]
    assert result.baseline["validation_mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)


def test_verdicts():
    assert verdict({"accuracy": 0.8804}, {"accuracy": 0.8792}) == "The model barely beats the baseline on accuracy."
    assert verdict({"test_rmse": 2.0}, {"test_rmse": 1.9}) == "The model does not beat the baseline on test_rmse."
    assert not verdict({"loss": 0.3, "recall": 0.9, "auc": None}, {"loss": 0.5, "recall": 1.0, "auc": 0.5})


@pytest.mark.parametrize("rare", ["fraud", "worse"])
@pytest.mark.parametrize("loss", ["softmax_cross_entropy", "sigmoid_cross_entropy"])
def test_a_threshold_applies_to_the_rarer_class_everywhere(loss, rare):
    _, new = table("train.csv", 400, 0, rare), table("valid.csv", 300, 1, rare)
    result = train(config(loss=loss, threshold=0.2), "run")
    run_command("predict", "run", "--data", "valid.csv", "--out", "found.csv")
    found = pd.read_csv("found.csv")
    assert ((found.prediction == rare) == (found[f"p_{rare}"] > 0.2)).all()
    accuracy = (found.prediction == new.y).mean()
    assert result.record["validation_accuracy"] == pytest.approx(accuracy)
    for scores in (scores_of(), scores_of("--data", "valid.csv")):
        assert scores["confusion_matrix"] == reference.confusion_matrix(new.y, found.prediction).tolist()

    new[found[f"p_{rare}"].between(0.21, 0.49)][:1].to_csv("close.csv", index=False)
    assert f"Example 1: {rare} (" in (said := run_command("explain", "run", "--data", "close.csv").stdout)
    assert f"Score for {rare}" in said or loss == "sigmoid_cross_entropy"
    assert f"'{rare}' is predicted where" in run_command("export", "run", "--out", "model.onnx").stdout
    metadata = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
    assert (metadata["threshold"], metadata["threshold_class"]) == ("0.2", rare)


@pytest.mark.parametrize("weights", ["final", "best"])
def test_f1_is_the_best_threshold_on_the_validation_split(weights):
    _, new = table("train.csv", 400, 0), table("valid.csv", 300, 1)
    labels, rough = ["is_b", "is_c"], {"type": "sgd", "learning_rate": 12}
    result = train(config(labels, "sigmoid_cross_entropy", metrics=["f1"], threshold="f1", optimizer=rough), "run")
    assert result.best_epoch < 4
    found = trainctl.load("run", weights=weights).predict(new)
    best = best_f1(new[labels], found.probabilities)
    assert reference.f1_score(new[labels], found.predictions, average="micro") == pytest.approx(best)
    assert scores_of("--data", "valid.csv", "--weights", weights)["f1"] == pytest.approx(best)
    assert scores_of()["f1"] == pytest.approx(result.record["validation_f1"])
    assert scores_of()["threshold"] == result.threshold


def test_the_rows_that_choose_a_threshold_do_not_flatter_it():
    random, honest, flattered, fresh = np.random.default_rng(0), [], [], []

    def sample():
        truth = 1 * (random.random(100) < 0.15)
        return Tally(scores=truth + random.normal(size=100), truth=truth, guess=truth)

    for _ in range(150):
        tally, new = sample(), sample()
        scoring = Scoring(is_tuned=True).tuned_on(tally)
        for found, own, is_validation in ((honest, tally, True), (flattered, tally, False), (fresh, new, False)):
            guess = scoring.decided(own, is_validation).guess
            found.append(2 * (guess & own.truth).sum() / (guess.sum() + own.truth.sum()))
    assert np.mean(flattered) > np.mean(fresh) + 0.06 and abs(np.mean(honest) - np.mean(fresh)) < 0.03


@pytest.mark.parametrize("data", [{"folds": 3}, {"validation": 0.3}, {"validation": 0.3, "folds": 2}])
def test_folds_refits_and_resuming_keep_the_threshold(data):
    table("train.csv", 400, 0)
    given = config(data=data, train={"refit": "validation" in data}, threshold="f1", metrics=["macro_f1"])
    result = train(given, "run")
    assert 0.1 < result.threshold < 0.5
    assert scores_of("--data", "train.csv")["threshold"] == result.threshold
    assert scores_of("--split", "validation")["macro_f1"] == pytest.approx(result.record["validation_macro_f1"])

    train(given | {"train": given["train"] | {"max_updates": 14}}, "broken")
    resumed = json.loads(run_command("train", "--resume", "broken", "--json").stdout)
    assert (resumed["threshold"], resumed["train_macro_f1"]) == (result.threshold, result.record["train_macro_f1"])
    assert "already finished" in run_command("train", "--resume", "broken").stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": "amount", "loss": "mse", "threshold": 0.3}, "the loss mse predicts no class"),
        ({"data": {}, "threshold": "f1"}, "held-out rows, but there are none"),
        ({"threshold": 1}, "threshold"),
        ({"threshold": "f2"}, "f1"),
    ],
)
def test_a_threshold_that_cannot_apply_is_refused(changes, message):
    table("train.csv", 100, 0), table("valid.csv", 100, 1)
    with pytest.raises(TrainctlError, match=message):
        train(config(**changes), "run")


def test_init_tunes_the_threshold_of_rare_labels_and_an_estimator_may():
    frame = table("all.csv", 400, 0)
    frame.assign(even=frame.a > 0)[["a", "b", "even"]].to_csv("even.csv", index=False)
    frame[["a", "b", "y"]].to_csv("rare.csv", index=False)
    for name in ("even", "rare"):
        run_command("init", "--data", f"{name}.csv", "--out", f"{name}.yaml")
        assert ("threshold: f1" in Path(f"{name}.yaml").read_text()) == (name == "rare")
    x, network = frame[["a", "b"]], [{"type": "dense", "units": "auto"}]
    for overrides, threshold in (([], 0.5), (["threshold=0.2"], 0.2)):
        model = Classifier(network=network, epochs=3, learning_rate=0.05, overrides=overrides, threads=1).fit(
            x, frame.y
        )
        assert ((model.predict(x) == "fraud") == (model.predict_proba(x)[:, 0] > threshold)).all()
