"""Tables that people lay out in rows: with titles above the header, blank rows, and totals or notes below."""

import itertools
import logging
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import DataError
from trainctl.core.wording import counted, quoted
from trainctl.data import limits
from trainctl.data.batch import Origin
from trainctl.data.cells import from_values
from trainctl.data.numbers import looks_numeric
from trainctl.data.settings import UNUSED
from trainctl.data.sources.tables import Rows, Table
from trainctl.data.sources.totals import rows_of_totals
from trainctl.data.spelling import cell_text, column_keys, composed

_SAMPLED_ROWS = 100
_HEADER_WITHIN = 50
_NOTE = re.compile(r"[*©]|(sources?|notes?|quelle)\b.{,20}:", re.IGNORECASE)
_WORDS = re.compile(r"[^\W\d]{2,}\W* [^\W\d]{2}\S* \S")  # more than a name has

NumberedRows = Iterable[tuple[int, list[Any]]]


def is_blank(row: list[Any]) -> bool:
    return not any(type(cell) is not str or cell.strip() for cell in row)


class FirstRows:
    """Those that are not blank, as text, each with the number of its last line.

    The column names that are `wanted` tell the header from a title above it.
    """

    def __init__(self, rows: NumberedRows, wanted: Collection[str]) -> None:
        sample, cells = [], 0
        for end, row in itertools.islice((row for row in rows if not is_blank(row[1])), _SAMPLED_ROWS):
            sample.append((end, list(map(cell_text, row))))
            if (cells := cells + len(row)) > 5000 and len(sample) > 4:
                break
        self.ends, self.rows = [end for end, _ in sample], [row for _, row in sample]
        self.width, count = Counter(map(len, self.rows[::-1])).most_common(1)[0] if sample else (0, 0)
        self.evenness = count / max(len(sample), 1)
        keys = {column_keys(name)[1] for name in wanted}
        self.matches = [0] * len(sample)
        for place, row in enumerate(self.rows[:_HEADER_WITHIN]):
            self.matches[place] = len(keys.intersection(column_keys(cell[:999])[1] for cell in row[: limits.COLUMNS]))
            if self.matches[place] == len(keys) and len(row) >= self.width and all(row):
                break
        self.most_matches = max(self.matches, default=0)
        self.has_names = self.most_matches >= max(len(keys - {UNUSED}) / 2, 1)

    def header(self) -> int:
        filled = [sum(map(bool, map(str.strip, row))) for row in self.rows]
        usual = Counter(filled[::-1]).most_common(1)[0][0]
        if self.most_matches:
            best = [place for place, found in enumerate(self.matches) if found == self.most_matches]
            return next((place for place in best if 2 * filled[place] > usual), best[0])
        full = next(place for place, row in enumerate(self.rows) if filled[place] + (not row[0].strip()) >= usual)
        # A header may leave columns unnamed, such as row names: the first full row is then data, or like the next.
        looks_like_data = any(map(looks_numeric, self.rows[full])) or len(self.rows[full - 1]) == self.width - 1
        return full - 1 if full and 2 * filled[full - 1] > usual and looks_like_data else full


class Walk:
    """The state of one pass down the rows."""

    def __init__(self) -> None:
        self.first_gap = 0  # the first row that holds no example
        self.repeated_headers = 0
        self.is_after_blank = False
        self.notes: list[tuple[int, list[Any]]] = []  # unless more rows follow them


class LaidOutTable(Table):
    noun = "line"

    def find_header(self, top: FirstRows, skipped_lines: int = 0, starts_are_quoted: bool = False) -> None:
        request, columns = self.request, self.request.reading.columns or []
        if not top.rows:
            raise DataError(f"{self.path} is empty.")
        if top.width > limits.COLUMNS:
            raise DataError(f"{self.path} has {top.width:,} columns; the limit is {limits.COLUMNS:,}. Use source: npz.")
        self._titles = header = top.header()
        is_named = top.matches[header] == len(columns) or 0 < top.matches[header] == len(top.rows[header]) < top.width
        if not columns or is_named or (top.has_names and not request.binding("columns")):
            self.names = [composed(cell.strip()) for cell in top.rows[header]]
            self._lines_above, below = top.ends[header], top.rows[header + 1 :]
            one_short = len(below) > 1 and all(len(row) == len(self.names) + 1 for row in below)
            if one_short and len({row[0] for row in below}) == len(below) and any(row[-1].strip() for row in below):
                self.names = self._with_one_more(top.ends[header + 1], starts_are_quoted)
        else:
            self.names = self._given_names(top, columns)
            self._titles = len(list(itertools.takewhile(lambda r: top.width > 2 and is_blank(r[1:]), top.rows[:-1])))
            self._lines_above = top.ends[self._titles - 1] if self._titles else skipped_lines
        self._width = len(self.names)
        self._named_width = max((place + 1 for place, name in enumerate(self.names) if name), default=1)

    def _with_one_more(self, line: int, starts_are_quoted: bool) -> list[str]:
        """R's write.table gives the row names no heading, and quotes them. Otherwise any cell may be the extra."""
        if len(columns := self.request.reading.columns or []) == len(self.names) + 1:
            return columns
        if starts_are_quoted or not self.request.follows("doubts"):
            return ["", *self.names]
        raise DataError(
            f"{self.path}, line {line} and those below have one cell more than the header. If the first names the "
            f"row, as R writes it, start the header with {self.delimiter!r}. Otherwise add the missing heading, quote "
            f"the cells that contain {self.delimiter!r}, or name every column in `columns`."
        )

    @abstractmethod
    def _all_rows(self, walk: Walk) -> Iterator[Rows]:
        """Every column, below the header."""

    def rows(self, places: Sequence[int]) -> Iterator[Rows]:
        if self._titles:
            self.tell(f"{self.path}: skipped {counted(self._titles, 'row')} above the table.", logging.INFO)
        walk, last_line, by_sums = Walk(), 0, self.request.follows("summed totals")
        batches = (rows for rows in self._all_rows(walk) if len(rows[1].lines))
        for rows, following in itertools.pairwise(itertools.chain(batches, [None])):
            assert rows is not None
            columns, origin = rows
            if following is None and (count := rows_of_totals(rows, lambda: self._all_rows(Walk()), by_sums)):
                self.tell(f"{origin[-count]} is a row of totals, and is skipped.", logging.INFO)
                columns, origin = [column[:-count] for column in columns], replace(origin, lines=origin.lines[:-count])
            if len(origin.lines):
                last_line = origin.lines[-1]
                yield [columns[place] for place in places], origin
        if 0 < walk.first_gap < last_line:
            self.tell_of_gap(f"{self.path}, {self.noun} {walk.first_gap}")
        if walk.repeated_headers:
            self.tell(f"{self.path}: skipped {counted(walk.repeated_headers, 'repeat')} of the header.", logging.INFO)
        if walk.notes:
            self.tell(f"{self.path}, {self.noun} {walk.notes[0][0]}: skipped a note below the table.", logging.INFO)

    def _given_names(self, top: FirstRows, names: list[str]) -> list[str]:
        """The column names of a file with no header. One that needs no labels may lack their columns."""
        labels, width = set(self.request.label_columns).intersection(names), top.width
        while width > len(names) and not any("".join(row[width - 1 :]).strip() for row in top.rows):
            width -= 1
        if width not in (len(names), len(names) - len(labels)):
            raise DataError(f"{self.path} has {width} cells in a row, but `columns` names {len(names)}.")
        return names if width == len(names) else [name for name in names if name not in labels]

    def _gathered(self, rows: NumberedRows, walk: Walk) -> Rows:
        """The rows that hold examples."""
        cells, numbers = list[Any](), list[int]()
        for number, row in rows:
            is_fence = len(row) == 1 < self._width and str(row[0]).strip() == "```"  # of a table copied from a page
            if (is_empty := is_fence or is_blank(row)) or self._is_header(row):
                walk.first_gap, walk.is_after_blank = walk.first_gap or number, is_empty
                walk.repeated_headers += not is_empty
            elif walk.is_after_blank and self._width > 1 and _is_note(row, cells[-self._width :]):
                walk.notes.append((number, row))
            else:
                for line, found in (*walk.notes, (number, row)):
                    cells += found if len(found) == self._width else self._fitted(found, line)
                    numbers.append(line)
                walk.notes, walk.is_after_blank = [], False
        columns = [from_values(cells[place :: self._width]) for place in range(self._width)]
        return columns, Origin(self.path, np.array(numbers, np.int64), self.noun)

    def _is_header(self, row: list[Any]) -> bool:
        """Once more, as in files that were joined. Under pandas' names 0, 1, such a row is data."""
        starts_so = self._width > 1 and cell_text(row[0]).strip() == self.names[0]
        is_same = starts_so and [cell_text(cell).strip() for cell in row] == self.names
        return is_same and not all(map(looks_numeric, self.names))

    def _fitted(self, row: list[Any], number: int) -> list[Any]:
        """Empty columns at the end may come and go."""
        if len(row) >= self._named_width and is_blank(row[self._width :]):
            return (row + [""] * self._width)[: self._width]
        advice = f"Put a cell that contains {self.delimiter!r} in quotes."
        if len(row) < self._width:
            advice = f"It ends before column {quoted(self.names[len(row)])}; `comment` skips lines that are not data."
        raise DataError(f"{self.path}, line {number} has {counted(len(row), 'cell')}, not {self._width}. {advice}")


def _is_note(row: list[Any], above: list[Any]) -> bool:
    """One cell that says so, or has words below a number or a date."""
    first_above = cell_text(above[0]) if above else ""
    is_below_figures = re.search(r"\d", first_above) and not re.search(r"[^\W\d]{4}", first_above)
    return is_blank(row[1:]) and bool(_NOTE.match(str(row[0])) or (is_below_figures and _WORDS.search(str(row[0]))))
