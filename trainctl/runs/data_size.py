"""The memory that loading tables and texts takes, estimated from their first rows and checked before they are read."""

import itertools
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainctl.core import machine
from trainctl.core.errors import DataError, UsageError
from trainctl.data import limits
from trainctl.data.files import JSON, OLD_WORKBOOK, PARQUET, WORKBOOK, open_bytes, table_kind
from trainctl.data.settings import ARRAY_FORMATS, SPLITS, DataSettings, as_names
from trainctl.data.sources import open_source
from trainctl.data.sources.base import Reading, Request

# Bytes at the peak of loading, as benchmarks/estimates.py measures them.
_PER_CELL, _PER_TOKEN = 24, 11
_PER_JSON_BYTE = 5  # of an array, which is parsed at once
_PER_WORKBOOK_BYTE = 2  # unpacked
_KEPT_SHARE = 0.25  # of a file's peak, while the next is loaded
_SAMPLE_BYTES, _SAMPLE_CELLS = 1 << 20, 1000


@contextmanager
def within_memory(settings: DataSettings, splits: Collection[str] = SPLITS) -> Iterator[None]:
    """Around loading those splits. Arrays and images are checked as their shapes are read."""
    is_split_off = "validation" in splits and not isinstance(settings.validation, str)
    paths = [path for key, path in settings.paths_by_key.items() if key in splits or (key == "train" and is_split_off)]
    advice = limits.LESS_DATA
    if settings.format not in ARRAY_FORMATS and paths:
        *others, (size, largest) = sorted((loading_bytes(settings, path), path) for path in paths)
        size += int(_KEPT_SHARE * sum(other for other, _ in others))
        limits.check_fits(size, f"Loading {largest}", advice)
    try:
        yield
    except MemoryError:
        raise DataError(f"There is not enough memory to load the data. {advice}") from None


def loading_bytes(settings: DataSettings, path: str, is_wanted: bool = False) -> int:
    """The peak while loading. 0 for a faulty file, and for one that surely fits unless the figure `is_wanted`."""
    with suppress(UsageError, OSError, zipfile.BadZipFile):
        size = sum(file.stat().st_size for file in (Path(path), *Path(path).rglob("*")) if file.is_file())
        if (kind := table_kind(path)) in (None, JSON):
            return _text_bytes(settings, path, size, kind == JSON, is_wanted)
        if kind == PARQUET and settings.format == "table":
            return _parquet_bytes(settings, path, is_wanted)
        if kind == WORKBOOK:
            with zipfile.ZipFile(path) as archive:
                parts = sorted(part.file_size for part in archive.infolist() if part.filename.endswith(("xml", "bin")))
            return _PER_WORKBOOK_BYTE * sum(parts[-2:])  # a sheet and its strings
        return _PER_WORKBOOK_BYTE * size * (kind == OLD_WORKBOOK)
    return 0


def _surely_fits(values: float, is_wanted: bool) -> bool:
    return not is_wanted and machine.fits(int(_PER_CELL * values))


def _text_bytes(settings: DataSettings, path: str, size: int, is_json: bool, is_wanted: bool) -> int:
    with open_bytes(path) as file:
        sample = file.read(_SAMPLE_BYTES)
        packed = file.fileobj.tell() if hasattr(file, "fileobj") else len(sample)
    scale = size / max(packed, 1)
    if _surely_fits(scale * len(sample), is_wanted):
        return 0
    text = sample.replace(b"\0", b"").decode(errors="replace").lstrip("\ufeff\ufffd \t\r\n")
    lines = sum(bool(line.strip()) for line in text.splitlines())
    if settings.format == "conll":
        return int(scale * 2 * _PER_TOKEN * lines)
    if settings.format != "table":
        return int(scale * _token_bytes(settings, text))
    if is_json and text.startswith("["):
        return int(scale * _PER_JSON_BYTE * len(sample))
    if is_json:  # every key is read
        return int(scale * (_PER_CELL * text.count('":') + _token_bytes(settings, text) * bool(_texts(settings))))
    return int(scale * (text.count("\n") or lines) * _line_bytes(settings, path))


def _parquet_bytes(settings: DataSettings, path: str, is_wanted: bool) -> int:
    import pyarrow.parquet

    files = [file for file in (Path(path), *Path(path).rglob("[!._]*")) if file.is_file()]
    with suppress(pyarrow.ArrowException):
        found = [pyarrow.parquet.read_metadata(file) for file in files]
        if _texts(settings) or not _surely_fits(sum(own.num_rows * own.num_columns for own in found), is_wanted):
            return int(sum(own.num_rows for own in found) * _line_bytes(settings, path))
    return 0


def _line_bytes(settings: DataSettings, path: str) -> float:
    """Counts only the columns that the run reads. A row may span several lines."""
    from trainctl.data.cells import texts
    from trainctl.data.sources.tables import Table

    table = open_source("table", path, Request(Reading.of(settings), new_file=True, given=Reading.__struct_fields__))
    assert isinstance(table, Table)
    ignored, worded = (table.places_of(as_names(names)) for names in (settings.ignore, _texts(settings)))
    columns = len(table.names) - len(ignored)
    if settings.features is not None:
        columns = sum(len(as_names(names)) for names in (settings.features, settings.target, settings.id_columns))
    for cells, origin in itertools.islice(table.rows(worded or [0]), 1):
        samples = [texts(own[:_SAMPLE_CELLS]) for own in cells[: len(worded)]]
        tokens = sum(_token_bytes(settings, " ".join(sample)) / len(sample) for sample in samples)
        return float((_PER_CELL * columns + tokens) * len(origin.lines) / (origin.lines[-1] - origin.lines[0] + 1))
    return 0.0


def _texts(settings: DataSettings) -> tuple[str, ...]:
    return tuple(settings.named_columns("text_columns", "text_pair"))


def _token_bytes(settings: DataSettings, text: str) -> int:
    return _PER_TOKEN * len(text if settings.tokens == "char" else text.split())
