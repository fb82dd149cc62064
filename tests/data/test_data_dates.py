"""`data.dates`: a date reads alike however it was saved, and becomes a trend and places in cycles."""

import numpy as np
import pandas as pd
import pytest
import yaml
from data_helpers import NUMBERS, cells, examples_from, load, predicted, stored, table, values, write

from trainctl.core.errors import ConfigError, DataError
from trainctl.data import limits
from trainctl.data.dates import parse
from trainctl.starter import suggest_config

TIMES = pd.Series(pd.to_datetime(["2024-03-01 14:30", "2023-12-31 00:00", None, "2024-09-13 09:05"]))


def dated(column, **settings):
    pd.DataFrame({"when": column, "label": range(len(column))}).to_csv("train.csv", index=False)
    return load("table", "train.csv", NUMBERS, target="label", dates="when", **settings)


def new(dataset, *column):
    rows = predicted(dataset, write("new.csv", "when;x\n" + "".join(f"{cell};1\n" for cell in column)))
    return [dataset.preprocessing.column_values(row)["when"] for row in rows]


@pytest.mark.parametrize(
    "format",
    [
        *("%Y-%m-%dT%H:%M", "%Y-%m-%dT%H:%M:%S.000Z", "%Y-%m-%d %H:%M:%S+02:00", "%Y-%m-%d %H:%M:%S -0500"),
        *("%Y/%m/%d %H:%M", "%Y%m%dT%H%M%S", "%d.%m.%Y %H:%M", "%d/%m/%y %H:%M", "%-m/%-d/%Y %-I:%M %p"),
        *("%d-%b-%y %H:%M", "%B %-d, %Y at %I:%M %p", "%a, %d %b %Y %H:%M:%S GMT", " %Y-%m-%d %H:%M:%S UTC "),
    ],
)
def test_spellings_read_alike(format):
    np.testing.assert_array_equal(values(dated(TIMES.dt.strftime(format))), values(dated(TIMES)))


@pytest.mark.parametrize(
    "cell",
    ["2024-01", "Jan 2024", "2024Q1", "2024", "20240101", "1st January 2024", "1704067200", "1704067200000", "1/1/24"],
)
def test_coarse_dates_and_counts_of_seconds(cell):
    assert new(dated(["2023-01-01", "2024-06-13"]), cell) == ["2024-01-01"]


@pytest.mark.parametrize(
    "cell", ["2023-02-29", "14:30", "3 4", "12.5", "May", "2024-01-01 25:00", "1 2 2024", "x" * 999]
)
def test_what_is_no_date(cell):
    assert parse(cell, True) is None


def test_typed_timestamps_read_as_their_text():
    expected, frame = dated(TIMES), pd.DataFrame({"when": TIMES, "label": range(4)})
    frame.to_excel("a.xlsx", index=False)
    frame.to_json("a.json", orient="records", date_format="iso")
    frame.assign(when=TIMES.dt.tz_localize("Asia/Tokyo").dt.as_unit("ns")).to_parquet("a.parquet")
    for path in ("a.xlsx", "a.json", "a.parquet"):
        np.testing.assert_array_equal(
            values(load("table", path, NUMBERS, target="label", dates="when")), values(expected)
        )
    np.testing.assert_array_equal(examples_from(frame, stored(expected)).inputs["data"].values, values(expected))


def test_the_features():
    dataset = dated(TIMES)
    seconds = np.array([time.timestamp() for time in TIMES.dropna()])
    places = np.array([60 / 366, 4 / 7, 14.5 / 24])  # of the first: a Friday
    cycles = [(places - 0.5) * 12**0.5, 2**0.5 * np.sin(2 * np.pi * places), 2**0.5 * np.cos(2 * np.pi * places)]
    expected = [(seconds[0] - seconds.mean()) / seconds.std(), *np.stack(cycles, axis=1).ravel()]
    np.testing.assert_allclose(values(dataset)[0], expected, atol=1e-6)
    assert not values(dataset)[2].any()
    assert cells(dataset, "when") == ["2024-03-01 14:30:00", "2023-12-31", "(missing)", "2024-09-13 09:05:00"]
    assert dated(TIMES.dt.date).preprocessing.features[0].cycles == ["year", "week"]


def test_offsets_move_to_the_training_clock():
    dataset = dated(["2024-07-01T12:00+02:00", "2024-01-01T00:00+01:00"])
    assert new(dataset, "2023-12-31T23:00Z", "2024-01-01 00:00 +0100") == ["2024-01-01 01:00:00"] * 2
    with pytest.raises(DataError, match=r"'2024-01-01 08:00' has no offset.*`time_zone`"):
        new(dataset, "2024-01-01 08:00")
    zoned = dated(["2024-07-01T12:00+02:00", "2024-01-01T00:00+01:00"], time_zone="Europe/Oslo")
    assert new(zoned, "2024-01-01 08:00", "2024-07-01 08:00") == new(zoned, "2024-01-01 07:00Z", "2024-07-01 06:00Z")


def test_one_cell_decides_the_order_for_the_whole_column(monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 256)
    dataset = dated(["1/1/2024"] * 200 + ["3/1/2024"] * 200 + ["13/1/2024"])
    assert cells(dataset, "when")[200] == "2024-01-03"
    assert new(dataset, "4/1/2024") == ["2024-01-04"]
    assert new(dataset, "1/4/2024", "1/14/2024") == ["2024-01-04", "2024-01-14"]
    assert new(dataset, *["1/4/2024"] * 500, "1/14/2024")[0] == "2024-01-04"
    with pytest.raises(DataError, match="'1/14/2024' has the month first, but the column is read with the day first"):
        new(dataset, "14/1/2024", "1/14/2024")


def test_an_unclear_order_is_asked_for():
    with pytest.raises(DataError, match=r"line 2, column 'when': '3/1/2024' may have the day or the month first"):
        dated(["3/1/2024", "4/1/2024"])
    assert new(dated(["3/1/2024", "4/1/2024"], day_first=False), "5/1/2024", "2024-01-05") == [
        "2024-05-01",
        "2024-01-05",
    ]
    assert cells(dated(["03.01.2024", "04.01.2024"]), "when") == ["2024-01-03", "2024-01-04"]
    assert new(dated(["1/13/2024", "2/13/2024"]), "03.01.2024") == ["2024-01-03"]


def test_mistakes_are_named():
    with pytest.raises(DataError, match="line 3, column 'when': 'soon' is not a date"):
        dated(["2024-01-01", "soon"])
    with pytest.raises(DataError, match="'45292' is a number, not a date"):
        dated(["2024-01-01", "45292"])
    with pytest.raises(DataError, match="names its time zone, CST"):
        dated(["2024-01-01 09:00 CST"])
    with pytest.raises(ConfigError, match="also listed under `ignore`"):
        table("when,x,label\n2024-01-01,1,a\n", dates="when", ignore="when")


def test_init_knows_dates_by_their_content():
    months = pd.date_range("2020-01-01", periods=36, freq="MS")
    columns = {"a": months.strftime("%-m/%-d/%Y"), "b": months.strftime("%Y%m%d"), "c": months.strftime("%b %Y")}
    others = {"version": [f"1.{n % 3 + 1}.10" for n in range(36)], "year": months.year, "y": np.sin(np.arange(36))}
    pd.DataFrame(columns | others).to_csv("sales.csv", index=False)
    data = yaml.safe_load(suggest_config("sales.csv", ["y"]))["data"]
    assert (data["dates"], data["day_first"]) == (["a", "b", "c"], False)
