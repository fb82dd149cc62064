"""A sheet of an Excel or OpenDocument workbook."""

import contextlib
import itertools
import logging
import re
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

import python_calamine

from trainctl.core.errors import DataError
from trainctl.core.wording import listed, quoted
from trainctl.data.files import open_bytes
from trainctl.data.sources.base import Request
from trainctl.data.sources.grid import FirstRows, LaidOutTable, NumberedRows, Walk
from trainctl.data.sources.tables import Rows

_ROWS_PER_BLOCK = 20_000


class WorkbookTable(LaidOutTable):
    noun = "row"

    def __init__(self, path: str, request: Request, wanted: Collection[str]) -> None:
        super().__init__(path, request)
        with _opened(path) as (book, shown):
            name = self._chosen_sheet(book.sheet_names, shown)
            self._sheet, self._merged = _sheet_of(book, name, path, request.follows("merged cells"))
        if len(shown) > 1:
            self.path = f"{path}, sheet {quoted(name)}"
            self.advice = f" Set `sheet` to choose among {listed(shown)}."
        self.find_header(FirstRows(self._numbered(), [*wanted, *(request.reading.columns or ())]))
        self._take_subheadings()

    def _take_subheadings(self) -> None:
        """Below a heading that is merged over columns. Their names have both, as in `before width`."""
        left, header = (self._sheet.start or (0, 0))[1], self._lines_above - 1
        spans = [range(a - left, b + 1 - left) for (row, a), (end, b) in self._merged if row == end == header and a < b]
        below = next(itertools.islice(self._numbered(), header + 1, None), (0, []))[1] if spans else []
        places = {place: span[0] for span in spans for place in span if 0 <= span[0] <= place < len(below)}
        if places and all(isinstance(below[place], str) and below[place].strip() for place in places):
            names = {place: f"{self.names[first]} {below[place].strip()}".strip() for place, first in places.items()}
            self.names = [names.get(place, name) for place, name in enumerate(self.names)]
            self._lines_above += 1

    def _numbered(self) -> NumberedRows:
        return enumerate(self._sheet.iter_rows() if self._sheet.start else (), 1)

    def _all_rows(self, walk: Walk) -> Iterator[Rows]:
        rows = self._unmerged(itertools.islice(self._numbered(), self._lines_above, None))
        while block := list(itertools.islice(rows, _ROWS_PER_BLOCK)):
            yield self._gathered(block, walk)

    def _unmerged(self, rows: NumberedRows) -> Iterator[tuple[int, list[Any]]]:
        """A merged cell's value stands in all of its cells, unless it spans the table, as a note does."""
        left = (self._sheet.start or (0, 0))[1]  # rows start at the first column that is used
        waiting = sorted((span for span in self._merged if span[0][0] >= self._lines_above), reverse=True)
        spans: list[tuple[int, range, Any]] = []  # the last row, the columns and the value
        for number, row in rows:
            while waiting and waiting[-1][0][0] < number:
                (_, first), (bottom, last) = waiting.pop()
                places = range(max(first - left, 0), min(last + 1 - left, len(row)))
                spans += [(bottom + 1, places, row[places[0]])] if 0 < len(places) < max(len(row), 2) else []
            spans = [span for span in spans if span[0] >= number]
            for _, places, value in spans:
                row[places.start : places.stop] = [value] * len(places)
            yield number, row

    def _chosen_sheet(self, names: list[str], shown: list[str]) -> str:
        """By name, else by number. A new workbook need not have the sheet that training read, if it has only one."""
        path, wanted = self.path, self.request.reading.sheet
        if not names:
            raise DataError(f"{path} is empty.")
        if wanted is None or (len(shown) == 1 and not self.request.binding("sheet")):
            if len(shown) > 1:
                self.tell(f"{path}: reading the first of the sheets {listed(shown)}; see `sheet`.", logging.INFO)
            return (shown or names)[0]
        choices = {str(number): name for number, name in enumerate(shown, 1)} | {n.casefold(): n for n in names}
        if wanted.casefold() not in choices:
            raise DataError(f"{path} has no sheet {quoted(wanted)}. Set `sheet` to one of {listed(names)}.")
        return choices[wanted.casefold()]


def _sheet_of(book: python_calamine.CalamineWorkbook, name: str, path: str, merged: bool) -> tuple[Any, list[Any]]:
    """The sheet and its merged ranges, which the library does not read from OpenDocument."""
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=merged)
        return sheet, sheet.merged_cell_ranges if merged else []
    except python_calamine.MergedCellsNotSupported:
        with open_bytes(path) as file, zipfile.ZipFile(file) as archive:
            if re.search(rb'number-rows-spanned="(?!1")', archive.read("content.xml")):
                raise DataError(f"{path} has cells that are merged over several rows. Save it as .xlsx.") from None
    return _sheet_of(book, name, path, merged=False)


def sheet_sizes(path: str) -> dict[str, int]:
    """The number of cells in each sheet that is not hidden."""
    with _opened(path) as (book, shown):
        sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in shown)
        return {sheet.name: sheet.height * sheet.width for sheet in sheets}


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[python_calamine.CalamineWorkbook, list[str]]]:
    """The workbook, and the names of its sheets that are not hidden."""
    try:
        with open_bytes(path) as file, python_calamine.load_workbook(file) as book:
            visible = python_calamine.SheetVisibleEnum.Visible
            yield book, [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} cannot be read as a workbook ({error}). Save the table as .xlsx or CSV.") from None
