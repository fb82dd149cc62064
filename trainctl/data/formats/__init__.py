"""Reads each format into `Raw` examples. Only the one that is needed is imported."""

import importlib
from collections.abc import Iterator
from typing import Any, Protocol, cast

from trainctl.data.layout import DataNeeds, Layout, Request
from trainctl.data.raw import Raw
from trainctl.data.settings import DataSettings


class Reader(Protocol):
    """`place` is a path, or for idx a pair of them."""

    def survey(self, place: Any, settings: DataSettings, needs: DataNeeds) -> Layout:
        """Look at the training data, and settle how every file is read."""

    def read(self, place: Any, request: Request) -> Iterator[Raw]:
        """The examples in file order, in blocks of one or more."""


def reader_of(format: str) -> Reader:
    return cast(Reader, importlib.import_module(f"{__name__}.{'table.reader' if format == 'table' else format}"))
