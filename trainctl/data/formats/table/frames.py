"""Tables whose columns have types: Parquet files, and data frames and other values from Python."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from trainctl.core.errors import DataError
from trainctl.data.files import FRAME_KEY, open_bytes
from trainctl.data.formats.table.base import Rows, Table
from trainctl.data.formats.table.cells import Cells, cell_text, from_values
from trainctl.data.raw import Origin

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_CELLS_PER_BLOCK = 2**19


class ParquetTable(Table):
    def __init__(self, path: str) -> None:
        self._file = path
        with self._opened() as file:
            schema = file.schema_arrow
        self.path = (schema.metadata or {}).get(FRAME_KEY, b"").decode(errors="replace") or path
        self.names = ["" if _UNNAMED_INDEX.fullmatch(name) else name.strip() for name in schema.names]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        import pyarrow.parquet

        with open_bytes(self._file) as content:
            try:
                yield pyarrow.parquet.ParquetFile(content, buffer_size=2**20, pre_buffer=False)
            except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
                raise DataError(f"{self._file} is a damaged or incomplete Parquet file: {error}") from None

    def blocks(self, places: Sequence[int]) -> Iterator[Rows]:
        with self._opened() as file:
            first = 1
            for batch in file.iter_batches(max(_CELLS_PER_BLOCK // len(self.names), 1024)):
                batch.select(places).validate(full=True)  # Arrow reads text without checking that it is UTF-8
                origin = Origin(self.path, np.arange(len(batch)) + first, noun="example")
                yield Rows([from_values(batch.column(place)) for place in places], origin)
                first += len(batch)


class MemoryTable(Table):
    """A data frame, a dict of columns, one row as a dict, or a list of such rows."""

    def __init__(self, name: str, data: Any) -> None:
        if any(getattr(getattr(data, "index", None), "names", ())):  # pandas' index is a column if it has a name
            data = data.reset_index(allow_duplicates=True)
        if hasattr(data, "items"):
            pairs = list(data.items())
            if not any(np.ndim(values) if hasattr(values, "ndim") else _is_list(values) for _, values in pairs):
                pairs = [(key, [value]) for key, value in pairs]
        elif hasattr(data, "__arrow_c_stream__"):
            pairs = list(zip((table := pa.table(data)).column_names, table.columns, strict=True))
        else:
            pairs = [(key, [row.get(key) for row in data]) for key in {key: None for row in data for key in row}]
        self.path, self.names = name, [cell_text(key).strip() for key, _ in pairs]
        self._columns = [_cells(values) for _, values in pairs]
        if len(lengths := set(map(len, self._columns))) != 1 or lengths == {0}:
            raise DataError(f"{name} has {'columns that differ in length' if len(lengths) > 1 else 'no rows'}.")

    def blocks(self, places: Sequence[int]) -> Iterator[Rows]:
        origin = Origin(self.path, np.arange(len(self._columns[0])) + 1, noun="example")
        yield Rows([self._columns[place] for place in places], origin)

    def save(self, path: str) -> None:
        import pyarrow.parquet

        pyarrow.parquet.write_table(pa.table(self._columns, self.names, metadata={FRAME_KEY: self.path}), path)


def _is_list(values: Any) -> bool:
    return isinstance(values, Sequence) and not isinstance(values, str | bytes | Mapping)


def _cells(values: Any) -> Cells:
    if hasattr(values, "dtype") and values.dtype != object and np.ndim(values) == 1:
        with contextlib.suppress(pa.ArrowException):  # what Arrow lacks, such as intervals, goes cell by cell
            array = pa.array(values, from_pandas=True)
            if not isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType):
                return from_values(array)
    is_column = isinstance(values, pa.ChunkedArray) or _is_list(values) or np.ndim(values)
    return from_values(values if is_column else [values])
