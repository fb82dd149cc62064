"""A progress bar that redraws itself on a terminal, and elsewhere is a plain line now and then."""

from __future__ import annotations

import logging
import threading
import time
from typing import TYPE_CHECKING, ClassVar, Self, cast

from rich.text import Text

from trainctl.ui.console import err, plain

if TYPE_CHECKING:
    from rich.live import Live

REDRAW_SECONDS = 0.08
PLAIN_LINE_SECONDS = 30.0
WIDEST_BAR, NARROWEST_BAR = 28, 6


class StatusLine:
    """All instances draw on one line, as a terminal has only one last line."""

    _live: ClassVar[Live | None] = None
    _drawing = threading.Lock()

    def __init__(self) -> None:
        self._shown = time.monotonic()
        self._download = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *problem: object) -> None:
        self.clear()

    def show(self, label: str, fraction: float | None, details: list[str]) -> None:
        """On a narrow terminal the last details give way."""
        now = time.monotonic()
        if not err.is_interactive:
            if now - self._shown >= PLAIN_LINE_SECONDS:
                self._shown = now
                err.print("  ".join([label, *([] if fraction is None else [f"{fraction:.0%}"]), *details]))
            return
        with self._drawing:
            if StatusLine._live is None:
                from rich.live import Live

                StatusLine._live = Live(
                    console=err, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
                )
                StatusLine._live.start()
                err.show_cursor()  # a second Ctrl-C leaves no time to bring it back
            elif now - self._shown < REDRAW_SECONDS:
                return
            self._shown = now
            StatusLine._live.update(_line(label, fraction, details), refresh=True)

    def postpone(self) -> None:
        """Some other line has just shown that the work goes on."""
        if not err.is_interactive:
            self._shown = time.monotonic()

    def clear(self) -> None:
        with self._drawing:
            if StatusLine._live:
                StatusLine._live.stop()
                StatusLine._live = None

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
            self._line = StatusLine()
        if done < total:
            self._line.show("compiling", done / total, [record.getMessage()])
        else:
            self._line.clear()


def _line(label: str, fraction: float | None, details: list[str]) -> Text:
    def room() -> int:
        return err.width - len("  ".join([label, "", *details])) - 1

    while details and room() < NARROWEST_BAR:
        details = details[:-1]
    line = plain(f"{label}  ")
    if fraction is not None and room() > 0:
        width = min(WIDEST_BAR, room())
        done = round(min(fraction, 1) * width)
        full, empty = ("━", "─") if err.encoding.startswith("utf") else ("=", "-")
        line.append(full * done, "cyan").append(empty * (width - done) + "  ", "dim")
    line.append("  ".join(details))
    line.no_wrap = True
    return line
