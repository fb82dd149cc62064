"""The numbers behind a report's charts."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import trained_runs
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve
from trained_runs import dense, run_command

import trainctl
from trainctl.reports.probabilities import calibration
from trainctl.reports.report import build_report
from trainctl.store.folder import find_run


def test_the_curves_are_the_rarer_classs_and_noise_has_no_importance():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"noise": random.normal(size=1500), "signal": random.normal(size=1500)})
    rows["note"] = random.choice(["late again", "all fine"], 1500)
    rows["y"] = np.where(2 * rows.signal + 1.5 * (rows.note < "b") + random.logistic(size=1500) > 3, "fraud", "ok")
    rows[:700].to_csv("train.csv", index=False), (new := rows[700:]).to_csv("test.csv", index=False)
    network = [
        {"type": "embedding", "inputs": ["note"], "output_dim": 2},
        {"type": "global_max_pool", "name": "words"},
        {"type": "concat", "inputs": ["data", "words"]},
        dense("auto"),
    ]
    data = {"source": "table", "train": "train.csv", "test": "test.csv", "target": "y", "text_columns": ["note"]}
    config = {"data": data, "network": network, "loss": "softmax_cross_entropy", "threshold": 0.02}
    trainctl.train(config | {"optimizer": {"type": "adam", "learning_rate": 0.05}, "train": {"epochs": 8}}, "run")
    report, found = build_report(find_run("run")), trainctl.load("run").predict(new).to_pandas()

    curves, truth, said = report.reviews["output"].curves, new.y == "fraud", found.prediction == "fraud"
    assert (curves.name, curves.share) == ("fraud", truth.mean())
    assert curves.average_precision == pytest.approx(reference.average_precision_score(truth, found.p_fraud))
    assert np.trapezoid(*curves.roc.T[::-1]) == pytest.approx(reference.roc_auc_score(truth, found.p_fraud), abs=1e-3)
    expected = reference.recall_score(truth, said), reference.precision_score(truth, said), said[~truth.values].mean()
    assert curves.decided == pytest.approx(expected)
    assert curves.calibration[0, 1] == pytest.approx(truth[found.p_fraud.values < 0.1].mean())

    assert list(report.reviews["output"].importance) == ["signal", "note", "noise"]
    assert abs(report.reviews["output"].importance["noise"]) < 0.01 < report.reviews["output"].importance["note"]
    model, shuffled = trainctl.load("run"), [new.assign(signal=random.permutation(new.signal)) for _ in range(9)]
    loss = np.mean([reference.log_loss(new.y, model.predict(own).probabilities) for own in shuffled])
    assert report.reviews["output"].importance["signal"] == pytest.approx(
        loss - report.evaluation.metrics["loss"], rel=0.15
    )

    run_command("report", "run")
    page = Path("run/report.html").read_text("utf-8")
    for text in ("Precision and recall: fraud", "ROC: fraud", "Calibration: fraud", "does not beat the baseline"):
        assert text in page


def test_calibration_joins_thin_bins():
    random = np.random.default_rng(0)
    probabilities = random.random(400)
    happened = random.random(400) < probabilities**2
    expected = calibration_curve(happened, probabilities, n_bins=10)
    np.testing.assert_allclose(calibration(probabilities, happened).T[::-1], expected)
    few = calibration(probabilities[:15], happened[:15])
    np.testing.assert_allclose(few, [[probabilities[:15].mean(), happened[:15].mean()]])


def test_many_classes_are_calibrated_by_their_guesses():
    run = trained_runs.pictures()
    data = np.load(run.parent / "data.npz")
    found = trainctl.load(run).predict(data["x"])
    expected = calibration(found.probabilities.max(axis=1), found.predictions == data["y"])
    np.testing.assert_allclose(build_report(find_run(run)).reviews["output"].calibration, expected, rtol=1e-5)
