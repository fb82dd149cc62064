"""A table's column: an Arrow array of one type, or a list of Python values where the types are mixed or nested.

Arrays cross between NumPy and Arrow as buffers: pyarrow's own conversions import pandas wherever it is installed,
which takes longer than reading most tables.
"""

import array
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainctl.core.arrays import Array, thinned
from trainctl.core.errors import DataError
from trainctl.data.batch import Strings
from trainctl.data.numbers import looks_numeric
from trainctl.data.settings import Mark
from trainctl.data.spelling import cell_text

Cells = Any
_NONE = type(None)


@dataclasses.dataclass(frozen=True)
class Parsed:
    """Text whose cells are all missing or plain numbers, parsed with its file. Any slice of it is ordinary text."""

    numbers: Array
    mark: Mark | None  # the decimal mark, if it has any; a cell then leaves no doubt of it
    text: Callable[[slice | Array], Cells]  # of these rows

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> Cells:
        return self.text(rows)


def as_written(cells: Cells) -> Cells:
    return cells[:] if isinstance(cells, Parsed) else cells


def from_texts(texts: Iterable[str]) -> Cells:
    texts = list(texts)
    content = "".join(texts).encode(errors="replace")  # JSON can spell half of a character
    sizes = map(len, texts if content.isascii() else (text.encode(errors="replace") for text in texts))
    offsets = np.zeros(len(texts) + 1, np.int32)
    np.cumsum(np.fromiter(sizes, np.int32, len(texts)), out=offsets[1:])
    return from_bytes(offsets, content)


def from_bytes(offsets: Array, content: bytes | Array) -> Cells:
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(content)])


def from_numpy(values: Array) -> Cells:
    """Numbers or times. NaN and NaT are missing."""
    known = np.packbits(values == values, bitorder="little")
    content = np.ascontiguousarray(values).view(np.uint8)
    return pa.Array.from_buffers(
        pa.from_numpy_dtype(values.dtype), len(values), list(map(pa.py_buffer, (known, content)))
    )


def from_values(values: Sequence[Any]) -> Cells:
    """None is missing."""
    if values and type(values[0]) is float:
        with contextlib.suppress(TypeError, OverflowError):  # the usual case, quickly
            if not (np.abs(floats := np.frombuffer(array.array("d", values))) >= 2**53).any():
                return from_numpy(floats)
    kinds = set(map(type, values))
    if kinds <= {str, _NONE}:
        return from_texts([value or "" for value in values] if _NONE in kinds else values)
    if kinds <= {int, float, _NONE} and all(abs(value) < 2**53 for value in values if type(value) is int):
        return from_numpy(np.array(values, np.float64))
    return list(values)


def from_arrow(values: Any) -> Cells:
    """Categories stay a dictionary array. Missing text becomes empty."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()  # which would copy it
    kind = values.type
    if pa.types.is_dictionary(kind):
        values = pa.DictionaryArray.from_arrays(values.indices.cast(pa.int32()), _plain(values.dictionary))
        return values if len(values.dictionary) else from_texts([""] * len(values))
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType) or pa.types.is_null(kind):
        return from_values(values.tolist())
    values = _plain(values)
    return values.fill_null(from_texts([""])[0]) if is_text(values) and values.null_count else values


def _plain(values: Any) -> Any:
    """In types that Arrow computes with, and that Python has without pandas."""
    kind = values.type
    if kind in (pa.large_string(), pa.string_view()):
        return values.cast(pa.string())
    if getattr(kind, "unit", "") == "ns":
        coarse = pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else pa.duration("us")
        return values.cast(pa.time64("us") if pa.types.is_time(kind) else coarse, safe=False)
    return values.cast(pa.float32()) if kind == pa.float16() else values


def joined(parts: Sequence[Cells]) -> Cells:
    parts = list(map(as_written, parts))
    if len({getattr(part, "type", None) for part in parts}) == 1 and not isinstance(parts[0], list):
        return pa.concat_arrays(parts)
    return from_values([None if cell == "" else cell for part in parts for cell in python_values(part)])


def is_text(cells: Cells) -> bool:
    return not isinstance(cells, list) and bool(cells.type == pa.string())


def is_category(cells: Cells) -> bool:
    return isinstance(cells, pa.DictionaryArray)


def is_number(cells: Cells) -> bool:
    return not isinstance(cells, list) and bool(pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type))


def python_values(cells: Cells) -> list[Any]:
    """A float32 stays one, so that 0.1 is named 0.1."""
    if isinstance(cells, list):
        return cells
    try:
        return list(to_floats(cells).astype(np.float32)) if cells.type == pa.float32() else cells.tolist()
    except (OverflowError, ValueError) as error:
        raise DataError(f"A column of the type {cells.type} cannot be read ({error}). Fix it, or remove it.") from None


def texts(cells: Cells) -> list[str]:
    return cells.tolist() if is_text(cells) else list(map(cell_text, python_values(cells)))


def distinct(cells: Cells) -> tuple[list[Any], Array]:
    """Python's values, and each cell's index among them."""
    if isinstance(cells, list):
        places: dict[Any, tuple[int, Any]] = {}
        codes = [places.setdefault((type(cell), cell_text(cell)), (len(places), cell))[0] for cell in cells]
        return [cell for _, cell in places.values()], np.array(codes, np.int32)
    found = (cells.indices if is_category(cells) else cells).dictionary_encode("encode")
    values = cells.dictionary.take(found.dictionary) if is_category(cells) else found.dictionary
    return python_values(values), to_numpy(found.indices, np.int32)


def strings(cells: Cells) -> Strings:
    """Each cell by the name that its CSV would give it."""
    values, codes = distinct(cells)
    return Strings(values if is_text(cells) else list(map(cell_text, values)), codes)


def to_numpy(values: Any, dtype: Any) -> Array:
    """Read-only. What stands at nulls is undefined."""
    kind = pa.from_numpy_dtype(dtype)
    values = values if values.type == kind else values.cast(kind, safe=False)
    return np.frombuffer(values.buffers()[1], dtype, values.offset + len(values))[values.offset :]


def to_floats(values: Any) -> Array:
    """Float64, with NaN at nulls. It may be read-only."""
    floats = to_numpy(values, np.float64)
    return np.where(to_numpy(values.is_valid(), np.uint8), floats, np.nan) if values.null_count else floats


def select(cells: Cells, rows: Array) -> Cells:
    if isinstance(cells, Parsed):
        return cells.text(rows)
    return [cells[row] for row in rows.tolist()] if isinstance(cells, list) else cells.take(from_numpy(rows))


def spread(cells: Cells, count: int) -> Cells:
    """Up to so many, from all over the column."""
    if len(cells) <= count:
        return cells
    return thinned(cells, count) if isinstance(cells, list) else cells.take(_spread_rows(len(cells), count))


@functools.lru_cache(4)  # each column asks for the same
def _spread_rows(length: int, count: int) -> Cells:
    return from_numpy(thinned(np.arange(length), count))


def rows_among(cells: Cells, values: Sequence[str]) -> Array:
    """The rows whose text, trimmed, is among the values."""
    if isinstance(cells, Parsed) and not any(map(looks_numeric, values)):
        rows = np.flatnonzero(np.isnan(cells.numbers))
        return rows[rows_among(cells.text(rows), values)]
    cells = as_written(cells)
    _, offsets, content = cells.buffers()
    starts = np.frombuffer(offsets, np.int32, cells.offset + len(cells) + 1)[cells.offset :]
    # Most are ruled out by their first byte, unless that could be a space.
    could_start = np.ones(256, bool)
    could_start[ord("!") : ord("~")] = False
    could_start[[value.encode()[0] for value in values if value]] = True
    firsts = np.frombuffer(content or b" ", np.uint8).take(starts[:-1], mode="clip")
    if not len(rows := np.flatnonzero(could_start.take(firsts) | (starts[1:] == starts[:-1]))):
        return rows
    are_among = pc.is_in(pc.utf8_trim_whitespace(select(cells, rows)), from_texts(values))
    return rows[to_numpy(are_among, np.uint8) > 0]


def nulled(cells: Cells, values: Iterable[str]) -> Cells:
    """Text, with null in place of these values."""
    return only(cells, pc.invert(pc.is_in(cells, from_texts(values))))


def only(cells: Cells, condition: Cells) -> Cells:
    return pc.if_else(condition, cells, pa.nulls(1, pa.string())[0])
