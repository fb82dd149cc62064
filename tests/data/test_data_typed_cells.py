"""A typed cell keeps its type and value. Text is interpreted once for its column, and what is ambiguous stops."""

import datetime as dt
import decimal
import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import yaml
from data_helpers import NUMBERS, cells, examples_from, labels, load, predicted, save, stored, table, values, write
from PIL import Image
from trained_runs import run_command

import trainctl
from trainctl.core.errors import DataError, UsageError
from trainctl.data.needs import DataNeeds, OutputNeeds
from trainctl.data.new_data import read_examples
from trainctl.data.sources.frames import MemoryTable
from trainctl.starter import suggest_config


def column(*texts, name="x"):
    return pd.DataFrame({name: texts, "label": np.arange(len(texts)) % 2}).to_csv(index=False)


def parquet(x, **settings):
    pyarrow.parquet.write_table(pa.table({"x": x, "label": np.arange(len(x)) % 2}), "d.parquet")
    return load("table", "d.parquet", target="label", **settings)


def kind(dataset):
    return dataset.preprocessing.features[0].__struct_config__.tag


@pytest.mark.parametrize(
    ("x", "expected", "shown"),
    [
        (pa.array([dt.timedelta(minutes=1), dt.timedelta(days=1)]), "number", ["60", "86400"]),
        (pa.array([dt.time(0, 1), dt.time(1)]), "number", ["60", "3600"]),
        (pa.array([decimal.Decimal("1.096"), decimal.Decimal("980")]), "number", ["1.096", "980"]),
        (pa.array(["250.1", "250.10"]), "category", ["250.1", "250.10"]),
        (pa.array(["250", "250.0"]), "category", ["250", "250.0"]),
        (pa.array(["01", "02"]), "category", ["01", "02"]),
        (pa.array(["1", "2"]).dictionary_encode(), "category", ["1", "2"]),
        (pa.array(["1.5", "2"]), "number", ["1.5", "2"]),
        (pa.array([2**62, 2**62 + 1]), "category", [str(2**62), str(2**62 + 1)]),
        (pa.array([True, None]), "category", ["True", "(missing)"]),
    ],
)
def test_a_typed_column(x, expected, shown):
    dataset = parquet(x)
    assert (kind(dataset), cells(dataset, "x")) == (expected, shown)


@pytest.mark.parametrize(
    ("x", "expected", "shown"),
    [
        (["b", None, "a", "NA"], "category", ["b", "(missing)", "a", "(missing)"]),
        (["1.5", "2"], "number", ["1.5", "2"]),
    ],
)
def test_text_that_parquet_stores_as_a_dictionary(x, expected, shown):
    dataset = parquet(pa.array(x * 500))
    assert (kind(dataset), cells(dataset, "x")) == (expected, shown * 500)
    assert "categorical" not in yaml.safe_load(suggest_config("d.parquet", ["label"]))["data"]


@pytest.mark.parametrize("as_sets", [False, True])
def test_strings_that_spell_one_number_stay_apart(as_sets):
    codes = ["250", "250.0", "401.0"]
    rows = [{"id": code, "label": [code] if as_sets else code} for code in codes]
    settings = {"target": "label", "id_columns": "id"} | ({"label_separator": "|"} if as_sets else {})
    needs = DataNeeds(id_inputs={"data"}, outputs=[OutputNeeds(multi_label=as_sets)])
    dataset = load("table", write("d.json", json.dumps(rows)), needs, **settings)
    assert dataset.preprocessing.classes == codes
    assert labels(dataset).tolist() == (np.eye(3).tolist() if as_sets else [0, 1, 2])
    assert predicted(dataset, write("new.csv", "id\n250.0\n250\n401\n")) == [2, 1, 3]
    assert table("x,label\n1,250\n2,250.0\n3,401.0\n").preprocessing.classes == ["250", "401"]


@pytest.mark.parametrize("step", ["D", "M", "Q", "Y", "W", "h"])
def test_periods_are_their_first_moments(step):
    periods = pd.period_range("2020-01-01", periods=5, freq=step)
    pd.DataFrame({"x": periods, "label": range(5)}).to_parquet("p.parquet")
    found = load("table", "p.parquet", target="label", dates="x")
    assert cells(found, "x") == cells(parquet(periods.to_timestamp(), dates="x"), "x")


def test_a_number_among_texts_keeps_its_value_in_every_form():
    mixed, trained = ["2,50", 1.096, "0,75"], table(column(0.5, 1.5, 2.5))
    expected = examples_from([2.5, 1.096, 0.75], stored(trained)).inputs["data"].values
    MemoryTable("the frame", {"x": mixed}).save("kept.parquet")
    for path in ("kept.parquet", write("new.json", json.dumps([{"x": x} for x in mixed]))):
        np.testing.assert_array_equal(predicted(trained, path), expected)
    np.testing.assert_array_equal(examples_from({"x": mixed}, stored(trained)).inputs["data"].values, expected)


@pytest.mark.parametrize("one", [("True", "False"), ("yes", "no"), ("Y", "N"), (1, 0)])
@pytest.mark.parametrize("other", [("TRUE", "FALSE"), (1, 0), (1.0, 0.0)])
def test_truth_values_match_however_they_are_written(one, other):
    dataset = table(pd.DataFrame({"x": one, "label": one}).to_csv(index=False))
    (chunk,) = read_examples(
        write("new.csv", pd.DataFrame({"x": other, "label": other}).to_csv()), stored(dataset), True
    )
    np.testing.assert_array_equal(chunk.examples.inputs["data"].values, values(dataset))
    np.testing.assert_array_equal(chunk.examples.labels.values, labels(dataset))


def test_a_json_key_in_another_case_is_that_column_unless_a_record_has_both():
    assert cells(table('{"x": 1, "label": 0}\n{"X": 3, "label": 1}\n'), "x") == ["1", "3"]
    assert cells(table('{"x": 1, "X": 5, "label": 0}\n{"x": 2, "X": 7, "label": 1}\n'), "X") == ["5", "7"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[{"x": 1, "label": 0},]', "trailing comma"),
        ('{"x": 1, "label": 0,}', "trailing comma"),
        ('{"x": 1, "label": 0},\n{"x": 1, "label": 0}', "trailing comma"),
        ('// exported\n[{"x": 1, "label": 0}]', "no comments"),
        ('[{"x": 1, /* cm */ "label": 0}]', "no comments"),
        ('```json\n[{"x": 1, "label": 0}]\n```', "code fence"),
    ],
)
def test_what_json_lacks_is_named(content, cause):
    with pytest.raises(DataError, match=cause):
        table(content)


def test_a_partitioned_folder_and_other_frames_read_as_one_table():
    frame = pd.DataFrame({"x": [1.5, 2.5, 3.5, 5], "label": list("abab"), "town": ["Bern", "Bern", "Oslo", "Oslo"]})
    frame.to_parquet("parts", partition_cols=["town"])
    Path("parts/_SUCCESS").touch()
    clean = table(frame.to_csv(index=False))
    np.testing.assert_array_equal(values(load("table", "parts", target="label")), values(clean))
    np.testing.assert_array_equal(predicted(clean, "parts"), values(clean))
    assert yaml.safe_load(suggest_config("parts", ["label"]))["data"]["source"] == "table"
    arrow = pa.table(frame)
    for given in (arrow, dict(zip(arrow.column_names, arrow.columns, strict=True)), arrow.to_batches()[0]):
        np.testing.assert_array_equal(examples_from(given, stored(clean)).inputs["data"].values, values(clean))


def test_merged_cells_stand_in_each_of_their_rows_and_a_note_in_none():
    book = openpyxl.Workbook()
    rows = [
        ["Sales"],
        ["region", "day", "label"],
        ["north", 1, "a"],
        [None, 2, "b"],
        ["south", 3, "a"],
        [None, None, "b"],
    ]
    for row in [*rows, [], ["Source: the till"]]:
        book.active.append([None, *row])
    for span in ("B1:D1", "B3:B4", "B5:B6", "C5:C6", "B8:D8"):
        book.active.merge_cells(span)
    book.save("d.xlsx")
    dataset = load("table", "d.xlsx", target="label")
    assert (cells(dataset, "region"), cells(dataset, "day")) == (["north", "north", "south", "south"], list("1233"))
    assert len(predicted(dataset, "d.xlsx")) == 4


@pytest.mark.parametrize(("last", "count"), [("Total,6.5", 3), ("Total,1", 4), ("Total,", 4), ("\nThe big one,", 4)])
def test_only_a_row_of_sums_is_dropped(last, count):
    dataset = table("name,x,label\nBP,1,a\nEni,2,b\n", ignore="name")
    assert len(predicted(dataset, write("new.csv", f"name,x\nBP,1\nEni,2\nShell,3.5\n{last}\n"))) == count


def test_classes_that_differ_in_case_are_asked_about_and_such_categories_stay_apart():
    content = "x,label\n" + "Am7,Am7\nAM7,AM7\n" * 5
    with pytest.raises(DataError, match=r"'Am7' differs from 'AM7' only in case.*label_map"):
        table(content)
    dataset = table(content, label_map={"Am7": "Am7"})
    assert dataset.preprocessing.classes == dataset.preprocessing.features[0].categories == ["AM7", "Am7"]


def test_a_bound_is_a_number_only_where_the_config_says_so():
    content = pd.DataFrame({"x": range(30), "label": [*range(100, 127), ">500", "> 500", "<0.1"]}).to_csv(index=False)
    with pytest.raises(DataError, match=r"line 29, column 'label': '>500' gives only a bound.*`censored`"):
        table(content, NUMBERS)
    assert labels(table(content, NUMBERS, censored="label", standardize_target=False))[
        -3:, 0
    ].tolist() == pytest.approx([500, 500, 0.1])
    assert yaml.safe_load(suggest_config("train.csv"))["data"]["censored"] == ["label"]


def test_rows_with_only_some_targets_are_not_lost_in_numbers():
    with pytest.raises(DataError, match="line 3: 2 of 3 rows lack some target columns"):
        table("x,a,b\n1,1,1\n2,,2\n3,3,\n", NUMBERS, target=("a", "b"))


def test_minus_one_in_arrays_is_asked_about():
    with pytest.raises(DataError, match="only -1, which means unlabelled, and 1"):
        load("npz", save(x=np.ones((4, 2)), y=[-1, 1, 1, -1]))
    path = save(x=np.random.default_rng(0).normal(size=(30, 2)), y=np.arange(30) % 3 - 1)
    with pytest.raises(DataError, match="may be a class or mean unlabelled"):
        suggest_config(path)
    assert "3 classes" in suggest_config(path, overrides=["data.label_map={-1: minus}"])
    assert "2 classes" in suggest_config(path, overrides=["data.label_map={-1: -1}"])


@pytest.mark.parametrize("first", [1925, 1960, 1985, 2015])
@pytest.mark.parametrize("format", ["%d-%b-%y", "%b-%y", "%d.%m.%y"])
def test_two_digit_years_lie_close_together(first, format):
    months = pd.date_range(f"{first}-01-01", periods=360, freq="MS")
    dataset = table(column(*months.strftime(format)), dates="x")
    assert cells(dataset, "x") == list(months.strftime("%Y-%m-%d"))
    assert predicted(dataset, write("new.csv", column(months[0].strftime(format))))[0][0] == values(dataset)[0][0]


def test_dates_without_a_clear_year_are_asked_about():
    years = pd.date_range("1925-01-15", periods=99, freq="YS").strftime("%d-%b-%y")
    with pytest.raises(DataError, match=r"fill a century\. Set `first_year`"):
        table(column(*years), dates="x")
    assert cells(table(column(*years), dates="x", first_year=1925), "x")[0] == "1926-01-01"
    with pytest.raises(DataError, match="'Jan-01' has no year"):
        table(column(*pd.date_range("2024-01-01", periods=60).strftime("%b-%d")), dates="x")


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_counts_from_1970_may_be_small_or_negative(unit):
    days = pd.to_datetime(["1950-03-01", "1970-01-02", "1971-06-01", "1999-12-31"])
    dataset = table(column(*days), dates="x")
    path = write("new.json", json.dumps([{"x": count} for count in days.as_unit(unit).asi8.tolist()]))
    np.testing.assert_array_equal(predicted(dataset, path), values(dataset))


def test_init_stops_at_what_is_ambiguous_and_takes_the_key_that_settles_it():
    write("d.csv", column(*[f"{n % 5 + 1}/{n % 7 + 1}/2024" for n in range(12)], name="when"))
    assert "--set data.day_first=VALUE" in run_command("init", "--data", "d.csv", status=2).stderr
    run_command("init", "--data", "d.csv", "--set", "data.day_first=true")
    assert yaml.safe_load(Path("config.yaml").read_text())["data"]["day_first"] is True


def test_a_word_and_a_number_make_a_category_and_a_running_number_no_input():
    frame = pd.DataFrame({"sample": np.arange(1001, 1301), "town": [f"town {n % 40}" for n in range(300)]})
    data = yaml.safe_load(
        suggest_config(write("d.csv", frame.assign(y=np.repeat(list("abc"), 100)).to_csv(index=False)))
    )["data"]
    assert data["ignore"] == ["sample"] and "units" not in data


def test_long_ids_are_shown_whole():
    ids = np.random.default_rng(0).integers(10**7, 10**10, 9).tolist()
    dataset = table(column(*ids))
    assert [dataset.describe("train", row) for row in range(9)] == [f"x={number}" for number in ids]


def test_a_first_word_that_may_be_a_label_is_asked_about():
    dataset = load("lines", write("d.txt", "good a good film\nbad a bad film\n" * 2))
    with pytest.raises(DataError, match=r"such as 'bad'.*Set `labelled`"):
        predicted(dataset, write("new.txt", "good film\nbad film\n"))
    with pytest.raises(DataError, match="line 2 has no __label__"):
        load("lines", write("d.txt", "__label__a one\ntwo words\n"))


@pytest.mark.parametrize("gap", " \t")
@pytest.mark.parametrize("space", "\u3000\xa0\u2009")
def test_a_conll_word_may_be_any_kind_of_space(gap, space):
    dataset = load("conll", write("d.conll", f"a{gap}X\n{space}{gap}SPACE\nb{gap}Y\n"))
    assert [dataset.preprocessing.classes[tag] for tag in labels(dataset)[0]] == ["X", "SPACE", "Y"]


def test_no_word_goes_without_its_tag():
    dataset = load("conll", write("d.conll", "a X\nb Y\n"), max_length=2)
    with pytest.raises(DataError, match="line 1 is longer than `max_length`"):
        predicted(dataset, write("new.txt", "a b a b a\n"))


@pytest.mark.parametrize(
    ("names", "classes"),
    [(["positive", "negative"], [0, 1]), (["1", "0"], [1, 0]), (["good", "bad"], None)],
)
def test_labels_are_paired_with_a_published_heads_by_name(names, classes):
    needs, content = DataNeeds(classes=["POSITIVE", "NEGATIVE"]), f"x,label\n1,{names[0]}\n2,{names[1]}\n"
    if classes is None:
        with pytest.raises(UsageError, match="Pair them, as in label_map"):
            table(content, needs)
    else:
        assert labels(table(content, needs)).tolist() == classes


def drawing(path, ink):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGBA", (4, 4), (ink, ink, ink, 0))
    image.paste((ink, ink, ink, 255), (0, 0, 2, 4))
    image.save(path)


@pytest.mark.parametrize("inks", [(0, 0), (255, 255), (0, 255)])
def test_drawings_on_a_transparent_ground_show(inks):
    for name, ink in zip("ab", inks, strict=True):
        drawing(f"icons/{name}/1.png", ink)
    dataset = load("images", "icons")
    assert (np.ptp(values(dataset), axis=(1, 2, 3)) > 0.45).all()
    if inks == (0, 0):
        drawing("white.png", 255)
        with pytest.raises(DataError, match=r"white\.png is transparent, and blank"):
            predicted(dataset, "white.png")


@pytest.mark.parametrize("marker", [np.finfo("f4").min, -9999, np.nan, 1e12])
def test_a_no_data_pixel_flattens_no_image(marker):
    for number in range(3):
        Path(f"maps/{number}").mkdir(parents=True)
        Image.fromarray(np.float32([[marker if number == 1 else 0, 0.5, 1]])).save(f"maps/{number}/{number}.tif")
    if marker == 1e12:
        with pytest.raises(DataError, match=r"1\.tif has values"):
            load("images", "maps")
    else:
        np.testing.assert_allclose(values(load("images", "maps"))[:, 0, 0], [[0, 0.5, 1]] * 3, atol=1e-4)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 255), (-2, 2)])
def test_an_image_gets_the_scale_of_the_arrays_that_were_trained_on(low, high):
    dataset = load("npz", save(x=np.linspace(low, high, 50).reshape(2, 1, 5, 5), y=[0, 1]))
    Image.new("L", (5, 5), 255).save("white.png")
    if low < 0:
        with pytest.raises(DataError, match="set `scale`"):
            predicted(dataset, "white.png")
    else:
        np.testing.assert_allclose(predicted(dataset, "white.png"), high, rtol=1e-6)


def test_dates_that_share_a_time_of_day_are_shown_with_it():
    times = ["2024-01-31 14:30:00", "2024-02-05 14:30:00", "2024-03-09 14:30:00"]
    assert cells(table(column(*times), dates="x"), "x") == times


def test_a_lazy_frame_is_collected():
    class Lazy:
        def collect(self):
            return pa.table({"x": [1.0, 2.0, 4.0], "y": ["a", "b", "a"]})

    data = {"source": "table", "train": Lazy(), "target": "y"}
    config = {"data": data, "network": [{"type": "dense", "units": 2}], "loss": "softmax_cross_entropy"}
    trainctl.train(config | {"optimizer": "sgd", "train": {"epochs": 1}}, "run")
    model = trainctl.load("run")
    np.testing.assert_array_equal(model.predict(Lazy()).outputs, model.predict({"x": [1, 2, 4]}).outputs)
