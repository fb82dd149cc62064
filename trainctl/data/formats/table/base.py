"""What every kind of table offers, and finding its columns by name."""

import functools
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.wording import listed, noun_for, quoted, suggestion
from trainctl.data.formats.table.cells import Cells, select
from trainctl.data.raw import Origin
from trainctl.data.spelling import column_keys

_NO_TABLE = {  # by how the first line starts
    "<!doctype html": "a web page; download the raw file instead",
    "<html": "a web page; download the raw file instead",
    "version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the data",
    "{\\rtf": "rich text; save it as plain text",
}


class Rows(NamedTuple):
    """Some of a table's rows, at least one."""

    columns: list[Cells]  # as written: not trimmed
    origin: Origin

    def select(self, rows: Array) -> "Rows":
        assert self.origin.lines is not None
        origin = replace(self.origin, lines=self.origin.lines[rows])
        return Rows([select(column, rows) for column in self.columns], origin)


class Table(ABC):
    path: str
    names: list[str]  # "" for a column with no name
    delimiter: str | None = None  # None where numbers are not written in a local style
    advice = ""  # for when it lacks a column
    # By place, with their decimal marks: columns whose last block held only plain numbers. They may come typed next.
    plain_columns: Mapping[int, str | None] = {}

    @abstractmethod
    def blocks(self, places: Sequence[int]) -> Iterator[Rows]:
        """The columns at these places, from the top."""

    def doubt_about(self, place: int, mark: str | None) -> str | None:
        """A warning, for a column that was read to its end as numbers with this decimal mark."""
        return None

    @functools.cached_property
    def _places(self) -> dict[tuple[int, str], list[int]]:
        places = defaultdict(list)
        for place, name in enumerate(self.names):
            for key in enumerate((name, *column_keys(name))):
                places[key].append(place)
        return places

    def places_of(self, names: Sequence[str]) -> list[int]:
        absent = [name for name in names if (2, column_keys(name)[1]) not in self._places]
        if len(absent) > 1:
            raise self._lacks(absent)
        return list(map(self.place_of, names))

    def place_of(self, name: str) -> int:
        """The exact name wins over one in another case, and that over one with other marks between its words."""
        for key in enumerate((name, *column_keys(name))):
            places = self._places.get(key, [])
            if len(places) == 1:
                return places[0]
            if places:
                numbers = " and ".join(str(place + 1) for place in places[:2])
                raise DataError(f"{self.path}: columns {numbers} are both called {quoted(name)}. Rename one.")
        raise self._lacks([name])

    def _lacks(self, absent: list[str]) -> DataError:
        first = self.names[0].casefold()
        hint = next((f" The file is {kind}." for start, kind in _NO_TABLE.items() if first.startswith(start)), "")
        if not hint and len(self.names) == 1 and absent[0].casefold() in re.split(r"[\s,;:|]+", first):
            hint = " The rows were not split into cells: set `delimiter`, or remove the quotes around whole rows."
        hint = hint or suggestion(absent[0], self.names) or self.advice
        if not hint and any(cell.replace(".", "").isdecimal() for cell in self.names):
            hint = " If the file has no header, name its columns with `columns`."
        lacking = f"{noun_for(len(absent), 'column')} {listed(absent, 30)}"
        return DataError(f"{self.path} has no {lacking}. It has {listed(self.names, 30)}.{hint}")
