"""Opens a table by its content, whatever its name."""

import os
import re
from collections.abc import Collection

from trainctl.data.files import OLD_WORKBOOK, PARQUET, WORKBOOK, binary_kind, open_bytes
from trainctl.data.sources.base import Request
from trainctl.data.sources.delimited import DelimitedTable
from trainctl.data.sources.frames import ParquetTable
from trainctl.data.sources.records import JsonTable
from trainctl.data.sources.tables import Table

# In any encoding, and after any comment or code fence.
_JSON_START = re.compile(rb'[\xef\xbb\xbf\xfe\xff]*(\s|(//|```).*\n|/\*(?s:.*?)\*/)*+(\[\s*)?\{\s*"')


def open_table(path: str, request: Request, wanted: Collection[str] = ()) -> Table:
    if os.path.isdir(path) or (kind := binary_kind(path)) == PARQUET:
        return ParquetTable(path, request)
    if kind in (WORKBOOK, OLD_WORKBOOK):
        from trainctl.data.sources.workbook import WorkbookTable

        return WorkbookTable(path, request, wanted)
    with open_bytes(path) as file:
        start = file.read(2**12).replace(b"\0", b"")
    if _JSON_START.match(start) or re.search(r"\.(jsonl?|ndjson)(\.gz)?$", path, re.IGNORECASE):
        return JsonTable(path, request, wanted)
    return DelimitedTable(path, request, wanted)
