"""The kernels that load a large table, against Python and against the way that a small one is loaded."""

import re

import numpy as np
import pytest
from data_helpers import predicted, table, values, write

from trainctl.backend.tables import Part, SplitText, side_by_side
from trainctl.core.errors import DataError
from trainctl.data import limits, pipeline
from trainctl.data.sources import delimited

ODD_CELLS = [
    *("", " ", "NA", "null", "-", "--1", "-NA", "+5", " 5", "5 ", "5.", ".5", "-.5", "1.2.3", "1-2", "1e5", "0x10"),
    *("inf", "nan", "12%", "1 234", "1,5", "é", "0.12345678901234567", "1234567890123456", "x" * 40, "-999", "007"),
]


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (1, 40), (67, 1), (300, 7)])
def test_numbers_are_exactly_pythons(rows, width, mark):
    random = np.random.default_rng(rows)

    def number():
        digits = "".join(map(str, random.integers(0, 10, random.integers(1, 16))))
        whole = random.integers(1, len(digits) + 1)
        written = f"{digits[:whole]}.{digits[whole:]}".removesuffix(".")
        return "-" * random.integers(2) + (written + "0" if re.fullmatch(r"\d{,3}\.\d{3}", written) else written)

    cells = np.array([[number() for _ in range(width)] for _ in range(rows)])
    split = SplitText("\n".join(map(";".join, cells)).replace(".", mark).encode(), rows, width, ";", mark)
    for place, column in enumerate(cells.T):
        assert split.numbers(place).tobytes() == np.array(list(map(float, column))).tobytes()
        offsets, content = split.cells(place)
        assert [bytes(part).decode().replace(mark, ".") for part in np.split(content, offsets[1:-1])] == list(column)


@pytest.mark.parametrize("content", [b"\n\n", b"1,2\n3\n", b"1\n2,3,4\n", b"1,2\n3,4,\n", b"," * 500 + b"\n\n"])
def test_lines_of_another_width_are_refused(content):
    with pytest.raises(ValueError, match="width"):
        SplitText(content, 2, 2, ",", ".")


@pytest.mark.parametrize(("rows", "kinds"), [(1, 1), (65, 200), (5000, 3)])
def test_features_side_by_side(rows, kinds):
    random = np.random.default_rng(0)
    numbers, ready = random.normal(3, 9, rows), random.random(rows, np.float32)
    places, numbers[::7] = random.integers(-1, kinds, rows, np.int32), np.nan
    parts = [Part(numbers, 1, 3.1, 0.7), Part(places, kinds), Part(ready), Part(numbers, missing=np.nan)]
    expected = np.c_[np.nan_to_num((numbers - 3.1) / 0.7), places[:, None] == np.arange(kinds), ready, numbers]
    np.testing.assert_array_equal(side_by_side(parts), expected.astype(np.float32))
    assert side_by_side([Part(np.array([1.0, 1e60]))]) is None


def by_both(monkeypatch, content, **settings):
    """All that loading gives, or its error: as for a small table, and as for a large one."""
    monkeypatch.setattr(limits, "BLOCK_BYTES", 64)
    outcomes = []
    for size in (2**60, 0):
        monkeypatch.setattr(delimited, "KERNEL_FROM_BYTES", size)
        monkeypatch.setattr(pipeline, "KERNEL_FROM_VALUES", size)
        try:
            dataset = table(content, **settings)
            again = np.array(predicted(dataset, write("new.csv", content)))
            outcomes.append((dataset.preprocessing, dataset.digests, values(dataset).tobytes(), again.tobytes()))
        except DataError as error:
            outcomes.append(str(error))
    return outcomes


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("row", [0, 50])
@pytest.mark.parametrize("cell", ODD_CELLS)
def test_an_odd_cell_is_read_as_in_a_small_table(cell, row, delimiter, monkeypatch):
    rows = [[f"{n * 1.25 - 20}", f"{n}", f"0{n % 3}", f"2024-01-{n % 28 + 1:02}", f"{n % 2}"] for n in range(60)]
    for place in (0, 1):
        changed = [[cell if (n, at) == (row, place) else own for at, own in enumerate(r)] for n, r in enumerate(rows)]
        content = "".join(delimiter.join(line) + "\n" for line in [["a", "b", "code", "day", "label"], *changed])
        content = content.replace(".", ",") if delimiter == ";" else content
        small, large = by_both(monkeypatch, content, categorical="code", dates="day", missing_values=("NA", "-999"))
        assert small == large


@pytest.mark.parametrize(
    "line", [",,", "a,b,label", "NA,NA,1", "1,2,", "1,2", "1,2,0,", "1,2,0,4", '"1,5",2,0', '"1,2,0', "Total,1770,"]
)
@pytest.mark.parametrize("thousandths", [False, True])
def test_an_odd_line_is_read_as_in_a_small_table(line, thousandths, monkeypatch):
    lines = [f"{1 + n / 8:.{3 if thousandths else 4}f},{n},{n % 2}" for n in range(60)]
    for place in (30, 60):
        small, large = by_both(monkeypatch, "\n".join(["a,b,label", *lines[:place], line, *lines[place:]]))
        assert small == large


def test_a_number_too_large_for_its_feature_is_named(monkeypatch):
    monkeypatch.setattr(pipeline, "KERNEL_FROM_VALUES", 0)
    with pytest.raises(DataError, match=r"line 3, column 'a': 1e\+60 is too far"):
        predicted(table("a,label\n1,x\n2,y\n"), write("new.csv", "a\n1\n1e60\n"))
