"""CSV, TSV and JSON Lines, as a vector of features, text and id inputs, and targets."""

import functools
import itertools
import logging
import re
from collections.abc import Collection, Iterator

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import DataError
from trainctl.core.examples import Array, Column
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, quoted
from trainctl.data.layout import DataNeeds, Layout, Request, Role, common_layout
from trainctl.data.raw import Coded, Origin, Raw, Values
from trainctl.data.settings import DataSettings, as_names
from trainctl.data.spelling import tidy
from trainctl.data.tables.base import Cells, Table
from trainctl.data.tables.cells import CellColumn
from trainctl.data.tables.delimited import DelimitedTable
from trainctl.data.tables.numbers import Mark, Missing, NumberReader, shown_mark
from trainctl.data.tables.records import JsonLinesTable
from trainctl.data.tables.roles import assign_roles, named_columns
from trainctl.data.text_files import line_blocks
from trainctl.data.threads import read_ahead
from trainctl.data.tokens import tokenize

MISSING_VALUES = ("", "NA", "N/A", "NaN", "null", "?")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
log = logging.getLogger("trainctl")


def open_table(path: str, request: Request, wanted: Collection[str], quiet: bool = False) -> Table:
    """A file is opened quietly to be surveyed, so that its notices come once, when it is read."""
    start = next(line_blocks(path, request), None)
    if re.search(r"\.(jsonl|ndjson)(\.gz)?$", path, re.IGNORECASE) or (start and _JSON_START.match(start.text)):
        return JsonLinesTable(path, request)
    return DelimitedTable(path, request, wanted, quiet)


def survey(path: str, settings: DataSettings, needs: DataNeeds) -> Layout:
    layout = replace(
        common_layout(settings, needs, "table"),
        columns=list(as_names(settings.columns)) or None,
        delimiter=settings.separator,
        decimal=settings.decimal,
        missing_values=list(MISSING_VALUES if settings.missing_values is None else as_names(settings.missing_values)),
    )
    table = open_table(path, Request(layout, labels=True), named_columns(settings), quiet=True)
    roles = assign_roles(table, settings, needs, Missing(layout.missing_values))
    targets = "numbers" if any(role.kind == "target" for role in roles) else layout.targets
    return replace(layout, roles=roles, targets=targets, usual_delimiter=table.delimiter)


def read(path: str, request: Request) -> Iterator[Raw]:
    return read_table(open_table(path, request, [role.column for role in request.layout.roles]), request)


def read_table(table: Table, request: Request) -> Iterator[Raw]:
    reader = _BlockReader(table, request)
    for block in read_ahead(table.blocks(table.places_of([role.column for role in reader.roles]))):
        if raw := reader.read(block):
            yield raw
    if reader.skipped:
        log.warning("%s: skipped %s with no target.", table.path, counted(reader.skipped, "row"))


class _BlockReader:
    def __init__(self, table: Table, request: Request) -> None:
        layout = self._layout = request.layout
        self.roles = [role for role in layout.roles if request.labels or not role.is_label]
        self.skipped = 0
        self._delimiter, self._missing = table.delimiter, Missing(layout.missing_values)
        self._file_mark: Mark | None = None
        mark = None if request.new_file else layout.decimal
        self._numbers = {
            role.column: NumberReader(role, self._missing, mark, truths=role.is_label and layout.sigmoid)
            for role in self.roles
            if role.kind in ("number", "target")
        }

    def read(self, block: Cells) -> Raw | None:
        labels, present = self._labels(block)
        if present is not None and not present.all():
            self.skipped += int((~present).sum())
            block = block.select(np.flatnonzero(present))
        if not (count := len(block.columns[0])):
            return None
        inputs: dict[str, Values] = {}
        cells: dict[str, Values] = {}
        for role, column in zip(self.roles, block.columns, strict=True):
            if role.kind == "text":
                inputs[role.input] = tokenize(map(str.strip, column.texts()), self._layout.tokens)
            elif role.kind == "id":
                inputs[role.input] = self._words(column)
            elif role.kind == "category":
                cells[role.column] = self._words(column)
            elif role.kind == "number":
                cells[role.column] = Column(self._read_numbers(role, column, block), Shape("vector", (1,)))
        return Raw(count, block.origin, inputs, cells, labels)

    def _words(self, column: CellColumn) -> Coded:
        return column.coded().renamed(lambda cell: "" if self._missing.among_words(cell) else tidy(cell))

    def _labels(self, block: Cells) -> tuple[Values | None, Array | None]:
        """The labels, and which rows have them; (None, None) if none are asked for."""
        columns = [(role, column) for role, column in zip(self.roles, block.columns, strict=True) if role.is_label]
        if not columns:
            return None, None
        if columns[0][0].kind == "class":
            classes = self._words(columns[0][1])
            present = classes.look_up(bool).astype(bool)
            return Coded(classes.names, classes.codes[present]), present
        targets = [self._checked_targets(self._read_numbers(*pair, block), pair[0], block.origin) for pair in columns]
        present = ~np.isnan(values := np.stack(targets, axis=1)).any(axis=1)
        return Column(values[present], Shape("vector", (len(targets),))), present

    def _read_numbers(self, role: Role, column: CellColumn, block: Cells) -> Array:
        mark = functools.partial(self._mark_if_unclear, role, block)
        return self._numbers[role.column].read(column, block.origin, mark)

    def _checked_targets(self, values: Array, role: Role, origin: Origin) -> Array:
        if self._layout.sigmoid and (outside := (values < 0) | (values > 1)).any():
            raise DataError(
                f"{origin[int(outside.argmax())]}, column {quoted(role.column)}: sigmoid_cross_entropy needs "
                f"targets from 0 to 1, not {values[outside][0]:g}."
            )
        return values

    def _mark_if_unclear(self, role: Role, block: Cells, cell: str) -> Mark | None:
        """For a column of cells like 1,234: the file's other columns decide, then training, then custom."""
        if self._file_mark is None:
            numeric = (
                column.texts() for r, column in zip(self.roles, block.columns, strict=True) if r.column in self._numbers
            )
            self._file_mark = shown_mark(itertools.chain.from_iterable(numeric))
        if self._file_mark:
            return self._file_mark
        if self._delimiter == self._layout.usual_delimiter:
            shown = (other.decimal for other in (role, *self._layout.roles) if other.decimal)
            if trained := self._layout.decimal or next(shown, None):
                return trained
        if "." not in cell or self._delimiter == ";":
            return None
        if self._delimiter not in (",", None):  # these files come from both kinds of locale
            log.warning(
                '%s, column %s: the point in %s is read as a decimal mark. If it sets off thousands, set decimal: ",".',
                *(block.origin.path, quoted(role.column), quoted(cell.strip())),
            )
            self._file_mark = "."
        return "."
