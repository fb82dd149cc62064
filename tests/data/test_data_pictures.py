"""Pictures keep their content at any depth and orientation, and none goes missing in silence."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from data_helpers import load, predicted, values
from PIL import Image

from trainctl.core.errors import DataError
from trainctl.data.loading import load_dataset
from trainctl.data.needs import DataNeeds
from trainctl.data.new_data import read_examples
from trainctl.data.settings import DataSettings
from trainctl.store.migrate import read_pipeline

RAMP = np.arange(24).reshape(4, 6) / 23
# What each orientation stores, for a picture that is to be shown as RAMP.
STORED = {
    1: RAMP,
    2: RAMP[:, ::-1],
    3: RAMP[::-1, ::-1],
    4: RAMP[::-1],
    5: RAMP.T,
    6: RAMP.T[::-1],
    7: RAMP.T[::-1, ::-1],
    8: RAMP.T[:, ::-1],
}
SHAPES = {"data": {"kind": "image", "dims": [1, 4, 6]}}
LAYOUT = {"format": "images", "targets": "classes", "arrays": SHAPES, "scale": 1 / 255, "pixel_bytes": True}
FORMAT_1 = json.dumps({"version": 1, "layout": LAYOUT, "inputs": SHAPES, "output_size": 2, "classes": ["a", "b"]})


def save_picture(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.ascontiguousarray(pixels)).save(path, **options)


@pytest.mark.parametrize(
    ("dtype", "suffix", "low", "high"),
    [
        ("u2", "tif", 0, 255),
        ("u2", "png", 0, 4095),
        (">u2", "tif", 0, 1023),
        ("u2", "png", 0, 65535),
        ("f4", "tif", 0, 15),
        ("u2", "tif", 30000, 30230),
        ("i4", "tif", 0, 255),
        ("i4", "tif", 0, 2_000_000_000),
        ("i4", "tif", -1000, 3000),
        ("f4", "tif", 0, 1),
        ("f4", "tif", 0, 255),
        ("f4", "tif", -0.001, 0.002),
    ],
)
def test_any_depth_fills_the_range(dtype, suffix, low, high):
    for name, share in (("bright", 1), ("dim", 0.5)):
        save_picture(f"photos/{name}/1.{suffix}", (low + RAMP * share * (high - low)).astype(dtype))
    data = load("images", "photos")
    np.testing.assert_allclose(values(data)[:, 0], [RAMP, RAMP / 2], atol=0.005)
    np.testing.assert_array_equal(predicted(data, f"photos/dim/1.{suffix}")[0], values(data)[1])


def test_a_hot_pixel_does_not_darken_the_rest():
    pixels = np.tile(RAMP, (4, 4))
    save_picture("photos/a/1.png", np.where(np.arange(384).reshape(16, 24) == 23, 65535, pixels * 255).astype("u2"))
    pixels[0, 23] = 1
    np.testing.assert_allclose(values(load("images", "photos"))[0, 0], pixels, atol=0.005)


def test_sixteen_bit_colour_in_a_small_range():
    pixels = (np.stack([RAMP, 1 - RAMP, RAMP / 2], axis=-1) * 255).astype(">u2")
    chunks = {
        b"IHDR": struct.pack(">2I5B", 6, 4, 16, 2, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND": b"",
    }
    body = (
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
    Path("photos/a").mkdir(parents=True)
    Path("photos/a/1.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))
    np.testing.assert_allclose(values(load("images", "photos"))[0], pixels.transpose(2, 0, 1) / 255, atol=1e-4)


def test_a_new_picture_of_another_depth_is_reported(caplog):
    save_picture("photos/a/1.png", (RAMP * 255).astype("u1"))
    save_picture("deep/a/1.png", (RAMP * 255).astype("u2"))
    save_picture("deeper.png", (RAMP * 65535).astype("u2"))
    np.testing.assert_allclose(predicted(load("images", "photos"), "deep")[0][0], RAMP, atol=0.005)
    save_picture("unclear.png", (RAMP * 4095).astype("u2"))
    with pytest.raises(DataError, match=r"unclear\.png has more than eight bits"):
        predicted(load("images", "photos"), "unclear.png")
    predicted(load("images", "deep"), "deeper.png")
    assert "deeper.png has values from 0 to 65535, and is clipped to the training range, 0 to 255" in caplog.text


def test_a_model_of_format_1_reads_pictures_as_it_was_trained_to():
    save_picture("photos/a/1.png", (RAMP * 4095).astype("u2"))
    old = read_pipeline(FORMAT_1)
    (chunk,) = read_examples("photos", old, labels=False)
    np.testing.assert_array_equal(chunk.examples.inputs["data"].values[0, 0], (RAMP * 4095).astype("u2") >> 8)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(
    ("suffix", "dtype", "compression"),
    [("tif", "u1", None), ("tif", "u2", "tiff_lzw"), ("png", "u1", None), ("png", "u2", None)],
)
def test_any_orientation_comes_out_upright(orientation, suffix, dtype, compression):
    exif = Image.Exif()
    exif[0x0112] = orientation
    save_picture(f"photos/a/1.{suffix}", (STORED[orientation] * 255).astype(dtype), exif=exif, compression=compression)
    np.testing.assert_allclose(values(load("images", "photos"))[0, 0], RAMP, atol=0.005)


def test_linked_folders_are_read_and_loops_end(caplog):
    for path in ("photos/a/1.png", "photos/b/1.png", "disk/1.png", "disk/2.png"):
        save_picture(path, (RAMP * 255).astype("u1"))
    for link, target in {
        "photos/a/more": "disk",
        "disk/loop": "disk",
        "photos/b/up": "photos",
        "photos/b/gone": "gone",
    }.items():
        Path(link).symlink_to(Path(target).absolute())
    Path("photos/empty").mkdir()
    data = load("images", "photos")
    assert data.origins["train"].files == [
        "photos/a/1.png",
        "photos/a/more/1.png",
        "photos/a/more/2.png",
        "photos/b/1.png",
    ]
    assert "skipped 1 file" in caplog.text and "photos/b/gone" in caplog.text and "no images in 'empty'" in caplog.text
    caplog.clear()
    Path("disk/3.heic").touch()
    assert len(predicted(data, "disk")) == 2 and "3.heic" in caplog.text


@pytest.mark.parametrize("names", [("Training", "Testing"), ("seg_train", "seg_test"), ("TRAIN", "valid", "TestSet")])
def test_splits_in_any_spelling_are_no_classes(names):
    for name in names:
        save_picture(f"photos/{name}/cat/1.png", np.zeros((2, 2), "u1"))
    with pytest.raises(DataError, match=f"splits, not classes.*photos/{names[0]}"):
        load("images", "photos")


def test_a_run_that_starts_from_format_1_reads_sixteen_bits_as_that_did():
    for name in "ab":
        save_picture(f"photos/{name}/1.png", (RAMP * 4095).astype("u2"))
    old = read_pipeline(FORMAT_1)
    data = load_dataset(DataSettings(source="images", train="photos"), DataNeeds(), inherited=old)
    np.testing.assert_allclose(values(data)[0, 0], RAMP / 16, atol=1 / 255)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_later_pages_are_not_dropped_in_silence(dtype, caplog):
    page = (RAMP * 255).astype(dtype)
    save_picture("photos/a/1.tif", page, save_all=True, append_images=[Image.fromarray(page[::-1])])
    save_picture("photos/b/1.tif", page)
    np.testing.assert_allclose(values(load("images", "photos"))[:, 0], [RAMP, RAMP], atol=0.005)
    assert "a/1.tif has several pages or frames, of which only the first is read." in caplog.text


def test_a_broken_link_is_named():
    save_picture("photos/a/1.png", np.zeros((2, 2), "u1"))
    Path("photos/a/2.png").symlink_to("gone.png")
    with pytest.raises(DataError, match=r"2\.png is a link to gone\.png"):
        load("images", "photos")
