"""Tables that people lay out in rows: with titles above the header, blank rows, and totals below."""

import itertools
import logging
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.wording import counted, quoted
from trainctl.data import limits
from trainctl.data.formats.table.base import Rows, Table
from trainctl.data.formats.table.cells import from_texts, rows_among, texts
from trainctl.data.layout import Request
from trainctl.data.numbers import looks_numeric
from trainctl.data.raw import Origin
from trainctl.data.spelling import column_keys, composed

_SAMPLED_ROWS = 100
_HEADER_WITHIN = 50
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt|totaal|totale", re.IGNORECASE)

NumberedRows = Iterable[tuple[int, list[str]]]


def is_blank(row: list[str]) -> bool:
    return not any(map(str.strip, row))


class Top:
    """A grid's first rows that are not blank, each with the number of its last line.

    The column names that are `wanted` tell the header from a title above it.
    """

    def __init__(self, rows: NumberedRows, wanted: Collection[str]) -> None:
        sample = list(itertools.islice((row for row in rows if not is_blank(row[1])), _SAMPLED_ROWS))
        self.ends, self.rows = [end for end, _ in sample], [row for _, row in sample]
        self.width, count = Counter(map(len, self.rows[::-1])).most_common(1)[0] if sample else (0, 0)
        self.evenness = count / max(len(sample), 1)
        keys = {column_keys(name)[1] for name in wanted}
        self.matches = [0] * len(sample)
        for place, row in enumerate(self.rows[:_HEADER_WITHIN]):
            self.matches[place] = len(keys.intersection(column_keys(cell)[1] for cell in row[: limits.COLUMNS]))
            if self.matches[place] == len(keys) and len(row) >= self.width and all(row):
                break
        self.most_matches = max(self.matches, default=0)
        self.has_names = self.most_matches >= max(len(keys) / 2, 1)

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


class Grid(Table):
    noun = "line"

    def __init__(self, path: str, request: Request, top: Top, skipped_lines: int = 0) -> None:
        self.path, self._request, columns = path, request, request.layout.columns
        if not top.rows:
            raise DataError(f"{path} is empty.")
        if top.width > limits.COLUMNS:
            raise DataError(f"{path} has {top.width:,} columns; the limit is {limits.COLUMNS:,}. Use source: npz.")
        self._titles = header = top.header()
        if not columns or top.matches[header] == len(columns) or (top.has_names and not request.binding("columns")):
            self.names = [composed(cell.strip()) for cell in top.rows[header]]
            self._lines_above, below = top.ends[header], top.rows[header + 1 :]
            # R's write.table gives the row names no heading at all. Unlike a stray delimiter, they never repeat.
            one_short = len(below) > 1 and all(len(row) == len(self.names) + 1 for row in below)
            if one_short and len({row[0] for row in below}) == len(below) and any(row[-1].strip() for row in below):
                self.names.insert(0, "")
        else:
            self.names = self._given_names(top, columns)
            self._titles = len(list(itertools.takewhile(lambda r: top.width > 2 and is_blank(r[1:]), top.rows[:-1])))
            self._lines_above = top.ends[self._titles - 1] if self._titles else skipped_lines
        self._width = len(self.names)
        self._named_width = max((place + 1 for place, name in enumerate(self.names) if name), default=1)
        self._first_gap = 0  # the first row that holds no example
        self._repeated_headers = 0

    @abstractmethod
    def _all_rows(self) -> Iterator[Rows]:
        """Every column, below the header."""

    def blocks(self, places: Sequence[int]) -> Iterator[Rows]:
        if self._titles:
            self._request.tell(f"{self.path}: skipped {counted(self._titles, 'row')} above the table.", logging.INFO)
        filled = (rows for rows in self._all_rows() if len(rows.columns[0]))
        for rows, following in itertools.pairwise(itertools.chain(filled, [None])):
            assert rows is not None
            columns, origin = rows if following else self._without_totals(rows)
            yield Rows([columns[place] for place in places], origin)
            if not following and origin.lines is not None and 0 < self._first_gap < origin.lines[-1]:
                self._request.tell_of_gap(f"{self.path}, {self.noun} {self._first_gap}")
        if self._repeated_headers:
            found = counted(self._repeated_headers, "repeat")
            self._request.tell(f"{self.path}: skipped {found} of the header.", logging.INFO)

    def _given_names(self, top: Top, names: list[str]) -> list[str]:
        """Of a file with no header. One that needs no labels may lack their columns."""
        labels = {role.column for role in self._request.layout.roles if role.is_label}.intersection(names)
        width = top.width
        while width > len(names) and not any("".join(row[width - 1 :]).strip() for row in top.rows):
            width -= 1
        if width not in (len(names), len(names) - len(labels)):
            raise DataError(f"{self.path} has {width} cells in a row, but `columns` names {len(names)}.")
        return names if width == len(names) else [name for name in names if name not in labels]

    def _gathered(self, rows: NumberedRows) -> Rows:
        """The rows that hold examples."""
        cells: list[str] = []
        numbers: list[int] = []
        for number, row in rows:
            if self._is_empty(row) or self._is_header(row):
                self._first_gap = self._first_gap or number
                self._repeated_headers += not self._is_empty(row)
            else:
                cells += row if len(row) == self._width else self._fitted(row, number)
                numbers.append(number)
        columns = [from_texts(cells[place :: self._width]) for place in range(self._width)]
        return Rows(columns, Origin(self.path, np.array(numbers, np.int64), noun=self.noun))

    def _is_empty(self, row: list[str]) -> bool:
        """Blank, or the fence around a table copied from a page."""
        return is_blank(row) or (len(row) == 1 < self._width and row[0].strip() == "```")

    def _is_header(self, row: list[str]) -> bool:
        """Once more, as in files that were joined. Under pandas' names 0, 1, such a row is data."""
        is_same = self._width > 1 and row[0].strip() == self.names[0] and list(map(str.strip, row)) == self.names
        return is_same and not all(map(looks_numeric, self.names))

    def _fitted(self, row: list[str], number: int) -> list[str]:
        """Empty columns at the end may come and go."""
        if len(row) >= self._named_width and is_blank(row[self._width :]):
            return (row + [""] * self._width)[: self._width]
        advice = f"Put a cell that contains {self.delimiter!r} in quotes."
        if len(row) < self._width:
            advice = f"It ends before column {quoted(self.names[len(row)])}; `comment` skips lines that are not data."
        raise DataError(f"{self.path}, line {number} has {counted(len(row), 'cell')}, not {self._width}. {advice}")

    def _without_totals(self, rows: Rows) -> Rows:
        """A last row that a spreadsheet summed up is no example."""
        last = len(rows.columns[0]) - 1
        word, *others = (texts(column[last:])[0].strip() for column in rows.columns)
        sums = [cell for cell in others if cell]
        if not (_TOTAL.fullmatch(word) and last and sums and all(map(looks_numeric, sums))):
            return rows
        if len(rows_among(rows.columns[0], [word])) > 1:
            return rows
        self._request.tell(f"{rows.origin[last]} is a row of totals, and is skipped.")
        return rows.select(np.arange(last))
