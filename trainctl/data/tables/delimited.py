"""CSV and TSV files.

Blocks of regular rows are cut with array operations. Any other block goes row by row through the csv module, which
also finds the line of a fault.
"""

import csv
import io
import itertools
import logging
import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.wording import counted, quoted
from trainctl.data import limits
from trainctl.data.layout import Request
from trainctl.data.raw import Origin
from trainctl.data.tables.base import Cells, Table
from trainctl.data.tables.cells import CellColumn, Strings, cut_regular
from trainctl.data.tables.header import csv_reader, find_heading, is_blank
from trainctl.data.tables.numbers import looks_numeric
from trainctl.data.text_files import Block, line_blocks

_QUOTED_CELL = re.compile(r' *"((?:[^"]|"")*+)" *')
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt|totaal|totale", re.IGNORECASE)
_CHARACTERS_PER_COLUMN = 250_000  # in a block, so that a wide table's blocks still have many rows
_LARGEST_BLOCK = 2**24
log = logging.getLogger("trainctl")


class DelimitedTable(Table):
    delimiter: str

    def __init__(self, path: str, request: Request, wanted: Collection[str], quiet: bool = False) -> None:
        self.path, self._request, self._quiet = path, request, quiet
        start = "".join(block.text for block in itertools.islice(line_blocks(path, request), 2))
        self._heading = find_heading(path, start, request, wanted)
        self.names, self.delimiter = self._heading.names, self._heading.delimiter
        self._width = len(self.names)
        self._first_blank = 0  # the line of the first row that has no cell filled
        self._named_width = max((place + 1 for place, name in enumerate(self.names) if name), default=1)

    def blocks(self, places: Sequence[int]) -> Iterator[Cells]:
        if self._heading.titles and not self._quiet:
            log.info("%s: skipped %s above the table.", self.path, counted(self._heading.titles, "row"))
        for rows, following in itertools.pairwise(itertools.chain(self._rows(), [None])):
            assert rows is not None
            columns, origin = rows if following else self._without_totals(rows)
            yield Cells([columns[place] for place in places], origin)
            predicts = self._request.new_file and not self._request.labels and not self._quiet
            if predicts and not following and origin.lines is not None and 0 < self._first_blank < origin.lines[-1]:
                log.warning(
                    "%s, line %d: empty rows are skipped, so later results do not line up with the file's rows.",
                    self.path,
                    self._first_blank,
                )

    def _rows(self) -> Iterator[Cells]:
        first, pending, size, skip = 1, [""], 0, self._heading.lines
        lean = self._request.new_file or self._quiet  # a stream, or a survey that needs only the start
        usual = self._width * _CHARACTERS_PER_COLUMN // (8 if lean else 1)
        enough = usual = min(usual, _LARGEST_BLOCK)
        for block in itertools.chain(line_blocks(self.path, self._request), [None]):
            if block is not None:
                if block.first_line <= skip:
                    lines = io.StringIO(block.text, newline="").readlines()
                    block = Block(skip + 1, "".join(lines[skip + 1 - block.first_line :]))
                first, size = first if size else block.first_line, size + len(block.text)
                pending.append(block.text)
                if size < enough:
                    continue
            if not size:
                continue
            whole, rest = Block(first, "".join(pending)), ""
            rows = self._regular(whole)
            if rows is None:
                rows, (first, rest) = self._row_by_row(whole, last=block is None)
            pending, size = [rest], len(rest)
            enough = max(usual, 2 * size)  # doubling keeps a long quoted cell from being parsed over and over
            if len(rows.columns[0]):
                yield rows

    def _regular(self, block: Block) -> Cells | None:
        """None unless every line is one row of data."""
        comment = self._request.layout.comment
        if comment and (f"\n{comment}" in block.text or f" {comment}" in block.text or block.text.startswith(comment)):
            return None
        columns = cut_regular(block.text, self.delimiter, self._width)
        if columns is None:
            return None
        # Narrow down, column by column, the rows that could be blank or the header again.
        suspects = rows = np.arange(len(columns[0]))
        for column, name in zip(columns, self.names, strict=True):
            cells = column.select(suspects)
            first = np.frombuffer(cells.content, np.uint8).take(cells.ends - cells.lengths)
            written = name.encode() or b" "
            like_name = (cells.lengths >= len(written)) & (first == written[0])
            suspects = suspects[(cells.lengths == 0) | (first <= ord(" ")) | (first == 0xC2) | like_name]
            if not len(suspects):
                break
        else:
            if any(map(self._is_no_data, map(list, zip(*(c.select(suspects).texts() for c in columns), strict=True)))):
                return None
        return Cells(list(columns), Origin(self.path, rows + block.first_line))

    def _row_by_row(self, block: Block, last: bool) -> tuple[Cells, Block]:
        """Also returns what is left: the start of a row whose quoted cell goes on in the next block."""
        lines, comment = io.StringIO(block.text, newline="").readlines(), self._request.layout.comment
        cells: list[str] = []
        numbers: list[int] = []
        at = 0
        while at < len(lines):
            line, where, used = lines[at].rstrip("\r\n"), block.first_line + at, 1
            if comment and line.lstrip().startswith(comment):
                row = []
            elif self.delimiter == "\t" and line.count("\t") == self._width - 1 and not self._goes_on(lines, at):
                row = list(map(_unquoted, line.split("\t")))
            elif '"' not in line and self.delimiter != " ":
                row = line.split(self.delimiter)
            elif record := self._quoted_row(lines, at, where, last):
                row, used = record
            else:
                break
            at += used
            if not self._is_no_data(row):
                cells += row if len(row) == self._width else self._fitted(row, where)
                numbers.append(where)
            elif row and is_blank(row):
                self._first_blank = self._first_blank or where
        rest = Block(block.first_line + at, "".join(lines[at:]))
        if len(rest.text) > limits.LINE_CHARACTERS:
            raise DataError(
                f"{self.path}, line {rest.first_line}: a quote opens here and is not closed within the limit of "
                f"{limits.LINE_CHARACTERS:,} characters for a row."
            )
        columns: list[CellColumn] = [Strings(cells[place :: self._width]) for place in range(self._width)]
        return Cells(columns, Origin(self.path, np.array(numbers, np.int64))), rest

    def _goes_on(self, lines: list[str], at: int) -> bool:
        """Whether a full tab-separated line ends in an open quote that the next line, being no row, continues."""
        cell = lines[at].rpartition("\t")[2]
        next_is_row = at + 1 < len(lines) and lines[at + 1].count("\t") == self._width - 1 > 0
        return cell.startswith('"') and '"' not in cell[1:].replace('""', "") and not next_is_row

    def _quoted_row(self, lines: list[str], at: int, where: int, last: bool) -> tuple[list[str], int] | None:
        """The row that starts at `lines[at]` and how many lines it takes; None if it goes on past them."""
        reader = csv_reader(map(lines.__getitem__, range(at, len(lines))), self.delimiter, strict=True)
        try:
            return next(reader), reader.line_num
        except csv.Error as error:
            if "end of data" in str(error) and not last:
                return None
        line = lines[at].rstrip("\r\n")
        if self.delimiter == "\t" and line.count("\t") == self._width - 1:
            return list(map(_unquoted, line.split("\t"))), 1
        padded = re.sub(f'" +(?={re.escape(self.delimiter)}|$)', '"', line)
        try:
            return next(csv_reader([padded], self.delimiter, strict=True)), 1
        except csv.Error:
            raise DataError(
                f"{self.path}, line {where}: a quoted cell is not closed, or has text after its closing quote. "
                'Inside a quoted cell, write a quote as "".'
            ) from None

    def _is_no_data(self, row: list[str]) -> bool:
        """Blank, the header again (as in joined files), or the fence around a table copied from a page."""
        if is_blank(row) or (len(row) == 1 < self._width and row[0].strip() == "```"):
            return True
        return self._width > 1 and row[0].strip() == self.names[0] and list(map(str.strip, row)) == self.names

    def _fitted(self, row: list[str], where: int) -> list[str]:
        """Empty columns at the end may come and go."""
        if len(row) >= self._named_width and is_blank(row[self._width :]):
            return (row + [""] * self._width)[: self._width]
        advice = f"Put a cell that holds {self.delimiter!r} in quotes."
        if len(row) < self._width:
            advice = f"It ends before column {quoted(self.names[len(row)])}; `comment` skips lines that are no data."
        raise DataError(f"{self.path}, line {where} has {counted(len(row), 'cell')}, not {self._width}. {advice}")

    def _without_totals(self, rows: Cells) -> Cells:
        """A last row that a spreadsheet summed up is no example."""
        last = len(rows.columns[0]) - 1
        word, *others = (column.texts()[0].strip() for column in rows.select(np.array([last])).columns)
        sums = [cell for cell in others if cell]
        if not (_TOTAL.fullmatch(word) and last and sums and all(map(looks_numeric, sums))):
            return rows
        if word in map(str.strip, rows.columns[0].texts()[:last]):
            return rows
        if not self._quiet:
            log.warning("%s is a row of totals, and is skipped.", rows.origin[last])
        return rows.select(np.arange(last))


def _unquoted(cell: str) -> str:
    """Most programs write tab-separated text as it is, so a quote counts only if it encloses the whole cell."""
    found = '"' in cell and _QUOTED_CELL.fullmatch(cell)
    return found[1].replace('""', '"') if found else cell
