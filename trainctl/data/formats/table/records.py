"""Tables whose rows are objects: JSON Lines, and JSON arrays."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import DataError
from trainctl.data import limits
from trainctl.data.formats.table.base import Rows, Table
from trainctl.data.formats.table.cells import cell_text, from_texts
from trainctl.data.formats.text_files import filled_lines, line_blocks, unix_ends
from trainctl.data.layout import Request
from trainctl.data.raw import Origin

# Numbers are kept as written, so that they go through the same checks as a CSV file's.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
_ADVICE = 'A table in JSON is an array of objects, or one object on each line, such as {"size": 3, "label": "a"}.'


class JsonTable(Table):
    def __init__(self, path: str, request: Request, is_array: bool) -> None:
        self.path, self._request = path, request
        self._array = None
        if is_array:
            text = "".join(block.text for block in line_blocks(path, request, long_lines=True))
            self._array = self._parsed(1, unix_ends(text))
        keys: dict[str, None] = {}
        for records, _ in self._records(replace(request, quiet=True)):
            for record in records:
                if not record.keys() <= keys.keys():
                    keys |= dict.fromkeys(record)
            if len(keys) > limits.COLUMNS:
                raise DataError(f"{path} has more than {limits.COLUMNS:,} keys, the limit for columns.")
        if not keys:
            raise DataError(f"{path} is empty.")
        self._keys = list(keys)
        self.names = [key.encode(errors="replace").decode().strip() for key in keys]

    def blocks(self, places: Sequence[int]) -> Iterator[Rows]:
        for records, origin in self._records(self._request):
            columns = ((record.get(self._keys[place]) for record in records) for place in places)
            yield Rows([from_texts(map(_text, values)) for values in columns], origin)

    def _records(self, request: Request) -> Iterator[tuple[list[dict[str, Any]], Origin]]:
        if self._array is not None:
            blocks: Any = [(self._array, Origin(self.path, np.arange(len(self._array)) + 1, noun="example"))]
        else:
            blocks = (
                ([self._parsed(*line) for line in lines], Origin(self.path, np.array([line[0] for line in lines])))
                for lines in filled_lines(self.path, request)
            )
        for records, origin in blocks:
            if odd := [place for place, record in enumerate(records) if not isinstance(record, dict)]:
                raise DataError(f"{origin[odd[0]]} is not an object. {_ADVICE}")
            yield records, origin

    def _parsed(self, line: int, text: str) -> Any:
        try:
            return _DECODER.decode(text)
        except json.JSONDecodeError as error:
            where = f"{self.path}, line {line + error.lineno - 1}, character {error.colno}"
            raise DataError(f"{where}: {error.msg}. {_ADVICE}") from None
        except RecursionError:
            raise DataError(f"{self.path}, line {line} is nested too deeply. {_ADVICE}") from None


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else cell_text(value)
