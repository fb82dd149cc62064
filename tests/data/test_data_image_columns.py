"""A table's columns of image paths."""

import json
import mmap
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from trained_runs import run_command

import trainctl
from trainctl.config import load_config
from trainctl.core import machine
from trainctl.core.errors import UsageError
from trainctl.runs.setup import prepare
from trainctl.starter import suggest_config

COUNT = 24
NETWORK = [
    {"type": "global_avg_pool", "name": "colour", "inputs": ["photo"]},
    {"type": "concat", "inputs": ["colour", "data"]},
    {"type": "dense", "units": "auto"},
]


def write_table(size=(6, 5), count=COUNT):
    """Red photos and blue ones, in a folder that tells which. Returns their pixels, (N, C, H, W)."""
    random, lines = np.random.default_rng(0), ["photo,price,label"]
    pixels = random.integers(0, 60, (count, *size, 3), np.uint8)
    for row, own in enumerate(pixels):
        label = ("red", "blue")[row % 2]
        own[..., 2 * (row % 2)] += 190
        Path("shop", label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(own).save(f"shop/{label}/{row}.png")
        lines.append(f"{label}/{row}.png,{random.normal():.2f},{label}")
    Path("shop/items.csv").write_text("\n".join(lines) + "\n")
    return pixels.transpose(0, 3, 1, 2)


def add_rows(*rows):
    Path("shop/items.csv").write_text(Path("shop/items.csv").read_text() + "".join(f"{row}\n" for row in rows))


def config(**data):
    return {
        "data": {"source": "table", "train": "shop/items.csv", "target": "label", "image_columns": ["photo"]} | data,
        "network": NETWORK,
        "loss": "softmax_cross_entropy",
        "optimizer": {"type": "adam", "learning_rate": 0.2},
        "train": {"epochs": 8, "batch_size": 8, "threads": 1},
    }


def loaded(**data):
    return prepare(load_config(config(**data)))[0]


def test_photos_beside_numbers_train_score_and_predict_from_anywhere():
    write_table()
    trainctl.train(config(validation=0.25), "run")
    model, wanted = trainctl.load("run"), ["red", "blue"] * (COUNT // 2)
    shutil.copytree("shop", "moved")
    from_file = model.predict(Path("moved/items.csv"))
    assert from_file.predictions.tolist() == wanted
    rows = [line.split(",") for line in Path("shop/items.csv").read_text().split()[1:]]
    from_rows = model.predict([{"photo": Path("shop", photo), "price": float(price)} for photo, price, _ in rows])
    np.testing.assert_allclose(from_rows.outputs, from_file.outputs, atol=1e-6)
    for options in ((), ("--data", "moved/items.csv")):
        assert json.loads(run_command("eval", "run", "--json", *options).stdout)["accuracy"] == 1
    run_command("report", "run")

    Image.new("RGB", (5, 6)).save("shop/red/0.png"), Image.new("RGB", (5, 6)).save("shop/blue/1.png")
    with pytest.raises(UsageError, match="changed"):
        trainctl.train(out="run", overrides=["train.epochs=9"], resume=True)


def test_a_frames_paths_start_in_the_working_folder_and_its_run_resumes_from_another(monkeypatch):
    import pyarrow.csv

    write_table()
    monkeypatch.chdir("shop")
    trainctl.train(config(train=pyarrow.csv.read_csv("items.csv")), "../run", ["train.epochs=1"])
    monkeypatch.chdir("..")
    assert trainctl.train(out="run", overrides=["train.epochs=8"], resume=True).record["train_accuracy"] == 1


@pytest.mark.parametrize("is_large", [False, True])
def test_each_row_gets_its_own_pixels_also_from_threads_and_from_disk(monkeypatch, is_large):
    pixels = write_table((150, 160) if is_large else (6, 5))
    if is_large:
        monkeypatch.setattr(machine, "fits", lambda size, available=None: size < 2**21)
        monkeypatch.setattr(machine, "usable_cpus", lambda cores: 3)
    values = loaded().splits["train"].inputs["photo"].values
    np.testing.assert_array_equal(values, pixels)
    assert isinstance(getattr(values.base, "base", None), mmap.mmap) == is_large


def test_photos_that_fit_neither_memory_nor_the_disk_are_refused(monkeypatch):
    write_table((150, 160))
    monkeypatch.setattr(machine, "fits", lambda size, available=None: size < 2**20)
    full = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with pytest.raises(UsageError, match=r"24 images of shape .* TRAINCTL_CACHE_DIR"):
        loaded()


def test_an_empty_cell_is_grey_and_rows_that_are_not_read_need_no_file(caplog):
    pixels = write_table()
    add_rows(",1,red", r"blue\1.png,2,blue", "gone.png,3,")
    values = loaded().splits["train"].inputs["photo"].values
    assert len(values) == COUNT + 2
    assert (values[-2] == 127).all()
    np.testing.assert_array_equal(values[-1], pixels[1])
    assert "column 'photo' is empty in 1 row" in caplog.text


def test_a_copy_of_a_photo_under_another_name_stays_in_its_split():
    write_table()
    rows = Path("shop/items.csv").read_text().split()[1:]
    for photo in (row.partition(",")[0] for row in rows):
        shutil.copy(f"shop/{photo}", f"shop/{photo}.png")
    add_rows(*(row.replace(".png", ".png.png") for row in rows))
    held_out = loaded(validation=0.4).splits["validation"].indices
    assert set(held_out[held_out < COUNT] + COUNT) == set(held_out[held_out >= COUNT]) != set()


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ("red/gone.png", "'red/gone.png' does not exist in .*shop"),
        ("red", "'red' is not a file"),
        ("https://example.invalid/1.png", ".* Download the images"),
        ("cut.jpg", ".*cut.jpg is (a damaged|not an) image"),
    ],
)
def test_a_bad_path_is_named_with_its_line(cell, problem):
    write_table()
    Path("shop/cut.jpg").write_bytes(b"\xff\xd8\xff")
    add_rows(f"{cell},1,red")
    with pytest.raises(UsageError, match=f"items.csv, line {COUNT + 2}, column 'photo': {problem}"):
        loaded(shape=[3, 6, 5])


def test_init_reads_the_photos_and_never_their_folders_names(caplog):
    write_table((8, 8), 40)
    Path("config.yaml").write_text(text := suggest_config("shop/items.csv", ["label"]))
    data = yaml.safe_load(text)["data"]
    assert (data["image_columns"], data["shape"], data.get("text_columns")) == (["photo"], [3, 8, 8], None)
    assert prepare(load_config("config.yaml"))[1].live_inputs == ["data", "photo"]

    os.replace("shop/items.csv", "items.csv")
    assert yaml.safe_load(suggest_config("items.csv", ["label"]))["data"]["ignore"] == ["photo"]
    assert "paths of images, but 'red/0.png' does not exist" in caplog.text
    Path("items.csv").write_text("photo,label\n" + "".join(f"{n % 2}/{n}.jpg,{n % 2}\n" for n in range(40)))
    with pytest.raises(UsageError, match=r"no column to predict 'label' from.*paths of images"):
        suggest_config("items.csv", ["label"])


def test_rows_with_one_photo_stay_in_one_split_unless_it_is_a_placeholder():
    write_table()
    photos = [f"{label}/{row}.png,{row + 100},{label}" for row, label in enumerate(["red", "blue"] * (COUNT // 2))]
    add_rows(*photos[1:], *(f"red/0.png,{row + 200},red" for row in range(20)))
    held = np.isin(np.arange(2 * COUNT + 19), loaded(validation=0.4).splits["validation"].indices)
    assert held[1:COUNT].any() and (held[1:COUNT] == held[COUNT : 2 * COUNT - 1]).all()
    assert 0 < held[-20:].sum() < 20
