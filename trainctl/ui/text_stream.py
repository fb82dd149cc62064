"""Results that are text, such as predictions, on standard output as they come."""

import io
import sys
from collections.abc import Iterable

from trainctl.ui.console import inert


def print_pieces(pieces: Iterable[str]) -> None:
    """A file or a pipe gets UTF-8 whatever the locale, which might lack a class name's letters."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", newline="")  # Windows would change line breaks inside cells
    for piece in pieces:
        sys.stdout.write(inert(piece))
        sys.stdout.flush()
