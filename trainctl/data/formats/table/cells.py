"""A column's cells, as an Arrow array of strings or, where the file has typed numbers, of numbers.

Arrays cross between NumPy and Arrow as buffers: pyarrow's own conversions import pandas wherever it is installed,
which takes longer than reading most tables.
"""

import datetime
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainctl.core.arrays import Array
from trainctl.data.raw import Coded
from trainctl.data.spelling import NESTED

Cells = Any  # pyarrow.Array


def from_texts(texts: Iterable[str]) -> Cells:
    texts = list(texts)
    content = "".join(texts).encode(errors="replace")  # JSON can spell half of a character
    sizes = map(len, texts if content.isascii() else (text.encode(errors="replace") for text in texts))
    offsets = np.cumsum([0, *sizes], dtype=np.int32)
    return pa.Array.from_buffers(pa.string(), len(texts), [None, pa.py_buffer(offsets), pa.py_buffer(content)])


def from_values(values: Any) -> Cells:
    """From an Arrow array of any type, or from Python's values."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if not isinstance(values, pa.Array):
        return from_texts(map(cell_text, values))
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.type in (pa.string(), pa.large_string(), pa.string_view()):
        return values.cast(pa.string()).fill_null(from_texts([""])[0])
    if values.type == pa.float32():  # 0.1 is to stay 0.1, as in the table's CSV
        return values.cast(pa.string()).cast(pa.float64())
    if pa.types.is_integer(values.type) or values.type == pa.float64():
        return values
    try:
        return from_values(values.tolist())
    except ValueError:
        return from_values(map(_python_value, values))


def _python_value(cell: Any) -> Any:
    """Python's times end at microseconds, so Arrow needs pandas for finer ones. They get pandas' text without it."""
    try:
        return cell.as_py()
    except ValueError:
        if isinstance(cell, pa.StructScalar):
            return {name: _python_value(part) for name, part in cell.items()}
        if isinstance(cell, pa.ListScalar):
            return list(map(_python_value, cell.values))
        if getattr(cell.type, "unit", None) != "ns":
            raise
    nanoseconds = cell.value % 1000
    coarse = pa.scalar(cell.value - nanoseconds, cell.type).as_py()
    if isinstance(coarse, datetime.datetime):
        text = coarse.isoformat(" ", "microseconds")
        return f"{text[:26]}{nanoseconds:03}{text[26:]}"  # before any zone's offset
    if isinstance(coarse, datetime.timedelta):
        clock = datetime.datetime.min + coarse % datetime.timedelta(days=1)
        return f"{coarse.days} days {'+' * (coarse.days < 0)}{clock:%H:%M:%S.%f}{nanoseconds:03}"
    return coarse


def cell_text(value: Any) -> str:
    """As the value's CSV would have it."""
    if type(value) is str:
        return value
    if isinstance(value, list | tuple | set | Mapping | np.ndarray):
        return NESTED + NESTED.join(map(cell_text, value))
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    if isinstance(value, datetime.datetime):
        text = text.removesuffix(" 00:00:00")
    return "" if text in ("None", "nan", "NaN", "NaT", "<NA>") and not isinstance(value, str) else text


def is_text(cells: Cells) -> bool:
    return bool(cells.type == pa.string())


def texts(cells: Cells) -> list[str]:
    return cells.tolist() if is_text(cells) else list(map(cell_text, cells.tolist()))


def coded(cells: Cells) -> Coded:
    """The names are in the order of their first cells."""
    found = cells.dictionary_encode("encode")
    return Coded(texts(found.dictionary), to_numpy(found.indices, np.int32))


def to_numpy(values: Any, dtype: Any) -> Array:
    """Read-only. What stands at nulls is undefined."""
    values = values.cast(pa.from_numpy_dtype(dtype), safe=False)
    return np.frombuffer(values.buffers()[1], dtype, values.offset + len(values))[values.offset :]


def select(cells: Cells, rows: Array) -> Cells:
    return cells.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows.astype(np.int64))]))


def rows_among(cells: Cells, values: Iterable[str]) -> Array:
    """The rows whose cells, trimmed, are among the values."""
    return to_numpy(pc.indices_nonzero(pc.is_in(pc.utf8_trim_whitespace(cells), from_texts(values))), np.int64)
