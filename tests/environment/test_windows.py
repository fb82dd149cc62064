"""What Windows does differently, simulated where it is not the system at hand."""

import os
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
from trained_runs import fruit, run_command, write_csv

from trainctl.config import load_config
from trainctl.core import system
from trainctl.data.formats import folders, images
from trainctl.data.layout import Layout, Request
from trainctl.runs import frames
from trainctl.runs.folder import RunFolder


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="win32"))


def test_init_writes_forward_slashes(windows):
    os.mkdir("data")
    run_command("init", "--data", write_csv(r"data\train.csv", fruit(40)), "--target", "kind")
    assert "train: data/train.csv" in Path("config.yaml").read_text()


def test_a_runs_frames_are_named_with_forward_slashes(monkeypatch):
    monkeypatch.setattr(frames, "lands_on", lambda *_: True)
    data = {"source": "table", "train": "train.parquet", "target": "y"}
    config = load_config({"data": data, "network": ["flatten"], "loss": "mse", "optimizer": "sgd"}).config
    stored = frames.with_relative_frames(config, RunFolder(PureWindowsPath(r"C:\run")))
    assert stored.data.train == "frames/train.parquet"


def test_pictures_have_one_order_on_every_system(windows):
    names = [r"a-b\1.png", r"a\b\1.png", r"a\b2\1.png", r"a2\1.png"]
    for path in (Path("pets", name) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    paths = [os.path.join("pets", name) for name in names]
    assert folders.list_files("pets") == paths
    request = Request(Layout(format="images", targets="classes"))
    assert images._pictures_in("pets", request) == [paths[at] for at in (1, 2, 0, 3)]  # class by class
