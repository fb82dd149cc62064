"""Progress through a file whose length is not known."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from trainctl.core.wording import counted
from trainctl.ui.console import err
from trainctl.ui.status import StatusLine

T = TypeVar("T")


class ExampleCounter(StatusLine):
    def __init__(self, label: str) -> None:
        super().__init__()
        self._label = label
        self._done = 0

    def counting(self, batches: Iterator[T], size: Callable[[T], int]) -> Iterator[T]:
        for batch in batches:
            self._done += size(batch)
            self.show(self._label, None, [counted(self._done, "example")])
            yield batch

    def announce(self, noun: str, path: Path) -> None:
        err.print(f"Wrote {counted(self._done, noun)} to {path}.", soft_wrap=True)
