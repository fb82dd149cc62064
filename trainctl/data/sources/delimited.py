"""CSV and TSV files.

A block whose lines are all plain rows is parsed by Arrow, or in a large file with no quotes by a kernel. Arrow would
swallow the rows after an unclosed quote, so any other block goes through the csv module, which also finds the line of
a fault.
"""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.data import limits
from trainctl.data.batch import Origin
from trainctl.data.cells import Cells, Parsed, distinct, from_arrow, from_bytes, rows_among, select
from trainctl.data.files import size_of
from trainctl.data.sources.base import Request
from trainctl.data.sources.grid import FirstRows, LaidOutTable, NumberedRows, Walk
from trainctl.data.sources.tables import Rows
from trainctl.data.sources.text_files import Block, TextFile

DELIMITERS = ("\t", ";", "|", ",")  # the comma last, as it also turns up inside numbers
KERNEL_FROM_BYTES = 2**22  # a smaller file would not repay linking it, let alone compiling it
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?\n', re.IGNORECASE)
_QUOTED_CELL = re.compile(r' *"((?:[^"]|"")*+)" *')


def csv_reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    # Lines are limited before they get here. The csv module keeps its own limit for the whole process: only raise it.
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


class DelimitedTable(LaidOutTable):
    delimiter: str

    def __init__(self, path: str, request: Request, wanted: Collection[str]) -> None:
        super().__init__(path, request)
        self._file, reading = TextFile(self), request.reading
        start = "".join(block.text for block, _ in zip(self._file.blocks(), range(2), strict=False))
        hint, lines = _EXCEL_HINT.match(start), io.StringIO(start).readlines()[:2000]
        lines = ["\n" if (hint and not at) or self._file.is_comment(line) else line for at, line in enumerate(lines)]
        certain, tops = request.binding("delimiter") or (hint and hint[1]), {}
        candidates = [certain] if certain else [*DELIMITERS, reading.delimiter or ","]
        absent = [delimiter for delimiter in candidates if delimiter not in start]  # which all give the same rows
        for delimiter in dict.fromkeys(d for d in candidates if d not in absent[1:-1] or d == ","):
            reader = csv_reader(lines, delimiter)
            tops[delimiter] = FirstRows(((reader.line_num, row) for row in reader), [*wanted, *(reading.columns or ())])

        def score(delimiter: str) -> tuple[int, bool, float]:
            top = tops[delimiter]
            evenness = top.evenness if top.width > 1 or top.most_matches else 0.0
            return top.most_matches, top.width == len(reading.columns or ()), evenness

        # With one column there is nothing to separate. Tabs are then the worst choice, as they make quotes optional.
        separates = any(top.width > 1 and top.evenness > 0.5 for top in tops.values())
        self.delimiter = max(tops if separates else reversed(tops), key=score)
        self.find_header(tops[self.delimiter], int(bool(hint)), all(line[0] in '"\n' for line in lines))

    def _all_rows(self, walk: Walk) -> Iterator[Rows]:
        size = limits.block_bytes(self._width, self.request.new_file)
        unfinished: list[Block] = []  # the start of a row whose quoted cell goes on in the next block
        for block in self._file.blocks(size, skipped_lines=self._lines_above):
            if unfinished:
                start = unfinished.pop()
                block = Block.of(start.first_line, start.content + block.content)
            rows = None if walk.is_after_blank else self._plain_rows(block)
            yield rows or self._gathered(self._row_by_row(block, unfinished), walk)
        for block in unfinished:
            yield self._gathered(self._row_by_row(block, None), walk)

    def _plain_rows(self, block: Block) -> Rows | None:
        """None unless every line is one row of data."""
        content, delimiter, comment = block.content, self.delimiter, (self.request.reading.comment or "").encode()
        has_comment = comment and (
            content.startswith(comment) or any(s + comment in content for s in (b"\n", b" ", b"\t"))
        )
        if delimiter == " " or not delimiter.isascii() or has_comment:
            return None
        if (has_quotes := b'"' in content) and not _quotes_are_plain(content, delimiter):
            return None
        count = block.line_ends + (not content.endswith(b"\n"))
        by_kernel = not has_quotes and delimiter in DELIMITERS and size_of(self.path) >= KERNEL_FROM_BYTES
        try:
            columns = self._split_by_kernel(content, count) if by_kernel else self._split_by_arrow(content)
        except ValueError:
            return None
        if len(columns[0]) != count:
            return None
        # Narrow down, column by column, the rows that could be blank or the header again.
        suspects = rows_among(columns[0], ["", self.names[0]])
        for column, name in zip(columns[1:], self.names[1:], strict=True):
            if len(suspects):
                suspects = suspects[rows_among(select(column, suspects), ["", name])]
        return None if len(suspects) else (columns, Origin(self.path, np.arange(count) + block.first_line))

    def _split_by_kernel(self, content: bytes, count: int) -> list[Cells]:
        from trainctl.backend.tables import SplitText

        mark: Any = self.request.binding("decimal") or ("," if self.delimiter == ";" else ".")
        split = SplitText(content, count, self._width, self.delimiter, mark)

        def column(place: int) -> Cells:
            def text(rows: slice | Array) -> Cells:
                return from_bytes(*split.cells(place, rows))

            if (numbers := split.numbers(place)) is not None and split.has_words(place):
                gaps = np.flatnonzero(np.isnan(numbers))
                if len(gaps) == count or not self.missing.spellings.issuperset(distinct(text(gaps))[0]):
                    numbers = None
            if numbers is None:
                return text(slice(None))
            return Parsed(numbers, mark if split.has_mark(place) else None, text)

        return list(map(column, range(self._width)))

    def _split_by_arrow(self, content: bytes) -> list[Cells]:
        types = dict.fromkeys(map(str, range(self._width)), pa.string())
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=list(types), block_size=len(content) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=types),
        )
        return list(map(from_arrow, table.columns))

    def _row_by_row(self, block: Block, unfinished: list[Block] | None) -> NumberedRows:
        """`unfinished` is None at the end of the file."""
        lines, at = io.StringIO(block.text).readlines(), 0
        while at < len(lines):
            line, number, used = lines[at].removesuffix("\n"), block.first_line + at, 1
            if self._file.is_comment(line):
                pass
            elif self._is_full_tabbed(line) and not self._goes_on(lines, at):
                yield number, list(map(_unquoted, line.split("\t")))
            elif '"' not in line and self.delimiter != " ":
                yield number, line.split(self.delimiter)
            elif record := self._quoted_row(lines, at, number, is_last=unfinished is None):
                row, used = record
                yield number, [None] if row == [""] and self._width == 1 else row  # "" is a missing value, and no gap
            elif unfinished is not None and len(rest := "".join(lines[at:])) <= limits.LINE_CHARACTERS:
                unfinished.append(Block.of(number, rest.encode()))
                return
            else:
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

    def _quoted_row(self, lines: list[str], at: int, number: int, is_last: bool) -> tuple[list[str], int] | None:
        """The row that starts at `lines[at]` and how many lines it takes; None if it goes on past them."""
        reader = csv_reader(map(lines.__getitem__, range(at, len(lines))), self.delimiter, strict=True)
        try:
            return next(reader), reader.line_num
        except csv.Error as error:
            if "end of data" in str(error) and not is_last:
                return None
        line = lines[at].removesuffix("\n")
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
    is_edge[list(f'{delimiter}"\n'.encode())] = True
    quotes[::2] -= 1
    quotes[1::2] += 1
    outside = codes.take(quotes, mode="clip")
    return len(quotes) % 2 == 0 and bool(is_edge.take(outside).all())


def _unquoted(cell: str) -> str:
    """Most programs write tab-separated text as it is, so a quote counts only if it encloses the whole cell."""
    found = '"' in cell and _QUOTED_CELL.fullmatch(cell)
    return found[1].replace('""', '"') if found else cell
