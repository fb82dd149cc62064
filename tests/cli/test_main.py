import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from trainctl.cli.main import COMMANDS, main
from trainctl.core.errors import DataError, DivergenceError


def trainctl(*arguments, stdout=subprocess.PIPE, **environment):
    command = [sys.executable, "-m", "trainctl", *arguments]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=os.environ | environment)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_that_imports_no_numba(name):
    done = trainctl(name, "-h", PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 0
    assert done.stdout.startswith(f"Usage: trainctl {name}")
    assert "click" in done.stderr
    assert "numba" not in done.stderr


@pytest.mark.parametrize("name", ["train", "summary", "grad-check", "profile"])
def test_a_config_error_comes_before_numba(name):
    Path("config.yaml").write_text("data: mnist\nnetwork: [flatten]\nloss: mse\noptimizer: {type: sgd, lr: 1}")
    done = trainctl(name, "config.yaml", PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 2
    assert "Error: config.yaml:4: optimizer.lr" in done.stderr
    assert "numba" not in done.stderr


def test_version_and_a_mistyped_command():
    assert trainctl("--version").stdout.startswith("trainctl 0.")
    done = trainctl("trian")
    assert done.returncode == 2
    assert "Did you mean 'train'?" in done.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("trainctl ex", ["explain", "export"]),
        ("trainctl init qui", ["quickstart"]),
        ("trainctl init --ta", ["--target"]),
    ],
)
def test_shell_completion(line, expected):
    done = trainctl(_TRAINCTL_COMPLETE="bash_complete", COMP_WORDS=line, COMP_CWORD=str(line.count(" ")))
    assert [row.partition(",")[2] for row in done.stdout.split()] == expected


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (DataError("bad [red]\x1b"), 2, "Error: bad [red]\\x1b\n"),
        (DivergenceError("NaN"), 1, "Error: NaN\n"),
        (OSError(errno.ENOSPC, "No space left", "run/x"), 1, "Error: run/x: No space left.\n"),
        (OSError(errno.ENOENT, "No such file", "x"), 2, "Error: x: No such file.\n"),
        (MemoryError(), 1, "Error: Out of memory."),
        (KeyboardInterrupt(), 130, "Interrupted.\n"),
    ],
)
def test_failures_become_a_message_and_a_status(monkeypatch, error, status, message):
    def fail():
        raise error

    monkeypatch.setattr(main, "get_command", lambda *_: click.Command("train", callback=fail))
    result = CliRunner().invoke(main, ["train"])
    assert (result.exit_code, result.stdout) == (status, "")
    assert result.stderr.startswith(message)


@pytest.mark.parametrize("arguments", [["schema"], ["init", "--list"]])
def test_a_closed_pipe_is_no_error(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = trainctl(*arguments, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_ascii_locale_is_no_error():
    done = trainctl("init", "--out", "é.yaml", PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (0, "")
    assert "$schema" in json.loads(trainctl("schema", PYTHONIOENCODING="ascii").stdout)
