"""What spreadsheets, cameras and locales do to files between one use and the next."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from data_helpers import IDS, cells, load, predicted, table, values, write
from PIL import Image

from trainctl.config import load_config
from trainctl.core.errors import DataError


def column(*texts, delimiter=","):
    return f"x{delimiter}label\n" + "".join(f"{text}{delimiter}{n % 2}\n" for n, text in enumerate(texts))


@pytest.mark.parametrize("settings", [{"categorical": "x"}, {"id_columns": "x", "needs": IDS}])
@pytest.mark.parametrize(("trained", "new"), [(("007", "012"), ("7", "12")), (("7", "120"), ("007", "0120"))])
def test_codes_match_with_or_without_leading_zeros(settings, trained, new, caplog):
    data = table(column(*trained), **settings)
    assert [row.tolist() for row in predicted(data, write("new.csv", column(*new)))] == values(data).tolist()
    assert not caplog.text


def test_an_id_that_could_be_either_is_unknown_and_reported(caplog):
    data = table(column("07", "007"), IDS, id_columns="x")
    assert predicted(data, write("new.csv", column("007", "07", "7"))) == [1, 2, 0]
    assert "column 'x': 1 row with an id not seen in training" in caplog.text


def test_percentages_that_lost_their_format():
    data = table(column("12%", "0.5%", "0"))
    assert cells(data, "x") == ["12", "0.5", "0"]
    assert predicted(data, write("new.csv", column("12")))[0] == values(data)[0]
    with pytest.raises(DataError, match=r"line 2, column 'x'.*may be 0.12% or 12%"):
        predicted(data, write("new.csv", column("0.12")))


def test_a_point_that_may_set_off_thousands_is_asked_about():
    assert cells(table(column("1.234", "2")), "x") == ["1.234", "2"]
    for content in (column("1.234", "980"), column("1.234", "2.345", delimiter="\t"), column("€1.234", "€2.345")):
        with pytest.raises(DataError, match=r"line 2, column 'x': '€?1.234' has a separator .*`decimal"):
            table(content)


def test_training_dates_have_one_spelling():
    data = table(column("31.01.2024", "2024-01-31", "1 Feb 2024"))
    assert cells(data, "x") == ["2024-01-31", "2024-01-31", "2024-02-01"]


def test_every_missing_column_is_named():
    with pytest.raises(DataError, match="has no columns 'a', 'c'"):
        predicted(table("a,b,c,label\n1,2,3,x\n"), write("new.csv", "b\n2\n"))


@pytest.mark.parametrize(
    ("source", "content"),
    [
        ("lines", "Label\tText\nX\ta b\nY\tb\n"),
        ("conll", "word\ttag\na\tX\nb\tY\n\nb\tY\n"),
        ("conll", "1 a X\n2 b Y\n\n1 b Y\n"),
        ("conll", "id token tag\n1 a X\n2 b Y\n\n1 b Y\n"),
    ],
)
def test_headers_and_word_numbers_are_not_data(source, content):
    found = load(source, write("train.txt", content), min_count=1).preprocessing
    assert (found.class_names, found.token_names()) == (["X", "Y"], ["<unk>", "b", "a"])


def picture(path, size, orientation=1):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", size).save(path, exif=exif)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_a_picture_taken_sideways_has_its_upright_size(suffix):
    picture(f"photos/a/1.{suffix}", (4, 2), orientation=6)
    picture(f"photos/b/1.{suffix}", (2, 4))
    assert values(load("images", "photos")).shape == (2, 3, 4, 2)


def test_splits_are_not_taken_for_classes():
    for folder in ("photos/train/cat", "photos/test/cat", "vehicles/train", "vehicles/bus"):
        picture(f"{folder}/1.png", (2, 2))
    with pytest.raises(DataError, match="splits, not classes"):
        load("images", "photos")
    assert load("images", "vehicles").preprocessing.class_names == ["bus", "train"]


def test_accents_in_a_config_match_however_they_are_stored():
    network = [{"type": "dense", "name": "re\u0301sume\u0301", "units": 2}, {"type": "add", "inputs": ["résumé"] * 2}]
    config = load_config({"data": "mnist-sample", "network": network, "loss": "mse", "optimizer": "sgd"}).config
    assert config.network[0].name == "résumé"


def test_accents_in_paths_and_arguments_under_an_ascii_locale():
    Path("mes données").mkdir()
    write("mes données/été.csv", "x,città\n" + "".join(f"{n % 3},{'ab'[n % 2]}\n" for n in range(20)))
    write("mes données/suite.yaml", "extends: départ.yaml")
    script = """if True:
        import pathlib, sys
        from trainctl.config import dump_config, load_config
        from trainctl.data.needs import DataNeeds
        from trainctl.data.loading import load_dataset
        from trainctl.starter import suggest_config
        data, target, base = sys.argv[1:]
        pathlib.Path(base).write_text(suggest_config(data, [target]), "utf-8")
        config = load_config("suite.yaml", [f"data.target={target}"]).config
        pathlib.Path("dump.yaml").write_text(dump_config(config), "utf-8")
        print(len(load_dataset(load_config("dump.yaml").config.data, DataNeeds()).splits["train"]))
    """
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", script, "été.csv", "città", "départ.yaml"]
    assert subprocess.check_output(command, cwd="mes données", env=os.environ | locale).strip() == b"20"
