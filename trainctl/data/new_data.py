"""Takes new data through a model's pipeline: files as a stream, and Python values at once."""

import contextlib
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError, UsageError, naming_examples
from trainctl.core.examples import Column, Examples
from trainctl.core.wording import counted, quoted
from trainctl.data import limits
from trainctl.data.batch import Batch, Origin, Strings, join
from trainctl.data.encoders.base import Remarks
from trainctl.data.encoders.image import ImageEncoder
from trainctl.data.encoders.subwords import SubwordEncoder
from trainctl.data.encoders.text import TextEncoder
from trainctl.data.files import IMAGE, binary_kind, check_exists, open_bytes
from trainctl.data.lengths import cut
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Encoded, Pipeline, slot
from trainctl.data.reading import in_time_order, read_batches, with_images
from trainctl.data.series import as_series
from trainctl.data.settings import ARRAY_FORMATS, IdxFiles
from trainctl.data.sources import open_source
from trainctl.data.sources.arrays import MemoryArrays
from trainctl.data.sources.base import ARRAY, Request, Source
from trainctl.data.sources.folders import entries, is_image
from trainctl.data.sources.idx import beside
from trainctl.data.spelling import tidy
from trainctl.data.windows import after_each_row, after_last_values
from trainctl.data.words import words_of

_IN_MEMORY = "The data"
WORD_STARTS = "word.starts"  # beside a sentence's subwords: whether each starts a word. No layer reads this input
log = logging.getLogger("trainctl")


@dataclass(frozen=True)
class Chunk:
    """Consecutive examples of a file."""

    examples: Examples
    tokens: dict[str, list[list[str]]] | None  # per text input, each example's tokens as they are written
    names: list[str] | None  # the files of images
    origin: Origin | None  # if they come from a file

    @classmethod
    def of(cls, inputs: dict[str, Column]) -> "Chunk":
        """All the examples of these columns."""
        return Chunk(
            Examples(inputs, None, np.arange(len(next(iter(inputs.values()))), dtype=np.int64)), None, None, None
        )

    def naming_examples(self) -> contextlib.AbstractContextManager[None]:
        return naming_examples(self.origin.__getitem__) if self.origin else contextlib.nullcontext()


def read_examples(
    path: str | os.PathLike[str],
    pipeline: Pipeline,
    labels: bool,
    given: Collection[str] = (),
    keep: Sequence[str] = (),
    is_whole: bool = False,
    is_future: bool = False,
) -> Iterator[Chunk]:
    """One example for each row, line, sentence or image, in file order and in chunks of bounded size, or whole.

    With `labels` the file must have them, and rows without one are skipped. `given` are the reading options that were
    set for this file. `keep` are columns for each chunk's origin. Warnings come at the end.
    """
    if keep and pipeline.format != "table":
        raise UsageError(f"--keep names a column of a table, but this model reads {pipeline.format} data.")
    pipeline, source = open_file(os.fspath(path), pipeline, labels, given, is_whole)
    source.request = replace(source.request, is_future=is_future)
    for batch, encoded in _encoded(pipeline, source, _batches(pipeline, source, keep)):
        yield Chunk(
            encoded.examples, _written_tokens(pipeline, batch, encoded) or None, batch.origin.files, encoded.origin
        )


def open_file(
    path: str, pipeline: Pipeline, labels: bool, given: Collection[str] = (), is_whole: bool = False
) -> tuple[Pipeline, Source]:
    """The pipeline for the file, and its source. The pipeline differs where a model of arrays is given images."""
    format, place = _recognise(path, pipeline)
    if format == "images":
        if len(pipeline.encoders) > 1 or DEFAULT_INPUT not in pipeline.encoders:
            raise DataError(f"{path} contains images, but the model has other inputs.")
        images = ImageEncoder.like(pipeline.encoders[DEFAULT_INPUT], path, "scale" in given)
        pipeline = replace(pipeline, encoders={DEFAULT_INPUT: images})
    request = replace(_request(pipeline, labels and pipeline.reads_labels), given=given, is_whole=is_whole)
    return pipeline, open_source(format, place, request, [found.column for found in pipeline.slots().values()])


def chunk_from(data: Any, pipeline: Pipeline, with_tokens: bool = False) -> Chunk:
    """Examples without labels, from the values that suit the model.

    Arrays: an array, or a dict of them by input, with `lengths` if they are padded. Tables: a list of dict rows, a
    dict of columns or a data frame. Text: a list of strings, or of lists of tokens.
    """
    request = Request(pipeline.reading, labels=False, new_file=True, is_whole=True)
    if isinstance(data, str) and os.path.isfile(data):
        raise UsageError(
            f"{quoted(data)} names a file. To read it, pass a pathlib.Path; to use it as text, pass a list."
        )
    batches: Iterable[Batch] | None = None
    if pipeline.format in ARRAY_FORMATS:
        lone = next(iter(pipeline.encoders.values())).column if len(pipeline.encoders) == 1 else ARRAY
        arrays = data if isinstance(data, Mapping) else {ARRAY: data}
        source: Source = MemoryArrays(_IN_MEMORY, {lone: arrays.get(ARRAY)} | dict(arrays), request)
    elif pipeline.format == "table":
        source = _table_of(data, pipeline, request)
    else:
        source = MemoryArrays(_IN_MEMORY, {}, request)
        batches = [_texts_of([data] if isinstance(data, str) else data, pipeline, source)]
    ((batch, encoded),) = _encoded(pipeline, source, batches or _batches(pipeline, source))
    if pipeline.format != "conll" and not with_tokens:
        return Chunk(encoded.examples, None, None, None)
    return Chunk(encoded.examples, _written_tokens(pipeline, batch, encoded), None, encoded.origin)


def forecast_chunks(data: Any, pipeline: Pipeline, is_future: bool) -> Iterator[Chunk]:
    """As `chunk_from`, for a forecast, whose examples may be too many for one chunk."""
    request = Request(pipeline.reading, labels=False, new_file=True, is_whole=True, is_future=is_future)
    source = _table_of(data, pipeline, request)
    for _, encoded in _encoded(pipeline, source, _batches(pipeline, source)):
        yield Chunk(encoded.examples, None, None, encoded.origin)


def _request(pipeline: Pipeline, labels: bool) -> Request:
    classes, text = pipeline.class_encoder, pipeline.encoders.get(DEFAULT_INPUT)
    known = {*classes.classes, *map(tidy, classes.label_map)} if classes else set()
    wordlike = known
    if isinstance(text, TextEncoder) and known and pipeline.format == "lines":
        wordlike = {name for name in known if all(text.ids_of(Strings.of([name])))}
    size = sum(shape.size for shape in pipeline.inputs.values() if not shape.has_steps)
    return Request(
        pipeline.reading,
        labels,
        new_file=True,
        label_columns=[
            found.column for found in (*pipeline.target_encoders, pipeline.weight) if found and not pipeline.forecast
        ],
        known_labels=None if pipeline.target_kind == "numbers" else known,
        wordlike_labels=wordlike,
        values_per_example=size + len(known) * pipeline.has_label_sets,
    )


def _batches(pipeline: Pipeline, source: Source, keep: Sequence[str] = ()) -> Iterator[Batch]:
    """A series must be sorted, so it cannot be streamed."""
    slots = (pipeline if pipeline.forecast else replace(pipeline, order_by=[])).slots(source.request.labels)
    batches = read_batches(pipeline, source, slots, keep)
    if pipeline.forecast:
        if batch := join(batches):
            yield as_series(in_time_order(batch, pipeline, source), pipeline, source)
        return
    if source.request.is_whole:
        yield from filter(None, [join(batches)])
        return
    step = limits.examples_per_block(source.request.values_per_example)
    for batch in batches:
        yield from (batch.take(slice(start, start + step)) for start in range(0, batch.size, step))


def _encoded(pipeline: Pipeline, source: Source, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Encoded]]:
    remarks, path, total = Remarks(is_new_file=True), source.path, 0
    for batch in batches:
        if pipeline.forecast:
            is_future, labels, total = source.request.is_future, source.request.labels, batch.size
            pieces = (
                after_last_values(pipeline, batch, remarks)
                if is_future
                else after_each_row(pipeline, batch, labels, remarks)
            )
            yield from ((batch, encoded) for encoded in pieces)
            continue
        batch = with_images(batch, pipeline, source, remarks)
        examples, origin, subwords = pipeline.transform(batch, source.request.labels, remarks)
        (examples, shortened), total = cut(examples, pipeline.max_length), total + batch.size
        _tell_of_cuts(shortened, f"`max_length`, {pipeline.max_length}", pipeline, origin, remarks)
        for found in subwords.values():
            steps = found.ids.shape.dims[0]
            limit = "`max_length`" if steps == pipeline.max_length else "the model's longest input"
            _tell_of_cuts(found.cut, f"{limit}, {steps:,} tokens", pipeline, origin, remarks)
            if found.starts is not None:
                examples.inputs[WORD_STARTS] = replace(found.ids, values=(found.starts >= 0).astype(np.int32))
        yield batch, Encoded(examples, origin, subwords)
    if not total:
        raise DataError(f"{path} contains no examples.")
    remarks.tell()


def _tell_of_cuts(were_cut: Array, limit: str, pipeline: Pipeline, origin: Origin, remarks: Remarks) -> None:
    if were_cut.any() and pipeline.format == "conll":
        where = origin[int(were_cut.argmax())]
        raise DataError(f"{where} is longer than {limit}, so its last words would get no tag. Split the sentence.")
    remarks.add(limit, "cut", were_cut.sum(), lambda n: f"{origin.path}: cut {counted(n, 'sequence')} to {limit}.")


def _written_tokens(pipeline: Pipeline, batch: Batch, encoded: Encoded) -> dict[str, list[list[str]]]:
    """A tagged sentence's are its words, even where the model reads subwords."""
    tokens = {}
    for name, encoder in pipeline.encoders.items():
        if isinstance(encoder, SubwordEncoder) and encoder.form == "texts":
            ids = encoded.subwords[name].ids
            tokens[name] = Strings(encoder.vocabulary, ids.values, ids.lengths).sequences()
        elif isinstance(encoder, TextEncoder | SubwordEncoder) and name not in pipeline.word_features:
            tokens[name] = [words[: pipeline.max_length] for words in batch.columns[slot("input", encoder)].sequences()]
    return tokens


def _recognise(path: str, pipeline: Pipeline) -> tuple[str, str | IdxFiles]:
    """A model that reads arrays takes them from any kind of file."""
    check_exists(path)
    if pipeline.format not in ARRAY_FORMATS:
        return pipeline.format, path
    if os.path.isdir(path):
        return "npz" if any(name.endswith(".npy") for name in entries(path)) else "images", path
    if is_image(path) or binary_kind(path) == IMAGE:
        return "images", path
    with open_bytes(path) as file:
        start = file.read(6)
    if start.startswith(b"\0\0"):
        return "idx", beside(path)
    if start.startswith((b"PK", b"\x93NUMPY")):
        return "npz", path
    raise DataError(f"{path}: the model reads arrays. Give an .npz or .npy file, an IDX file, or images.")


def _table_of(data: Any, pipeline: Pipeline, request: Request) -> Source:
    from trainctl.data.sources.frames import MemoryTable, collected

    columns = [found.column for name, found in pipeline.slots().items() if name.startswith("input")]
    data = collected(data)
    if hasattr(data, "to_frame") and len(columns) == 1 and columns[0] not in getattr(data, "index", ()):
        data = {columns[0]: data}  # a Series is one row, unless the model reads just one column
    if not hasattr(data, "items") and not hasattr(data, "columns") and not hasattr(data, "__arrow_c_stream__"):
        data = [data] if isinstance(data, str) else _as_list(data)
        if len(columns) == 1:
            data = [row if isinstance(row, Mapping) else {columns[0]: row} for row in data]
        if not data or not all(isinstance(row, Mapping) for row in data):
            raise DataError(f"The model reads a table. Give a list of rows, such as [{{{columns[0]!r}: ...}}].")
    return MemoryTable(_IN_MEMORY, data, request)


def _texts_of(data: Any, pipeline: Pipeline, source: Source) -> Batch:
    texts, encoder = _as_list(data), pipeline.encoders[DEFAULT_INPUT]
    assert isinstance(encoder, TextEncoder | SubwordEncoder)
    origin, are_whole = Origin.of_examples(_IN_MEMORY, len(texts)), all(isinstance(text, str) for text in texts)
    if not texts or not (
        are_whole or all(_as_list(words) and all(isinstance(w, str) for w in words) for words in texts)
    ):
        raise DataError("The model reads text. Give a list of strings, or of lists of tokens.")
    if are_whole and pipeline.format == "lines":
        return Batch({slot("input", encoder): encoder.read(texts, origin, source)}, origin)
    if are_whole and pipeline.next_token:
        texts = [[word for (word,) in encoder.running(text).sequences()] or [""] for text in texts]
    elif are_whole:
        origin, texts = replace(origin, texts=texts), [words_of(text) or [""] for text in texts]
    return Batch({slot("input", encoder): Strings.of_sequences(texts)}, origin)


def _as_list(values: Any) -> list[Any]:
    """Empty for anything but a sequence of values."""
    values = next((getattr(values, name)() for name in ("tolist", "to_list") if hasattr(values, name)), values)
    return list(values) if isinstance(values, Sequence) and not isinstance(values, str | bytes) else []
