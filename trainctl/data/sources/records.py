"""Tables whose rows are objects: JSON Lines, and JSON arrays.

msgspec decodes records whose keys are known. Any others go through the json module, which also takes NaN, and finds
the position of a fault. Arrow's reader is no faster, and refuses a column of mixed types.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from trainctl.core.errors import DataError
from trainctl.data import limits
from trainctl.data.batch import Origin
from trainctl.data.cells import Cells, from_texts, from_values
from trainctl.data.sources.base import Request
from trainctl.data.sources.tables import Rows, Table
from trainctl.data.sources.text_files import TextFile
from trainctl.data.spelling import column_keys

_ADVICE = 'A table in JSON is an array of objects, or one object on each line, such as {"size": 3, "label": "a"}.'
_FAULTS = {  # by the text around the position
    r".*\0\s*(//|/\*|#)": "JSON has no comments",
    r".*\0\s*```": "remove the code fence around the JSON",
    r".*(,\s*\0\s*[]}]|\0,\s*([]}]|$))": "JSON allows no trailing comma",
    r".*\0\s*'": "JSON needs double quotes",
}


class JsonTable(Table):
    names_truths_in_lower_case = usually_has_points = True

    def __init__(self, path: str, request: Request, wanted: Collection[str]) -> None:
        super().__init__(path, request)
        self._file, self._keys = TextFile(self), dict[str, None]()
        self._decoder: Any = None
        self._is_array = self._file.start().lstrip().startswith("[")
        # Any record may bring a new key. A new file is only read until it has shown the wanted ones.
        self._held: list[Rows] | None = []
        keys, sought = self._keys, {column_keys(name)[1] for name in wanted}
        for rows in self._blocks():
            if not request.new_file or self._is_array:
                self._held.append(rows)
            elif sought <= {column_keys(key)[1] for key in keys}:
                break
        if not keys:
            raise DataError(f"{path} is empty.")
        self._held = self._held or None
        self.names = [key.encode(errors="replace").decode().strip() for key in keys]

    def rows(self, places: Sequence[int]) -> Iterator[Rows]:
        for columns, origin in self._held or self._blocks():
            yield [columns[at] if at < len(columns) else from_texts([""] * len(origin.lines)) for at in places], origin

    def _blocks(self) -> Iterator[Rows]:
        if self._is_array:
            records = parsed(self.path, 1, "".join(block.text for block in self._file.blocks(long_lines=True)))
            yield from [self._rows(records, Origin.of_examples(self.path, len(records)))] if records else ()
            return
        for lines in self._file.filled_lines(limits.block_bytes(4, self.request.new_file)):
            numbers, texts = zip(*lines, strict=True)
            origin = Origin(self.path, np.array(numbers))
            if (columns := self._decoded(texts)) is None:
                columns = self._rows([parsed(self.path, *line) for line in lines], origin)[0]
            yield columns, origin

    def _decoded(self, lines: Sequence[str]) -> list[Cells] | None:
        """None unless each line is a record of known keys."""
        if self._decoder is None:
            return None
        try:
            records = list(map(self._decoder.decode, lines))
        except (msgspec.DecodeError, RecursionError):
            return None
        values = list(itertools.chain.from_iterable(map(msgspec.structs.astuple, records)))
        width = len(values) // len(records)
        return [from_values(values[place::width]) for place in range(width)]

    def _rows(self, records: list[Any], origin: Origin) -> Rows:
        known = len(self._keys)
        for row, record in enumerate(records):
            if not isinstance(record, dict):
                raise DataError(f"{origin[row]} is not an object. {_ADVICE}")
            if not record.keys() <= self._keys.keys():
                self._take_keys(record)
        if len(self._keys) > known:
            fields = {f"field{place}": key for place, key in enumerate(self._keys)}
            with contextlib.suppress(ValueError):  # a key that msgspec cannot name
                optional = [(field, Any, None) for field in fields]
                kind = msgspec.defstruct("Record", optional, rename=fields, forbid_unknown_fields=True, gc=False)
                self._decoder = msgspec.json.Decoder(kind)
        return [from_values([record.get(key) for record in records]) for key in self._keys], origin

    def _take_keys(self, record: dict[str, Any]) -> None:
        """A known key in another case is that key, unless the record has both."""
        absent = {column_keys(key)[1]: key for key in self._keys if key not in record}
        for key in [key for key in record if key not in self._keys]:
            known = absent.pop(column_keys(key)[1], key)
            record[known], self._keys[known] = record[key], None
        if len(self._keys) > limits.COLUMNS:
            raise DataError(f"{self.path} has more than {limits.COLUMNS:,} keys, the limit for columns.")


def parsed(path: str, line: int, text: str, advice: str = _ADVICE) -> Any:
    """JSON that starts on that line of a file."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        around = f"{text[: error.pos][-99:]}\0{text[error.pos : error.pos + 99]}"
        cause = next((cause for form, cause in _FAULTS.items() if re.match(form, around, re.DOTALL)), error.msg)
        where = f"{path}, line {line + error.lineno - 1}, character {error.colno}"
        raise DataError(f"{where}: {cause}. {advice}") from None
    except (RecursionError, ValueError):
        raise DataError(f"{path}, line {line} is nested too deeply, or has too long a number.") from None
