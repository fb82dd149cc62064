"""Past each limit comes a refusal. Most limits are lowered here, to keep the files small."""

import gzip
import struct
import zipfile

import numpy as np
import pytest
from data_helpers import load, table, write
from PIL import Image

from trainctl.core import machine
from trainctl.core.errors import DataError
from trainctl.data import limits
from trainctl.data.needs import DataNeeds, OutputNeeds
from trainctl.data.settings import IdxFiles

MANY = "x,label\n" + "".join(f"k{n},c{n}\n" for n in range(200))


@pytest.mark.parametrize(
    ("limit", "content", "message"),
    [
        ("LINE_CHARACTERS", "x,label\n1,a\n" + "9" * 300_000, "line 3 is longer than the limit"),
        ("LINE_CHARACTERS", 'x,label\n"1,a\n' + "2,b\n" * 200_000, "line 2: a quote opens here"),
        ("COLUMNS", "x," * 101 + "label\n", "102 columns"),
        ("CATEGORIES", MANY, "column 'x' has more than 100 categories"),
        ("CLASSES", MANY, "more than 100 distinct labels"),
        ("UNPACKED_TEXT_BYTES", gzip.compress(b"x,label\n" + b"1,a\n" * 10**6), "unpacks to more than 200 times"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "packed",
)
def test_tables(limit, content, message, monkeypatch):
    monkeypatch.setattr(limits, limit, 100)
    with pytest.raises(DataError, match=message):
        table(content)


def test_plain_text_may_be_one_long_line(monkeypatch):
    monkeypatch.setattr(limits, "LINE_CHARACTERS", 300_000)
    assert load("text", write("long.txt", "some words " * 100_000)).preprocessing.token_names()[1:] == ["some", "words"]


def test_a_sentence_without_end(monkeypatch):
    monkeypatch.setattr(limits, "SENTENCE_WORDS", 100)
    with pytest.raises(DataError, match="blank line between sentences"):
        load("conll", write("long.conll", "a X\n" * 101))


def test_one_hot_columns_that_cannot_fit(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 10**7)
    with pytest.raises(DataError, match=r"3,000 rows of 3,000 features would take.*widest column is 'x'"):
        table("x,label\n" + "".join(f"k{n},{n % 2}\n" for n in range(3000)))


def test_headers_that_promise_too_much():
    images = write("images", b"\0\0\x08\x03" + struct.pack(">3I", 2**30, 2**10, 2**10))
    with pytest.raises(DataError, match="iB of memory"):
        load("idx", IdxFiles(images=images), DataNeeds(outputs=[OutputNeeds("none")]))
    with zipfile.ZipFile("data.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 9)})
    with pytest.raises(DataError, match="does not fit its shape"):
        load("npz", "data.npz")


def test_a_picture_with_too_many_pixels(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 100)
    (tmp_path / "cat").mkdir()
    Image.new("L", (11, 10)).save(tmp_path / "cat" / "a.png")
    with pytest.raises(DataError, match="more than 100 pixels"):
        load("images", str(tmp_path))
