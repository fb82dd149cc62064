"""What every kind of table offers, and finding its columns by name."""

import functools
import itertools
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence

from trainctl.core.errors import DataError
from trainctl.core.wording import listed, noun_for, quoted, suggestion
from trainctl.data.batch import Batch, Origin
from trainctl.data.cells import Cells
from trainctl.data.sources.base import Source
from trainctl.data.spelling import column_keys

_NO_TABLE = {  # by how the first line starts
    "<!doctype html": "a web page; download the raw file instead",
    "<html": "a web page; download the raw file instead",
    "version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the data",
    "{\\rtf": "rich text; save it as plain text",
}

Rows = tuple[list[Cells], Origin]


class Table(Source):
    names: list[str]  # "" for a column with no name
    advice = ""  # for when it lacks a column
    _begun: tuple[dict[int, int], Iterator[Rows]] | None = None  # the places that `first_rows` read, and their rows

    @abstractmethod
    def rows(self, places: Sequence[int]) -> Iterator[Rows]:
        """The columns at these places, from the top."""

    def first_rows(self, places: Sequence[int]) -> Iterator[Rows]:
        """For a look at the start. Reading these columns then goes on from there, and parses nothing again."""
        held, rest = list[Rows](), self.rows(places)
        self._begun = {place: at for at, place in enumerate(places)}, itertools.chain(held, rest)
        for rows in rest:
            held.append(rows)
            yield rows

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        places, begun, self._begun = self.places_of(columns), self._begun, None
        if not begun or not begun[0].keys() >= set(places):
            begun = {place: at for at, place in enumerate(places)}, self.rows(places)
        for cells, origin in begun[1]:
            yield Batch({name: cells[begun[0][place]] for name, place in zip(columns, places, strict=True)}, origin)

    @functools.cached_property
    def _places(self) -> dict[tuple[int, str], list[int]]:
        places = defaultdict(list)
        for place, name in enumerate(self.names):
            for key in enumerate((name, *column_keys(name))):
                places[key].append(place)
        return places

    def places_of(self, names: Sequence[str]) -> list[int]:
        absent = [
            name for name in names if (0, name) not in self._places and (2, column_keys(name)[1]) not in self._places
        ]
        if absent:
            raise self._lacks(absent)
        return list(map(self._place_of, names))

    def _place_of(self, name: str) -> int:
        """The exact name wins over one in another case, and that over one with other marks between its words."""
        keys = column_keys(name) if (0, name) not in self._places else ()
        places = next(self._places[key] for key in enumerate((name, *keys)) if key in self._places)
        if len(places) > 1:
            numbers = " and ".join(str(place + 1) for place in places[:2])
            raise DataError(f"{self.path}: columns {numbers} are both called {quoted(name)}. Rename one.")
        return places[0]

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
