"""What every kind of table offers, and finding its columns by name."""

import functools
import itertools
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from trainctl.core.errors import DataError
from trainctl.core.wording import listed, noun_for, quoted, suggestion
from trainctl.data.batch import Batch, Origin
from trainctl.data.cells import Cells, as_written
from trainctl.data.sources.base import Source
from trainctl.data.spelling import ColumnFinder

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
            found = {name: cells[begun[0][place]] for name, place in zip(columns, places, strict=True)}
            yield Batch(
                {name: own if name in self.takes_parsed else as_written(own) for name, own in found.items()}, origin
            )

    @functools.cached_property
    def _finder(self) -> ColumnFinder:
        return ColumnFinder(self.names)

    def places_of(self, names: Sequence[str]) -> list[int]:
        found = {name: self._finder.places(name) for name in names}
        if absent := [name for name in names if not found[name]]:
            raise self._lacks(absent)
        for name, places in found.items():
            if len(places) > 1:
                numbers = " and ".join(str(place + 1) for place in places[:2])
                raise DataError(f"{self.path}: columns {numbers} are both called {quoted(name)}. Rename one.")
        return [found[name][0] for name in names]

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
