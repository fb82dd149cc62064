"""What every encoder offers, and the remarks that encoders make on a file."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import msgspec

from trainctl.core.arrays import Array
from trainctl.data.batch import Origin
from trainctl.data.settings import DataSettings
from trainctl.data.sources.base import Source


class Fitting(NamedTuple):
    rows: Array  # those to train on
    settings: DataSettings
    source: Source
    weights: Array | None = None  # of those rows

    def chosen(self, values: Array) -> Array:
        return values if len(self.rows) == len(values) else values.take(self.rows)


class Remarks:
    """Counts what is odd in a file, batch by batch. `tell` then logs each kind once, or raises."""

    def __init__(self, is_training_file: bool = False, is_new_file: bool = False) -> None:
        self.is_training_file = is_training_file  # which has set the ranges that other files are held against
        self.counts = Counter[tuple[str, str]]()  # by column and kind
        self.is_new_file = is_new_file  # for a run's own files, its header gives the rates of unknown ids
        self._messages: dict[tuple[str, str], Callable[[int], str]] = {}

    def add(self, column: str, kind: str, count: Any, message: Callable[[int], str] | None = None) -> None:
        """The first `message` is given the file's whole count. It may return "" to say nothing."""
        self.counts[column, kind] += int(count)
        if count and message:
            self._messages.setdefault((column, kind), message)

    def tell(self) -> None:
        for key, message in self._messages.items():
            if text := message(self.counts[key]):
                logging.getLogger("trainctl").warning("%s", text)


class Encoder(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, dict=True, tag_field="kind"):
    """`__post_init__` raises a ValueError for fields that disagree, as those of a damaged model may."""

    column: str

    @property
    def columns(self) -> tuple[str, ...]:
        """Only a pair of texts has a second."""
        return (self.column,)

    def read(self, cells: Any, origin: Origin, source: Source) -> Any:
        """From one batch of a source's cells to their values: float64, `Strings` or a `Column`."""
        raise NotImplementedError

    def fit(self, values: Any, fitting: Fitting) -> Self | None:
        """None for a column with no value to train on."""
        return self

    def transform(self, values: Any, origin: Origin, remarks: Remarks) -> Any:
        """To a `Column` for the network; or, for a table's number, date or category, to its part of a vector."""
        raise NotImplementedError


def require_sound(is_sound: bool, what: str) -> None:
    if not is_sound:
        raise ValueError(f"its {what} are inconsistent")
