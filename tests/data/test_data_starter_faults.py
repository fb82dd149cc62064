"""`init` and the estimators lose no values, flatter no score, and leave no unused name in what is shared."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from trained_runs import run_command

import trainctl
from trainctl.core.errors import UsageError
from trainctl.sklearn import Regressor
from trainctl.starter import suggest_config

ROWS = 600
RANDOM = np.random.default_rng(0)
X, NOISE = RANDOM.normal(size=(2, ROWS)).round(2)
AMOUNTS, KINDS = RANDOM.uniform(20, 200, ROWS).round(1), RANDOM.integers(0, 4, ROWS)
DAYS, TREND = pd.date_range("2020-01-01", periods=ROWS), (np.arange(ROWS) / 50 + NOISE).round(2)
SECONDS = DAYS.as_unit("s").astype("int64").to_numpy()
IS_ODD = np.arange(ROWS) % 20 == 7


def started(*overrides, targets=("y",), **columns):
    pd.DataFrame(columns).to_csv("d.csv", index=False)
    return yaml.safe_load(suggest_config("d.csv", targets, overrides=overrides))["data"]


@pytest.mark.parametrize("bands", [["<30", "30-60", ">60", ">60"], ["<=50", ">50"] * 2, ["0", "1", "2", "3+"]])
def test_a_few_bands_are_categories(bands, caplog):
    caplog.set_level("INFO")
    cells = np.array(bands)[KINDS]
    assert not started(band=cells, x=X, y=KINDS + X).keys() & {"censored", "ignore", "missing_values"}
    started(x=X, y=cells)
    assert ", ".join(map(repr, sorted(set(bands)))) in caplog.text


def test_a_bound_among_many_numbers_is_censored():
    assert started(a=np.where(IS_ODD, ">200", AMOUNTS.astype(str)), y=X)["censored"] == ["a"]


@pytest.mark.parametrize("cell", ["560+", "over 560", "0.6k", "600,5"])
@pytest.mark.parametrize("name", ["a", "y"])
def test_a_stray_with_a_digit_stops_init(cell, name):
    columns = {"a": X, "y": X} | {name: np.where(IS_ODD, cell, AMOUNTS.astype(str))}
    with pytest.raises(UsageError) as refusal:
        started(**columns)
    assert f"column {name!r} has {cell!r}" in str(refusal.value) and "missing_values" in refusal.value.__notes__[0]
    assert started(f"data.missing_values=[{cell!r}]", **columns)["missing_values"] == [cell]


@pytest.mark.parametrize(
    ("cell", "is_missing"),
    [*((cell, True) for cell in ("-1", "-9", "-999", "9999", "#DIV/0!")), ("-50", False), ("5000", False)],
)
def test_only_customary_placeholders_are_missing(cell, is_missing):
    data = started(a=np.where(IS_ODD, cell, AMOUNTS.astype(str)), y=X + 9)
    assert (cell in data.get("missing_values", ())) == is_missing


def test_minus_one_is_kept_where_it_is_an_outcome():
    assert "missing_values" not in started(x=X, y=np.where(IS_ODD, -1, AMOUNTS))
    assert "missing_values" not in started(a=np.where(IS_ODD, -1, AMOUNTS), y=np.where(X > 0, 1, -1))


def readings(who, kinds=0):
    """Each subject has values of its own, for each kind of row."""
    random = np.random.default_rng(1)
    values = random.normal(size=(who.max() + 1, 2, 8))[who, kinds] + random.normal(0, 0.1, (ROWS, 8))
    return {f"m{place}": column for place, column in enumerate(values.round(3).T)}


def test_subjects_whose_labels_vary_are_groups():
    who = np.arange(ROWS) // 20
    assert started(subject_id=who, **readings(who, KINDS % 2), y=KINDS % 2)["group"] == "subject_id"
    assert started(subject_id=who, x=X, y=X * (-1) ** who + NOISE / 3)["group"] == "subject_id"
    assert "group" not in started(subject_id=who, x=X, y=X + NOISE / 3)


def test_five_subjects_get_a_fold_each():
    who = np.arange(ROWS) // 120
    columns = {**readings(who), "y": np.array(["ill", "well"])[who % 2]}
    data = started(subject=[f"P{n}" for n in who], **columns)
    assert (data["group"], data["folds"]) == ("subject", 5)
    assert "group" not in started(age_group=[f"{n}0s" for n in who], **columns)


@pytest.mark.parametrize(
    "times",
    [
        {"year": DAYS.year, "month": DAYS.month, "day": DAYS.day},
        {"timestamp": SECONDS + AMOUNTS / 1000},
        {"epoch": SECONDS + 17 * KINDS},
        {"period": DAYS.strftime("%Y%m")},
        {"year": (DAYS.year + DAYS.day_of_year / 366).round(3)},
    ],
    ids=" ".join,
)
def test_drift_with_times_in_numbers(times):
    assert np.ravel(started(**times, x=X, y=TREND)["order_by"]).tolist() == list(times)
    assert "order_by" not in started(**times, x=X, y=NOISE)


def test_drift_within_series_or_in_a_second_target():
    shop, day = np.divmod(np.arange(ROWS), 100)
    panel = {"date": DAYS[day], "shop": np.array(list("abcdef"))[shop]}
    assert started(**panel, y=100 * shop + TREND[day] + X / 9)["order_by"] == "date"
    assert "order_by" not in started(**panel, y=100 * shop + X)
    assert started(targets=("a", "y"), date=DAYS, x=X, a=NOISE, y=TREND)["order_by"] == "date"


def test_groups_and_drift_together(caplog):
    assert started(date=DAYS, batch=[f"B{row // 5}" for row in range(ROWS)], x=X, y=TREND)["order_by"] == "date"
    assert "may be worse" not in caplog.text
    who = np.arange(ROWS) % 40
    for overrides, y in ((["data.group=patient"], TREND), ([], TREND + 9 * X[who])):
        caplog.clear()
        assert started(*overrides, date=DAYS, patient=who, x=X, y=y)["group"] == "patient"
        assert "drifts with 'date'. The score is that on new groups" in caplog.text


def fitted(y, **columns):
    frame = pd.DataFrame(columns)
    return Regressor(epochs=15, threads=1, overrides="data.folds=2").fit(frame, y), frame


@pytest.mark.parametrize("step", [1, 5])
def test_an_estimator_keeps_evenly_spaced_numbers(step):
    model, frame = fitted(TREND, dose=np.arange(ROWS) * step, x=X)
    assert model.score(frame, TREND) > 0.8


def test_init_keeps_doses():
    assert "ignore" not in started(dose=np.arange(ROWS) * 5, x=X, y=TREND)


def test_an_estimator_trains_on_rows_with_no_date():
    model, frame = fitted(TREND, date=DAYS.where(np.arange(ROWS) != 3), x=X)
    assert "order_by" in model.config_ and model.score(frame, TREND) > 0.8


def test_an_estimators_error_names_no_file():
    with pytest.raises(UsageError, match=r"^X has no column to predict"):
        fitted(TREND, one=[1] * ROWS)


def config(**data):
    rest = {"network": [{"type": "dense", "units": "auto"}], "loss": "mse", "optimizer": "sgd", "train": {"epochs": 1}}
    return {"data": {"source": "table", "train": "d.csv", "target": "y", "validation": 0.2} | data, **rest}


def test_a_model_file_keeps_only_the_places_of_unused_columns():
    frame = pd.DataFrame(
        {"hiv": KINDS, "x": X, "mrn": np.arange(ROWS) // 2, "ssn": 1, "tel": 2, "v": NOISE, "y": TREND}
    )
    frame.to_csv("d.csv", index=False, header=False)
    result = trainctl.train(config(columns=list(frame), ignore=["hiv", "ssn", "tel"], group="mrn"), "run")
    stored = Path(shutil.copy("run/model.safetensors", "m.safetensors")).read_bytes()
    assert not any(name in stored for name in (b"hiv", b"mrn", b"ssn", b"tel"))
    model = trainctl.load("m.safetensors")
    for rows, header in ((frame, False), (frame, True), (frame.iloc[:, :-1], False), (frame.iloc[:, -2::-1], True)):
        rows.to_csv("new.csv", index=False, header=header)
        np.testing.assert_allclose(model.predict(Path("new.csv")).predictions, model.predict(frame).predictions)
    # The run itself still knows the names.
    assert json.loads(run_command("eval", "run", "--json").stdout)["loss"] == pytest.approx(
        result.record["validation_loss"], rel=1e-5
    )
    assert run_command("predict", "run", "--data", "d.csv", "--keep", "mrn").stdout.startswith("mrn,")


def test_a_report_names_no_group_unread_column_or_starting_run():
    frame = pd.DataFrame({"x": X, "mrn_col": np.arange(ROWS) // 2, "unread_col": KINDS, "kept_col": KINDS, "y": TREND})
    frame.to_csv("d.csv", index=False)
    own = config(group="mrn_col", id_columns="unread_col", categorical="kept_col")
    trainctl.train(own, "base_alice")
    trainctl.train(own | {"init_from": "base_alice"}, "run")
    run_command("report", "run", "--out", "r.html")
    page = Path("r.html").read_text("utf-8")
    assert "kept_col" in page and not any(name in page for name in ("mrn_col", "unread_col", "alice"))


def test_a_lone_model_of_one_column_knows_a_header():
    (frame := pd.DataFrame({"hiv": KINDS, "x": X, "y": TREND})).to_csv("d.csv", index=False, header=False)
    trainctl.train(config(columns=list(frame), ignore=["hiv"]), "run")
    frame[["hiv", "x"]].to_csv("new.csv", index=False)
    model = trainctl.load(shutil.copy("run/model.safetensors", "m.safetensors"))
    np.testing.assert_allclose(model.predict(Path("new.csv")).outputs, model.predict(frame).outputs, rtol=1e-5)
