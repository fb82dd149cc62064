"""`predict --data -` reads what a file would hold."""

import gzip
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import trained_runs as runs
from click.testing import CliRunner
from PIL import Image

from trainctl.cli.main import main

FRAME = pd.DataFrame(runs.fruit(5, seed=1))
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 1, 6, 5), np.uint8)


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def piped(run, content):
    return CliRunner().invoke(main, ["predict", str(run), "--data", "-"], input=content, catch_exceptions=False)


@pytest.mark.parametrize(
    ("run", "name", "content"),
    [
        (runs.classifier, "new.csv", lambda: FRAME.to_csv(sep=";", decimal=",").encode("utf-16")),
        (runs.classifier, "new.jsonl.gz", lambda: gzip.compress(FRAME.to_json(orient="records", lines=True).encode())),
        (runs.classifier, "new.parquet", FRAME.to_parquet),
        (runs.classifier, "new.xlsx", lambda: saved(FRAME.to_excel)),
        (runs.sentiment, "new.txt", lambda: b"so very great\nthe film was awful"),
        (runs.pictures, "new.npy", lambda: saved(lambda file: np.save(file, PIXELS / 255))),
        (runs.pictures, "new.npz", lambda: saved(lambda file: np.savez(file, x=PIXELS / 255))),
        (runs.pictures, "new.png", lambda: saved(lambda file: Image.fromarray(PIXELS[0, 0]).save(file, "PNG"))),
    ],
)
def test_each_format_reads_as_its_file(run, name, content):
    Path(name).write_bytes(content())
    expected = runs.run_command("predict", run(), "--data", name).stdout
    assert piped(run(), content()).stdout == expected.replace(name, "standard input")


def test_messages_name_it_and_no_copy_is_left(monkeypatch):
    run = runs.classifier()
    monkeypatch.setattr(tempfile, "tempdir", ".")
    result = piped(run, json.dumps({"weight": "heavy", "farm": "north", "noise": 1}))
    assert result.exit_code == 2 and "standard input, line 1, column 'weight'" in result.stderr
    assert "standard input is empty" in piped(run, "").stderr
    assert not list(Path().iterdir())
