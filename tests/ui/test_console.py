import io
import json
import sys

import numpy as np
from rich.console import Console

from trainctl.ui import status
from trainctl.ui.console import out, plain, print_json
from trainctl.ui.text_stream import print_pieces


def test_markup_and_escape_codes_stay_text(capsys):
    hostile = "[red]:smile:\x1b[2J\r\u202e"
    out.print(hostile)
    out.print(plain(hostile))
    assert capsys.readouterr().out == "[red]:smile:\\x1b[2J\\r\\u202e\n" * 2


def test_a_progress_bar_shows_a_name_as_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(status, "err", Console(file=io.StringIO(), force_terminal=True, force_interactive=True))
    with status.StatusLine() as line:
        line.show("[red]{a}\x1b[2J", 0.5, ["[/b]\x07"])
    drawn = status.err.file.getvalue()
    assert "[red]{a}\\x1b[2J" in drawn and "[/b]\\x07" in drawn


def test_json_is_strict(capsys):
    print_json({"nan": float("nan"), "array": np.array([1.0, np.inf]), "count": np.int64(2), "flag": np.True_})
    assert json.loads(capsys.readouterr().out) == {"nan": None, "array": [1.0, None], "count": 2, "flag": True}


def test_a_pipe_gets_line_breaks_as_they_are(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\r\n"))  # as on Windows
    print_pieces(['"two\nlines"\n'])
    assert sys.stdout.buffer.getvalue() == b'"two\nlines"\n'
