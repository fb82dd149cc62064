"""A progress bar that redraws itself on a terminal, and elsewhere is a plain line now and then."""

from __future__ import annotations

import logging
import threading
import time
from typing import TYPE_CHECKING, ClassVar, Self, cast

from trainctl.ui.console import err, inert, plain

if TYPE_CHECKING:
    from rich.progress import Progress

REDRAW_SECONDS = 0.08
PLAIN_LINE_SECONDS = 30.0
COMPILING_LINE_SECONDS = 5.0  # nothing else is printed meanwhile
WIDEST_BAR = 28


class StatusLine:
    """All instances draw on one line, as a terminal has only one last line."""

    _bar: ClassVar[Progress | None] = None
    _drawing = threading.Lock()

    def __init__(self, plain_seconds: float | None = None) -> None:
        self._shown, self._plain_seconds = time.monotonic(), plain_seconds
        self._download = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *problem: object) -> None:
        self.clear()

    def show(self, label: str, fraction: float | None, details: list[str]) -> None:
        """On a narrow terminal the last details are cut off."""
        now = time.monotonic()
        if not err.is_interactive:
            if now - self._shown >= (self._plain_seconds or PLAIN_LINE_SECONDS):
                self._shown = now
                err.print("  ".join([label, *([] if fraction is None else [f"{fraction:.0%}"]), *details]))
            return
        with self._drawing:
            if StatusLine._bar is None:
                StatusLine._bar = _started_bar()
            elif now - self._shown < REDRAW_SECONDS:
                return
            self._shown = now
            (task,) = StatusLine._bar.tasks
            task.total, task.completed = None if fraction is None else 1, fraction or 0
            task.description, task.fields["details"] = inert(label), inert("  ".join(details))
            StatusLine._bar.update(task.id, visible=True, refresh=True)

    def postpone(self) -> None:
        """Some other line has just shown that the work goes on."""
        if not err.is_interactive:
            self._shown = time.monotonic()

    def clear(self) -> None:
        with self._drawing:
            if StatusLine._bar:
                StatusLine._bar.stop()
                StatusLine._bar = None

    def downloading(self, name: str, done: int, total: int | None) -> None:
        if name != self._download and not err.is_interactive:
            err.print(plain(f"Downloading {name}"))
        self._download = name
        size = f"{done / 1e6:.1f} of {total / 1e6:.1f} MB" if total else f"{done / 1e6:.1f} MB"
        self.show(f"Downloading {name}", done / total if total else None, [size])
        if done == total:
            self.clear()


class CompilingHandler(logging.Handler):
    """Shows the compiler's progress, which it logs with the numbers of kernels done and wanted."""

    def emit(self, record: logging.LogRecord) -> None:
        done, total = cast(tuple[int, int], record.args)
        if done == 0:
            self._line = StatusLine(COMPILING_LINE_SECONDS)
        if done < total:
            self._line.show("compiling", done / total, [record.getMessage()])
        else:
            self._line.clear()


def _started_bar() -> Progress:
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(min(WIDEST_BAR, err.width // 5), complete_style="cyan", finished_style="cyan", pulse_style="cyan"),
        TextColumn("{task.fields[details]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=err,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        expand=True,
    )
    bar.add_task("", visible=False)
    bar.start()
    err.show_cursor()  # a second Ctrl-C leaves no time to bring it back
    return bar
