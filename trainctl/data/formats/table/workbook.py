"""A sheet of an Excel or OpenDocument workbook."""

import contextlib
import itertools
import logging
import re
from collections.abc import Collection, Iterator

import python_calamine

from trainctl.core.errors import DataError
from trainctl.core.wording import listed, quoted
from trainctl.data.files import open_bytes
from trainctl.data.formats.table.base import Rows
from trainctl.data.formats.table.cells import cell_text
from trainctl.data.formats.table.grid import Grid, NumberedRows, Top
from trainctl.data.layout import Request
from trainctl.data.numbers import as_written

_ROWS_PER_BLOCK = 20_000
_THREE_DECIMALS = re.compile(r"\.\d{3}(?!\d)")  # spares most cells the full parse


class WorkbookTable(Grid):
    noun = "row"

    def __init__(self, path: str, request: Request, wanted: Collection[str]) -> None:
        self._mark = request.binding("decimal") or "."
        # By place and whether it is a number: the row and spelling of the first cell such as 1.234.
        self._unclear: dict[tuple[int, bool], tuple[int, str]] = {}
        with _opened(path) as (book, shown):
            name = _chosen_sheet(path, request, book.sheet_names, shown)
            self._sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        if len(shown) > 1:
            path, self.advice = f"{path}, sheet {quoted(name)}", f" Set `sheet` to choose among {listed(shown)}."
        super().__init__(path, request, Top(self._numbered(), [*wanted, *(request.layout.columns or ())]))

    def doubt_about(self, place: int, mark: str | None) -> str | None:
        """The point in a text 1.234 may set off thousands. That in the number 1.234 does not."""
        found = self._unclear.get((place, mark == ","))
        if found is None or self._request.binding("decimal"):
            return None
        problem = (
            'is a number, but its point is read as a thousands separator, as in nearby text cells. Set `decimal: ","`'
            if mark == ","
            else 'is text, and its point is read as a decimal mark. If it separates thousands, set `decimal: ","`'
        )
        return f"{self.path}, row {found[0]}, column {quoted(self.names[place])}: {quoted(found[1])} {problem}."

    def _numbered(self) -> NumberedRows:
        """A number has no decimal mark of its own, so it gets the one that text cells are to be read with."""
        for number, row in enumerate(self._sheet.iter_rows() if self._sheet.start else (), 1):
            cells = [cell_text(v).replace(".", self._mark) if type(v) is float else cell_text(v) for v in row]
            for place, cell in enumerate(cells):
                if "." in cell and _THREE_DECIMALS.search(cell):
                    key = place, type(row[place]) is float
                    if key not in self._unclear and (written := as_written(cell)) and written.is_unclear:
                        self._unclear[key] = number, cell
            yield number, cells

    def _all_rows(self) -> Iterator[Rows]:
        rows = itertools.islice(self._numbered(), self._lines_above, None)
        while block := list(itertools.islice(rows, _ROWS_PER_BLOCK)):
            yield self._gathered(block)


def sheet_sizes(path: str) -> dict[str, int]:
    """The number of cells in each sheet that is not hidden."""
    with _opened(path) as (book, shown):
        sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in shown)
        return {sheet.name: sheet.height * sheet.width for sheet in sheets}


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[python_calamine.CalamineWorkbook, list[str]]]:
    """Also the sheets that are not hidden."""
    try:
        with open_bytes(path) as file, python_calamine.load_workbook(file) as book:
            visible = python_calamine.SheetVisibleEnum.Visible
            yield book, [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
    except python_calamine.CalamineError as error:
        raise DataError(f"{path} cannot be read as a workbook ({error}). Save the table as .xlsx or CSV.") from None


def _chosen_sheet(path: str, request: Request, names: list[str], shown: list[str]) -> str:
    """By name, else by number. A new workbook need not have the sheet that training read, if it has only one."""
    wanted = request.layout.sheet
    if not names:
        raise DataError(f"{path} is empty.")
    if wanted is None or (len(shown) == 1 and not request.binding("sheet")):
        if len(shown) > 1:
            request.tell(f"{path}: reading the first of the sheets {listed(shown)}; see `sheet`.", logging.INFO)
        return (shown or names)[0]
    choices = {str(number): name for number, name in enumerate(shown, 1)} | {name.casefold(): name for name in names}
    if wanted.casefold() not in choices:
        raise DataError(f"{path} has no sheet {quoted(wanted)}. Set `sheet` to one of {listed(names)}.")
    return choices[wanted.casefold()]
