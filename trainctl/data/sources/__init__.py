"""Each format as batches of typed columns. A source knows no task. Only the one that is needed is imported."""

import importlib
from collections.abc import Collection
from typing import Any

from trainctl.data.sources.base import Request, Source


def open_source(format: str, place: Any, request: Request, wanted: Collection[str] = ()) -> Source:
    """`place` is a path, or for idx a pair of them. `wanted` are columns that a table should have."""
    module = importlib.import_module(f"{__name__}.{format}")
    return module.open_table(place, request, wanted) if format == "table" else module.SOURCE(place, request)
