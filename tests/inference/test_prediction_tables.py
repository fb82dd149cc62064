"""Predictions as Parquet and data frames, and for a run's own splits."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import trained_runs
from trained_runs import dense, fruit, run_command, sentences

import trainctl
from trainctl.inference import prediction_files
from trainctl.inference.model import Model
from trainctl.runs.evaluate import evaluate_run
from trainctl.store.model_file import load_model

COMMON = {"loss": "softmax_cross_entropy", "optimizer": "adam", "train": {"epochs": 2, "threads": 1}}


def predicted(*words):
    return pd.read_csv(io.StringIO(run_command("predict", *words).stdout), keep_default_na=False)


@pytest.mark.parametrize(
    ("name", "file"),
    [("classifier", "fruit.csv"), ("regressor", "fruit.csv"), ("multi_label", "data.npz"), ("tagger", "train.conll")],
)
def test_parquet_and_frames_have_the_columns_of_the_csv(name, file, monkeypatch):
    run = getattr(trained_runs, name)()
    monkeypatch.setattr(prediction_files, "_GROUP_BYTES", 300)
    monkeypatch.setattr(Model, "_capacity", lambda self, is_streamed, steps: 7)
    for _ in range(2):  # it replaces its own result
        run_command("predict", run, "--data", run.parent / file, "--out", "found.parquet")
    written, prediction = pd.read_parquet("found.parquet"), trainctl.load(run).predict(run.parent / file)
    pd.testing.assert_frame_equal(written, predicted(run, "--data", run.parent / file), check_dtype=False)
    pd.testing.assert_frame_equal(written, prediction.to_pandas())
    assert pa.table(prediction) == prediction.to_arrow()


def test_parquet_holds_text_as_it_is_and_spares_other_files():
    run, rows = trained_runs.classifier(), pd.DataFrame(fruit(3)).assign(id=["=1+1", "007", "é"])
    rows.to_parquet("new.parquet"), rows.to_parquet("mine.parquet")
    run_command("predict", run, "--data", "new.parquet", "--keep", "id", "--out", "found.parquet")
    assert pd.read_parquet("found.parquet").id.tolist() == rows.id.tolist()
    run_command("predict", run, "--data", "new.parquet", "--out", "mine.parquet", status=2)
    pd.testing.assert_frame_equal(pd.read_parquet("mine.parquet"), rows)


@pytest.mark.parametrize(("target", "loss"), [("kind", "softmax_cross_entropy"), ("price", "mse")])
def test_out_of_fold_predictions_give_the_runs_scores(target, loss):
    rows = pd.DataFrame(fruit(90)).assign(id=range(90))
    rows.loc[[3, 40], target] = None
    rows.to_csv("d.csv", index=False)
    data = {"source": "table", "train": "d.csv", "target": target, "features": ["weight", "farm"], "folds": 3}
    record = trainctl.train(COMMON | {"data": data, "network": [dense("auto")], "loss": loss}, "run").record
    found = predicted("run", "--split", "validation", "--keep", "id", "--keep", target)
    assert found.id.tolist() == (found.line - 2).tolist() == [row for row in range(90) if row not in (3, 40)]
    pd.testing.assert_frame_equal(found.drop(columns=["id", target]), predicted("run", "--split", "validation"))
    if loss == "mse":
        assert (found.prediction - found.price).abs().mean() == pytest.approx(record["validation_mae"], rel=1e-5)
    else:
        own = [found.at[row, f"p_{kind}"] for row, kind in enumerate(found.kind)]
        assert -np.log(own).mean() == pytest.approx(record["validation_loss"], rel=1e-5)
        second = found[found.fold == 2]
        alone = Model(load_model("run").member(1)).predict(rows.iloc[second.id]).to_pandas()
        np.testing.assert_allclose(second.p_pear, alone.p_pear, rtol=1e-5)


def test_a_taggers_out_of_fold_predictions_have_its_words():
    texts = [words for _, words in sentences(30)]
    Path("d.conll").write_text("\n".join("".join(f"{word}\tL{len(word)}\n" for word in words) for words in texts))
    network = [{"type": "embedding", "output_dim": 6}, dense("auto")]
    trainctl.train(COMMON | {"data": {"source": "conll", "train": "d.conll", "folds": 2}, "network": network}, "run")
    found = predicted("run", "--split", "validation")
    assert found.tokens.str.split().tolist() == texts
    right = [
        tag == f"L{len(word)}"
        for tag, word in zip(*map(str.split, found[["prediction", "tokens"]].add(" ").sum()), strict=True)
    ]
    assert np.mean(right) == pytest.approx(evaluate_run("run").metrics["accuracy"])


@pytest.mark.parametrize("name", ["classifier", "sentiment"])
def test_a_share_that_was_held_out_is_predicted(name):
    run = getattr(trained_runs, name)()
    held, trained = (predicted(run, "--split", split) for split in ("validation", "train"))
    whole = predicted(run, "--data", next(run.parent.glob("*.*")))
    together = pd.concat([held, trained]).sort_values("line", ignore_index=True)
    assert len(held) == evaluate_run(run).examples
    pd.testing.assert_frame_equal(together.drop(columns="line"), whole, atol=1e-6)


def test_predict_takes_a_file_or_a_split():
    run = trained_runs.pictures()
    for words in ([], ["--split", "train", "--data", "x.npz"]):
        assert "either --data" in run_command("predict", run, *words, status=2).stderr
    assert "no test split" in run_command("predict", run, "--split", "test", status=2).stderr
    run_command("predict", run, "--split", "train", "--out", "found.npz")
    assert np.load("found.npz")["example"].tolist() == list(range(1, 91))
