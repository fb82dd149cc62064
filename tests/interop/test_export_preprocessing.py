"""Exports that take raw columns, run by ONNX Runtime on rows that training never saw, against `predict`."""

import datetime as dt
import importlib.util
import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import trained_runs
from exported_models import assert_as_predicted, exported
from trained_runs import dense, fruit, run_command, write_csv

import trainctl
from trainctl.interop.onnx import operations
from trainctl.interop.onnx.builder import Padded
from trainctl.ir.operations.product import Product

FRUIT = {"source": "table", "features": ["weight", "farm", "noise"]}
TOWNS = ["Oslo", "Genève", "New York", "Straße", "O'Fallon", "a", "A", "x|y (z)", "ガス", "İzmir", "etc.."]
TEXTS = [
    "The film wasn’t great — so-so... “McCoy” paid $3.50, 2² ½!",
    "  ΟΔΟΣ ΑΠΣΑΛΑ Σ. İstanbul's ǅ straße snake_case <unk> x ",
    "नमस्ते दुनिया 日本語のテキスト😀😀ok\tcafé\u00a0e\u0301te\u0301\x1cend\u2003\nAAAbbb111--",
    "",
    " ",
    "a",
]


def train(data, network=None, **sections):
    config = {"data": data, "network": network or [dense("auto")], "optimizer": {"type": "sgd", "learning_rate": 0.05}}
    config |= {"train": {"epochs": 0, "threads": 1}} | ({} if "outputs" in sections else {"loss": "mse"})
    trainctl.train(json.loads(json.dumps(config | sections, default=str)), "run")


def new_fruit():
    return {name: [row[name] for row in fruit(60, seed=1)] for name in FRUIT["features"]}


def test_numbers_gaps_and_dates():
    random, zone = np.random.default_rng(0), dt.timezone(dt.timedelta(hours=5, minutes=30))
    times = [dt.datetime.fromtimestamp(int(own), zone) for own in random.uniform(1.6e9, 1.7e9, 40)]
    rows = [
        {"id": 1e12 + row, "size": row % 7 or -999, "at": at.isoformat(), "day": at.date(), "y": 1e9 + row}
        for row, at in enumerate(times)
    ]
    data = {"source": "table", "train": write_csv("t.csv", rows), "target": "y", "dates": ["at", "day"]}
    train(data | {"missing_values": ["-999"]})
    days = np.array(
        ["1900-03-01", "1969-12-31", "2000-12-31", "2001-01-01", "2024-12-31", "2100-12-31", "NaT"], "M8[s]"
    )
    seconds = (days - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    columns = {"id": 1e12 + np.arange(7), "size": np.array([1, np.nan, -999, 2.5, 3, 4, 5])}
    late = [None if np.isnan(own) else dt.datetime.fromtimestamp(own + 80_000.5, dt.UTC) for own in seconds]
    found = exported()(columns | {"at": seconds + 80_000.5, "day": seconds})["prediction"]
    wanted = trainctl.load("run").predict(columns | {"at": late, "day": days.tolist()}).predictions
    np.testing.assert_allclose(found - 1e9, wanted - 1e9, rtol=1e-5, atol=1e-4)


def test_bins_of_the_hours_get_the_same_bits():
    hours = np.datetime64("2024-01-01T00") + np.arange(240)
    path = write_csv("t.csv", [{"at": f"{at}:00", "y": row} for row, at in enumerate(hours)])
    train(
        {"source": "table", "train": path, "target": "y", "dates": ["at"]},
        [{"type": "quantile_bins", "bins": 128, "min_count": 1}, dense(1)],
    )
    found = exported()({"at": 3600.0 * hours.astype(int)})["prediction"]
    np.testing.assert_allclose(found, trainctl.load("run").predict({"at": hours.tolist()}).predictions, atol=1e-2)


def test_categories_and_ids_are_found_however_they_are_spelled():
    known = {
        "town": [*TOWNS, ""],
        "many": [f"kind {number}" for number in range(70)],
        "code": ["007", "12", "-3", "1.5", "x"],
        "flag": ["yes", "no"],
        "month": ["2024-01", "2024-11"],
        "shop": ["A1", "é 2", "0042", "5"],
    }
    rows = [{name: own[row % len(own)] for name, own in known.items()} | {"y": row} for row in range(140)]
    data = {"source": "table", "train": write_csv("t.csv", rows), "target": "y", "id_columns": ["shop"]}
    shops = {"type": "embedding", "name": "shops", "inputs": ["shop"], "output_dim": 3}
    train(data | {"categorical": list(known)[:-1]}, [shops, {"type": "concat", "inputs": ["data", "shops"]}, dense(1)])

    def respellings(name):
        spellings = [name, name.upper(), name.lower(), name.swapcase(), f"  {name} ", f"{name}.", f"{name}x", name[1:]]
        spellings += f"\t {name}\u00a0 \r\n", f"{name}\tx"
        return [*spellings, unicodedata.normalize("NFD", name), name.replace(" ", "\u00a0"), name.replace(" ", "  ")]

    others = [
        "",
        " ",
        "NA",
        "n/a",
        "Quito",
        "\toslo .",
        "Ｏｓｌｏ",
        "o’fallon",
        "ｶﾞｽ",
        "7",
        "7.0",
        "012",
        "12.00",
        "-3.0",
        "42",
    ]
    others += [
        "1.50",
        "1,5",
        "12,00",
        "1.20e+01",
        "1.25e+01",
        "True",
        "FALSE",
        "1",
        "0",
        "Y",
        "1 Nov 2024",
        "2024-01-01",
        "Jan 2024",
        "9" * 30,
    ]
    answers, model = exported(), trainctl.load("run")
    for column, names in known.items():
        cells = [*(own for name in names for own in respellings(name)), *others]
        columns = {name: [own[0]] * len(cells) for name, own in known.items()} | {column: cells}
        differ = ~np.isclose(answers(columns)["prediction"], model.predict(columns).predictions, atol=1e-3)
        assert np.array(cells)[differ].tolist() == [], column
    blank = {name: [""] for name in known}
    assert_as_predicted(answers(blank), model.predict(blank))


@pytest.mark.parametrize("run", [trained_runs.classifier, trained_runs.binary, trained_runs.regressor])
def test_classes_and_numbers(run):
    assert_as_predicted(exported(run())(new_fruit()), trainctl.load(run()).predict(new_fruit()))


def test_folds_of_several_outputs_with_thresholds_and_intervals():
    rows = [row | {"count": int(row["noise"] > 0), "tags": f"{row['farm']}|{row['kind']}"} for row in fruit(90)]
    outputs = {
        "ripe": {"loss": "softmax_cross_entropy", "threshold": 0.3},
        "tags": {"loss": "sigmoid_cross_entropy", "threshold": 0.6},
        "count": {"loss": "interval"},
        "price": {"loss": "quantile", "target": ["price", "count"]},
    }
    data = FRUIT | {"train": write_csv("t.csv", rows), "folds": 2, "label_separator": "|"}
    network = [dense("auto", name=name, inputs=["data"]) for name in outputs]
    listed = [{"layer": name, "target": name} | own for name, own in outputs.items()]
    train(data, network, outputs=listed, train={"epochs": 1, "threads": 1})
    answers, found = exported()(new_fruit()), trainctl.load("run").predict(new_fruit())
    for name in outputs:
        assert_as_predicted(answers, found[name], f"{name}_")
    assert (answers["ripe_prediction"] != np.array(["no", "yes"])[answers["ripe_probabilities"].argmax(1)]).any()
    assert (answers["count_lower"] == 0).any()


def test_a_formulas_prediction():
    train(FRUIT | {"train": write_csv("t.csv", fruit(20)), "target": "price"}, loss="poisson")
    assert_as_predicted(exported()(new_fruit()), trainctl.load("run").predict(new_fruit()))


def test_arrays_are_scaled():
    x = np.random.default_rng(0).normal(50, 9, size=(20, 3))
    np.savez("d.npz", x=x, y=x[:, :2])
    train({"source": "npz", "train": "d.npz", "scale": 0.1, "standardize": True})
    assert_as_predicted(exported()({"x": x + 1}), trainctl.load("run").predict(x + 1))


@pytest.mark.parametrize(
    "settings",
    [{}, {"lowercase": True, "max_length": 9}, {"tokens": "whitespace"}, {"tokens": "char", "lowercase": True}],
)
def test_tokenizers_give_the_models_own_tokens(settings):
    names = ["note", *(f"note.{feature}" for feature in ("pair", "prefix3", "suffix2", "shape"))]
    data = {"source": "table", "target": "y", "text_columns": ["note"], "min_count": 1, "max_vocabulary": 50}
    data["train"] = write_csv("t.csv", [{"note": text, "size": row, "y": row} for row, text in enumerate(TEXTS)])
    tables = [{"type": "embedding", "name": f"e{at}", "inputs": [own], "output_dim": 4} for at, own in enumerate(names)]
    joined = [{"type": "add", "inputs": [own["name"] for own in tables]}, {"type": "global_avg_pool", "name": "mean"}]
    train(data | settings, [*tables, *joined, {"type": "concat", "inputs": ["mean", "data"]}, dense(1)])
    random, pieces = np.random.default_rng(0), [text[at : at + 6] for text in TEXTS for at in range(0, len(text), 3)]
    answers, model = exported(), trainctl.load("run")
    for texts in ([*TEXTS, *("".join(random.choice(pieces, 3)) for _ in range(200))], [""]):
        columns = {"note": texts, "size": np.zeros(len(texts))}
        assert_as_predicted(answers(columns), model.predict(columns))


def test_lines_of_text():
    texts, run = ["so very great", "", "The film, awful?"], trained_runs.sentiment()
    assert_as_predicted(exported(run)({"text": texts}), trainctl.load(run).predict(texts))


def test_a_tokenizer_replaces_only_its_own_file():
    words = ["export", trained_runs.sentiment(), "--with-preprocessing", "--out", "m.onnx"]
    Path("m.1-text.json").write_text("{}")
    assert "--overwrite" in run_command(*words, status=2).stderr
    assert not Path("m.onnx").exists()
    run_command(*words, "--overwrite")
    run_command(*words)


@pytest.mark.parametrize("options", [[], ["--with-preprocessing"]])
def test_an_export_that_differs_from_predict_is_not_written(options, monkeypatch):
    right = operations.EXPORTERS[Product]

    def wrong(graph, operation):
        return Padded(graph.op("Mul", right(graph, operation).name, graph.number(1.01)))

    monkeypatch.setitem(operations.EXPORTERS, Product, wrong)
    for run in (trained_runs.classifier(), trained_runs.regressor()):
        said = run_command("export", run, *options, "--out", "m.onnx", status=1).stderr
        assert ", line " in said and "but predict gives" in " ".join(said.split())
        assert not list(Path().iterdir())


def test_the_export_says_why_it_was_not_checked(monkeypatch):
    shutil.copy(trained_runs.classifier() / "model.safetensors", ".")
    words = ["export", "model.safetensors", "--with-preprocessing", "--out", "m.onnx"]
    assert "give examples with --data" in run_command(*words).stdout
    assert "on 3 examples" in run_command(*words, "--data", write_csv("new.csv", fruit(3))).stdout
    assert "'weight'" in run_command(*words, "--data", write_csv("new.csv", [{"a": 1, "b": 2}]), status=2).stderr
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install onnxruntime" in run_command(*words).stdout


def test_what_cannot_be_exported_whole_is_refused():
    def refusal(run):
        return " ".join(run_command("export", run, "--with-preprocessing", "--out", "m.onnx", status=2).stderr.split())

    assert "each step of a sequence" in refusal(trained_runs.tagger())
    assert "A forecast" in refusal(Path(__file__).parents[1] / "runs/format_3_forecast/run")
    assert "reads images" in refusal(Path(__file__).parents[1] / "runs/format_3_images/run")
    write_csv("t.csv", [{"prediction": row, "y": row} for row in range(9)])
    train({"source": "table", "train": "t.csv", "target": "y"})
    assert "'prediction' is reserved" in refusal("run")
    assert not Path("m.onnx").exists()
