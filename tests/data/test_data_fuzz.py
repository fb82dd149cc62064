"""Damaged input gives a result that the engine may trust, or a clear error. TRAINCTL_FUZZ_CASES makes a long run."""

import contextlib
import gzip
import io
import json
import os
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from data_helpers import NUMBERS, SIGMOID, idx_bytes, load, save, stored, write

from trainctl.core.errors import UsageError
from trainctl.data.needs import DataNeeds, OutputNeeds
from trainctl.data.new_data import read_examples
from trainctl.data.settings import IdxFiles
from trainctl.starter import suggest_config
from trainctl.store.migrate import read_pipeline

CASES = int(os.environ.get("TRAINCTL_FUZZ_CASES", "60"))
pytestmark = pytest.mark.filterwarnings("error")

PIECES = [*(bytes([byte]) for byte in b'\n\r\t ,;"#-.e09{}[]_%$()'), b"\xff", b"\x00", b"\xff\xfe", "²é٣".encode()]
PIECES += [b"NA", b"1e999", b"9" * 30, b"\\ud800", b"__label__", b"sep=", b"\n\n", b"Total", b"label", b"null"]
ODD_VALUES = [None, True, 0, -1, 1, 2, 2**31, 2**70, 0.0, 1e308, "", "data", "x", ",", [], [0], [""], [3, 3], {}]
ODD_VALUES += ["table", "text", "npz", "idx", "lines", "conll", "images", "id", "char", "numbers", "none", "target"]
TABLE = 'x,kind,note,label\n1.5,a,"hi, you",1\n-2,b,hi there,0\nNA,a,,1\n4e2,,"say ""hi""",0\n'
TEXT_NEEDS = {"needs": DataNeeds({"data", "note"}, {"note"}), "text_columns": "note", "target": "label"}


def npz_bytes(write_to=np.savez, **arrays):
    write_to(content := io.BytesIO(), **arrays)
    return content.getvalue()


def workbook_bytes():
    pd.read_csv(io.StringIO(TABLE)).to_excel(content := io.BytesIO(), index=False, engine="openpyxl")
    return content.getvalue()


SETS = {"needs": SIGMOID, "target": "label", "label_separator": "|"}
SAMPLES = {  # name: (source, content, settings)
    "csv": ("table", TABLE, TEXT_NEEDS),
    "tsv": ("table", TABLE.replace(",", "\t"), {**TEXT_NEEDS, "comment": "#", "validation": 0.3}),
    "regression": ("table", "x;y\n1,5;2\n1.234,5;3\n7;\n8;4\n", {"needs": NUMBERS, "target": "y"}),
    "headerless": ("table", "1,a,b\n2,b,a\n3,a,a\n", {"columns": ("x", "k", "label"), "target": "label"}),
    "jsonl": ("table", '{"x": 1.5, "k": "a", "label": true}\n{"x": null, "k": "b", "label": 0}\n', {"target": "label"}),
    "json": (
        "table",
        '[{"x": 1.5, "k": "some words", "label": "a|b"},\n {"x": 2, "k": "and more", "label": ["b"]}]',
        SETS,
    ),
    "parquet": ("table", pd.read_csv(io.StringIO(TABLE)).to_parquet(), TEXT_NEEDS),
    "xlsx": ("table", workbook_bytes(), TEXT_NEEDS),
    "lines": ("lines", "a one two\nb\ttwo three\nb one\n", {"max_length": 1, "buckets": "auto"}),
    "conllu": ("conll", "# c\n1\ta\t_\tX\t_\t_\t0\t_\t_\t_\n2\ta\t_\tY\t_\t_\t0\t_\t_\t_\n\n" * 2, {"limit": 1}),
    "conll": ("conll", "a X\nb Y\n\na X\n", {}),
    "text": ("text", "one two\r\nthree two one", {"sequence_length": 2, "validation": 0.3}),
    "idx": ("idx", idx_bytes(np.ones((3, 2, 2), np.uint8)), {}),
    "idx.gz": ("idx", gzip.compress(idx_bytes(np.ones((3, 2), np.float32)), mtime=0), {}),
    "npz": ("npz", npz_bytes(x=np.ones((3, 2, 2)), y=np.ones((3, 2), int), lengths=[1, 2, 2]), {}),
    "packed npz": ("npz", npz_bytes(np.savez_compressed, x=np.ones((3, 2)), y=["a", "b", "a"]), {}),
}


def mutated(content, rng):
    content = bytearray(content if isinstance(content, bytes) else content.encode())
    for _ in range(rng.randint(1, 4)):
        at, source = rng.randint(0, len(content)), rng.randint(0, len(content))
        piece = rng.choice(
            [rng.choice(PIECES), rng.choice(PIECES), rng.randbytes(1), content[source : source + 9], b""]
        )
        content[at : at + rng.choice([0, 1, len(piece), len(piece), 12])] = piece
    return bytes(content)


def load_sample(name, content):
    source, _, settings = SAMPLES[name]
    path = write("sample", content)
    if source == "idx":
        path = IdxFiles(images=path, labels=write("labels", idx_bytes(np.uint8([0, 1, 0]))))
    return load(source, path, **settings)


def check(examples, preprocessing):
    assert set(examples.inputs) == set(preprocessing.inputs)
    columns = [*examples.inputs.items(), *[("", examples.labels)] * (examples.labels is not None)]
    for name, column in columns:
        assert column.lengths is None or column.lengths.min() >= 1
        real = column.padded(examples.indices)
        assert np.isfinite(real).all()
        assert len(real) == len(examples) > 0
        if name and column.shape.holds_ids:
            assert 0 <= real.min() <= real.max() < (preprocessing.inputs[name].vocabulary or 2**31)
        elif name:
            assert column.shape.features == preprocessing.inputs[name].features


def check_dataset(dataset):
    for name, examples in dataset.splits.items():
        check(examples, dataset.preprocessing)
        dataset.describe(name, examples.indices[0])
    dataset.fingerprint()


def check_reading(path, preprocessing):
    """Whether the file was read, with its labels or without."""
    was_read = False
    for labels in (False, True):
        with contextlib.suppress(UsageError):
            for chunk in read_examples(path, preprocessing, labels):
                check(chunk.examples, preprocessing)
            was_read = True
    return was_read


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_files(name):
    preprocessing = stored(load_sample(name, SAMPLES[name][1]))
    assert check_reading("sample", preprocessing)
    loaded = read = 0
    for case in range(CASES):
        dataset = None
        with contextlib.suppress(UsageError):
            dataset = load_sample(name, mutated(SAMPLES[name][1], random.Random(case)))
        if dataset:
            check_dataset(dataset)
            assert stored(dataset) == dataset.preprocessing
        loaded, read = loaded + bool(dataset), read + check_reading("sample", preprocessing)
        with contextlib.suppress(UsageError):
            assert suggest_config("sample").encode()
    assert loaded < CASES
    if isinstance(SAMPLES[name][1], str):  # hardly any damage leaves a binary file sound
        assert min(loaded, read) >= CASES / 20


def test_damaged_array_headers():
    Path("folder").mkdir()
    np.save("folder/y.npy", np.arange(3))
    np.save(content := io.BytesIO(), np.ones((3, 2), np.float32))
    loaded = 0
    for case in range(4 * CASES):
        write("folder/x.npy", mutated(content.getvalue(), random.Random(case)))
        with contextlib.suppress(UsageError):
            check_dataset(load("npz", "folder"))
            loaded += 1
    assert 0 < loaded < CASES


def test_random_arrays():
    loaded = 0
    for case in range(4 * CASES):
        rng = random.Random(case)

        def array(ranks, rng=rng):
            shape = (3, *rng.choices([1, 2, 2, 3], k=rng.choice(ranks)))
            pool = rng.choice([[1], [0, 1], [1, 2], [-1, 0, 1], [0.5, 1], [1, 1, 1, np.nan, 1e300, -5]])
            with np.errstate(all="ignore"):
                kind = rng.choice(["f2", "f4", ">f8", "i1", "u8", "i8", "?", "U2", "S2"])
                return np.array(rng.choices(pool, k=int(np.prod(shape)))).reshape(shape).astype(kind)

        def arrays(rng=rng):
            return {"x": array([0, 1, 1, 2, 3]), "y": array([0, 0, 1, 2])} | (
                {"lengths": array([0])} if rng.random() < 0.3 else {}
            )

        targets, steps = rng.choice(["classes", "numbers", "none"]), rng.random() < 0.5
        sigmoid = targets == "classes" and rng.random() < 0.5
        needs = DataNeeds(
            {"data"}, rng.choice([(), {"data"}]), [OutputNeeds(targets, sigmoid, lambda _, steps=steps: steps)]
        )
        settings = rng.choice(
            [{}, {"limit": 2}, {"validation": 0.4}, {"max_length": 1}, {"label_map": {"1": "a"}}, {"standardize": True}]
        )
        try:
            dataset = load("npz", save(**arrays()), needs, **settings)
        except UsageError:
            continue
        loaded += 1
        check_dataset(dataset)
        check_reading(save(**arrays()), stored(dataset))
        with contextlib.suppress(UsageError):
            assert suggest_config("data.npz")
    assert CASES / 2 < loaded < 3 * CASES


@pytest.mark.parametrize("name", ["csv", "regression", "headerless", "lines", "conll", "text", "idx", "npz"])
def test_damaged_preprocessing(name):
    sound = load_sample(name, SAMPLES[name][1]).preprocessing.to_json()
    read = 0
    for case in range(2 * CASES):
        rng, document = random.Random(case), json.loads(sound)
        holder, key = rng.choice(list(places(document)))
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = rng.choice(ODD_VALUES)
        try:
            preprocessing = read_pipeline(json.dumps(document) if case % 4 else mutated(sound, rng))
        except UsageError:
            continue
        read += check_reading("sample", preprocessing)
    assert CASES / 20 < read < 3 * CASES / 2


def places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from places(value)
