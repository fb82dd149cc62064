"""A request's rows as examples. Each request is read alone, so that it cannot change what another's cells mean."""

import functools
import io
import json
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import DataError
from trainctl.core.examples import Column
from trainctl.data.batch import Origin
from trainctl.data.encoders.array import ArrayEncoder
from trainctl.data.files import Received
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.new_data import Chunk, chunk_from, read_examples
from trainctl.data.plain_values import plain_reader
from trainctl.data.settings import ARRAY_FORMATS
from trainctl.data.sources.arrays import LENGTHS
from trainctl.data.sources.base import ARRAY
from trainctl.serving.images import as_image_column, without_paths
from trainctl.store.model_file import StoredModel

_MOST_ROWS, _MOST_VALUES = 10_000, 2**26  # of a request, once it is encoded
_MOST_PADDING = 50  # times the real steps


def most_rows(stored: StoredModel) -> int:
    """A few bytes may become a whole image, or a one-hot row of thousands."""
    values = sum(shape.size for shape in stored.preprocessing.inputs.values() if not shape.has_steps)
    return max(min(_MOST_ROWS, _MOST_VALUES // max(values, 1)), 1)


class RowReader:
    def __init__(self, stored: StoredModel) -> None:
        self._pipeline = pipeline = without_paths(stored.preprocessing)
        self._plain, self._reads_arrays = plain_reader(pipeline), pipeline.format in ARRAY_FORMATS
        self._has_steps = any(node.shape.has_steps for node in stored.network.output_nodes.values())
        self._reads_images = any(shape.kind == "image" for shape in pipeline.inputs.values())

    def chunk(self, rows: list[Any]) -> Chunk:
        if not self._has_steps and (inputs := self._plain(rows)):
            return Chunk.of(inputs)
        if self._pipeline.format == "chat":
            content = Received.named("The request", functools.partial(io.BytesIO, json.dumps(rows).encode()))
            (chunk,) = read_examples(content, self._pipeline, labels=False, is_whole=True)
            return chunk
        if self._reads_arrays and self._reads_images and isinstance(rows[0], str):
            return chunk_from(rows, as_image_column(self._pipeline))
        return chunk_from(self._arrays(rows) if self._reads_arrays else rows, self._pipeline, self._has_steps)

    def _arrays(self, rows: list[Any]) -> dict[str, Any]:
        """By input. A row is an array, or an object of them. Sequences are padded, if training's had lengths."""
        encoders = [found for found in self._pipeline.encoders.values() if isinstance(found, ArrayEncoder)]
        rows = [row if isinstance(row, dict) else {encoders[0].column: row} for row in rows]
        arrays, lengths = {}, None
        for found in encoders:
            key = DEFAULT_INPUT if found.column == ARRAY and DEFAULT_INPUT in rows[0] else found.column
            if lacking := [at for at, row in enumerate(rows) if key not in row]:
                raise DataError(f"Row {lacking[0] + 1} (counting from 1) lacks the array {key!r}.")
            values = arrays[found.column] = [row[key] for row in rows]
            if found.takes_lengths and found.shape.has_steps and all(type(own) is list and own for own in values):
                if lengths not in (None, lengths := list(map(len, values))):
                    raise DataError("The sequences of one row must be equally long.")
                if len(values) * (longest := max(lengths)) > _MOST_PADDING * sum(lengths):
                    raise DataError("One sequence is far longer than the others. Send it in a request of its own.")
                arrays[found.column] = [own + own[-1:] * (longest - len(own)) for own in values]
        return arrays | {LENGTHS: lengths}


def form_of(chunk: Chunk) -> Hashable:
    """Chunks of one form can be joined."""
    columns = chunk.examples.inputs.values()
    shapes = [(own.values.dtype, own.scale, own.shape.ragged, own.shape.dims[own.shape.ragged :]) for own in columns]
    return bool(chunk.origin and chunk.origin.texts), *chunk.examples.inputs, *shapes


def joined(chunks: Sequence[Chunk]) -> Chunk:
    """Each must hold all the examples of its columns."""
    first = chunks[0]
    if len(chunks) == 1:
        return first
    whole = Chunk.of({name: _stacked([own.examples.inputs[name] for own in chunks]) for name in first.examples.inputs})
    tokens = {name: [words for own in chunks for words in (own.tokens or {})[name]] for name in first.tokens or ()}
    texts = [text for own in chunks for text in (own.origin and own.origin.texts) or ()]
    return Chunk(whole.examples, tokens or None, None, Origin("", whole.examples.indices, texts=texts or None))


def _stacked(columns: list[Column]) -> Column:
    whole = replace(columns[0], values=np.concatenate([own.values for own in columns]))
    if not whole.shape.has_steps:
        return whole
    parts: list[Any] = [(own.starts, own.lengths) for own in columns]
    firsts = np.cumsum([0, *(len(own.values) for own in columns[:-1])])
    starts = np.concatenate([own + first for (own, _), first in zip(parts, firsts, strict=True)])
    shape = max((own.shape for own in columns), key=lambda shape: shape.dims)
    return replace(whole, shape=shape, starts=starts, lengths=np.concatenate([own for _, own in parts]))
