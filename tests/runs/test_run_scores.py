"""A score is of the model and the data that it says it is of."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import trained_runs
from small_runs import classifier, tensors
from trained_runs import fruit, read_csv, run_command, sentences

import trainctl
from trainctl import TrainctlError, train
from trainctl.core.failures import PeerError
from trainctl.runs.evaluate import evaluate_run
from trainctl.runs.observer import Observer
from trainctl.runs.signals import Interrupted

FRUIT = pd.DataFrame(fruit(90))
HIDDEN = {"type": "dense", "name": "hidden", "units": 4, "activation": "tanh"}


def tabular(data, loss="softmax_cross_entropy", epochs=3, **sections):
    network = [HIDDEN, {"type": "dense", "name": "out", "units": "auto"}]
    data = {"source": "table", "target": "kind"} | data
    return {"data": data, "network": network, "loss": loss, "optimizer": "adam", "train": {"epochs": epochs}} | sections


def csv(frame, path="train.csv"):
    frame.to_csv(path, index=False)
    return path


def test_a_share_of_a_changed_file_is_not_scored():
    train(tabular({"train": csv(FRUIT), "validation": 0.2}), "run")
    loss = evaluate_run("run").metrics["loss"]
    shutil.copy("train.csv", "old.csv")
    csv(FRUIT.sort_values("noise"))
    for command in ("eval", "explain"):
        assert "changed since training" in run_command(command, "run", status=2).stderr
    assert "changed since training" in run_command("report", "run").stderr
    assert "changed since training" in Path("run/report.html").read_text()
    assert evaluate_run("run", overrides=["data.train=old.csv"]).metrics["loss"] == loss


def test_a_changed_test_file_is_scored_with_a_warning():
    train(tabular({"train": csv(FRUIT), "test": csv(FRUIT, "test.csv")}), "run")
    shutil.rmtree("run/checkpoints")
    csv(FRUIT[FRUIT.columns[::-1]], "test.csv")
    assert json.loads(run_command("eval", "run", "--json").stdout)["data_changed"] is False
    csv(FRUIT[:50], "test.csv")
    result = run_command("eval", "run", "--json")
    assert json.loads(result.stdout)["data_changed"] is True and "changed since training" in result.stderr


def test_a_run_of_format_1_notices_too():
    shutil.copytree(Path(__file__).parent / "format_1", "kept")
    csv(pd.read_csv("kept/fruit.csv")[::-1], "kept/fruit.csv")
    with pytest.raises(TrainctlError, match="changed since training"):
        evaluate_run("kept/run")


def test_the_model_of_an_earlier_stop_is_not_the_runs(caplog):
    class Crash(Observer):
        def epoch_ended(self, record, is_best):
            raise MemoryError

    train(classifier(train={"max_updates": 2}), "run")
    with pytest.raises(MemoryError):
        train(out="run", resume=True, observer=Crash())
    for words in (["eval"], ["predict", "--data", "data.npz"], ["explain"], ["export", "--out", "a.onnx"]):
        assert "out of date" in run_command(*words, "run", status=2).stderr
    assert "not ended" in run_command("report", "run").stderr
    with pytest.raises(TrainctlError, match="out of date"):
        train(classifier(init_from="run"), "next")
    assert "out of date" in run_command("eval", "run/model.safetensors").stderr
    train(out="run", resume=True)
    assert "out of date" not in run_command("eval", "run").stderr


@pytest.mark.parametrize(("target", "loss"), [("kind", "softmax_cross_entropy"), (["price", "weight"], "mse")])
def test_init_from_brings_the_columns_classes_and_scaling(target, loss):
    train(tabular({"train": csv(FRUIT), "target": target}, loss), "base")
    other = FRUIT[(FRUIT.kind != "apple") & (FRUIT.farm == "south")][FRUIT.columns[::-1]].assign(extra=1.5)
    config = tabular(
        {"train": csv(other, "other.csv"), "target": target[:: -1 if loss == "mse" else 1]}, loss, 0, init_from="base"
    )
    Path("c.yaml").write_text(json.dumps(config))
    assert "Preprocessing from init_from: the columns" in run_command("train", "c.yaml", "--out", "run").stderr
    first, second = (trainctl.load(run).predict(FRUIT) for run in ("base", "run"))
    np.testing.assert_array_equal(first.outputs, second.outputs)
    np.testing.assert_array_equal(first.predictions, second.predictions)


def test_init_from_takes_only_what_the_loaded_tensors_depend_on():
    train(tabular({"train": csv(FRUIT)}), "base")
    other = {"train": csv(FRUIT.replace({"apple": "fig"}).assign(weight=FRUIT.weight + 100), "other.csv")}

    def fitted(**init_from):
        train(tabular(other, epochs=0, init_from={"path": "base", **init_from}), "run", overwrite=True)
        stored = evaluate_run("run").model.preprocessing
        return stored.classes[0], stored.features[0].scale.mean > 200

    assert fitted(match="hidden.*") == ("fig", False)
    assert fitted(preprocessing="refit") == ("fig", True)
    with pytest.raises(TrainctlError, match=r"classes 'apple'.*has 'fig'.*preprocessing: refit"):
        fitted()
    other["label_map"] = {"fig": "apple"}
    assert fitted(match="out.*") == ("apple", True)
    other["ignore"] = "noise"
    with pytest.raises(TrainctlError, match="reads the columns 'noise'"):
        fitted()


def test_init_from_brings_the_vocabulary_to_another_kind_of_file():
    lines = [(label, " ".join(words)) for label, words in sentences(40)]
    Path("train.txt").write_text("".join(f"{label} {text}\n" for label, text in lines))
    network = [{"type": "embedding", "output_dim": 3}, "global_avg_pool", {"type": "dense", "units": "auto"}]
    train(tabular({}, network=network) | {"data": {"source": "lines", "train": "train.txt", "lowercase": True}}, "base")
    other = {
        "train": csv(pd.DataFrame({"note": ["AWFUL so so", "new great"], "kind": ["bad", "good"]})),
        "text_columns": "note",
    }
    train(tabular(other, epochs=0, network=network, init_from="base"), "run")
    first, second = (trainctl.load(run).predict(["The film was AWFUL"]).outputs for run in ("base", "run"))
    np.testing.assert_array_equal(first, second)


def test_init_from_brings_an_arrays_scaling():
    train(classifier(data={"standardize": True}), "base")
    x = np.load("data.npz")["x"]
    np.savez("other.npz", x=x * 2 + 1, y=np.zeros(len(x), int))
    train(classifier(data={"train": "other.npz"}, train={"epochs": 0}, init_from="base"), "run")
    np.testing.assert_array_equal(*(trainctl.load(run).predict(x).outputs for run in ("base", "run")))


def test_frames_train_as_their_csv_does_and_the_run_keeps_them():
    frame = FRUIT.assign(noise=FRUIT.noise.where(FRUIT.noise > 0))
    train(tabular({"train": csv(frame), "test": csv(frame[:9], "test.csv")}), "files")
    config = tabular({"train": frame.convert_dtypes(), "test": frame[:9]})
    train(config, "run", ["train.max_updates=2"])
    train(config, "run", ["train.max_updates=4"], overwrite=True)
    Path("run").rename("moved")
    train(out="moved", resume=True)
    assert all(np.array_equal(tensor, tensors("moved")[name]) for name, tensor in tensors("files").items())
    assert evaluate_run("moved").metrics == evaluate_run("files").metrics
    train("moved/config.yaml", "moved", overwrite=True)
    with pytest.raises(TrainctlError, match=r"data frame data.train, example 3 \(counting from 1\), column 'weight'"):
        train(tabular({"train": frame.assign(weight=[1, 2, "heavy", *range(87)])}), "bad")


@pytest.mark.parametrize(
    ("content", "setting"),
    [
        (FRUIT.replace({"apple": "apple."}).to_csv(index=False).encode(), "label_map={apple.: apple}"),
        (FRUIT.to_csv(index=False).encode("utf-16-le"), "encoding=utf-16-le"),
        (FRUIT.to_csv(index=False, sep="~").encode(), "delimiter='~'"),
        (FRUIT.to_csv(index=False, header=False).encode(), f"columns=[{','.join(FRUIT)}]"),
        (FRUIT.rename(columns={"kind": "truth"}).to_csv(index=False).encode(), "target=truth"),
    ],
    ids=lambda value: value[:8] if isinstance(value, str) else "",
)
def test_advice_on_a_new_file_can_be_followed(content, setting):
    run = trained_runs.classifier()
    Path("new.csv").write_bytes(content)
    said = run_command("eval", run, "--data", "new.csv", status=2).stderr
    assert f"--set data.{setting.partition('=')[0]}=" in said or setting.startswith("delimiter")
    scored = json.loads(run_command("eval", run, "--data", "new.csv", "--set", f"data.{setting}", "--json").stdout)
    assert scored["loss"] == evaluate_run(run, data=csv(FRUIT)).metrics["loss"]
    assert len(run_command("predict", run, "--data", "new.csv", "--set", f"data.{setting}").stdout.splitlines()) == 91


@pytest.mark.parametrize("setting", ["train.epochs=3", "data.ignore=noise", "data.train=other.csv", "data.scale=2"])
def test_other_settings_are_fixed(setting):
    said = run_command("eval", trained_runs.classifier(), "--data", csv(FRUIT), "--set", setting, status=2).stderr
    assert f"--set {setting}" in said


def test_a_file_in_chunks_scores_as_the_split_does():
    train(tabular({"train": csv(pd.DataFrame(fruit(9000)))}, epochs=1), "run")
    split, file = evaluate_run("run"), evaluate_run("run", data="train.csv")
    np.testing.assert_array_equal(file.confusion_matrix(), split.confusion_matrix())
    assert file.confusion_matrix().sum() == 9000 and file.metrics == pytest.approx(split.metrics)
    assert file.tally.truth is None


def test_each_label_of_a_set_has_its_scores():
    frame = FRUIT.assign(kind=FRUIT.kind + "|" + FRUIT.farm)
    train(tabular({"train": csv(frame), "label_separator": "|"}, "sigmoid_cross_entropy", 30), "run")
    model = trainctl.load("run")
    guess = model.predict(frame).predictions[:, model.class_names.index("north")] == 1
    rows = {row["name"]: row for row in json.loads(run_command("eval", "run", "--json").stdout)["labels"]}
    assert list(rows) == ["apple", "melon", "north", "pear", "south"]
    assert rows["north"]["recall"] == pytest.approx(guess[FRUIT.farm == "north"].mean())
    assert rows["north"]["precision"] == pytest.approx((FRUIT.farm == "north")[guess].mean())
    assert "melon" in run_command("eval", "run").stdout
    run_command("report", "run")
    assert "<td>melon</td>" in Path("run/report.html").read_text().replace(' class="text"', "")


def test_kept_columns_and_a_carriage_return_in_a_class():
    rows = [row | {"kind": row["kind"].replace("pp", "p\rp"), "id": f"={n:03}"} for n, row in enumerate(fruit(30))]
    Path("train.json").write_text(json.dumps(rows))
    train(tabular({"train": "train.json", "ignore": "id"}), "run")
    for out in ("a.csv", "a.jsonl", "a.npz"):
        run_command("predict", "run", "--data", "train.json", "--keep", "id", "--out", out)
    found, ids = read_csv("a.csv"), [row["id"] for row in rows]
    assert list(found[0])[:3] == ["id", "prediction", "p_ap\rple"] and [row["id"] for row in found] == [
        f"'{i}" for i in ids
    ]
    assert (
        [json.loads(line)["id"] for line in Path("a.jsonl").read_text().splitlines()]
        == ids
        == np.load("a.npz")["id"].tolist()
    )


def error_classes(base):
    return [base, *(found for kind in base.__subclasses__() for found in error_classes(kind))]


@pytest.mark.parametrize(
    "kind", [*error_classes(TrainctlError), PeerError, Interrupted], ids=lambda kind: kind.__name__
)
def test_errors_survive_pickling(kind):
    arguments = {
        "ExampleError": (3, "is odd"),
        "PeerError": ("odd", 2),
        "DriverError": ("odd", 2),
        "Interrupted": (15, "odd"),
        "DamagedFileError": ("file", "odd"),
        "LocatedError": ("file:3", "odd", ("a", 1)),
        "SettingError": ("odd", ("a", 1)),
    }
    error = kind(*arguments.get(kind.__name__, ("odd",)))
    error.add_note("Try again.")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy), copy.exit_code) == (kind, str(error), vars(error), error.exit_code)
