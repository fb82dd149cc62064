"""npz, IDX and pictures."""

import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from data_helpers import (
    IDS,
    NUMBERS,
    SIGMOID,
    examples_from,
    idx_bytes,
    labels,
    load,
    predicted,
    save,
    stored,
    values,
    write,
)
from PIL import Image

from trainctl.core.errors import DataError
from trainctl.core.shapes import Shape
from trainctl.data.needs import DataNeeds, OutputNeeds
from trainctl.data.new_data import read_examples
from trainctl.data.settings import IdxFiles

Y = np.array([0, 2, -1])
PIXELS = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5)


@pytest.mark.parametrize(
    ("dims", "needs", "shape"),
    [
        ((), None, Shape("vector", (1,))),
        ((4,), None, Shape("vector", (4,))),
        ((4, 5), None, Shape("sequence", (4, 5))),
        ((2, 4, 5), None, Shape("image", (2, 4, 5))),
        ((), IDS, Shape("id", ())),
        ((4,), IDS, Shape("tokens", (4,))),
    ],
)
def test_rank_gives_the_kind(dims, needs, shape):
    data = load("npz", save(x=np.ones((3, *dims)), y=Y, unread=np.array([{}])), needs)
    assert stored(data).inputs == {"data": shape}
    assert (data.preprocessing.output_size, data.preprocessing.class_names) == (3, None)


def test_shape_scale_byte_order_and_fortran_order():
    x = np.asfortranarray(PIXELS.reshape(3, 20).astype(">f4"))
    data = load("npz", save(x=x, y=Y), shape=(1, 4, 5), scale=0.5)
    np.testing.assert_array_equal(values(data), PIXELS[:, None] / 2)
    np.testing.assert_array_equal(predicted(data, "data.npz"), values(data))


def test_padding_may_hold_anything():
    x, y = np.array([[[1.0], [np.nan]], [[2], [3]]]), np.array([[1, -77], [0, 1]])
    data = load("npz", save(x=x, y=y, lengths=[1, 2]))
    assert labels(data).tolist() == [[1, -1], [0, 1]]
    assert data.preprocessing.output_size == 2
    longer = examples_from({"data": np.ones((1, 7, 1)), "lengths": [3]}, stored(data)).inputs["data"]
    assert (longer.shape.dims, longer.lengths.tolist()) == ((7, 1), [3])


def test_kinds_of_label():
    def shape(y, needs):
        return load("npz", save(x=np.ones((3, 2, 4)), y=y), needs).splits["train"].labels.shape

    assert shape(np.ones(3), NUMBERS) == Shape("vector", (1,))
    assert shape(np.ones((3, 2)), SIGMOID) == Shape("vector", (2,))
    assert shape(np.ones(3), SIGMOID) == shape(np.ones((3, 1)), None) == Shape("id", ())
    assert shape(np.full(3, 0.5), SIGMOID) == Shape("vector", (1,))
    stepwise = DataNeeds(outputs=[OutputNeeds("numbers", has_steps=lambda inputs: True)])
    assert shape(np.ones((3, 2)), stepwise) == Shape("sequence", (2, 1))
    assert stored(load("npz", save(x=np.ones(3), y=["b", "a", "b"]))).class_names == ["a", "b"]
    assert labels(load("npz", save(x=np.ones(3), y=Y), label_map={"2": "1"})).tolist() == [0, 1, -1]
    assert labels(load("npz", save(x=np.ones(3), y=Y), label_map={"0": "z", "2": "a"})).tolist() == [1, 0, -1]


@pytest.mark.parametrize(
    ("arrays", "needs", "message"),
    [
        ({"x": [[1, 2], [3, np.nan], [5, 6]]}, None, r"example 2 .*'x' must contain finite .* has nan at \[1\]"),
        ({"x": [1, 2, 1e300]}, None, "example 3 .*'x' must contain finite"),
        ({"y": [1, np.inf, 1]}, NUMBERS, "example 2 .*'y' must contain finite"),
        ({"y": [0, 0.5, 1]}, None, "class indices"),
        ({"y": [0, -2, 1]}, None, "example 2 .*has -2"),
        ({"y": np.eye(3)}, None, "one-hot"),
        ({"y": [0, 1]}, None, "'x' has 3 examples and 'y' has 2"),
        ({"x": [0, -1, 1]}, IDS, "must contain ids"),
        ({"x": np.array([{}, {}, {}])}, None, "has the type object"),
        ({"x": np.ones((3, 0))}, None, "contains no examples"),
        ({"x": np.ones((3, 2, 2)), "lengths": [1, 0, 2]}, None, "example 2 .*'lengths'"),
        ({"x": np.ones((3, 2, 2)), "lengths": [1, 2, 3]}, None, "example 3 .*'lengths' must be at most 2"),
        ({}, DataNeeds({"data", "item"}), "has no array 'item'"),
    ],
)
def test_bad_arrays(arrays, needs, message):
    with pytest.raises(DataError, match=message):
        load("npz", save(**{"x": np.ones((3, 2)), "y": Y, **arrays}), needs)


def test_axes_in_another_order_are_refused():
    data = load("npz", save(x=np.ones((3, 3, 4, 5)), y=Y))
    with pytest.raises(DataError, match=r"shape \(4, 5, 3\), but the model expects image \(3, 4, 5\)"):
        predicted(data, save("new.npz", x=np.ones((1, 4, 5, 3))))


def test_a_folder_of_arrays_is_never_copied():
    Path("folder").mkdir()
    np.save("folder/x.npy", np.ones((4000, 10, 250), np.float32))
    np.save("folder/y.npy", np.arange(4000) % 3)
    tracemalloc.start()
    data = load("npz", "folder", validation=0.2)
    data.fingerprint()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.splits["train"].inputs["data"].values.nbytes / 5


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx(pack):
    images = write("a-images-idx3-ubyte", pack(idx_bytes(PIXELS)))
    files = IdxFiles(images=images, labels=write("a-labels-idx1-ubyte", pack(idx_bytes(np.uint8([1, 0, 1])))))
    data = load("idx", files, limit=2)
    assert data.splits["train"].inputs["data"].values.dtype == np.uint8
    np.testing.assert_allclose(values(data), PIXELS[:2, None] / 255, rtol=1e-6)
    assert next(read_examples(images, stored(data), labels=True)).examples.labels.values.tolist() == [1, 0, 1]
    for new in (PIXELS, PIXELS / 255, PIXELS.reshape(3, 20).astype(np.float32)):
        np.testing.assert_allclose(predicted(data, save(x=new))[:2], values(data), rtol=1e-6)
    with pytest.raises(DataError, match="swapped"):
        load("idx", IdxFiles(images=files.labels, labels=images))
    for content, message in [(idx_bytes(PIXELS)[:-1], "incomplete"), (idx_bytes(PIXELS) + b"!", "too much data")]:
        with pytest.raises(DataError, match=message):
            load("idx", IdxFiles(images=write("bad", pack(content)), labels=files.labels))


def test_the_shipped_sample():
    data = load("mnist-sample", validation=0.1)
    assert {name: len(split) for name, split in data.splits.items()} == {"train": 5400, "validation": 600, "test": 1000}
    assert labels(data, "test")[:5].tolist() == [7, 2, 1, 0, 4]
    np.testing.assert_array_equal(values(load("mnist-sample", test_limit=9), "test"), values(data, "test")[:9])


def picture(path, mode, size, colour, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path, **options)


def test_a_folder_for_each_class(caplog):
    picture("pets/cat/a.png", "L", (6, 4), 51)
    picture("pets/dog/deep/b.PNG", "RGBA", (6, 4), (0, 0, 0, 0))
    picture("pets/dog/c.png", "I;16", (6, 4), 51 * 257)
    write("pets/dog/.DS_Store", "")
    write("pets/dog/notes.txt", "")
    data = load("images", "pets")
    assert stored(data).inputs["data"] == Shape("image", (3, 4, 6))
    np.testing.assert_allclose(values(data).mean((1, 2, 3)), [0.2, 0.2, 1], rtol=1e-5)
    assert labels(data).tolist() == [0, 1, 1]
    assert "skipped 1 file" in caplog.text
    assert next(read_examples("pets/dog", stored(data), labels=False)).names == [
        "pets/dog/c.png",
        "pets/dog/deep/b.PNG",
    ]

    picture("pets/dog/large.jpg", "RGB", (9, 9), "red")
    with pytest.raises(DataError, match="Set `shape`"):
        load("images", "pets")
    assert values(load("images", "pets", shape=(1, 2, 2))).shape == (4, 1, 2, 2)
    write("pets/dog/large.jpg", Path("pets/dog/large.jpg").read_bytes()[:300])
    with pytest.raises(DataError, match=r"large\.jpg is (a damaged|not an) image"):
        load("images", "pets", shape=(1, 2, 2))


def test_photographs_are_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    picture("pets/cat/a.jpg", "RGB", (8, 4), "red", exif=exif)
    assert values(load("images", "pets")).shape == (1, 3, 8, 4)


def test_a_model_of_arrays_reads_picture_files():
    picture("digit.png", "RGB", (50, 60), "white")
    np.testing.assert_allclose(predicted(load("mnist-sample", limit=50), "digit.png"), np.ones((1, 1, 28, 28)))
