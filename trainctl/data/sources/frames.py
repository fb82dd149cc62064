"""Tables whose columns have types: Parquet files and folders, and data frames and other values from Python."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from trainctl.core.errors import DataError
from trainctl.data.batch import Origin
from trainctl.data.cells import (
    Cells,
    from_arrow,
    from_numpy,
    from_texts,
    from_values,
    is_category,
    is_number,
    to_floats,
)
from trainctl.data.files import FRAME_KEY, open_bytes
from trainctl.data.sources.base import Reading, Request
from trainctl.data.sources.tables import Rows, Table
from trainctl.data.spelling import cell_text

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_CELLS_STREAMED, _CELLS_AT_ONCE = 2**17, 2**23
_MIXED = {b"trainctl.cells": b"json"}  # marks a stored frame's column of several types
# By pandas' name for a period: NumPy's unit, how many of those it lasts, and where period 0 starts.
_PERIODS = {"Y": ("Y", 1, 0), "A": ("Y", 1, 0), "Q": ("M", 3, 0), "W": ("D", 7, -10), "min": ("m", 1, 0)}
_PERIODS |= {unit: (unit, 1, 0) for unit in ("M", "D", "h", "s")}


class ParquetTable(Table):
    """A folder's files are read in the order of their paths. One such as year=2024/ adds a column."""

    usually_has_points = True

    def __init__(self, path: str, request: Request) -> None:
        self._place = path
        with self._opened() as (schema, _):
            self._schema = schema
        super().__init__((schema.metadata or {}).get(FRAME_KEY, b"").decode(errors="replace") or path, request)
        self.names = _named_index([name.strip() for name in schema.names], schema.types)
        if not self.names:
            raise DataError(f"{path} contains no Parquet file with any column.")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        """The schema, and a function from a size and columns' names to batches."""
        try:
            if os.path.isdir(self._place):
                import pyarrow.dataset as arrow

                found = arrow.dataset(self._place, format="parquet", partitioning="hive")
                schemas = [part.physical_schema for part in found.get_fragments()] or [found.schema]
                stored = pa.unify_schemas(schemas, promote_options="permissive")
                # A folder's name is text, so that zip=01234 keeps its zero.
                keys = pa.schema([(name, pa.string()) for name in found.schema.names if name not in stored.names])
                parts = arrow.partitioning(keys, flavor="hive")
                found = arrow.dataset(self._place, pa.unify_schemas([stored, keys]), "parquet", partitioning=parts)
                yield found.schema, lambda size, names: found.to_batches(columns=names, batch_size=size)
                return
            import pyarrow.parquet

            with open_bytes(self._place) as content:
                stored = pyarrow.parquet.ParquetFile(content)
                options = {"read_dictionary": _repetitive(stored), "buffer_size": 2**20, "pre_buffer": False}
                file = pyarrow.parquet.ParquetFile(content, metadata=stored.metadata, **options)
                yield stored.schema_arrow, lambda size, names: file.iter_batches(size, columns=names, use_threads=False)
        except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
            raise DataError(f"{self._place} is a damaged or incomplete Parquet file or folder: {error}") from None

    def rows(self, places: Sequence[int]) -> Iterator[Rows]:
        fields, done = [self._schema.field(place) for place in places], 0
        with self._opened() as (_, batches):
            size = max((_CELLS_STREAMED if self.request.new_file else _CELLS_AT_ONCE) // len(self.names), 4096)
            for batch in filter(len, batches(size, list(dict.fromkeys(field.name for field in fields)))):
                batch.validate(full=True)  # Arrow reads text without checking that it is UTF-8
                columns = [self._cells(batch[field.name], field) for field in fields]
                yield columns, Origin.of_examples(self.path, len(batch), done)
                done += len(batch)
        pa.default_memory_pool().release_unused()  # decoding took several times the columns' size

    @functools.cached_property
    def _categoricals(self) -> set[str]:
        """Parquet keeps only categories of text as such, but pandas notes the others."""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            notes = self._schema.pandas_metadata["columns"]
            return {note["field_name"] for note in notes if note["pandas_type"] == "categorical"}
        return set()

    def _cells(self, values: Any, field: Any) -> Cells:
        if is_category(values) and _is_plain_text(field):  # words are categories either way, and quicker so
            may_be_numbers = re.search(r"(?i)\d|inf", "".join(values.dictionary.tolist()))
            values = values.dictionary_decode() if may_be_numbers else values
        cells = _stored(values, field)
        return cells.dictionary_encode() if field.name in self._categoricals and is_number(cells) else cells


class MemoryTable(Table):
    """A data frame, a dict of columns, one row as a dict, or a list of such rows."""

    is_file, usually_has_points = False, True

    def __init__(self, name: str, data: Any, request: Request | None = None) -> None:
        super().__init__(name, request or Request(Reading(format="table")))
        index = getattr(data := collected(data), "index", None)
        if any(getattr(index, "names", ())):  # pandas' index is a column if it has a name, or holds times
            data = data.reset_index(allow_duplicates=True)
        elif hasattr(index, "year") and hasattr(data, "columns") and "index" not in data.columns:
            data = data.reset_index()
        if hasattr(data, "items"):
            pairs = list(data.items())
            if not any(_is_column(values) for _, values in pairs):
                pairs = [(key, [value]) for key, value in pairs]
        elif hasattr(data, "__arrow_c_stream__"):
            pairs = list(zip((table := pa.table(data)).column_names, table.columns, strict=True))
        else:
            pairs = [(key, [row.get(key) for row in data]) for key in {key: None for row in data for key in row}]
        self.names, self._columns = [cell_text(key).strip() for key, _ in pairs], [values for _, values in pairs]
        lengths = {len(values) if _is_column(values) else 1 for values in self._columns}
        if len(lengths) != 1 or lengths == {0}:
            raise DataError(f"{name} has {'columns that differ in length' if len(lengths) > 1 else 'no rows'}.")
        (self._count,) = lengths

    def rows(self, places: Sequence[int]) -> Iterator[Rows]:
        yield [_cells(self._columns[place]) for place in places], Origin.of_examples(self.path, self._count)

    def save(self, path: str) -> None:
        import pyarrow.parquet

        fields, columns = [], []
        for name, cells in zip(self.names, map(_cells, self._columns), strict=True):
            if is_mixed := isinstance(cells := _of_one_type(cells), list):
                cells = from_texts(_JSON.encode(cell).decode() for cell in cells)
            elif _is_numbered(cells):
                cells = cells.dictionary_decode().cast(pa.string()).dictionary_encode()
            fields.append(pa.field(name, cells.type, metadata=_MIXED if is_mixed else None))
            columns.append(cells)
        pyarrow.parquet.write_table(pa.table(columns, schema=pa.schema(fields, {FRAME_KEY: self.path})), path)


def _repetitive(file: Any) -> list[str]:
    """A Parquet file's columns of text that take under two bytes a row, and so have few values."""
    texts, metadata = {field.name for field in file.schema_arrow if _is_plain_text(field)}, file.metadata
    chunks = map(metadata.row_group(0).column, range(metadata.num_columns)) if metadata.num_row_groups else ()
    small = (chunk.path_in_schema for chunk in chunks if chunk.total_uncompressed_size < 2 * chunk.num_values)
    return list(texts.intersection(small))


def _is_plain_text(field: Any) -> bool:
    return field.type in (pa.string(), pa.large_string()) and not field.metadata


def collected(data: Any) -> Any:
    """A lazy frame, as Polars has, with its rows."""
    return data.collect() if hasattr(type(data), "collect") else data


def _of_one_type(cells: Cells) -> Cells:
    """Python's decimals, durations and the like as Arrow's, which Parquet keeps."""
    if isinstance(cells, list) and len({type(cell) for cell in cells if cell_text(cell)}) == 1:
        with contextlib.suppress(pa.ArrowException, OverflowError):
            if not pa.types.is_nested((typed := pa.array(cells, from_pandas=True)).type):
                return cells if getattr(typed.type, "tz", None) else typed  # each may have an offset of its own
    return cells


def _is_numbered(cells: Cells) -> bool:
    """Parquet keeps only categories of text as categories."""
    return isinstance(cells, pa.DictionaryArray) and is_number(cells.dictionary)


def _plain_value(cell: Any) -> Any:
    return cell.tolist() if isinstance(cell, np.generic | np.ndarray) else cell_text(cell)


_JSON = msgspec.json.Encoder(enc_hook=_plain_value, decimal_format="number")


def _named_index(names: list[str], types: list[Any]) -> list[str]:
    """pandas' unnamed index is left out, unless it holds times."""
    for place, (name, kind) in enumerate(zip(names, types, strict=True)):
        if _UNNAMED_INDEX.fullmatch(name):
            names[place] = "index" if pa.types.is_temporal(kind) and "index" not in names else ""
    return names


def _is_column(values: Any) -> bool:
    return (
        hasattr(values, "__len__") and not isinstance(values, str | bytes | Mapping) and getattr(values, "ndim", 1) > 0
    )


def _cells(values: Any) -> Cells:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _stored(values)
    if not hasattr(values, "iloc") and hasattr(values, "__arrow_c_stream__"):  # as a Polars series has
        return _stored(pa.chunked_array(values))
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iuf" and values.itemsize in (4, 8):
        return from_numpy(values.astype(values.dtype.newbyteorder("="), copy=False))
    if str(getattr(values, "dtype", "object")) != "object" and np.ndim(values) == 1:
        with contextlib.suppress(pa.ArrowException):  # what Arrow lacks, such as intervals, goes cell by cell
            array = pa.array(values, from_pandas=True)
            if "interval" not in str(array.type):
                return _stored(array)
    return from_values(list(values) if _is_column(values) else [values])


def _stored(values: Any, field: Any = None) -> Cells:
    """Without pandas, only the `field` shows that its integers count periods."""
    notes = (field and field.metadata) or {}
    if notes == _MIXED:
        return list(map(msgspec.json.decode, values.tolist()))
    frequency = getattr(values.type, "freq", None)
    if notes.get(b"ARROW:extension:name") == b"pandas.period":
        frequency = json.loads(notes[b"ARROW:extension:metadata"])["freq"]
    if frequency is None:
        return from_arrow(values)
    if (name := frequency.partition("-")[0]) not in _PERIODS or frequency.partition("-")[2] not in ("", "DEC", "SUN"):
        raise DataError(f"Periods of {frequency} cannot be read. Convert them with to_timestamp().")
    (unit, length, start), counts = _PERIODS[name], to_floats(values.cast(pa.int64()))
    return from_numpy((counts * length + start).astype(f"m8[{unit}]").view(f"M8[{unit}]").astype("M8[s]"))
