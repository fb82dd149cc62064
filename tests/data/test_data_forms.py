"""The same cells give the same model as CSV, Parquet, a workbook, JSON or a data frame."""

import contextlib
import datetime
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from data_helpers import SIGMOID, cells, examples_from, labels, load, predicted, stored, table, values, write

from trainctl.core.errors import DataError, UsageError
from trainctl.data import limits
from trainctl.data.new_data import read_examples
from trainctl.data.sources.frames import MemoryTable

FRAME = pd.DataFrame(
    {
        "mass": [3750.0, 1.096, None, 0.1],
        "count": [1, 20, 300, 12345678901],
        "town": ["Zürich", "Oslo", None, "Oslo"],
        "code": [12, 7, 12, 7],
        "day": pd.to_datetime(["2024-01-31", "2024-02-01", "2024-01-31", None]),
        "open": [True, False, True, True],
        "label": [1, 0, 1, 2],
    }
)
WRITERS = {
    "parquet": lambda path: FRAME.set_axis([9, 4, 7, 1]).to_parquet(path),
    "typed parquet": lambda path: (
        FRAME.convert_dtypes().astype({"town": "category"}).to_parquet(path, row_group_size=1)
    ),
    "workbook": lambda path: FRAME.to_excel(path, index=False, engine="openpyxl"),
    "workbook with an index, off the corner": lambda path: FRAME.to_excel(
        path, startrow=2, startcol=1, engine="openpyxl"
    ),
    "array": lambda path: FRAME.astype({"day": str}).replace("NaT", None).to_json(path, orient="records", indent=2),
    "stored frame": lambda path: MemoryTable("the frame", FRAME).save(str(path)),
}


@pytest.mark.parametrize("form", WRITERS)
def test_every_form_gives_the_same_examples(form):
    clean = table(FRAME.to_csv(index=False), categorical="code")
    WRITERS[form](path := Path("table.xlsx" if "workbook" in form else "table"))
    other = load("table", str(path), target="label", categorical="code")
    np.testing.assert_array_equal(values(other), values(clean))
    np.testing.assert_array_equal(labels(other), labels(clean))
    np.testing.assert_array_equal(predicted(clean, path), values(clean))
    np.testing.assert_array_equal(predicted(other, "train.csv"), values(clean))


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame,
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.convert_dtypes().astype(object),
        lambda frame: frame.astype({"mass": "float32", "town": "category", "code": float}),
        lambda frame: frame.set_index("town"),
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.convert_dtypes().to_dict("records"),
    ],
)
def test_a_frame_reads_as_its_csv_does(change, caplog):
    clean = table(FRAME.to_csv(index=False), categorical="code")
    caplog.clear()
    np.testing.assert_array_equal(examples_from(change(FRAME), stored(clean)).inputs["data"].values, values(clean))
    assert not caplog.text


def test_one_row_of_a_frame():
    clean = table(FRAME.to_csv(index=False))
    np.testing.assert_array_equal(examples_from(FRAME.iloc[1], stored(clean)).inputs["data"].values, values(clean)[1:2])


def test_truth_values_are_one_class_in_any_form():
    data = table("x,label\n1,True\n2,False\n", test=write("test.jsonl", '{"x": 1, "label": true}\n'))
    assert labels(data, "test").tolist() == [1]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save("book.xlsx")
    return "book.xlsx"


def test_sheets(caplog):
    caplog.set_level("INFO")
    rows = [["Report"], [], ["x", "label"], [1, "a"], [], [3, "b"]]
    path = workbook(hidden=[["x"]], first=rows, Second=[["x", "label"], [5, "a"], [7, "b"]])
    assert cells(load("table", path, target="label"), "x") == ["1", "3"]
    assert "the first of the sheets 'first', 'Second'" in caplog.text
    for sheet in ("second", "2"):
        assert cells(load("table", path, target="label", sheet=sheet), "x") == ["5", "7"]
    with pytest.raises(DataError, match=r"no sheet 'third'.*'first', 'Second'"):
        load("table", path, target="label", sheet="third")


def test_a_workbooks_fault_is_named_by_row_and_column():
    rows = [[], ["x", "label"], [1, "a"], [2, "a"], [datetime.date(2024, 1, 2), "b"]]
    with pytest.raises(DataError, match=r"book.xlsx, row 5, column 'x': '2024-01-02' is not a number"):
        load("table", workbook(only=rows), target="label")


@pytest.mark.parametrize(
    ("written", "settings", "read"),
    [
        ([340, "1.370"], {}, None),
        ([2.5, "1.370"], {}, None),
        (["2,5", 1.096], {}, ["2.5", "1.096"]),
        ([340, "1.370"], {"decimal": ","}, ["340", "1370"]),
        ([340, "1.370"], {"decimal": "."}, ["340", "1.37"]),
        (["2,5", "1.370"], {}, ["2.5", "1370"]),
        ([340, 1.096], {}, ["340", "1.096"]),
        (["A", "1.370"], {"categorical": ["x"]}, ["A", "1.370"]),
    ],
)
def test_only_text_in_a_workbook_can_have_a_doubtful_point(written, settings, read):
    path = workbook(only=[["x", "label"], *map(list, zip(written, "ab", strict=True))])
    with contextlib.nullcontext() if read else pytest.raises(DataError, match=r"row 3, column 'x': '1.370' has a sep"):
        assert cells(load("table", path, target="label", **settings), "x") == read


def test_a_workbooks_numbers_do_not_depend_on_the_decimal_mark():
    path = workbook(only=[["x", "label"], [1.096, "a"], ["2,5", "b"]])
    assert cells(load("table", path, target="label", decimal=","), "x") == ["1.096", "2.5"]


def test_rs_row_names():
    assert cells(table('"x","label"\n"r1",5,"a"\n"r2",7,"b"\n'), "x") == ["5", "7"]
    assert cells(table("x,label\n5,a,\n7,b,\n"), "x") == ["5", "7"]


def test_an_extra_cell_in_every_row_is_not_guessed_to_be_its_name():
    content = "id,x,label\n1,2,5,a\n2,3,5,b\n"
    with pytest.raises(DataError, match=r"line 2 and those below have one cell more than the header.*`columns`"):
        table(content)
    assert cells(table("," + content), "id") == ["2", "3"]
    named = table(content, columns=("id", "x", "tenths", "label"))
    assert (cells(named, "id"), cells(named, "x")) == (["1", "2"], ["2", "3"])
    assert len(predicted(named, "train.csv")) == 2


@pytest.mark.parametrize(
    ("source", "content", "settings"),
    [
        ("table", "x,label\n1,Action|Comedy\n2,Drama\n3, Comedy | Drama|\n", {"label_separator": "|"}),
        (
            "table",
            json.dumps(
                [{"x": n, "label": tags.split()} for n, tags in enumerate(["Action Comedy", "Drama", "Comedy Drama"])]
            ),
            {"label_separator": "|"},
        ),
        ("lines", "__label__Action __label__Comedy a\nb __label__Drama\n__label__Comedy c __label__Drama\n", {}),
        ("lines", "Action,Comedy a\nDrama b\nComedy,Drama c\n", {"label_separator": ","}),
    ],
)
def test_sets_of_labels(source, content, settings):
    data = load(
        source, write("train", content), SIGMOID, **settings, **{"target": "label"} if source == "table" else {}
    )
    assert (stored(data).target_names, stored(data).output_size) == (["Action", "Comedy", "Drama"], 3)
    assert labels(data).tolist() == [[1, 1, 0], [0, 0, 1], [0, 1, 1]]


@pytest.mark.parametrize("odd", ["x", "$5", "", "NA", "1,5", "inf", "Total"])
def test_a_late_cell_reads_as_an_early_one_does(odd, monkeypatch):
    """After the first blocks, Arrow is asked for numbers instead of strings."""

    def read(content):
        try:
            return values(table(content)).tolist()
        except DataError as error:
            return str(error)

    rows = [f"{n}.5,{n},{n % 2}\n" for n in range(400)]
    rows[300:302] = [f'"{odd}",7,0\n', ",,\n"]
    whole = read(content := "x,n,label\n" + "".join(rows))
    monkeypatch.setattr(limits, "BLOCK_BYTES", 100)
    assert read(content) == whole
    assert isinstance(whole, list) == (odd in ("$5", "", "NA")) and ("line 302" in whole or len(whole) == 399)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", "utf-8-sig", "gb18030", "shift_jis", "iso2022_jp"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_no_character_is_cut_at_a_blocks_end(encoding, end, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 50)
    names = ["上" * n + "日本" + "😀" * (n * ("utf" in encoding or "gb" in encoding)) for n in range(7)]
    content = f"x,label{end}" + "".join(f"{n},{names[n % 7]}{end}" for n in range(1500))
    data = table(content.encode(encoding), encoding=None if "utf" in encoding else encoding)
    assert [data.preprocessing.classes[label] for label in labels(data)] == [names[n % 7] for n in range(1500)]


def test_kept_columns_stand_as_written():
    data = table("x,label\n1,a\n2,b\n")
    (chunk,) = read_examples(write("new.csv", "ID,x\n007,1.50\n,2\n"), stored(data), False, keep=["id", "x"])
    assert chunk.origin.kept == {"id": ["007", ""], "x": ["1.50", "2"]}


def test_only_tables_import_the_table_library_and_none_imports_pandas():
    script = """if True:
        import sys
        from trainctl.data.needs import DataNeeds
        from trainctl.data.loading import load_dataset
        from trainctl.data.settings import DataSettings
        load_dataset(DataSettings(source="mnist-sample"), DataNeeds())
        assert not {"pyarrow", "bs4", "python_calamine", "urllib3"} & sys.modules.keys()
        for path in sys.argv[1:]:
            load_dataset(DataSettings(source="table", train=path, target="label"), DataNeeds())
        assert "pyarrow" in sys.modules and not {"pandas", "bs4"} & sys.modules.keys()
    """
    FRAME.drop(columns="day").to_parquet("table.parquet")
    subprocess.run(
        [sys.executable, "-c", script, write("t.csv", "x,label\n1.5,a\nNA,b\n$3,a\n"), "table.parquet"], check=True
    )


def test_intervals_and_periods_in_a_frame_are_read_as_in_its_csv():
    frame = pd.DataFrame({"band": pd.cut([1, 5, 9], 2), "month": pd.period_range("2024-01", periods=3, freq="M")})
    data = table(frame.assign(label=list("aba")).to_csv(index=False))
    np.testing.assert_array_equal(examples_from(frame, stored(data)).inputs["data"].values, values(data))


def test_a_row_that_equals_numbered_columns_names_is_data():
    assert cells(table("0,1\n5,0\n0,1\n7,1\n", target="1"), "0") == ["5", "0", "7"]


def test_a_column_on_another_sheet_gets_advice():
    with pytest.raises(UsageError, match="`sheet` to choose among 'About', 'Data'"):
        load("table", workbook(About=[["Notes"]], Data=[["x", "label"], [1, "a"]]), target="label")


def test_repeats_of_the_header_are_counted(caplog):
    caplog.set_level("INFO")
    assert cells(table("x,label\n1,a\n\nx,label\n2,b\n"), "x") == ["1", "2"]
    assert "skipped 1 repeat of the header" in caplog.text


def test_two_columns_never_share_an_input():
    with pytest.raises(DataError, match="'data' and 'data_column'"):
        table("x,data,data_column,label\n1,a,b,c\n", text_columns=("data", "data_column"))


def test_parquet_with_damaged_text():
    FRAME.to_parquet("d.parquet", compression=None)
    path = write("d.parquet", Path("d.parquet").read_bytes().replace(b"Oslo", b"Os\xecl"))
    with pytest.raises(DataError, match="damaged or incomplete Parquet"):
        load("table", path, target="label")
