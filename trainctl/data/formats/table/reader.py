"""A table in any form, as a vector of features, text and id inputs, and targets."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.examples import Column
from trainctl.core.shapes import Shape
from trainctl.core.threads import read_ahead
from trainctl.core.wording import counted, listed, quoted
from trainctl.data.files import OLD_WORKBOOK, PARQUET, WORKBOOK, binary_kind
from trainctl.data.formats.table.base import Rows, Table
from trainctl.data.formats.table.cells import Cells, coded, is_text, texts
from trainctl.data.formats.table.delimited import DelimitedTable
from trainctl.data.formats.table.frames import ParquetTable
from trainctl.data.formats.table.moments import DateReader
from trainctl.data.formats.table.numeric import NumberReader
from trainctl.data.formats.table.records import JsonTable
from trainctl.data.formats.table.roles import assign_roles, named_columns, with_time_order
from trainctl.data.formats.text_files import line_blocks
from trainctl.data.layout import DataNeeds, Layout, Request, Role, common_layout
from trainctl.data.numbers import Mark, Missing, shown_mark
from trainctl.data.raw import Coded, Raw, Values
from trainctl.data.settings import DataSettings
from trainctl.data.spelling import NESTED, tidy
from trainctl.data.tokens import tokenize

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def open_table(path: str, request: Request, wanted: Collection[str]) -> Table:
    """By its content, whatever its name. `wanted` are columns that it should have."""
    kind = binary_kind(path)
    if kind == PARQUET:
        return ParquetTable(path)
    if kind in (WORKBOOK, OLD_WORKBOOK):
        from trainctl.data.formats.table.workbook import WorkbookTable

        return WorkbookTable(path, request, wanted)
    quietly = replace(request, quiet=True)
    start = "".join(block.text for block in itertools.islice(line_blocks(path, quietly, long_lines=True), 1))
    if _JSON_START.match(start) or re.search(r"\.(jsonl?|ndjson)(\.gz)?$", path, re.IGNORECASE):
        return JsonTable(path, request, is_array=start.lstrip().startswith("["))
    start = "".join(block.text for block in itertools.islice(line_blocks(path, quietly), 2))
    return DelimitedTable(path, request, wanted, start)


def survey(path: str, settings: DataSettings, needs: DataNeeds) -> Layout:
    layout = common_layout(settings, needs, "table")
    table = open_table(path, Request(layout, quiet=True), named_columns(settings))
    roles = assign_roles(table, settings, needs, Missing(layout.missing_values))
    targets = "numbers" if any(role.kind == "target" for role in roles) else layout.targets
    text_inputs = {role.input for role in roles if role.kind == "text"}
    tokenizers = {name: found for name, found in layout.tokenizers.items() if name in text_inputs}
    layout = replace(layout, roles=roles, targets=targets, usual_delimiter=table.delimiter, tokenizers=tokenizers)
    return with_time_order(layout, table, settings) if settings.order_by else layout


def read(path: str, request: Request) -> Iterator[Raw]:
    return read_table(open_table(path, request, [role.column for role in request.layout.roles]), request)


def read_table(table: Table, request: Request) -> Iterator[Raw]:
    reader = _RowReader(table, request)
    places = table.places_of([*(role.column for role in (*reader.roles, *reader.order_by)), *request.keep])
    kept = places[len(reader.roles) :]
    for rows in read_ahead(table.blocks(places)):
        if raw := reader.read(rows):
            yield raw
        numeric = ((place, reader.numbers.get(role.column)) for place, role in zip(places, reader.roles, strict=False))
        table.plain_columns = {at: found.mark for at, found in numeric if found and found.was_plain and at not in kept}
    for place, role in zip(places, (*reader.roles, *reader.order_by), strict=False):
        if (numbers := reader.numbers.get(role.column)) and (doubt := table.doubt_about(place, numbers.mark)):
            request.tell(doubt)
    if reader.skipped:
        advice = ""
        if spelled := [name for name, _ in reader.skipped.most_common() if name]:
            advice = (
                f" That includes {listed(spelled)}, which `missing_values` lists. To make that a class, set "
                f"label_map: {{{quoted(spelled[0])}: {quoted(spelled[0])}}}."
            )
        request.tell(
            f"{table.path}: skipped {counted(reader.skipped.total(), 'row')} with no value in the target "
            f"column.{advice}"
        )


def _as_labels(targets: list[Values]) -> Values | None:
    """A forecast's target columns, with their gaps."""
    if numbers := [column.values for column in targets if isinstance(column, Column)]:
        return Column(np.stack(numbers, axis=1), Shape("vector", (len(numbers),)))
    return next(iter(targets), None)


class _RowReader:
    def __init__(self, table: Table, request: Request) -> None:
        self._request, self._layout = request, request.layout
        is_forecast = bool(self._layout.history)
        self.roles = [role for role in self._layout.roles if request.labels or is_forecast or not role.is_label]
        self.order_by = self._layout.order_by if is_forecast or not request.new_file else []
        self.skipped = Counter[str]()  # rows with no target, by how a class label says so
        self._delimiter, self._missing = table.delimiter, Missing(self._layout.missing_values)
        self._file_mark: Mark | None = None
        self.numbers = {
            role.column: NumberReader(role, request, self._missing)
            for role in (*self.order_by, *self.roles)
            if role.kind in ("number", "target")
        }
        self._dates = {
            role: DateReader(role, request, self._missing)
            for role in (*self.order_by, *self.roles)
            if role.kind == "date"
        }

    def read(self, rows: Rows) -> Raw | None:
        if self._delimiter is None:
            self._refuse_nested(rows)
        labels, present = (None, None) if self._layout.history else self._labels(rows)
        if present is not None and not present.all():
            rows = rows.select(np.flatnonzero(present))
        if not (count := len(rows.columns[0])):
            return None
        pairs = zip(self.roles, rows.columns, strict=False)
        read = {
            role: self._values(role, column, rows)
            for role, column in pairs
            if self._layout.history or not role.is_label
        }
        inputs = {role.input: values for role, values in read.items() if role.kind in ("text", "id")}
        cells = {role.column: values for role, values in read.items() if role.kind not in ("text", "id")}
        if self._layout.history and self._request.labels:
            labels = _as_labels([values for role, values in read.items() if role.is_label])
        others = rows.columns[len(self.roles) :]
        times = {
            role.column: self._quantities(role, column, rows)
            for role, column in zip(self.order_by, others, strict=False)
        }
        kept = dict(zip(self._request.keep, map(texts, others[len(times) :]), strict=True))
        return Raw(count, replace(rows.origin, kept=kept), inputs, cells, labels, times=times)

    def _values(self, role: Role, column: Cells, rows: Rows) -> Values:
        if role.kind == "text":
            return tokenize(map(str.strip, texts(column)), self._layout.tokens_of(role.input))
        if role.kind in ("number", "target", "date"):
            return self._quantities(role, column, rows)
        return coded(column).renamed(self._word)

    def _quantities(self, role: Role, column: Cells, rows: Rows) -> Column:
        values = (
            self._dates[role].read(column, rows.origin)
            if role.kind == "date"
            else self._read_numbers(role, column, rows)
        )
        return Column(values, Shape("vector", (1,)))

    def _word(self, cell: str) -> str:
        return "" if self._missing.among_words(cell) else tidy(cell)

    def _refuse_nested(self, rows: Rows) -> None:
        """But a list will do as a set of labels."""
        names = ["" if role.is_label and self._layout.label_separator else role.column for role in self.roles]
        for name, column in zip(
            [*names, *(role.column for role in self.order_by), *self._request.keep], rows.columns, strict=True
        ):
            if name and is_text(column) and NESTED.encode() in column.buffers()[2].to_pybytes():
                for row in (row for row, cell in enumerate(texts(column)) if cell.startswith(NESTED)):
                    raise DataError(
                        f"{rows.origin[row]}, column {quoted(name)} contains a list or an object, not a number or "
                        "text. Give each value a column of its own, or list this one under `ignore`."
                    )

    def _labels(self, rows: Rows) -> tuple[Values | None, Array | None]:
        """The labels, and which rows have them; (None, None) if none are asked for."""
        columns = [(role, column) for role, column in zip(self.roles, rows.columns, strict=False) if role.is_label]
        if not columns:
            return None, None
        if columns[0][0].kind == "class":
            written = coded(columns[0][1])
            mapped = set(map(tidy, self._layout.label_map)) if self._layout.version > 1 else set()
            present = written.look_up(lambda cell: bool(self._word(cell)) or tidy(cell) in mapped).astype(bool)
            self.skipped.update(written.names[code].strip() for code in written.codes[~present].tolist())
            return Coded(written.names, written.codes[present]).renamed(tidy), present
        values = np.stack([self._read_numbers(role, column, rows) for role, column in columns], axis=1)
        if self._layout.sigmoid and len(outside := np.argwhere((values < 0) | (values > 1))):
            row, place = outside[0]
            raise DataError(
                f"{rows.origin[row]}, column {quoted(columns[place][0].column)}: sigmoid_cross_entropy needs "
                f"targets from 0 to 1, not {values[row, place]:g}."
            )
        present = ~np.isnan(values).any(axis=1)
        self.skipped += Counter({"": int((~present).sum())})
        return Column(values[present], Shape("vector", (len(columns),))), present

    def _read_numbers(self, role: Role, column: Cells, rows: Rows) -> Array:
        return self.numbers[role.column].read(column, rows.origin, functools.partial(self._unclear_mark, role, rows))

    def _unclear_mark(self, role: Role, rows: Rows, cell: str) -> Mark | None:
        """For a column of cells like 1,234: the file's other columns decide, then training, then custom."""
        if self._file_mark is None:
            numeric = (
                texts(cells) for r, cells in zip(self.roles, rows.columns, strict=False) if r.column in self.numbers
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
            self._request.tell(
                f"{rows.origin.path}, column {quoted(role.column)}: the point in {quoted(cell.strip())} is read as a "
                'decimal mark. If it is a thousands separator, set `decimal: ","`.'
            )
            self._file_mark = "."
        return "."
