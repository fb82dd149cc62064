"""A few Python values skip the file readers, and must get the same answers, errors and warnings all the same."""

import copy
import datetime as dt
import json
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import trained_runs as runs

import trainctl
from trainctl.core.errors import UsageError
from trainctl.data import plain_values
from trainctl.data.new_data import chunk_from
from trainctl.store.model_file import load_model

PLAIN = {
    "area": [55.5, 120, None, np.float64(80), float("nan")],
    "share": [0.25, 1, True],
    "rate": [None, 12.0, "12%"],
    "town": ["Oslo", " oslo", "Genève", None, "NA"],
    "floor": [1, "02", 3],
    "agent": ["7", 8, "009"],
    "listed": ["2021-03-04", "2022-12-31 23:59", "2020-02-29T01:02:03", None, dt.date(2021, 1, 1)],
}
ODD = [
    *(1e9, -1e300, float("inf"), 10**400, -999, 0, 1e-3, 2.5, False, np.float32(0.1), [1], {"a": 1}, b"1"),
    *(
        "",
        "1,5",
        "1.234",
        "large",
        "Quito",
        "\0",
        "\ud800",
        "3/4/2021",
        "2021-02-30",
        "2021-03-04T10:00Z",
        "0000-01-01",
    ),
    *(dt.datetime(2021, 3, 4, 5, 6, 7, 8), dt.datetime(2021, 3, 4, 5, tzinfo=dt.UTC), 20210304),
]


def outcome(read, caplog):
    caplog.clear()
    try:
        inputs = read()
    except UsageError as error:
        return str(error)
    return {name: (own.values.tobytes(), own.shape, own.scale) for name, own in inputs.items()}, list(caplog.messages)


def compare(pipeline, cases, caplog, monkeypatch):
    """Returns how many cases never reached the file readers."""
    caplog.set_level(logging.INFO, "trainctl")
    asked, reader = [], plain_values.plain_reader(pipeline)

    def general(data, own=pipeline):
        asked.append(data)
        return chunk_from(data, own)

    monkeypatch.setattr(plain_values, "chunk_from", general)
    for data in cases:
        expected = outcome(lambda data=data: chunk_from(data, pipeline).examples.inputs, caplog)
        assert outcome(lambda data=data: reader(data) or general(data).examples.inputs, caplog) == expected, data
    return len(cases) - len(asked)


def test_any_rows_get_the_inputs_errors_and_warnings_of_the_file_readers(caplog, monkeypatch):
    random, rows = np.random.default_rng(0), []

    def one_of(values):
        return values[random.integers(len(values))]

    def row(odd=0.0):
        cells = {name: one_of(ODD if random.random() < odd else own) for name, own in PLAIN.items()}
        return cells | ({} if odd else {"rate": "12%"})

    pipeline = load_model(runs.flats()).preprocessing
    for count in random.choice([1, 1, 2, 3, 5], 300):
        given = [row(odd=0.12 / count) for _ in range(count)]
        columns = {name: [own[name] for own in given] for name in PLAIN}
        rows.append(one_of([given, given, given[0], columns, pd.DataFrame(columns, dtype=object)]))
    rows += [[row() | {name: cell}] * count for name in PLAIN for cell in ODD for count in (1, 3)]
    first = row()
    rows += [[], {}, [{}], [first, 1], first | {"extra": [1, 2]}, [first | {" area": 1}], [first, {"area": 3.0}]]
    rows += [{name.upper(): cell for name, cell in first.items()}, {"area": 50}, [first | {1: 2}]]
    for values in (
        [60, 70],
        np.float32([60.1, 1e30]),
        np.ones((2, 1)),
        np.arange(2).astype("M8[ns]"),
        [1],
        np.array(1),
    ):
        rows += [{own: [cell] * 2 for own, cell in first.items()} | {name: np.asarray(values)} for name in PLAIN]
    frame = pd.DataFrame([first | {"listed": "2021-03-04"}, first | {"area": None, "listed": None, "floor": None}])
    rows += [
        frame,
        frame.convert_dtypes(),
        frame.astype("category"),
        frame.set_index("agent"),
        frame[:0],
        frame.iloc[0],
    ]
    compare(pipeline, rows, caplog, monkeypatch)
    without_unit = [found for found in pipeline.features if found.column != "rate"]
    plain = [[row()] for _ in range(50)] + [[row(), row() | {"area": 90.0}, row()] for _ in range(20)]
    assert compare(plain_values.replace(pipeline, features=without_unit), plain, caplog, monkeypatch) == 70


@pytest.mark.parametrize("settings", [{}, {"standardize": True, "scale": -0.1}])
def test_any_arrays_do_too(settings, caplog, monkeypatch):
    random = np.random.default_rng(0)
    np.savez("data.npz", x=random.uniform(50, 90, (20, 4)).astype("f4"), y=np.arange(20) % 2)
    config = {"data": {"source": "npz", "train": "data.npz", **settings}, "network": [runs.dense(2)]}
    trainctl.train(config | {"loss": "softmax_cross_entropy", "optimizer": "sgd", "train": {"epochs": 0}}, "run")
    pipeline, x = load_model("run").preprocessing, random.uniform(50, 90, (3, 4))
    plain = [x, x[:1], x.astype("f4"), x.astype("u1"), x.tolist(), np.asfortranarray(x)]
    assert compare(pipeline, plain, caplog, monkeypatch) == len(plain)
    odd = [np.where(x == x.max(), cell, x) for cell in (np.nan, np.inf, -1e39, 1e4, 1e-3, 0)]
    odd += [x / 1000, x * 0, x[0], x[:0], x[:, :3], x[:, None], x.astype(">f4"), x.astype(str), [[1], [1, 2]], []]
    compare(pipeline, odd, caplog, monkeypatch)


@pytest.mark.parametrize("count", [1, 2, 7, 64, 65, 300])
def test_rows_from_python_get_the_bits_of_their_file(count):
    rows, model = runs.fruit(count, seed=1), trainctl.load(runs.classifier())
    rows = json.loads(json.dumps(rows, default=float))
    Path("new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    found, expected = model.predict(rows), model.predict(Path("new.jsonl"))
    for field in ("predictions", "probabilities", "outputs"):
        np.testing.assert_array_equal(getattr(found, field), getattr(expected, field), strict=True)
    powers = np.exp(found.outputs.astype(np.float64))
    np.testing.assert_allclose(found.probabilities, powers / powers.sum(1, keepdims=True), rtol=2e-6)


def test_results_outlast_later_calls_and_threads_do_not_mix_theirs():
    model, x = trainctl.load(runs.multi_label()), np.random.default_rng(0).normal(size=(300, 3))
    expected = model.predict(x).outputs
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(model.predict, x[:, None]))
    np.testing.assert_allclose([own.outputs[0] for own in found], expected, atol=1e-5)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(twin.predict(x[:1]).outputs, found[0].outputs)
