"""What a table's columns become."""

import json

import numpy as np
import pytest
from data_helpers import IDS, NUMBERS, SIGMOID, cells, examples_from, labels, predicted, stored, table, values, write

from trainctl.core.errors import ConfigError, DataError
from trainctl.core.examples import UNSEEN_CLASS
from trainctl.data.loading import load_dataset
from trainctl.data.needs import DataNeeds
from trainctl.data.new_data import read_examples
from trainctl.data.settings import DataSettings

PETS = "size,colour,label\n1,red,cat\n3,blue,dog\nNA,,cat\n5,red,dog\n"


def widths(data):
    return [(feature.column, feature.width) for feature in data.preprocessing.features]


def test_numbers_are_standardised_and_categories_one_hot():
    data = table(PETS)
    z = 2 / np.std([1, 3, 5])
    np.testing.assert_allclose(values(data), [[-z, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1], [z, 0, 1, 0]], rtol=1e-6)
    assert labels(data).tolist() == [0, 1, 0, 1]
    assert widths(data) == [("size", 1), ("colour", 3)]
    assert data.describe("train", 1) == "size=3, colour=blue"
    assert "One-hot: 'colour' (3)" in data.notes


def test_scaling_and_categories_come_from_the_training_split_alone():
    data = table("x,kind,label\n" + "".join(f"{n * n},k{n},{n % 2}\n" for n in range(20)), validation=0.25)
    number, kind = data.preprocessing.features
    assert number.scale.mean == np.mean(data.splits["train"].indices ** 2)
    assert set(kind.categories) == {f"k{n}" for n in data.splits["train"].indices}
    assert not values(data, "validation")[:, 1:].any()


def test_numeric_targets_are_standardised_unless_asked():
    content = "x,a,b\n1,10,5\n2,20,5\n3,,\n4,30,5\n"
    data = table(content, NUMBERS, target=("a", "b"))
    scaling = stored(data)
    np.testing.assert_allclose(labels(data) * scaling.target_std + scaling.target_mean, [[10, 5], [20, 5], [30, 5]])
    assert (scaling.output_size, scaling.target_names) == (2, ["a", "b"])
    assert labels(table(content, NUMBERS, target="a", standardize_target=False)).tolist() == [[10], [20], [30]]


def test_rows_without_a_target_are_skipped_and_counted_but_predicted(caplog):
    data = table(PETS + "7,red,\n8,red,NA\n")
    assert len(data.splits["train"]) == 4
    assert "skipped 2 rows with no value in the target column" in caplog.text
    assert len(predicted(data, "train.csv")) == 6


def test_classes_sort_numerically_and_can_be_renamed():
    content = "x,label\n1,10\n2,9\n3,2.0\n4,2\n"
    assert table(content).preprocessing.class_names == ["2", "9", "10"]
    assert labels(table(content, label_map={"10": "high", "9": "high", "2": "low"})).tolist() == [0, 0, 1, 1]


def test_a_rarer_spelling_of_a_label_is_joined_unless_pinned(caplog):
    caplog.set_level("INFO")
    content = "x,label\n1,yes\n2,yes\n3,YES\n4,no\n"
    assert table(content).preprocessing.class_names == ["no", "yes"]
    assert "line 4: the label 'YES' is read as 'yes'" in caplog.text
    assert table(content, label_map={"YES": "YES"}).preprocessing.class_names == ["YES", "no", "yes"]
    assert table("x,label\n1,a\n2,A\n").preprocessing.class_names == ["A", "a"]


def test_held_out_labels_that_training_lacks(caplog):
    rows = "size,colour,label\n" + "1,red,cat\n" * 19
    data = table(PETS, test=write("few.csv", rows + "1,red,fox\n"))
    assert labels(data, "test")[-1] == UNSEEN_CLASS
    assert "1 of 20 labels" in caplog.text
    with pytest.raises(DataError, match=r"line 21: 2 of 21 .*'Dog'.*'cat', 'dog'"):
        table(PETS, test=write("many.csv", rows + "1,red,Dog\n" * 2))


def test_sigmoid_takes_two_classes_or_several_columns():
    assert stored(table(PETS, SIGMOID)).output_size == 1
    assert labels(table("x,a,b\n1,0,true\n2,1,FALSE\n", SIGMOID, target=("a", "b"))).tolist() == [[0, 1], [1, 0]]
    with pytest.raises(DataError, match="needs two classes"):
        table(PETS + "1,red,fox\n", SIGMOID)
    with pytest.raises(DataError, match=r"line 3, column 'b'.*from 0 to 1"):
        table("x,a,b\n1,0,1\n2,1,2\n", SIGMOID, target=("a", "b"))


def test_choosing_columns():
    assert widths(table(PETS, features="SIZE")) == [("size", 1)]
    assert widths(table(PETS, ignore=("size",))) == [("colour", 3)]
    assert table(PETS, categorical="size").preprocessing.features[0].categories == ["1", "3", "5", ""]
    assert cells(table("x,label\n1,a\n-999.0,a\n3,b\n-,b\n", missing_values=("-999", "-")), "x") == ["1", "2", "3", "2"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "lable"}, "Did you mean 'label'"),
        ({"target": None}, "name the label column"),
        ({"target": ("label", "size")}, "one target column"),
        ({"features": ("label",)}, "also listed under `target`"),
        ({"needs": IDS, "text_columns": "colour"}, r"inputs: \[colour\]"),
    ],
)
def test_wrong_choices(settings, message):
    with pytest.raises(ConfigError, match=message):
        table(PETS, **settings)


def test_text_and_id_columns_are_inputs():
    content = "user,Note,x,label\n7,good one,1,a\n7,,2,b\n9,good,3,a\n"
    needs = DataNeeds({"data", "user", "note"}, {"user", "note"})
    data = table(content, needs, text_columns="note", id_columns="user")
    assert values(data, name="user").tolist() == [1, 1, 2]
    assert data.splits["train"].inputs["note"].lengths.tolist() == [2, 1, 1]
    assert stored(data).token_names("note") == ["<unk>", "good"]
    assert list(table(content, IDS, text_columns="note", ignore=("user", "x")).preprocessing.inputs) == ["data"]


def test_new_files_may_differ_in_columns_and_style(caplog):
    data = table("size,colour,label\n1.5,red,cat\n3.5,blue,dog\n")
    rows = predicted(data, write("new.csv", "extra;COLOUR;Size\nx;Blue;3,5\ny;green;\n"))
    assert np.array(rows).tolist() == [[1, 1, 0], [0, 0, 0]]
    assert "1 row with a category not seen in training, such as 'green'" in caplog.text
    with pytest.raises(DataError, match="has no column 'size'"):
        predicted(data, write("short.csv", "colour\nred\n"))


def test_a_file_with_no_header_may_lack_its_label_or_gain_a_header():
    data = table("cat,1,red\ndog,3,blue\n", columns=("label", "size", "colour"))
    for number, content in enumerate(["dog,3,blue\n", "3,blue\n", "colour,size\nblue,3\n", "My pets,,\nx,3,blue\n"]):
        assert np.array(predicted(data, write(f"{number}.csv", content))).tolist() == [[1, 1, 0]]


def test_dates_match_in_any_clear_spelling():
    data = table("day,label\n2024-01-02,a\n2024-02-01,b\n")
    rows = predicted(data, write("new.csv", "day\n02.01.2024\n1 Feb 2024\n2024/02/01\n"))
    assert np.argmax(rows, axis=1).tolist() == [0, 1, 1]
    with pytest.raises(DataError, match="line 2, column 'day': cannot tell which date '01/02/2024'"):
        predicted(data, write("unclear.csv", "day\n01/02/2024\n"))


def test_json_lines_and_python_rows_read_as_csv_does():
    rows = [
        {"size": 1, "colour": "red"},
        {"colour": "blue", "size": 3.0},
        {"size": None},
        {"size": "5", "colour": "red"},
    ]
    expected = values(data := table(PETS))
    lines = "".join(json.dumps({**row, "label": label}) + "\n" for row, label in zip(rows, "abab", strict=True))
    np.testing.assert_array_equal(values(table(lines)), expected)
    columns = {"size": np.array([1, 3, np.nan, 5]), "colour": ["red", "blue", None, "red"]}
    for given in (rows, columns):
        np.testing.assert_array_equal(examples_from(given, stored(data)).inputs["data"].values, expected)
    with pytest.raises(DataError, match="line 1, column 'size' contains a list"):
        table('{"size": [1], "label": "a"}\n')


def test_limit_warns_of_a_lost_class(caplog):
    assert len(table("x,label\n1,a\n2,b\n3,c\n", limit=2).splits["train"]) == 2
    assert "loses 1 class: 'c'" in caplog.text


def test_stored_preprocessing_gives_the_same_splits_and_reads_only_those_wanted():
    path = write("train.csv", "x,label\n" + "".join(f"{n},{'abc'[n % 3]}\n" for n in range(30)))
    settings = DataSettings(
        source="table", train=path, test=write("test.csv", "x,label\n1,a\n"), target="label", validation=0.2
    )
    first = load_dataset(settings, DataNeeds())
    assert load_dataset(settings, DataNeeds(), stored(first)).fingerprint() == first.fingerprint()
    write("test.csv", "x,label\n1,b\n")
    changed = load_dataset(settings, DataNeeds(), stored(first)).fingerprint()
    assert [part for part, digest in first.fingerprint().items() if changed[part] != digest] == ["test labels"]
    write("train.csv", b"\0")
    assert list(load_dataset(settings, DataNeeds(), stored(first), splits=("test",)).splits) == ["test"]


def test_a_large_table_is_read_in_blocks_to_the_same_values():
    rng = np.random.default_rng(0)
    numbers, kinds = rng.normal(size=150_000), rng.integers(0, 30, 150_000)
    data = table("x,kind,label\n" + "".join(f"{x},k{k},{k % 2}\n" for x, k in zip(numbers, kinds, strict=True)))
    np.testing.assert_allclose(values(data)[:, 0], (numbers - numbers.mean()) / numbers.std(), atol=1e-6)
    categories = np.array([int(name[1:]) for name in data.preprocessing.features[1].categories])
    np.testing.assert_array_equal(categories[values(data)[:, 1:].argmax(1)], kinds)
    chunks = [chunk.examples.inputs["data"].values for chunk in read_examples("train.csv", stored(data), False)]
    assert max(map(len, chunks)) <= 4096
    np.testing.assert_array_equal(np.concatenate(chunks), values(data))
