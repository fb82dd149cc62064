"""`init --data` writes a config that learns as it stands."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from data_helpers import idx_bytes, save, write
from PIL import Image

from trainctl.cli.main import main
from trainctl.config import load_config
from trainctl.core.errors import UsageError
from trainctl.starter import suggest_config

WORDS = ["the", "a", "film", "was", "very", "quite", "plot", "cast"]


def suggested(path, *targets):
    return load_config(write("config.yaml", suggest_config(path, targets))).config


def survey():
    rng = random.Random(0)
    rows = ["Row;Visitor ID;day;site;size;zip;comment;score"]
    for n in range(200):
        size, site = rng.uniform(0, 10), rng.choice(["north", "south"])
        comment = f"seen late on day {n}" * (n % 9 == 0)
        score = 3 * size + 10 * (site == "north")
        numbers = f"{size:.2f};0{rng.randint(1, 3)}100;{comment};{score:.1f}".replace(".", ",")
        rows.append(f"{n};V{rng.getrandbits(30)};{n % 28 + 1}/11/2024;{site};{numbers}")
    return write("survey.csv", "\n".join(rows))


def reviews():
    rng = random.Random(0)
    lines = [f"{n % 2} {' '.join(rng.choices(WORDS, k=3 + n % 4))} {['dull', 'fine'][n % 2]}\n" for n in range(120)]
    return write("reviews.txt", "".join(lines))


def tagged():
    rng = random.Random(0)
    sentences = ["".join(f"{word} L{len(word)}\n" for word in rng.choices(WORDS, k=5)) for _ in range(60)]
    return write("tagged.txt", "\n".join(sentences))


def prose():
    return write("prose.txt", "The plot was thin, but the cast was good. " * 60)


def halves():
    """Pictures whose top or bottom half is bright."""
    y = np.arange(60, dtype=np.uint8) % 2
    x = np.random.default_rng(0).integers(0, 60, (60, 8, 8), np.uint8)
    x[y == 0, :4] += 190
    x[y == 1, 4:] += 190
    return x, y


def photos():
    for n, (pixels, label) in enumerate(zip(*halves(), strict=True)):
        (folder := Path("my photos", "train", ["top", "bottom"][label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((8 + n % 3, 8)).save(folder / f"{n}.png")
    return "my photos"


def arrays():
    x, y = halves()
    return save(x=x, y=y)


def idx():
    x, y = halves()
    write("labels-idx1", idx_bytes(y))
    return write("images-idx3", idx_bytes(x))


@pytest.mark.parametrize(
    ("make", "source"),
    [
        (survey, "table"),
        (reviews, "lines"),
        (tagged, "conll"),
        (prose, "text"),
        (photos, "images"),
        (arrays, "npz"),
        (idx, "idx"),
    ],
)
def test_the_config_learns(make, source):
    assert suggested(make()).data.source == source
    result = CliRunner().invoke(main, ["train", "config.yaml", "--threads", "1", "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["validation_r2" if source == "table" else "validation_accuracy"] > 0.9


def test_ids_and_comments_are_left_out():
    config = suggested(survey())
    assert (config.data.target, config.loss.type_name) == ("score", "mse")
    assert config.data.ignore == ("Row", "Visitor ID", "comment")
    assert config.data.dates == ("day",)
    assert config.data.categorical == ("zip",)


def test_a_table_with_no_header():
    data = suggested(write("iris.data", "".join(f"{n}.5,{n % 7}.1,{'ab'[n % 2]}\n" for n in range(30)))).data
    assert (data.columns, data.target) == (("column1", "column2", "column3"), "column3")


def test_mistakes_are_named():
    with pytest.raises(UsageError, match="Did you mean 'score'"):
        suggest_config(survey(), ["scroe"])
    with pytest.raises(UsageError, match=r"Give one of its files: 'survey\.csv'"):
        suggest_config(".")
    with pytest.raises(UsageError, match=r"It has 'X', 'y'.*numpy.savez\(FILE, x="):
        suggest_config(save(X=np.ones((4, 2)), y=np.arange(4)))
    with pytest.raises(UsageError, match="--target names a column of a table"):
        suggest_config(arrays(), ["y"])
