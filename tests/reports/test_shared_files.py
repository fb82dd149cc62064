"""What is made for others to see holds neither the user's folders nor the columns that the run does not read."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from trained_runs import dense, fruit, run_command, write_csv

import trainctl

PEOPLE = pd.DataFrame(fruit(40)).assign(ssn=[f"078-05-{1000 + row}" for row in range(40)])


@pytest.fixture(autouse=True)
def home(monkeypatch):
    Path("home-of-alice").mkdir()
    monkeypatch.chdir("home-of-alice")


def config(**data):
    rest = {"loss": "softmax_cross_entropy", "optimizer": "sgd", "train": {"epochs": 1, "threads": 1}}
    return {"data": {"source": "table", "target": "kind"} | data, "network": [dense("auto")], **rest}


def shared_files(data):
    Path("model.safetensors").write_bytes(Path("run/model.safetensors").read_bytes())
    run_command("report", "run", "--out", "report.html")
    run_command("export", "run", "--out", "model.onnx")
    run_command("explain", "run", "--out", "own.html")
    run_command("explain", "model.safetensors", "--data", Path(data).absolute(), "--out", "new.html")
    names = ("model.safetensors", "report.html", "model.onnx", "own.html", "new.html")
    return b"".join(Path(name).read_bytes() for name in names)


def test_a_tables_folder_and_ignored_columns():
    PEOPLE.rename(columns={"ssn": "social_security"}).to_csv("people.csv", index=False)
    own = config(train="people.csv", test="people.csv", ignore="social_security")
    trainctl.train(own, "base")
    trainctl.train(own | {"init_from": "base"}, "run")
    shared = shared_files("people.csv")
    assert b"people.csv" in shared and b"alice" not in shared and b"social_security" not in shared
    for change in (lambda: write_csv("people.csv", fruit(9, seed=1)), Path("people.csv").unlink):
        change()
        assert "people.csv" in run_command("report", "run", "--out", "report.html").stderr
        page = Path("report.html").read_text("utf-8")
        assert "card notice" in page and "alice" not in page


def test_image_files():
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (12, 4, 4), np.uint8)):
        (folder := Path("images", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    trainctl.train(config() | {"data": {"source": "images", "train": "images"}}, "run", ["train.epochs=0"])
    shared = shared_files("images")
    assert b"Worst mistakes" in shared and b"0.png" in shared and b"alice" not in shared


@pytest.mark.parametrize(
    ("data", "overrides"),
    [
        ({"ignore": ["SSN", "farm", "noise", "price", "ripe"], "categorical": "farm"}, []),
        ({}, ["data.features=[Weight]"]),
    ],
)
def test_a_run_keeps_only_the_columns_of_a_frame_that_it_reads(data, overrides):
    PEOPLE.to_csv("people.csv", index=False)
    trainctl.train(config(train=PEOPLE, test=PEOPLE.assign(phone="555"), **data), "run", overrides)
    for split in ("train", "test"):
        assert list(pd.read_parquet(f"run/frames/{split}.parquet")) == ["weight", "kind"]
    resumed = trainctl.train(out="run", resume=True, overrides=["train.epochs=2"])
    from_file = trainctl.train(
        config(train="people.csv", test="people.csv", **data), None, [*overrides, "train.epochs=2"]
    )
    assert resumed.test == pytest.approx(from_file.test)


def test_a_frames_columns_that_no_layer_reads_are_not_kept():
    network = [{"type": "embedding", "output_dim": 2, "inputs": ["farm"]}, dense("auto")]
    for ids in ("farm", ["farm", "ssn"]):
        trainctl.train(config(train=PEOPLE, id_columns=ids) | {"network": network}, "run", overwrite=True)
        assert list(pd.read_parquet("run/frames/train.parquet")) == ["farm", "kind"]


def test_a_misspelt_column_is_still_an_error():
    with pytest.raises(trainctl.TrainctlError, match="has no column 'snn'"):
        trainctl.train(config(train=PEOPLE, ignore="snn"), "run")


def test_an_estimators_config():
    from trainctl.sklearn import Regressor

    fitted = Regressor(epochs=1, threads=1, overrides="data.folds=2").fit(PEOPLE[["weight", "ssn"]], PEOPLE.price)
    assert "train: table.parquet" in fitted.config_ and "ssn" not in fitted.config_
