"""Tables whose rows are mappings: JSON Lines files, and lists of dicts."""

import json
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.wording import quoted
from trainctl.data import limits
from trainctl.data.layout import Request
from trainctl.data.raw import Origin
from trainctl.data.tables.base import Cells, Table
from trainctl.data.tables.cells import Strings
from trainctl.data.text_files import numbered_lines

Records = Sequence[Mapping[str, Any]]
# Numbers are kept as written, so that they go through the same checks as a CSV file's.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)


class _RecordTable(Table):
    def __init__(self, path: str) -> None:
        self.path = path
        keys: dict[str, None] = {}
        for records, _ in self._records():
            for record in records:
                if not record.keys() <= keys.keys():
                    keys |= dict.fromkeys(record)
            if len(keys) > limits.COLUMNS:
                raise DataError(f"{path} has more than {limits.COLUMNS:,} keys, the limit for columns.")
        if not keys:
            raise DataError(f"{path} is empty.")
        self._keys = list(keys)
        self.names = [str(key).encode(errors="replace").decode().strip() for key in keys]

    @abstractmethod
    def _records(self) -> Iterator[tuple[Records, Origin]]: ...

    def blocks(self, places: Sequence[int]) -> Iterator[Cells]:
        for records, origin in self._records():
            yield Cells([Strings(self._column(records, place, origin)) for place in places], origin)

    def _column(self, records: Records, place: int, origin: Origin) -> list[str]:
        key = self._keys[place]
        cells = [value if type(value := record.get(key)) is str else _as_cell(value) for record in records]
        if None in cells:
            raise DataError(
                f"{origin[cells.index(None)]}, column {quoted(self.names[place])} holds a list or an object, not a "
                "number or text. Give each value a key of its own, or list the column under `ignore`."
            )
        # JSON can spell half of a character, which could be neither stored nor printed.
        return [
            cell if cell.isascii() else cell.encode(errors="replace").decode() for cell in cells if cell is not None
        ]


def _as_cell(value: Any) -> str | None:
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return ""
    return None if isinstance(value, list | tuple | Mapping | np.ndarray) else str(value)


class JsonLinesTable(_RecordTable):
    def __init__(self, path: str, request: Request) -> None:
        self._request = request
        super().__init__(path)

    def _records(self) -> Iterator[tuple[Records, Origin]]:
        for block in numbered_lines(self.path, self._request):
            if lines := [(number, line) for number, line in block if line.strip()]:
                records = [self._record(number, line) for number, line in lines]
                yield records, Origin(self.path, np.array([number for number, _ in lines]))

    def _record(self, number: int, line: str) -> Mapping[str, Any]:
        advice = 'JSON Lines has one object on each line, such as {"size": 3, "label": "a"}.'
        if line.lstrip().startswith("["):
            raise DataError(f"{self.path}, line {number} starts a JSON array. {advice}")
        try:
            record = _DECODER.decode(line)
        except json.JSONDecodeError as error:
            raise DataError(f"{self.path}, line {number}, character {error.colno}: {error.msg}. {advice}") from None
        except RecursionError:
            raise DataError(f"{self.path}, line {number} is nested too deeply. {advice}") from None
        if not isinstance(record, dict):
            raise DataError(f"{self.path}, line {number} is not an object. {advice}")
        return record


class MemoryTable(_RecordTable):
    def __init__(self, name: str, rows: Records) -> None:
        self._rows = rows
        super().__init__(name)

    def _records(self) -> Iterator[tuple[Records, Origin]]:
        yield self._rows, Origin(self.path)
