"""Mistakes that are allowed get a warning, and an example that does not fit is named by its file and line."""

import re
from pathlib import Path

import numpy as np
import pytest
from small_runs import classifier

import trainctl
from trainctl.core.errors import DataError, UsageError
from trainctl.runs.evaluate import evaluate_run


@pytest.mark.parametrize(
    ("shape", "settings", "advice"),
    [
        ((3, 9, 9), {}, ["bytes"]),
        ((9, 9, 3), {"scale": 1, "shape": [9, 9, 3]}, []),
    ],
)
def test_pictures_as_other_libraries_keep_them(caplog, shape, settings, advice):
    np.savez("pictures.npz", x=np.ones((10, *shape), np.uint8), y=np.arange(10) % 2)
    trainctl.train(classifier(data={"train": "pictures.npz", "test": None, **settings}, train={"epochs": 0}))
    assert re.findall("bytes", caplog.text) == advice


@pytest.mark.parametrize(("rows", "warns"), [("1,2\n,\n3,4\n", True), ("1,2\n3,4\n,\n\n", False)])
def test_an_empty_row_that_shifts_the_predictions(caplog, rows, warns):
    Path("train.csv").write_text("a,b,label\n" + "1,2,x\n2,1,y\n" * 5)
    Path("new.csv").write_text("a,b\n" + rows)
    config = classifier(train={"epochs": 0}) | {"data": {"source": "table", "train": "train.csv", "target": "label"}}
    trainctl.train(config, "run")
    assert len(trainctl.load("run").predict(Path("new.csv")).predictions) == 2
    assert ("new.csv, line 3 is blank" in caplog.text) == warns


def test_a_text_that_is_too_short_is_named_by_its_line():
    Path("long.txt").write_text("yes a b c d\nno d c b a\n" * 3)
    Path("short.txt").write_text("yes a b c\n\nno a\n")
    network = [
        {"type": "embedding", "output_dim": 4},
        {"type": "conv1d", "channels": 2, "kernel": 3},
        "global_max_pool",
        {"type": "dense", "units": 2},
    ]

    def train(**files):
        config = classifier(network=network, train={"epochs": 0}) | {"data": {"source": "lines", **files}}
        trainctl.train(config, "run", overwrite=True)

    train(train="long.txt")
    for attempt in (
        lambda: trainctl.load("run").predict(Path("short.txt")),
        lambda: evaluate_run("run", data="short.txt"),
        lambda: train(train="long.txt", test="short.txt"),
        lambda: train(train="short.txt"),
    ):
        with pytest.raises(DataError, match=r"short\.txt, line 3 is too short for layer conv1d1"):
            attempt()


def test_first_words_that_look_like_labels_can_be_kept():
    Path("train.txt").write_text("good good film\nbad bad film\n" * 3)
    network = [{"type": "embedding", "output_dim": 4}, "global_avg_pool", {"type": "dense", "units": 2}]
    config = classifier(network=network, train={"epochs": 0}) | {"data": {"source": "lines", "train": "train.txt"}}
    trainctl.train(config, "run")
    model = trainctl.load("run")
    Path("new.txt").write_text("good film\nbad film\n")
    with pytest.raises(DataError, match="Set `labelled`"):
        model.predict(Path("new.txt"))
    for labelled, texts in (("true", ["film", "film"]), ("false", ["good film", "bad film"])):
        found = model.predict(Path("new.txt"), overrides=[f"data.labelled={labelled}"])
        assert np.array_equal(found.outputs, model.predict(texts).outputs)
    Path("new.txt").write_text("__label__? good film\n__label__? bad film\n")
    assert np.array_equal(model.predict(Path("new.txt")).outputs, model.predict(["good film", "bad film"]).outputs)
    with pytest.raises(UsageError, match=r"pathlib\.Path"):
        model.predict("new.txt")


@pytest.mark.parametrize(("warmup", "warns"), [(9, False), (10, True)])
def test_a_warm_up_that_outlasts_the_run(caplog, warmup, warns):
    schedule = {"type": "constant", "warmup_updates": warmup}
    trainctl.train(classifier(optimizer={"lr_scheduler": schedule}, train={"epochs": 1}))
    assert ("never reaches" in caplog.text) == warns


def test_a_renamed_label_that_training_lacks(caplog):
    Path("train.csv").write_text("a,label\n" + "1,cat\n2,dog\n" * 5)
    data = {"source": "table", "train": "train.csv", "target": "label", "label_map": {"dogg": "wolf"}}
    with caplog.at_level("INFO", "trainctl"):
        trainctl.train(classifier(train={"epochs": 0}) | {"data": data})
    assert "no label 'dogg', which label_map renames. Did you mean 'dog'?" in caplog.text


def test_other_things_where_a_config_or_a_path_belongs():
    trainctl.train(classifier(train={"epochs": 1}), "run")
    for config, advice in (
        ("run", "--resume run"),
        ("data.npz", "init --data data.npz"),
        (classifier(data={"validation": "20%"}), "written like 0.2"),
        (classifier(data={"test": "0.2"}), "only `validation`"),
    ):
        with pytest.raises(UsageError, match=advice):
            trainctl.train(config)
