"""Pictures, prepared as a published model's preprocessor_config.json says."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny_models import MEAN, STD, config_for, publish, train, trunk
from trained_runs import run_command, write_csv

import trainctl
from trainctl.config import load_config
from trainctl.core.errors import UsageError
from trainctl.runs.setup import prepare

FOLDER = {"source": "images", "train": "pictures"}
BICUBIC, BILINEAR = Image.Resampling.BICUBIC, Image.Resampling.BILINEAR


def write_pictures():
    """A wide one in colour, and a tall grey one."""
    random = np.random.default_rng(0)
    pictures = [Image.fromarray(random.integers(0, 256, shape, np.uint8)) for shape in ((40, 71, 3), (45, 30))]
    for name, picture in zip("ab", pictures, strict=True):
        Path("pictures", name).mkdir(parents=True)
        picture.save(f"pictures/{name}/1.png")
    return [picture.convert("RGB") for picture in pictures]


def normalised(pictures):
    return ((np.array(pictures) / 255 - MEAN) / STD).transpose(0, 3, 1, 2)


def inputs(data, *layers):
    return prepare(load_config(config_for(data, *layers)))[0].splits["train"].inputs["data"].values


def test_a_resnets_pictures_are_resized_by_crop_pct_and_cut_to_their_middle():
    publish("resnet")
    wide, tall = write_pictures()
    wanted = [wide.resize((35, 20), BICUBIC).crop((9, 2, 25, 18)), tall.resize((20, 30), BICUBIC).crop((2, 7, 18, 23))]
    np.testing.assert_allclose(inputs(FOLDER), normalised(wanted), atol=1e-5)
    stretched = [picture.resize((12, 9), BICUBIC) for picture in (wide, tall)]
    np.testing.assert_allclose(inputs(FOLDER | {"shape": [9, 12]}), normalised(stretched), atol=1e-5)

    train(FOLDER)
    model = trainctl.load("run")
    as_they_stand = model.predict(normalised(wanted).astype(np.float32)).outputs
    np.testing.assert_allclose(model.predict(Path("pictures")).outputs, as_they_stand, atol=1e-5)
    run_command("explain", "run", "--method", "gradient")
    train(FOLDER, init_from="run", out="again", overrides=["train.epochs=0"])
    np.testing.assert_allclose(trainctl.load("again").predict(Path("pictures")).outputs, as_they_stand, atol=1e-5)


def test_a_vits_pictures_are_stretched_to_its_own_size_only():
    publish("vit")
    wanted = normalised([picture.resize((16, 16), BILINEAR) for picture in write_pictures()])
    for more in ({}, {"shape": [3, 16, 16]}):
        np.testing.assert_allclose(inputs(FOLDER | more, trunk(head=True)), wanted, atol=1e-5)
    with pytest.raises(UsageError, match=r"only for images of \[16, 16\]"):
        inputs(FOLDER | {"shape": [24, 24]}, trunk(head=True))


def test_idx_digits_become_colour_pictures():
    publish("vit")
    digits = np.random.default_rng(0).integers(0, 256, (2, 7, 7), np.uint8)
    Path("images").write_bytes(struct.pack(">4I", 0x803, 2, 7, 7) + digits.tobytes())
    Path("labels").write_bytes(struct.pack(">2I", 0x801, 2) + bytes([0, 1]))
    data = {"source": "idx", "train": {"images": "images", "labels": "labels"}}
    wanted = normalised([Image.fromarray(digit).convert("RGB").resize((16, 16), BILINEAR) for digit in digits])
    np.testing.assert_allclose(inputs(data, trunk(head=True)), wanted, atol=1e-5)
    train(data, trunk(head=True))
    model = trainctl.load("run")
    np.testing.assert_allclose(model.predict(Path("images")).outputs, model.predict(wanted).outputs, atol=1e-5)


@pytest.mark.parametrize(
    ("preprocessor", "message"),
    [
        (None, "has no preprocessor_config.json"),
        ({"image_processor_type": "DetrImageProcessor"}, '"DetrImageProcessor" is not implemented'),
        ({"size": {"longest_edge": 30}}, "longest_edge"),
        ({"size": 10**6}, "do not match"),
        ({"size": 16, "image_std": [0.5, 0, 0.5]}, "do not match"),
    ],
)
def test_a_preparation_that_cannot_be_followed_is_refused(preprocessor, message):
    publish("resnet")
    write_pictures()
    Path("model/preprocessor_config.json").unlink()
    if preprocessor:
        Path("model/preprocessor_config.json").write_text(json.dumps(preprocessor))
    with pytest.raises(UsageError, match=message):
        inputs(FOLDER)


@pytest.mark.parametrize("family", ["resnet", "vit", "dinov2"])
def test_init_starts_pictures(family):
    publish(family)
    write_pictures()
    run_command("init", "--data", "pictures", "--pretrained", "model")
    assert trainctl.train("config.yaml", "run", ["train.epochs=1"]).updates == 1
    run_command("export", "run", "--format", "transformers", "--out", "tuned")


def test_embed_reads_a_column_of_paths_as_it_does_a_folder():
    publish("vit"), write_pictures()
    write_csv("pictures.csv", [{"photo": f"pictures/{name}/1.png"} for name in "ba"])
    run_command("embed", "model", "--data", "pictures", "--out", "folder.npz")
    run_command("embed", "model", "--data", "pictures.csv", "--column", "photo", "--out", "table.npz")
    np.testing.assert_allclose(np.load("table.npz")["outputs"], np.load("folder.npz")["outputs"][::-1], atol=1e-6)


@pytest.mark.parametrize("others", [[], ["back", "price"]])
def test_init_gives_a_tables_photos_one_model_and_its_preprocessing(others):
    publish("vit")
    wanted = normalised([picture.resize((16, 16), BILINEAR) for picture in write_pictures()])
    cells = [{"front": f"{name}/1.png", "back": f"{name}/./1.png", "price": at + 0.5} for at, name in enumerate("abab")]
    write_csv(
        "pictures/all.csv", [{key: row[key] for key in ["front", *others]} | {"y": row["front"][0]} for row in cells]
    )
    run_command("init", "--data", "pictures/all.csv", "--pretrained", "model")
    dataset, network = prepare(load_config("config.yaml"))
    assert set(network.live_inputs) == ({"data", "front", "back"} if others else {"data"})
    assert len([name for name in network.tensors if name.endswith("patches.weight")]) == 1
    np.testing.assert_allclose(
        dataset.splits["train"].inputs["back" if others else "data"].values[:2], wanted, atol=1e-5
    )
    assert trainctl.train("config.yaml", "run", ["train.epochs=1"]).updates == 1
