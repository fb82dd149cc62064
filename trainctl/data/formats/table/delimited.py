"""CSV and TSV files.

Arrow parses each block whose lines are all plain rows. Any other block goes row by row through the csv module, which
also finds the line of a fault.
"""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from trainctl.core.errors import DataError
from trainctl.core.threads import read_ahead
from trainctl.data import limits
from trainctl.data.formats.table.base import Rows
from trainctl.data.formats.table.cells import rows_among, select
from trainctl.data.formats.table.grid import Grid, NumberedRows, Top
from trainctl.data.formats.text_files import Block, count_lines, line_blocks
from trainctl.data.layout import Request
from trainctl.data.raw import Origin

DELIMITERS = ("\t", ";", "|", ",")  # the comma last, as it also turns up inside numbers
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[\r\n]', re.IGNORECASE)
_QUOTED_CELL = re.compile(r' *"((?:[^"]|"")*+)" *')
_BYTES_PER_COLUMN = 250_000  # in a block, so that a wide table's blocks still have many rows
_LARGEST_BLOCK = 2**23


def csv_reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    # Lines are limited before they get here. The csv module keeps its own limit for the whole process: only raise it.
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


class DelimitedTable(Grid):
    delimiter: str

    def __init__(self, path: str, request: Request, wanted: Collection[str], start: str) -> None:
        """`start` is the file's first lines."""
        layout, hint = request.layout, _EXCEL_HINT.match(start)
        self._comment = layout.comment or "\0"
        lines = io.StringIO(start, newline="").readlines()
        lines = ["\n" if (hint and not at) or self._is_comment(line) else line for at, line in enumerate(lines)]
        certain = request.binding("delimiter") or (hint and hint[1])
        tops = {}
        for delimiter in [certain] if certain else dict.fromkeys([*DELIMITERS, layout.delimiter or ","]):
            reader = csv_reader(lines, delimiter)
            tops[delimiter] = Top(((reader.line_num, row) for row in reader), [*wanted, *(layout.columns or ())])

        def score(delimiter: str) -> tuple[int, bool, float]:
            top = tops[delimiter]
            evenness = top.evenness if top.width > 1 or top.most_matches else 0.0
            return top.most_matches, top.width == len(layout.columns or ()), evenness

        # With one column there is nothing to separate. Tabs are then the worst choice, as they make quotes optional.
        separates = any(top.width > 1 and top.evenness > 0.5 for top in tops.values())
        self.delimiter = max(tops if separates else reversed(tops), key=score)
        super().__init__(path, request, tops[self.delimiter], int(bool(hint)))

    def _is_comment(self, line: str) -> bool:
        return line.lstrip().startswith(self._comment)

    def _all_rows(self) -> Iterator[Rows]:
        lean = self._request.new_file or self._request.quiet  # a stream, or a survey that needs only the start
        size = min(self._width * _BYTES_PER_COLUMN // (8 if lean else 1), _LARGEST_BLOCK)
        self._unfinished = Block(0, "")  # the start of a row whose quoted cell goes on in the next block
        blocks = line_blocks(self.path, self._request, size)
        for first, text in blocks if lean else read_ahead(blocks):
            if first <= self._lines_above:
                ends = itertools.islice(re.finditer(r"\r\n?|\n|\Z", text), self._lines_above + 1 - first)
                first, text = self._lines_above + 1, text[list(ends)[-1].end() :]
            block = Block(self._unfinished.first_line or first, self._unfinished.text + text)
            self._unfinished = Block(0, "")
            rows = self._parsed_by_arrow(block, plain := self.plain_columns) or (
                plain and self._parsed_by_arrow(block, {})
            )
            yield rows or self._gathered(self._row_by_row(block, last=False))
        yield self._gathered(self._row_by_row(self._unfinished, last=True))

    def _parsed_by_arrow(self, block: Block, plain: Mapping[int, str | None]) -> Rows | None:
        """None unless every line is one row of data, with numbers or gaps in the `plain` columns."""
        text, delimiter, comment = block.text, self.delimiter, self._request.layout.comment
        has_comment = comment and (text.startswith(comment) or any(space + comment in text for space in "\n\r \t"))
        if delimiter == " " or not delimiter.isascii() or has_comment:
            return None
        content = text.encode()
        if (has_quotes := b'"' in content) and not _quotes_are_plain(content, delimiter):
            return None
        mark, gaps = next(filter(None, plain.values()), "."), ["", *self._request.layout.missing_values]
        typed = {place: pa.float64() if own else pa.int64() for place, own in plain.items() if own in (mark, None)}
        types = {str(place): typed.get(place, pa.string()) for place in range(self._width)}
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(column_names=list(types), block_size=len(content) + 1),
                pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(check_utf8=False, column_types=types, null_values=gaps, decimal_point=mark),
            )
        except pa.ArrowInvalid:
            return None
        if has_quotes and len(table) != count_lines(content) + (text[-1] not in "\r\n"):
            return None
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
        # Narrow down, column by column, the rows that could be blank or the header again.
        suspects = np.arange(len(table) * all(columns[place].null_count for place in typed))
        for place, (column, name) in enumerate(zip(columns, self.names, strict=True)):
            if len(suspects) and place not in typed:
                suspects = suspects[rows_among(select(column, suspects), ["", name])]
        return None if len(suspects) else Rows(columns, Origin(self.path, np.arange(len(table)) + block.first_line))

    def _row_by_row(self, block: Block, last: bool) -> NumberedRows:
        lines, at = io.StringIO(block.text, newline="").readlines(), 0
        while at < len(lines):
            line, number, used = lines[at].rstrip("\r\n"), block.first_line + at, 1
            if self._is_comment(line):
                pass
            elif self._is_full_tabbed(line) and not self._goes_on(lines, at):
                yield number, list(map(_unquoted, line.split("\t")))
            elif '"' not in line and self.delimiter != " ":
                yield number, line.split(self.delimiter)
            elif record := self._quoted_row(lines, at, number, last):
                row, used = record
                yield number, row
            else:
                self._unfinished = Block(number, "".join(lines[at:]))
                if len(self._unfinished.text) <= limits.LINE_CHARACTERS:
                    return
                raise DataError(
                    f"{self.path}, line {number}: a quote opens here and is not closed within the limit of "
                    f"{limits.LINE_CHARACTERS:,} characters for a row."
                )
            at += used

    def _is_full_tabbed(self, line: str) -> bool:
        return self.delimiter == "\t" and line.count("\t") == self._width - 1

    def _goes_on(self, lines: list[str], at: int) -> bool:
        """Whether a full tab-separated line ends in an open quote that the next line, being no row, continues."""
        cell = lines[at].rpartition("\t")[2]
        next_is_row = at + 1 < len(lines) and self._is_full_tabbed(lines[at + 1]) and self._width > 1
        return cell.startswith('"') and '"' not in cell[1:].replace('""', "") and not next_is_row

    def _quoted_row(self, lines: list[str], at: int, number: int, last: bool) -> tuple[list[str], int] | None:
        """The row that starts at `lines[at]` and how many lines it takes; None if it goes on past them."""
        reader = csv_reader(map(lines.__getitem__, range(at, len(lines))), self.delimiter, strict=True)
        try:
            return next(reader), reader.line_num
        except csv.Error as error:
            if "end of data" in str(error) and not last:
                return None
        line = lines[at].rstrip("\r\n")
        if self._is_full_tabbed(line):
            return list(map(_unquoted, line.split("\t"))), 1
        padded = re.sub(f'" +(?={re.escape(self.delimiter)}|$)', '"', line)
        try:
            return next(csv_reader([padded], self.delimiter, strict=True)), 1
        except csv.Error:
            raise DataError(
                f"{self.path}, line {number}: a quoted cell is not closed, or has text after its closing quote. "
                'Inside a quoted cell, write a quote as "".'
            ) from None


def _quotes_are_plain(content: bytes, delimiter: str) -> bool:
    """Whether quotes only enclose whole cells, or are doubled in them. Arrow would let others pass."""
    codes = np.frombuffer(content, np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    is_edge = np.zeros(256, bool)
    is_edge[list(f'{delimiter}"\r\n'.encode())] = True
    quotes[::2] -= 1
    quotes[1::2] += 1
    outside = codes.take(quotes, mode="clip")
    return len(quotes) % 2 == 0 and bool(is_edge.take(outside).all())


def _unquoted(cell: str) -> str:
    """Most programs write tab-separated text as it is, so a quote counts only if it encloses the whole cell."""
    found = '"' in cell and _QUOTED_CELL.fullmatch(cell)
    return found[1].replace('""', '"') if found else cell
