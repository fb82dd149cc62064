"""Opens a table by its content, whatever its name."""

from collections.abc import Collection

from trainctl.data.files import JSON, OLD_WORKBOOK, PARQUET, WORKBOOK, table_kind
from trainctl.data.sources.base import Request
from trainctl.data.sources.delimited import DelimitedTable
from trainctl.data.sources.frames import ParquetTable
from trainctl.data.sources.records import JsonTable
from trainctl.data.sources.tables import Table


def open_table(path: str, request: Request, wanted: Collection[str] = ()) -> Table:
    if (kind := table_kind(path)) == PARQUET:
        return ParquetTable(path, request)
    if kind in (WORKBOOK, OLD_WORKBOOK):
        from trainctl.data.sources.workbook import WorkbookTable

        return WorkbookTable(path, request, wanted)
    return (JsonTable if kind == JSON else DelimitedTable)(path, request, wanted)
