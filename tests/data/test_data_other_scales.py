"""New data that is written otherwise than training's gives the same result or a message that names the column."""

import json

import numpy as np
import pytest
from data_helpers import NUMBERS, cells, labels, load, predicted, save, stored, table, values, write

from trainctl.core.errors import DataError
from trainctl.data.loading import load_dataset
from trainctl.data.needs import DataNeeds
from trainctl.data.new_data import read_examples
from trainctl.data.settings import DataSettings
from trainctl.store.migrate import load_as_stored, read_pipeline

PEOPLE = range(100, 3000, 50)
FRACTIONS = [n / 100 for n in range(1, 50)]


def column(name, texts):
    return f"{name},label\n" + "".join(f"{text},{n % 2}\n" for n, text in enumerate(texts))


@pytest.mark.parametrize(
    ("name", "trained", "new"),
    [
        ("share_pct", FRACTIONS, ["12%"]),
        ("share", FRACTIONS, ["12%"]),
        ("share", FRACTIONS, [12]),
        ("share", [0.01, 0.5, 0.99], [3.5]),
        ("share", FRACTIONS, ["", "NA", ""]),
        ("share", range(1, 50), [0.12]),
        ("share", range(100), [0.12, 0.5, 0.31]),
        ("share", ["5%", "12%"], [0.12]),
        ("pay", range(30_000, 90_000, 1000), ["45k"]),
        ("pay", range(30_000, 90_000, 1000), [45]),
        ("pay", [f"{n}k" for n in range(30, 90)], [45_000]),
        ("price", range(0, 3000, 50), ["€1.096", "€980"]),
        ("price", range(0, 3000, 50), ["1.096", "980"]),
        ("people", PEOPLE, [500, 10**9]),
        ("people", PEOPLE, [500, -(10**6)]),
        ("people", PEOPLE, [500, 0.5]),
        ("size", ["3.5", "4.5"], ["<NA>"]),
    ],
)
def test_another_scale_is_named(name, trained, new, caplog):
    data = table(column(name, trained))
    caplog.clear()
    try:
        predicted(data, write("new.csv", column(name, new)))
    except DataError as error:
        assert f"column '{name}'" in str(error)
    else:
        assert f"column '{name}'" in caplog.text


@pytest.mark.parametrize("draw", ["normal", "lognormal", "uniform", "poisson", "exponential"])
def test_more_of_the_same_draws_no_warning(draw, caplog):
    random = getattr(np.random.default_rng(0), draw)
    data = table(column("x", random(size=500).round(4)))
    for count in (1, 3, 500):
        predicted(data, write("new.csv", column("x", random(size=count).round(4))))
    assert not caplog.text


def test_a_percent_sign_is_harmless_where_training_had_percentages():
    data = table(column("share_pct", [12, 40]))
    assert predicted(data, write("new.csv", column("share_pct", ["12%"])))[0] == values(data)[0]


def test_targets_and_arrays_are_held_to_their_range_too(caplog):
    data = table("x,label\n" + "".join(f"1,{n}\n" for n in PEOPLE), NUMBERS)
    list(read_examples(write("new.csv", "x,label\n1,500000\n"), stored(data), labels=True))
    assert "line 2, column 'label': 500000: far outside" in caplog.text
    x = np.random.default_rng(0).random((50, 4))
    data = load("npz", save(x=x, y=np.arange(50) % 2))
    for scale, message in [(255, "far outside"), (1e-3, "far smaller")]:
        caplog.clear()
        predicted(data, save("new.npz", x=x * scale))
        assert "input 'data'" in caplog.text and message in caplog.text


def test_units():
    data = table(column("speed", ["74.5 km/h", " km/h", "25.5km/h", "50"]), units={"speed": "km/h"})
    assert cells(data, "speed") == ["74.5", "50", "25.5", "50"]
    with pytest.raises(DataError, match="column 'speed': '40 mph' has the unit 'mph'"):
        predicted(data, write("new.csv", "speed\n40 mph\n"))


def test_a_class_called_na(caplog):
    content = "x,label\n1,EU\nNA,NA\n3,APAC\n"
    assert table(content).preprocessing.classes == ["APAC", "EU"]
    assert "'NA', which `missing_values` lists, is no class" in caplog.text
    assert table(content, label_map={"NA": "NA"}).preprocessing.classes == ["APAC", "EU", "NA"]


def test_ignored_labels_are_counted_without_their_padding(caplog):
    load("npz", save(x=np.ones((4, 2)), y=[-1, 0, 1, -1]))
    assert "2 of 4 labels are -1" in caplog.text
    load("npz", save(x=np.ones((2, 3, 1)), y=[[0, -1, -1], [1, -1, 0]], lengths=[1, 3]))
    assert "1 of 4 labels are -1" in caplog.text


@pytest.mark.parametrize(
    ("source", "trained", "new"),
    [
        ("lines", "a one two\nb two\n", "one\n\ntwo\n"),
        ("conll", "one A\ntwo B\n", "one two\n\ntwo one one\n"),
        ("table", "x,label\n1,a\n2,b\n", "x\n\n2\n"),
        ("table", "x,label\n1,a\n2,b\n", "x,z\nx,z\n2,1\n"),
        ("table", "x,label\n1,a\n2,b\n", '{"x": 1}\n\n{"x": 2}\n'),
    ],
)
def test_a_line_without_an_example_shifts_nothing_in_silence(source, trained, new, caplog):
    data = load(source, write("train", trained), **{"target": "label"} if source == "table" else {})
    predicted(data, write("end", new.splitlines(keepends=True)[0] + new.splitlines()[-1] + "\n\n\n"))
    assert "blank" not in caplog.text
    predicted(data, write("new", new))
    assert caplog.text.count("new, line 2 is blank") == 1


@pytest.mark.parametrize("dims", [(3,), (5, 3), (3, 2, 4)])
def test_standardize(dims):
    random, axis = np.random.default_rng(0), 1 if len(dims) == 3 else -1
    x = np.moveaxis(np.moveaxis(random.normal(size=(40, *dims)), axis, -1) * [1, 1000, 0] + [1e6, 0, 7], -1, axis)
    y, lengths = random.normal(500, 50, (40, 2)), random.integers(1, 6, 40)
    more = {"lengths": lengths} if len(dims) == 2 else {}
    if more:
        x[np.arange(5) >= lengths[:, None]] = np.nan
    data = load("npz", save(x=x, y=y, **more), NUMBERS, standardize=True, validation=0.25)
    training = data.splits["train"].indices
    rows = np.moveaxis(x[training], axis, -1).reshape(-1, 3)
    expected = (np.moveaxis(x, axis, -1) - np.nanmean(rows, 0)) / np.where([1, 1, 0], np.nanstd(rows, 0), 1)
    expected = np.nan_to_num(np.moveaxis(expected, -1, axis))
    np.testing.assert_allclose(values(data), expected[training], atol=1e-5)
    np.testing.assert_allclose(predicted(data, "data.npz")[0], expected[0][: lengths[0] if more else None], atol=1e-5)
    np.testing.assert_allclose(labels(data), (y[training] - y[training].mean(0)) / y[training].std(0), atol=1e-5)
    np.testing.assert_allclose(stored(data).target_mean, y[training].mean(0))


FORMAT_1_OF_LONG_NUMBERS = json.dumps(
    {
        "version": 1,
        "layout": {
            "format": "table",
            "targets": "classes",
            "roles": [
                {"column": "x", "kind": "number", "decimal": "."},
                {"column": "e", "kind": "number", "decimal": "."},
                {"column": "label", "kind": "class"},
            ],
            "usual_delimiter": ",",
            "missing_values": ["", "NA", "N/A", "NaN", "null", "?"],
        },
        "inputs": {"data": {"kind": "vector", "dims": [2], "ragged": False, "vocabulary": None}},
        "vocabularies": {},
        "features": [
            {"column": "x", "mean": 1000000.4271428571, "std": 0.2851148473836966},
            {"column": "e", "mean": -1000000.4271428569, "std": 0.285114847342395},
        ],
        "output_size": 2,
        "classes": ["0", "1"],
        "target_scales": None,
    }
)


def test_a_run_of_format_1_still_knows_its_long_numbers():
    """The digest is the one that such a run stored."""
    numbers = [1e6 + n / 7 % 1 for n in range(300)]
    path = write("long.csv", "x,e,label\n" + "".join(f"{x!r},{-x:.18e},{n % 2}\n" for n, x in enumerate(numbers)))
    settings = DataSettings(source="table", train=path, target="label")
    dataset = load_as_stored(settings, DataNeeds(), read_pipeline(FORMAT_1_OF_LONG_NUMBERS))
    assert dataset.fingerprint()["train inputs"] == "bdb7f7f167a807452032ebc65da3fcfe"
    assert load_dataset(settings, DataNeeds()).fingerprint()["train inputs"] != dataset.fingerprint()["train inputs"]
