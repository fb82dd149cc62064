"""A command that is cut short at any step has changed all of its files or none, and can be run again."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import trained_runs
from click.testing import CliRunner
from trained_runs import fruit, run_command, write_csv

from trainctl.cli.main import main
from trainctl.core.files import change_together, clear_up, replace_file, write_atomically

TESTS = Path(__file__).parents[1]
STEPS = ("fsync", "replace", "unlink", "mkdir")


def importing():
    folder = TESTS / "interop/mxnet_models/defaults"
    return [
        "import",
        folder / "model-symbol.json",
        folder / "model-0000.params",
        "--input-shape",
        "2,9,9",
        "--out",
        "run",
    ]


def exporting():
    return ["export", TESTS / "runs/format_3_lora_images/run", "--format", "transformers", "--out", "a/tuned"]


def training(seed):
    config = trained_runs.classifier() / "config.yaml"
    return ["train", config, "--out", "run", "--set", "train.epochs=0", "--set", f"seed={seed}"]


def predicting(run, out):
    return ["predict", run, "--data", write_csv("../new.csv", fruit(3)), "--out", out]


# What has been run before, and the command.
COMMANDS = {
    "init": lambda: [["init", "--out", "a/config.yaml"]],
    "import": lambda: [importing()],
    "import over a run": lambda: [training(1), [*importing(), "--overwrite"]],
    "transformers": lambda: [exporting()],
    "onnx": lambda: [["export", run, "--out", "a.onnx"] for run in (trained_runs.binary(), trained_runs.classifier())],
    "predict": lambda: [predicting(run, "a.csv") for run in (trained_runs.binary(), trained_runs.classifier())],
    "explain": lambda: [["explain", trained_runs.classifier(), "--limit", 1, "--out", "a.html"]],
    "report": lambda: [["report", trained_runs.classifier(), "--out", "a.html"]],
}


def files(hidden):
    paths = (path for path in Path().rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths if hidden or not path.name.startswith(".")}


def copy_of(folder, name):
    """As a kill would leave it. The files stay the same ones, but for those that are still being written."""

    def copy(source, target):
        (shutil.copy2 if source.endswith((".journal", ".partial", ".lock")) else os.link)(source, target)

    return shutil.copytree(folder, Path(folder).with_name(name), copy_function=copy)


def with_hook(words, hook):
    """Calls it before each step."""
    is_busy = []

    def hooked(function):
        def step(*arguments, **options):
            if not is_busy:
                is_busy.append(True)
                try:
                    hook(function.__name__)
                finally:
                    is_busy.clear()
            return function(*arguments, **options)

        return step

    with pytest.MonkeyPatch.context() as patch:
        for name in STEPS:
            patch.setattr(os, name, hooked(getattr(os, name)))
        return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def cut_short(words, fault):
    """Goes into a copy of the working folder for each step at which the command can meet the fault."""
    start, kills = Path.cwd(), []
    os.chdir(whole := copy_of(start, "whole"))
    assert with_hook(words, lambda _: kills.append(copy_of(whole, f"kill{len(kills)}"))).exit_code == 0
    yield files(hidden=True)
    for number, killed in enumerate(kills):
        os.chdir(killed if fault == "kill" else copy_of(start, f"fault{number}"))
        steps = itertools.count(-number)

        def fail(name, steps=steps):
            if (step := next(steps)) == 0 and fault == "ctrl-c":
                raise KeyboardInterrupt
            if step >= 0 and fault == "full disk" and name in ("fsync", "mkdir"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if fault != "kill":
            done = with_hook(words, fail)
            assert done.exit_code == 0 or ("Interrupted" if fault == "ctrl-c" else "disk is full") in done.stderr
        yield


@pytest.fixture(autouse=True)
def room_for_copies(private_working_directory, monkeypatch):
    os.mkdir("start")
    monkeypatch.chdir("start")


@pytest.mark.parametrize("fault", ["kill", "ctrl-c", "full disk"])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_does_all_or_nothing(name, fault):
    *earlier, words = COMMANDS[name]()
    for command in earlier:
        run_command(*command, *["--overwrite"] * (name == "predict"))
    words += ["--overwrite"] * (name == "predict")  # a result is remembered by its place, which a copy changes
    before, attempts = files(hidden=True), cut_short(words, fault)
    after = next(attempts)
    assert after != before
    for _ in attempts:
        if fault == "full disk":
            assert files(hidden=True) in (before, after)
            assert files(hidden=True) or not os.listdir()
        was_whole = files(hidden=False) == after
        if fault == "kill":
            for folder in ("run", "a", "a/tuned"):
                clear_up(Path(folder))
        assert files(hidden=False) in (before, after)
        is_refused = was_whole and files(hidden=False) == after and name in ("init", "import")
        run_command(*words, status=2 * is_refused)
        assert files(hidden=True) == after


@pytest.mark.parametrize("name", ["init", "import", "transformers"])
def test_the_command_itself_undoes_a_kill(name):
    (words,) = COMMANDS[name]()
    attempts = cut_short(words, "kill")
    after = next(attempts)
    for _ in attempts:
        if files(hidden=False) != after:
            run_command(*words)
            assert files(hidden=True) == after


@pytest.mark.parametrize("fault", ["kill", "ctrl-c", "full disk"])
def test_an_overwritten_run_stays_until_the_new_one_can_be_resumed(fault):
    run_command(*training(1))
    before, attempts, kept = files(hidden=True), cut_short([*training(2), "--overwrite"], fault), []
    after, model = next(attempts), Path("run/model.safetensors")
    for _ in attempts:
        run_command("train", "--resume", "run")
        kept.append(files(hidden=True) == before)
        assert kept[-1] or model.read_bytes() == after[model]
        assert files(hidden=True) == files(hidden=False)
    assert kept == sorted(kept, reverse=True) and kept[0] and not kept[-1]


WRITING = """
import os, signal, sys
from pathlib import Path
from trainctl.core.files import change_together, write_atomically
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it

with write_atomically("one") as one, change_together(Path("folder")) as change, change.write(Path("folder/two")) as two:
    one.write(b"half"), two.write(b"half")
    print("writing", flush=True)
    sys.stdin.read()
"""


def write_again():
    replace_file(Path("one"), b"whole")
    with change_together(Path("folder")) as change:
        replace_file(Path("folder/two"), b"whole", change.write)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_writer_is_left_alone_until_it_is_dead(number):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", WRITING], **pipes) as process:
        assert process.stdout.readline() == b"writing\n"
        unfinished = set(files(hidden=True))
        write_again()
        assert set(files(hidden=True)) == {*unfinished, Path("one"), Path("folder/two")}
        process.send_signal(number)
        assert process.wait() == -number
    if number == signal.SIGKILL:
        write_again()
    assert files(hidden=True) == {Path("one"): b"whole", Path("folder/two"): b"whole"}


def test_any_write_removes_an_old_partial_file_if_it_is_trainctls():
    names, long_ago = [".a.1.partial", ".b.1.trainctl.partial", ".c.1.trainctl.partial"], time.time() - 10**6
    for name in names:
        Path(name).write_text("half")
    for name in names[:2]:
        os.utime(name, (long_ago, long_ago))
    with write_atomically("d" * 255):
        pass
    assert sorted(os.listdir()) == [names[0], names[2], "d" * 255]


def test_undoing_a_kill_spares_a_file_that_was_edited_since():
    attempts, schema, edited = cut_short(["init"], "kill"), Path("trainctl.schema.json"), 0
    next(attempts)
    for _ in attempts:
        if schema.exists() and not Path("config.yaml").exists():
            schema.write_text("mine")
            run_command("init")
            edited += schema.read_text() == "mine"
    assert edited == 1
