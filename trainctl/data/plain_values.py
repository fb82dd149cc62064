"""Takes a few Python values through a pipeline in microseconds, by leaving out the sources and their readers.

A value is *plain* if it has one meaning, whatever stands beside it, and the pipeline would neither refuse it nor remark
on it. Any other column goes through `chunk_from`, so nothing here words an error or a warning.
"""

import datetime as dt
import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.examples import Column
from trainctl.core.shapes import Shape
from trainctl.data.batch import Origin, Strings
from trainctl.data.dates import EPOCH
from trainctl.data.encoders.array import SAMPLED_VALUES, ArrayEncoder
from trainctl.data.encoders.base import Remarks
from trainctl.data.encoders.category import UNSEEN, CategoryEncoder, IdEncoder
from trainctl.data.encoders.number import DateEncoder, NumberEncoder
from trainctl.data.encoders.scale import Scale, Usual
from trainctl.data.encoders.subwords import SubwordEncoder
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.new_data import chunk_from
from trainctl.data.numbers import SCALING_UNITS
from trainctl.data.pipeline import Feature, Pipeline
from trainctl.data.settings import ARRAY_FORMATS
from trainctl.data.spelling import NESTED, ColumnFinder, Missing, cell_text

Inputs = dict[str, Column]
Cells = Sequence[Any]
# Writes a column's features into the flat rows of `data`, and says whether all its cells were plain.
Writer = Callable[[Cells, Any], bool]

MOST_ROWS = 256  # beyond which whole columns are quicker than single cells
_FAR_FROM_OVERFLOW = 1e30
_NUMBERS = frozenset({int, bool, np.float64, np.int64})  # beside float
_NAMES = frozenset({str, int, bool, type(None)})
_SCALARS = _NUMBERS | _NAMES | {float, dt.date, dt.datetime}
_NOT_PLAIN = (object(),)
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d)?)?", re.ASCII)
_ONLY, _ONE = np.zeros(1, np.int32), np.ones(1, np.int64)
_NOWHERE, _UNWATCHED = Origin("", np.zeros(MOST_ROWS)), Remarks(is_training_file=True)


def plain_reader(pipeline: Pipeline) -> Callable[[Any], Inputs | None]:
    """From data to the inputs that `chunk_from` would give for it; or to None, if it must ask that instead."""
    first = next(iter(pipeline.encoders.values()), None)
    if pipeline.format == "table" and not pipeline.forecast:
        return _Table(pipeline).inputs
    is_lone_array = pipeline.format in ARRAY_FORMATS and len(pipeline.encoders) == 1
    if is_lone_array and isinstance(first, ArrayEncoder) and first.shape.kind in ("vector", "image"):
        return _array_reader(next(iter(pipeline.encoders)), first)
    if pipeline.format == "lines" and len(pipeline.encoders) == 1 and isinstance(first, SubwordEncoder):
        return functools.partial(_one_text, first, pipeline.max_length)
    return lambda data: None


def _one_text(encoder: SubwordEncoder, max_length: int | None, data: Any) -> Inputs | None:
    texts = [data] if type(data) is str and not os.path.isfile(data) else data
    if type(texts) is not list or len(texts) != 1 or type(texts[0]) is not str or NESTED in texts[0]:
        return None
    found = encoder.subwords(Strings([texts[0].strip()], _ONLY, _ONE), max_length)
    return None if found.cut[0] else {DEFAULT_INPUT: found.ids}


def _array_reader(name: str, encoder: ArrayEncoder) -> Callable[[Any], Inputs | None]:
    usual = encoder.range.usual if encoder.range else Usual(-math.inf, math.inf, 0, 0)
    shape, dims, covers = replace(encoder.shape, vocabulary=None), encoder.shape.dims, usual.covers

    def inputs(values: Any) -> Inputs | None:
        if type(values) is list and len(values) <= MOST_ROWS:
            try:
                values = np.asarray(values)
            except ValueError:
                return None
        if type(values) is not np.ndarray or values.shape[1:] != dims or not 0 < values.size < SAMPLED_VALUES:
            return None
        if values.dtype.char not in "fdBilq" or not values.dtype.isnative:
            return None
        lowest, highest = values.item(values.argmin()), values.item(values.argmax())  # NaN, if there is one
        if not -_FAR_FROM_OVERFLOW < lowest <= highest < _FAR_FROM_OVERFLOW:
            return None
        if (factor := encoder.factor_of(values)) != 1:
            lowest, highest = sorted(
                Column(np.array([lowest, highest]), shape, scale=factor).padded(np.arange(2)).tolist()
            )
        if not covers(lowest, highest, values.size):
            return None
        column = Column(values, shape, None, None, factor)
        return {name: encoder.transform(column, _NOWHERE, _UNWATCHED) if encoder.scales else column}

    return inputs


class _Table:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._missing = pipeline, Missing(pipeline.reading.missing_values)
        self._starts = np.cumsum([0, *(feature.width for feature in pipeline.features)]).tolist()
        self._width = self._starts.pop()
        self._shape = Shape("vector", (self._width,))
        self._writers = list(map(self._writer, pipeline.features, self._starts))
        self._ids = {name: found for name, found in pipeline.encoders.items() if isinstance(found, IdEncoder)}
        self._others = {name: found for name, found in pipeline.encoders.items() if name not in self._ids}
        self._keys = functools.lru_cache(16)(self._find_keys)

    def inputs(self, data: Any) -> Inputs | None:
        count, columns = self._columns(data)
        if not 0 < count <= MOST_ROWS:
            return None
        inputs, others, odd = Inputs(), dict(self._others), list[int]()
        if self._writers:
            flat = (matrix := np.zeros(count * self._width, np.float32)).data
            odd = [at for at, write in enumerate(self._writers) if not write(columns[at], flat)]
            inputs[DEFAULT_INPUT] = Column(matrix := matrix.reshape(count, -1), self._shape)
        for at, (name, encoder) in enumerate(self._ids.items(), len(self._writers)):
            ids = [
                encoder.ids[encoder.name_of(self._missing, cell_text(cell))] if type(cell) in _NAMES else 0
                for cell in columns[at]
            ]
            if all(ids):
                inputs[name] = Column(np.array(ids, np.int32), Shape("id", (), vocabulary=len(encoder.vocabulary)))
            else:
                others[name] = encoder
        if not (odd or others):
            return inputs
        encoders = {name: found for name, found in self._pipeline.encoders.items() if name in others}
        features = [self._pipeline.features[at] for at in odd]
        rest = chunk_from(data, replace(self._pipeline, features=features, encoders=encoders)).examples.inputs
        if odd:
            places = [
                self._starts[at] + place for at, own in zip(odd, features, strict=True) for place in range(own.width)
            ]
            matrix[:, places] = rest.pop(DEFAULT_INPUT).values
        return inputs | rest

    def _columns(self, data: Any) -> tuple[int, list[Cells]]:
        """How many rows there are, or 0 if that is not plain to see; and the cells of each feature, then of each id."""
        if type(data) is list and len(data) == 1 and type(data[0]) is dict:
            keys = self._keys(tuple(data[0]))
            return (1, list(zip(map(data[0].__getitem__, keys)))) if keys is not None else (0, [])
        if type(data) is list and len(data) <= MOST_ROWS and all(type(row) is dict for row in data):
            keys = self._keys(tuple({key: None for row in data for key in row}))
            return (len(data), [[row.get(key) for row in data] for key in keys]) if keys is not None else (0, [])
        if hasattr(data, "iloc") and data.ndim == 2 and len(data) <= MOST_ROWS and not any(data.index.names):  # pandas
            keys = self._keys(tuple(data.columns))
            return (len(data), [_cells(data[key].to_numpy()) for key in keys]) if keys is not None else (0, [])
        if type(data) is not dict or (keys := self._keys(tuple(data))) is None:
            return 0, []
        if (kinds := set(map(type, data.values()))) <= _SCALARS:
            return self._columns([data])
        try:
            (count,) = set(map(len, data.values()))
        except (TypeError, ValueError):  # some are no columns, or they differ in length
            return 0, []
        is_plain = kinds <= {list, np.ndarray} and count <= MOST_ROWS
        return (count, [_cells(data[key]) for key in keys]) if is_plain else (0, [])

    def _find_keys(self, given: tuple[Any, ...]) -> list[str] | None:
        """The given keys of the features and ids. None unless each of the model's columns is there once."""
        finder = ColumnFinder([cell_text(key).strip() for key in given])
        places = {own.column: finder.places(own.column) for own in self._pipeline.input_encoders}
        if any(type(key) is not str for key in given) or any(len(own) != 1 for own in places.values()):
            return None
        return [given[places[own.column][0]] for own in (*self._pipeline.features, *self._ids.values())]

    def _writer(self, feature: Feature, start: int) -> Writer:
        if isinstance(feature, NumberEncoder):
            return _number_writer(feature, self._missing, start, self._width)
        if isinstance(feature, CategoryEncoder):
            return _category_writer(feature, self._missing, start, self._width)
        if self._pipeline.reading.time_zone or feature.style.several_offsets:
            return lambda cells, flat: False
        return _date_writer(feature, self._missing, start, self._width)


def _cells(column: Any) -> Cells:
    if type(column) is list:
        return column
    return column.tolist() if column.ndim == 1 and column.dtype.char in "fdilqU?O" else _NOT_PLAIN


def _number_writer(encoder: NumberEncoder, missing: Missing, start: int, step: int) -> Writer:
    scale, gap, marks = encoder.scale or Scale(), math.nan if encoder.keep_missing else 0.0, frozenset(missing.numbers)
    mean, std, usual = scale.mean, scale.std, scale.usual
    if encoder.style.unit in SCALING_UNITS or missing.among_numbers("true") or missing.among_numbers("false"):
        return lambda cells, flat: False
    low, high = max(usual.low, usual.near_zero or -math.inf), usual.high

    def write(cells: Cells, flat: Any) -> bool:
        at = start
        for cell in cells:
            if type(cell) is not float and type(cell) not in _NUMBERS:
                if cell is not None:
                    return False
                flat[at] = gap
            elif low <= cell <= high and cell not in marks:
                flat[at] = (cell - mean) / std
            elif cell != cell:
                flat[at] = gap
            else:
                return False
            at += step
        if len(cells) == 1:
            return True
        known = [cell for cell in cells if cell is not None and cell == cell]
        return bool(known) and usual.covers(min(known), max(known), len(known))

    return write


def _category_writer(encoder: CategoryEncoder, missing: Missing, start: int, step: int) -> Writer:
    def write(cells: Cells, flat: Any) -> bool:
        at = start
        for cell in cells:
            if (
                type(cell) not in _NAMES
                or (place := encoder.place_of(encoder.name_of(missing, cell_text(cell)))) == UNSEEN
            ):
                return False
            flat[at + place], at = 1.0, at + step
        return True

    return write


def _date_writer(encoder: DateEncoder, missing: Missing, start: int, step: int) -> Writer:
    def timestamp(cell: Any) -> float:
        if cell is None:
            return math.nan
        text = str(cell) if type(cell) in (str, dt.date, dt.datetime) else ""
        if not _ISO_TIME.fullmatch(text) or missing.among_numbers(cell_text(cell)):
            raise ValueError(cell)
        return (dt.datetime.fromisoformat(text) - EPOCH).total_seconds()

    def features(*timestamps: float) -> Array:
        return encoder.transform(np.array(timestamps), _NOWHERE, _UNWATCHED)

    remembered, end = functools.lru_cache(2**12)(lambda own: features(own).ravel().data), start + encoder.width

    def write(cells: Cells, flat: Any) -> bool:
        try:
            if len(cells) == 1:
                flat[start:end] = remembered(timestamp(cells[0]))
            else:
                np.asarray(flat).reshape(-1, step)[:, start:end] = features(*map(timestamp, cells))
        except ValueError:
            return False
        return True

    return write
