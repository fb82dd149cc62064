"""Cells that could be read in two ways get the right value or an error, wherever they stand in a file."""

import datetime as dt
import decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from data_helpers import NUMBERS, cells, examples_from, load, predicted, stored, table, write

from trainctl.core.errors import DataError
from trainctl.data.settings import Forecast
from trainctl.data.sources.frames import MemoryTable
from trainctl.starter import suggest_config

AMOUNTS = np.random.default_rng(0).uniform(0, 3, 40).round(2)


def column(texts, name="x", sep=",", **more):
    return pd.DataFrame({name: texts, **more, "label": np.arange(len(texts)) % 2}).to_csv(index=False, sep=sep)


def kind(dataset):
    return dataset.preprocessing.features[0].__struct_config__.tag


def workbook(*rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells_ in merged:
        book.active.merge_cells(cells_)
    book.save("d.xlsx")
    return "d.xlsx"


@pytest.mark.parametrize("form", ["%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"])
def test_times_written_as_digits_are_not_unix_times(form):
    times = pd.date_range("2022-01-01 05:00", periods=3, freq="37h")
    assert cells(table(column(times.strftime(form)), dates="x"), "x") == list(times.astype(str))


@pytest.mark.parametrize("days", [["01012022", "02012022"], ["20220228", "20220230"]])
def test_eight_digits_that_are_no_iso_date(days):
    with pytest.raises(DataError, match="is a number, not a date"):
        table(column(days), dates="x")


@pytest.mark.parametrize(
    ("objects", "expected", "shown"),
    [
        ([decimal.Decimal("382.177"), decimal.Decimal("980")], "number", ["382.177", "980"]),
        ([decimal.Decimal("382.177"), 980], "number", ["382.177", "980"]),
        ([dt.timedelta(minutes=1), dt.timedelta(hours=1)], "number", ["60", "3600"]),
        ([b"red", b"blue"], "category", ["red", "blue"]),
        (pd.Categorical([0.5, 9.5]), "category", ["0.5", "9.5"]),
    ],
)
def test_a_stored_frame_keeps_its_objects(objects, expected, shown):
    MemoryTable("frame", {"x": objects, "label": [0, 1]}).save("d.parquet")
    dataset = load("table", "d.parquet", target="label")
    assert (kind(dataset), cells(dataset, "x")) == (expected, shown)


def test_a_few_bands_are_categories():
    assert cells(table(column(["<30", "30-60", ">60"])), "x") == ["<30", "30-60", ">60"]
    assert cells(table(column(["<30", "45", ">60"]), censored="x"), "x") == ["30", "45", "60"]


@pytest.mark.parametrize("rows", [40, 20_000])
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda texts: [*texts[:-4], *["64%"] * 4], "%"),
        (lambda texts: [*texts[:-4], *["$1", "¥1"] * 2], "has the unit"),
        (lambda texts: ["-"] * (len(texts) * 6 // 10) + texts[len(texts) * 6 // 10 :], "'-' is not a number"),
    ],
)
def test_what_comes_late_in_a_file_counts_too(change, problem, rows):
    shares = list(map(str, np.random.default_rng(0).random(rows).round(2)))
    with pytest.raises(DataError, match=problem):
        table(column(change(shares), "share_pct", pad="z" * 60), ignore="pad")


@pytest.mark.parametrize("form", [lambda place, x: f"{x * 9:.{1 + place % 2}f}", lambda place, x: f"{x + 1:.3f}"])
def test_amounts_that_parquet_holds_as_text(form):
    texts = [form(place, x) for place, x in enumerate(np.repeat(AMOUNTS.round(1), 2))]
    pd.DataFrame({"x": texts, "label": [0, 1] * 40}).to_parquet("d.parquet")
    found = cells(load("table", "d.parquet", target="label"), "x")
    assert list(map(float, found)) == pytest.approx(list(map(float, texts)), abs=1e-4)


def test_thousands_that_only_fit_the_training_values_as_decimals():
    pipeline = stored(table(column([str(x).replace(".", ",") for x in AMOUNTS], sep=";")))
    with pytest.raises(DataError, match="decimals or thousands"):
        examples_from({"x": ["1.234"]}, pipeline)
    large = table(column([str(x * 1000 + 0.5).replace(".", ",") for x in AMOUNTS], sep=";"))
    assert large.preprocessing.column_values(predicted(large, write("n.csv", "x;z\n1.234;1\n"))[0]) == {"x": "1234"}


def test_shares_and_percentages_are_not_confused():
    with pytest.raises(DataError, match="may be 1% or 100%"):
        predicted(table(column([f"{x * 60:.0f}%" for x in AMOUNTS])), workbook(["x"], [1.0], [1.5]))
    with pytest.raises(DataError, match="in a column of fractions"):
        predicted(table(column(AMOUNTS / 2, "growth %")), write("n.csv", "growth %\n12%\n"))


@pytest.mark.parametrize(
    ("ending", "rows"),
    [
        (",Total,@\n", 40),
        (",,@\n", 40),
        ("Total,-,@\n", 40),
        ("All,,@\n", 40),
        ("Total sales,,@\n", 40),
        ("Total,,@\nAverage,,1.5,3\n", 40),
        ("All,,1,2\n", 41),
        (",,1,2\n", 41),
        ("Average,,1,2\n", 41),
    ],
)
def test_a_last_row_of_sums_is_no_example(ending, rows):
    body = "".join(f"k{place % 2},n{place % 3},{x},{2 * x}\n" for place, x in enumerate(AMOUNTS))
    content = "k,name,x,label\n" + body + ending.replace("@", f"{AMOUNTS.sum()},{2 * AMOUNTS.sum()}")
    assert table(content, NUMBERS).sizes == {"train": rows}


def test_merged_headings_name_the_columns_below_them():
    rows = ["before", None, "after", None, "label"], ["w", "h", "w", "h"], [1, 2, 3, 4, "a"], [5, 6, 7, 8, "b"]
    dataset = load("table", workbook(*rows, merged=["A1:B1", "C1:D1", "E1:E2"]), target="label")
    assert [found.column for found in dataset.preprocessing.features] == ["before w", "before h", "after w", "after h"]
    assert cells(dataset, "after h") == ["4", "8"]


@pytest.mark.parametrize("content", ["name,x\n1,1\n\nNew Shop,\n", 'x\n1\n""\n'])
def test_a_row_whose_input_is_missing_gets_a_prediction(content):
    assert len(predicted(table(column(AMOUNTS)), write("n.csv", content))) == 2


def test_a_forecast_needs_most_of_its_history(caplog):
    series = pd.DataFrame({"day": pd.date_range("2022-01-01", periods=40), "label": AMOUNTS})
    dataset = table(series.to_csv(index=False), NUMBERS, order_by="day", forecast=Forecast(history=6))
    predicted(dataset, write("n.csv", series.drop([37]).to_csv(index=False)))
    assert "1 absent step" in caplog.text
    with pytest.raises(DataError, match="lacks 5 of the last 6 steps"):
        predicted(dataset, write("n.csv", series.drop(range(30, 39)).to_csv(index=False)))


def test_codes_in_parquet_stay_codes():
    pd.DataFrame({"x": ["01234", "90210"] * 2, "label": [0, 1] * 2}).to_parquet("parts", partition_cols=["x"])
    assert cells(load("table", "parts", target="label"), "x") == ["01234", "01234", "90210", "90210"]
    for codes in (pd.Categorical([3, 1]), [-(2**62), 1 - 2**62], [2**62, 12345]):
        pd.DataFrame({"x": codes, "label": [0, 1]}).to_parquet("d.parquet")
        dataset = load("table", "d.parquet", target="label")
        assert (kind(dataset), cells(dataset, "x")) == ("category", list(map(str, codes)))


def test_a_time_that_python_cannot_hold():
    times = pa.array([0, 2**55]).cast(pa.timestamp("ms"))
    pyarrow.parquet.write_table(pa.table({"x": times, "y": [0.5, 1.5]}), "d.parquet")
    with pytest.raises(DataError, match=r"timestamp\[ms\] cannot be read"):
        suggest_config(Path("d.parquet"))
