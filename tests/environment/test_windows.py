"""What Windows does differently, simulated where it is not the system at hand."""

import errno
import gzip
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
from trained_runs import fruit, run_command, write_csv

from trainctl import TrainctlError
from trainctl.config import load_config, templates
from trainctl.core import system
from trainctl.core.checksums import Published
from trainctl.data.catalog.manifest import NamedSet
from trainctl.data.catalog.store import obtain
from trainctl.data.sources import folders, images
from trainctl.data.sources.base import Reading, Request
from trainctl.runs import data_frames
from trainctl.store.folder import RunFolder


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(locking=lambda *_: None, LK_NBLCK=2))
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="win32"))


def test_init_writes_forward_slashes(windows):
    os.mkdir("data")
    run_command("init", "--data", write_csv(r"data\train.csv", fruit(40)), "--target", "kind")
    assert "train: data/train.csv" in Path("config.yaml").read_text()


def test_a_runs_frames_are_named_with_forward_slashes(monkeypatch):
    monkeypatch.setattr(data_frames, "lands_on", lambda *_: True)
    data = {"source": "table", "train": "train.parquet", "target": "y"}
    config = load_config({"data": data, "network": ["flatten"], "loss": "mse", "optimizer": "sgd"}).config
    stored = data_frames.with_relative_frames(config, RunFolder(PureWindowsPath(r"C:\run")))
    assert stored.data.train == "frames/train.parquet"


def test_pictures_have_one_order_on_every_system(windows):
    names = [r"a-b\1.png", r"a\b\1.png", r"a\b2\1.png", r"a2\1.png"]
    for path in (Path("pets", name) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    paths = [os.path.join("pets", name) for name in names]
    assert folders.list_files("pets") == paths
    request = Request(Reading(format="images"), labels=False, new_file=True)
    assert images.ImageFolder("pets", request).listing[0] == [paths[at] for at in (1, 2, 0, 3)]  # class by class


WITH_WINDOWS_PIPES = """
import errno, io, sys, types
class FileIO(io.FileIO):
    def write(self, content):
        try:
            return super().write(content)
        except BrokenPipeError:
            raise OSError(errno.EINVAL, "Invalid argument") from None
io.FileIO = FileIO
sys.stdout = io.TextIOWrapper(io.BufferedWriter(FileIO(1, "w", closefd=False)))
from trainctl.core import system
system.sys = types.SimpleNamespace(platform="win32")
from trainctl.cli.main import main, run
from trainctl.ui.console import out
from trainctl.ui.text_stream import print_pieces
def work():
    out.print("progress") if sys.argv[1] == "train" else print_pieces(["results"])
    print("went on", file=sys.stderr)
main.get_command = lambda *_: __import__("click").Command("work", callback=work)
run()
"""


@pytest.mark.parametrize(("command", "said"), [("predict", ""), ("train", "went on\n")])
def test_a_closed_pipe_ends_results_but_not_work(command, said):
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-c", WITH_WINDOWS_PIPES, command]
    done = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, said)
    assert subprocess.check_output(words, text=True).strip() in ("progress", "results")


def test_half_a_starter_config_is_closed_before_it_is_removed(monkeypatch):
    def unlink(path, missing_ok=False):
        assert not any(os.path.realpath(entry) == str(path) for entry in Path("/proc/self/fd").iterdir())
        os.unlink(path)

    def sync(_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(Path, "unlink", unlink)
    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(TrainctlError, match="disk is full"):
        templates.write_starter("", Path("config.yaml"))
    assert not os.listdir()


def test_a_download_waits_for_a_scanner_to_close_it(windows, monkeypatch):
    def after_a_scan(change):
        def changed(path, target):
            if path not in scanned:
                scanned.add(path)
                raise PermissionError(errno.EACCES, "in use", str(path))
            return change(path, target)

        return changed

    content, scanned = bytes(2**21), set()
    for folder, packed in (("mirror/toy", gzip.compress(content)), ("data/toy", b"damaged")):
        os.makedirs(folder)
        Path(folder, "file.gz").write_bytes(packed)
    monkeypatch.setenv("TRAINCTL_MIRROR", Path("mirror").absolute().as_uri())
    monkeypatch.setenv("TRAINCTL_DATA_DIR", "data")
    monkeypatch.setenv("TRAINCTL_CACHE_DIR", "cache")
    for name in ("replace", "rename"):
        monkeypatch.setattr(Path, name, after_a_scan(getattr(Path, name)))
    files = {"file.gz": Published(len(content), hashlib.sha256(content).hexdigest())}
    named = NamedSet("us", "CC0", ["unused"], {}, files)
    assert obtain("toy", named, "file.gz", None) == Path("data/toy/file.gz")
    assert obtain("toy", named, "file.gz", None).parent == Path("cache/unpacked")


def test_arguments_arrive_as_they_were_typed():
    script = """
import os, types, click
from trainctl.cli.main import main, run
click.core.os = types.SimpleNamespace(**vars(os) | {"name": "nt"})
echo = click.Command("echo", params=[click.Argument(["text"])], callback=lambda text: print(text))
main.get_command = lambda *_: echo
run()
"""
    Path("a file").touch()
    assert subprocess.check_output([sys.executable, "-c", script, "generate", "*"], text=True) == "*\n"


def test_compare_expands_wildcards(windows):
    names = [os.path.join("runs", name) for name in ("a", "b", "[a]")]
    for name in names:
        shutil.copytree(Path(__file__).parent.parent / "runs/format_2/run", name)
    assert json.loads(run_command("compare", "runs/?", "runs/[a]", "--json").stdout)["runs"] == names
    assert "no run at" in run_command("compare", "absent*", status=2).stderr
