"""Finds a delimited file's delimiter and header from its first rows."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from trainctl.core.errors import DataError
from trainctl.data import limits
from trainctl.data.layout import Request
from trainctl.data.spelling import column_keys
from trainctl.data.tokens import composed

_DELIMITERS = ("\t", ";", "|", ",")  # the comma last, as it also turns up inside numbers
_SAMPLED_ROWS = 100
_HEADER_WITHIN = 50
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[\r\n]', re.IGNORECASE)


@dataclass(frozen=True)
class Heading:
    delimiter: str
    names: list[str]
    lines: int  # before the data
    titles: int = 0  # rows above the header


def csv_reader(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    # Lines are limited before they get here. The csv module keeps its own limit for the whole process: only raise it.
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def is_blank(row: list[str]) -> bool:
    return not any(map(str.strip, row))


def find_heading(path: str, start: str, request: Request, wanted: Collection[str]) -> Heading:
    """`start` is the file's first lines. The names that are `wanted` tell the header from a title above it."""
    layout, hint = request.layout, _EXCEL_HINT.match(start)
    if layout.delimiter and not request.new_file:
        delimiters = [layout.delimiter]
    elif hint:
        delimiters = [hint[1]]
    else:
        delimiters = list(dict.fromkeys([*_DELIMITERS, layout.delimiter or ","]))
    keys = {column_keys(name)[1] for name in (*wanted, *(layout.columns or ()))}
    guesses = [_Guess(delimiter, start, request, keys, skip=bool(hint)) for delimiter in delimiters]
    # With one column there is nothing to separate. Tabs are then the worst choice, as they make quotes optional.
    guess = max(guesses if any(g.width > 1 and g.evenness > 0.5 for g in guesses) else guesses[::-1], key=_Guess.score)
    if not guess.rows:
        raise DataError(f"{path} is empty.")
    if guess.width > limits.COLUMNS:
        raise DataError(f"{path} has {guess.width:,} columns; the limit is {limits.COLUMNS:,}. Use source: npz.")
    top = guess.header()
    if layout.columns is None or guess.matches[top] == len(layout.columns) or (request.new_file and guess.named):
        names = [composed(cell.strip()) for cell in guess.rows[top]]
        return Heading(guess.delimiter, names, guess.ends[top], top)
    titles = len(list(itertools.takewhile(lambda row: guess.width > 2 and is_blank(row[1:]), guess.rows[:-1])))
    lines = guess.ends[titles - 1] if titles else int(bool(hint))
    return Heading(guess.delimiter, _given_names(path, guess, request), lines, titles)


class _Guess:
    """The first rows, as one delimiter cuts them."""

    def __init__(self, delimiter: str, start: str, request: Request, keys: set[str], skip: bool) -> None:
        self.delimiter, self._columns = delimiter, request.layout.columns
        sample = list(itertools.islice(_rows(start, delimiter, request.layout.comment, skip), _SAMPLED_ROWS))
        self.rows, self.ends = [row for row, _ in sample], [end for _, end in sample]
        self.width, count = Counter(map(len, self.rows[::-1])).most_common(1)[0] if sample else (0, 0)
        self.evenness = count / max(len(sample), 1)
        self.matches: list[int] = []
        for row in self.rows[:_HEADER_WITHIN]:
            self.matches.append(len(keys.intersection(column_keys(cell)[1] for cell in row[: limits.COLUMNS])))
            if self.matches[-1] == len(keys) and len(row) >= self.width and all(row):
                break
        self.named = max(self.matches, default=0) >= max(len(keys) / 2, 1)

    def score(self) -> tuple[int, bool, float]:
        best = max(self.matches, default=0)
        fits_columns = self._columns is not None and self.width == len(self._columns)
        return best, fits_columns, self.evenness if self.width > 1 or best else 0.0

    def header(self) -> int:
        filled = [sum(map(bool, map(str.strip, row))) for row in self.rows]
        usual = Counter(filled[::-1]).most_common(1)[0][0]
        best = [place for place, found in enumerate(self.matches) if found == max(self.matches)]
        if max(self.matches):
            return next((place for place in best if 2 * filled[place] > usual), best[0])
        self.matches += [0] * len(self.rows)
        # pandas leaves the name of its index column empty.
        return next(place for place, row in enumerate(self.rows) if filled[place] + (not row[0].strip()) >= usual)


def _rows(start: str, delimiter: str, comment: str | None, skip: bool) -> Iterator[tuple[list[str], int]]:
    """Each row that is not blank, and the number of its last line."""
    lines = (
        "\n" if (skip and not number) or (comment and line.lstrip().startswith(comment)) else line
        for number, line in enumerate(io.StringIO(start, newline=""))
    )
    reader = csv_reader(lines, delimiter, strict=False)
    return ((row, reader.line_num) for row in reader if not is_blank(row))


def _given_names(path: str, guess: _Guess, request: Request) -> list[str]:
    """The names of a file with no header. One that needs no labels may lack their columns."""
    names = request.layout.columns or []
    labels = {role.column for role in request.layout.roles if role.is_label}
    width = guess.width
    while width > len(names) and not any("".join(row[width - 1 :]).strip() for row in guess.rows):
        width -= 1
    if width == len(names):
        return names
    if width == len(names) - len(labels):
        return [name for name in names if name not in labels]
    raise DataError(f"{path} has {width} cells in a row, and `columns` names {len(names)}.")
