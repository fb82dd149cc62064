"""`order_by` and `forecast`: nothing from the future is in a window or in the scaling."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from data_helpers import NUMBERS, labels, load, stored, values
from trained_runs import read_csv, run_command

import trainctl
from trainctl.core.errors import ConfigError, DataError
from trainctl.data import limits
from trainctl.data.needs import DataNeeds
from trainctl.data.new_data import read_examples
from trainctl.data.settings import Forecast


def days(count=40, **columns):
    """Each row's sales are its number."""
    return pd.DataFrame({"day": pd.date_range("2024-01-01", periods=count), "sales": np.arange(count) * 1.0} | columns)


def series(frame, needs=NUMBERS, **settings):
    frame.to_csv("train.csv", index=False)
    return load("table", "train.csv", needs, **{"target": "sales", "order_by": "day"} | settings)


def ahead(history, horizon=1):
    return {"forecast": Forecast(history=history, horizon=horizon)}


def in_sales(dataset, standardised):
    scale = dataset.preprocessing.target_scales[0]
    return np.round(standardised * scale.std + scale.mean).astype(int).tolist()


def test_rows_are_sorted_and_validation_is_the_last(monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 256)
    frame = days(note=[f"w{row % 3} " * (1 + row % 4) for row in range(40)], size=np.arange(40) % 7)
    settings = {
        "validation": 0.25,
        "text_columns": "note",
        "needs": DataNeeds({"data", "note"}, {"note"}, NUMBERS.outputs),
    }
    ordered, shuffled = series(frame, **settings), series(frame.sample(frac=1, random_state=0), **settings)
    assert in_sales(shuffled, labels(shuffled, "validation").ravel()) == list(range(30, 40))
    assert shuffled.fingerprint() == ordered.fingerprint()
    assert [feature.column for feature in ordered.preprocessing.features] == ["size"]
    assert Path("train.csv").read_text().splitlines()[shuffled.origins["train"].lines[0] - 1].startswith("2024-01-01")


def test_several_columns_give_the_order():
    frame = pd.DataFrame({"year": [2, 1, 2, 1], "month": [1, 10, 2, 9], "sales": [2, 1, 3, 0]})
    dataset = series(frame, order_by=("year", "month"))
    assert in_sales(dataset, labels(dataset).ravel()) == [0, 1, 2, 3]


def test_windows_labels_and_scaling():
    dataset = series(days(), validation=0.25, **ahead(4, 3))
    for split, first, last in (("train", 3, 26), ("validation", 29, 36)):
        ends = range(first, last + 1)
        assert in_sales(dataset, values(dataset, split)[..., 0]) == [list(range(end - 3, end + 1)) for end in ends]
        assert in_sales(dataset, labels(dataset, split)) == [list(range(end + 1, end + 4)) for end in ends]
    changed = series(days(sales=np.r_[np.arange(30), np.full(10, 1e6)]), validation=0.25, **ahead(4, 3))
    assert changed.preprocessing == dataset.preprocessing == stored(dataset)
    np.testing.assert_array_equal(values(changed), values(dataset))


def test_a_row_with_no_target_stays_in_histories_and_is_never_a_label():
    frame = days(8, sales=[0, 1, 2, None, 4, 5, 6, None])
    dataset = series(frame, **ahead(2))
    assert in_sales(dataset, labels(dataset).ravel()) == [2, 4, 5, 6]
    assert in_sales(dataset, values(dataset)[..., 0]) == [[0, 1], [2, 2], [2, 4], [4, 5]]
    (chunk,) = read_examples("train.csv", stored(dataset), labels=False)
    assert chunk.examples.indices.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert np.isnan(values(series(frame, keep_missing=True, **ahead(2)))[1, 1, 0])


def test_classes_are_forecast_too():
    dataset = series(days(6, sales=["a", "b", None, "b", "a", "a"]), DataNeeds(), **ahead(1))
    assert (labels(dataset).tolist(), values(dataset)[:, 0].argmax(1).tolist()) == ([1, 1, 0, 0], [0, 2, 1, 0])
    with pytest.raises(ConfigError, match="must be 1 for classes"):
        series(days(), DataNeeds(), **ahead(1, 2))


@pytest.mark.parametrize("step", ["D", "h", "MS", "ME", "QS", "YS", "W", "B", "bh", "15min"])
def test_an_absent_step_is_a_missing_value_and_no_shift(step):
    whole = days(200, day=pd.date_range("1900-01-01", periods=200, freq=step))
    assert len(series(whole, **ahead(3)).splits["train"]) == 197
    absent = series(whole.drop([50, 51, 120]), **ahead(3))
    histories, ahead_of = in_sales(absent, values(absent)[..., 0]), in_sales(absent, labels(absent).ravel())
    assert dict(zip(ahead_of, histories, strict=True))[53] == [49, 49, 52]
    assert not {50, 51, 120} & set(ahead_of)


def test_times_that_do_not_make_one_series_are_refused_unless_rows_are_the_steps():
    with pytest.raises(DataError, match=r"line 42 \(at 2024-01-01\) has the same time as .*line 2\. A series has"):
        series(pd.concat([days(), days()]), **ahead(2))
    assert len(series(pd.concat([days(), days()]), forecast=Forecast(history=2, step="row")).splits["train"]) == 78
    daily = stored(series(days(), **ahead(2)))
    for step, apart in (("h", "1 hour"), ("W", "7 days")):
        days(day=pd.date_range("2024-01-01", periods=40, freq=step)).to_csv("new.csv", index=False)
        with pytest.raises(DataError, match=f"{apart} after the row before, but the series' step is 1 day"):
            list(read_examples("new.csv", daily, labels=False))


def test_a_date_and_a_time_of_day_order_the_rows_together():
    hours = pd.date_range("2024-01-01", periods=60, freq="h")
    frame = days(60, day=hours.date, time=[f"{hour.hour}:00" for hour in hours])[::-1]
    dataset = series(frame, order_by=("day", "time"), **ahead(1))
    assert in_sales(dataset, labels(dataset).ravel()) == list(range(1, 60))


@pytest.mark.parametrize(
    ("frame", "settings", "message"),
    [
        (
            days(4, day=["2024-01-01", None, "2024-01-03", "2024-01-04"], size=[1, 2, 3, 4]),
            ahead(1),
            "line 3, column 'day' is empty",
        ),
        (days(2, day=["first", "second"], size=[1, 2]), {}, "line 2, column 'day': 'first' is not a date"),
        (days(3), ahead(3), "has 3 rows. A forecast needs 3 rows of history, and 1 row"),
        (days(20), ahead(3, 3) | {"validation": 0.1}, "2 rows of the validation split give nothing"),
        (days(), ahead(3) | {"order_by": None}, "needs `order_by`"),
        (days(), {"order_by": "date"}, "date"),
    ],
)
def test_what_cannot_be_ordered_or_forecast(frame, settings, message):
    with pytest.raises((ConfigError, DataError), match=message):
        series(frame, **settings)


def test_init_finds_the_time_or_says_why_not():
    def written(frame, status=0):
        Path("config.yaml").unlink(missing_ok=True)
        frame.to_csv("a.csv", index=False)
        said = run_command("init", "--data", "a.csv", "--target", "sales", "--forecast", 1, status=status).stderr
        return said if status else yaml.safe_load(Path("config.yaml").read_text())["data"]["order_by"]

    assert written(days(day=np.arange(40) + 45000)) == "day"
    assert written(days(month=np.arange(40) % 12, year=np.arange(40) // 12).drop(columns="day")) == ["year", "month"]
    assert "'day' has dates, mixed with 'soon'" in written(days(day=["soon", *days(39)["day"].astype(str)]), 2)


@pytest.mark.parametrize("horizon", [1, 2])
def test_from_init_to_forecasts(horizon):
    steps = np.arange(400)
    frame = days(400, sales=100 + 30 * np.sin(steps / 2) + np.random.default_rng(0).normal(size=400))
    frame[:300].to_csv("past.csv", index=False), frame[::-1].to_csv("all.csv", index=False)
    history, options = 30, ["--forecast", horizon, "--set", "data.forecast.history=30"]
    run_command("init", "--data", "past.csv", "--target", "sales", *options)
    run_command("train", "config.yaml", "--out", "run")
    said = run_command("predict", "run", "--data", "all.csv", "--keep", "day", "--out", "found.csv").stderr
    assert "not sorted by time" in said
    found = pd.read_csv("found.csv")
    assert list(found) == ["day", *(["prediction"] if horizon == 1 else ["prediction_1", "prediction_2"])]
    assert found["day"].tolist() == frame["day"][history - 1 :].astype(str).tolist()
    errors = found.iloc[-100 - horizon : -horizon, -1].to_numpy() - frame["sales"][-100:]
    assert np.sqrt(np.mean(errors**2)) < 3  # repeating the last value is off by 10, or 20
    np.testing.assert_allclose(
        trainctl.load("run").predict(frame).predictions.reshape(len(found), -1), found.iloc[:, 1:], 1e-5
    )
    scored = json.loads(run_command("eval", "run", "--data", "all.csv", "--json").stdout)
    assert scored["examples"] == 400 - history - horizon + 1
    assert "sales = " in run_command("explain", "run").stdout
    run_command("report", "run")
    run_command("predict", "run", "--data", "all.csv", "--layer", "output", "--out", "layer.csv")
    assert len(read_csv("layer.csv")) == len(found)
