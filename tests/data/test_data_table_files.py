"""Tables as people, Windows and spreadsheets save them."""

import bz2
import csv
import gzip
import io
import lzma
import random

import numpy as np
import pytest
from data_helpers import cells, labels, predicted, table, values, write

from trainctl.core.errors import ConfigError, DataError
from trainctl.data import limits
from trainctl.data.cells import from_texts, texts
from trainctl.data.number_reader import plain_numbers
from trainctl.data.sources.base import Reading, Request
from trainctl.data.sources.table import open_table

CLEAN = "town,body_mass,change,label\nZürich,3750,-1.5,good\nOslo,980,2.25,bad\nZürich,4100,0.5,bad\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN[:-1],
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accent": CLEAN.replace("ü", "u\u0308", 1),
    "gzip": gzip.compress(CLEAN.encode()),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("3750", "3.750").replace("4100", "4.100"),
    "thousands spaces": SEMICOLONS.replace("3750", "3\u00a0750"),
    "thousands commas": CLEAN.replace("3750", '"3,750"'),
    "sep line": "sep=;\n" + SEMICOLONS,
    "title": "Sales report,,,\n,,,\n" + CLEAN,
    "export details": "# Exported: today\n" + CLEAN,
    "group names": "Details,Values,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\nOslo", "\n\n  \n,,,\nOslo") + ",,,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "spaces": CLEAN.replace(",", " , "),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "spaces around quotes": CLEAN.replace("Oslo,980", '"Oslo" , "980"'),
    "header in words": CLEAN.replace("body_mass", "Body Mass").replace("label", "LABEL"),
    "header repeated": CLEAN.replace("Oslo", "town,body_mass,change,label\nOslo"),
    "files joined": "\ufeff" + CLEAN.replace("Oslo", "\ufefftown,body_mass,change,label\nOslo"),
    "invisible marks": CLEAN.replace("-1.5", "\u200e-1.5").replace("980", "980\u200b"),
    "totals": CLEAN + "Total,8830,1.25,\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "category in capitals": CLEAN.replace("Oslo", "OSLO"),
    "other minus signs": CLEAN.replace("-1.5", "\u22121.5"),
    "accountant's minus": CLEAN.replace("-1.5", "(1.5)"),
    "exponent": CLEAN.replace("3750", "3.75E+03"),
    "currency": CLEAN.replace("3750", "$3750"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_clean_files_result(variant):
    clean = table(CLEAN)
    np.testing.assert_array_equal(predicted(clean, write("new.csv", VARIANTS[variant])), values(clean))
    other = table(VARIANTS[variant])
    np.testing.assert_array_equal(values(other), values(clean))
    np.testing.assert_array_equal(labels(other), labels(clean))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("980", "about 980"), r"train.csv, line 3, column 'body_mass': 'about 980' is not a number"),
        ("title\n\n" + CLEAN.replace("Oslo", '"Os\nlo"').replace("0.5", "x"), r"line 7, column 'change'"),
        (CLEAN.replace("980", "inf"), "line 3, column 'body_mass': 'inf' is too large"),
        (CLEAN.replace("980", "9_80"), "is not a number"),
        (SEMICOLONS.replace("2,25", "2.25"), "line 3, column 'change': '2.25' does not fit the decimal mark ','"),
        (
            "x;label\n1.234;a\n2.500;b\n",
            "line 2, column 'x': '1.234' has a separator that could mean decimals or thousands",
        ),
        ('x,label\n"1,234",a\n', "decimals or thousands"),
        ("x,label\n$1,a\n$2,a\n€2,b\n", "line 4, column 'x'"),
        (CLEAN.replace("Oslo,", ""), "line 3 has 3 cells, not 4"),
        (CLEAN.replace("Oslo", "Oslo, Norway"), "line 3 has 5 cells, not 4"),
        (CLEAN.replace("Oslo", '"Oslo'), "line 3: a quoted cell is not closed"),
        (CLEAN.replace("change", "town"), "columns 1 and 3 are both called 'town'"),
        (CLEAN.encode("utf-16-le"), "encoding: utf-16-le"),
        (CLEAN.encode().replace(b"Oslo", b"\x81"), "line 3 is not cp1252 text"),
        (b"PK\x03\x04", "cannot be read as a workbook"),
        (gzip.compress(CLEAN.encode())[:-9], "damaged or incomplete"),
        (bz2.compress(CLEAN.encode()), "bzip2 archive"),
        (lzma.compress(CLEAN.encode()), "xz archive"),
        ("x,label\n12%,a\n0.075,b\n", "line 3, column 'x': '0.075', .* may be 0.075% or 7.5%"),
        ("", "is empty"),
        ("x,label\n", "contains no examples"),
        ('[{"x": 1, "label": 2},\n 3]', r"example 2 \(counting from 1\) is not an object"),
        ('[{"x": 1, "label": 2},\n {"x" 3}]', "line 2, character 7"),
        (b"PAR1\x15 and no more", "damaged or incomplete Parquet file"),
    ],
)
def test_faults_are_named(content, message):
    with pytest.raises(DataError, match=message):
        table(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<!DOCTYPE html>\n<p>Log in\n", "is a web page"),
        ("version https://git-lfs.github.com/spec/v1\nsize 12\n", "Git LFS pointer"),
        (CLEAN.replace(",", " "), "set `delimiter`"),
    ],
)
def test_why_the_target_column_is_missing(content, message):
    with pytest.raises(ConfigError, match=message):
        table(content)


def test_settings_override_detection(caplog):
    assert cells(table("x;label\n1.234;a\n2.500;b\n", decimal=","), "x") == ["1234", "2500"]
    assert cells(table("x;label\n1.234;a\n2.500;b\n", decimal="."), "x") == ["1.234", "2.5"]
    assert cells(table("x  label\n1   a\n2 b\n", delimiter=" "), "x") == ["1", "2"]
    assert cells(table('x,label\n1,a\n#9,"b\n\t#8,c\n2,b\n', comment="#"), "x") == ["1", "2"]
    assert table("x,label\n1,да\n".encode("cp1251"), encoding="cp1251").preprocessing.class_names == ["да"]
    assert "Windows-1252" not in caplog.text
    table(CLEAN.encode("cp1252"))
    assert "is not UTF-8, so it is read as Windows-1252" in caplog.text


def test_tab_separated_text_may_hold_bare_quotes():
    assert read_back('a\tb\n"Hi" she said\t"open\n5" nail\tclose"\n')[1:] == [
        ['"Hi" she said', '"open'],
        ['5" nail', 'close"'],
    ]


def read_back(text):
    found = open_table(write("rows.csv", text), Request(Reading(format="table"), labels=False), ["a"])
    blocks = [list(map(texts, batch.columns.values())) for batch in found.batches(found.names)]
    return [found.names, *(list(row) for columns in blocks for row in zip(*columns, strict=True))]


@pytest.mark.parametrize("seed", range(30))
def test_what_the_csv_module_writes_is_read_back_wherever_blocks_end(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(limits, "BLOCK_BYTES", rng.randint(20, 200))
    pieces = ["x", "é", "ʤ", "1", "y z", ",", '"', *["\n", "\r\n"] * (seed % 2)]
    rows = [["a", "b", "c"]]
    rows += [[str(n), *("".join(rng.choices(pieces, k=rng.randint(0, 5))) for _ in range(2))] for n in range(60)]
    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    csv.writer(text, delimiter=rng.choice(",;"), quoting=quoting, lineterminator=rng.choice(["\n", "\r\n"])).writerows(
        rows
    )
    assert read_back(text.getvalue()) == [[cell.replace("\r\n", "\n") for cell in row] for row in rows]


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize("with_junk", [False, True])
def test_plain_numbers_are_exactly_floats(mark, with_junk):
    rng = random.Random(0)
    styles = ["{:.0f}", "{:.3f}", "{!r}", "{:.18e}", "{:+.2E}"]
    numbers = [rng.choice(styles).format(rng.gauss(0, 1) * 10 ** rng.randint(-9, 12)) for _ in range(5000)]
    numbers += [".5", "5.", "-0", "007"]
    junk = [
        "",
        "inf",
        "nan",
        "1e200",
        *["-", ".", "1.2.3", "1-", "--1", "1,5", "e5", "1e", "0x10", "1 2", "é"] * with_junk,
    ]
    cells = [cell.translate(str.maketrans(".,", ",.")) if mark == "," else cell for cell in numbers + junk]
    np.testing.assert_array_equal(plain_numbers(from_texts(cells), mark), [*map(float, numbers), *[np.nan] * len(junk)])
