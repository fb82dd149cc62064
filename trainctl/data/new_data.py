"""Reads new data with a model's stored preprocessing: files as a stream, and Python values at once."""

import contextlib
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainctl.core.errors import DataError, UsageError, naming_examples
from trainctl.core.examples import Examples
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, quoted
from trainctl.data import limits
from trainctl.data.files import check_exists, open_bytes
from trainctl.data.formats import reader_of
from trainctl.data.formats.arrays import Header, key_of, raw_from_arrays, wanted_keys
from trainctl.data.formats.folders import entries, is_picture
from trainctl.data.formats.idx import beside
from trainctl.data.layout import DEFAULT_INPUT, Layout, Request
from trainctl.data.pieces import in_pieces, longest_input, whole_pieces
from trainctl.data.preprocess.encode import Encoder
from trainctl.data.preprocess.lengths import cut
from trainctl.data.preprocess.preprocessing import ARRAY_FORMATS, Preprocessing
from trainctl.data.raw import Coded, Origin, Raw, join
from trainctl.data.series import in_time_order
from trainctl.data.settings import IdxFiles
from trainctl.data.spelling import tidy
from trainctl.data.tokens import tokenize
from trainctl.data.word_features import with_word_features

_IN_MEMORY = "The data"
WORD_STARTS = "word.starts"  # beside a sentence's pieces: whether each starts a word. No layer reads this input
log = logging.getLogger("trainctl")


@dataclass(frozen=True)
class Chunk:
    """Consecutive examples of a file."""

    examples: Examples
    tokens: dict[str, list[list[str]]] | None  # per text input, each example's tokens as they are written
    names: list[str] | None  # the files of pictures
    origin: Origin | None  # if they come from a file

    def naming_examples(self) -> contextlib.AbstractContextManager[None]:
        return naming_examples(self.origin.__getitem__) if self.origin else contextlib.nullcontext()


def read_examples(
    path: str | os.PathLike[str],
    preprocessing: Preprocessing,
    labels: bool,
    given: Collection[str] = (),
    keep: Sequence[str] = (),
) -> Iterator[Chunk]:
    """One example for each row, line, sentence or picture, in file order and in chunks of bounded size.

    With `labels` the file must have them, and rows without one are skipped. `given` are the reading options that were
    set for this file. `keep` are columns for each chunk's origin. Warnings come at the end.
    """
    path, layout = os.fspath(path), preprocessing.layout
    if keep and layout.format != "table":
        raise UsageError(f"--keep names a column of a table, but this model reads {layout.format} data.")
    known = {*(preprocessing.classes or ()), *map(tidy, layout.label_map)}
    request = Request(layout, labels and layout.targets != "none", True, given, known, keep)
    format, place = _recognise(path, layout)
    width = sum(feature.width for feature in preprocessing.features)
    step = limits.examples_per_block(width + len(known) if layout.label_separator else width)
    blocks = reader_of(format).read(place, request)
    if layout.history:
        return _encoded(_whole(blocks), preprocessing, request.labels, path)
    parts = (block.part(start, start + step) for block in blocks for start in range(0, block.count, step))
    return _encoded(parts, preprocessing, request.labels, path)


def _whole(blocks: Iterator[Raw]) -> Iterator[Raw]:
    """A series must be sorted, so it cannot be streamed."""
    if raw := join(blocks):
        yield raw


def examples_from(data: Any, preprocessing: Preprocessing) -> Examples:
    """Examples without labels, from the values that suit the model.

    Arrays: an array, or a dict of them by input, with `lengths` if they are padded. Tables: a list of dict rows, a
    dict of columns or a data frame. Text: a list of strings, or of lists of tokens.
    """
    layout = preprocessing.layout
    if isinstance(data, str) and os.path.isfile(data):
        log.warning("%s is read as a value, not as a file. To read the file, pass it as a pathlib.Path.", quoted(data))
    if layout.format in ARRAY_FORMATS:
        raw = _from_arrays(data if isinstance(data, Mapping) else {"x": data}, layout)
    elif layout.format == "table":
        raw = _from_rows(data, layout)
    else:
        raw = _from_texts([data] if isinstance(data, str) else data, layout)
    (chunk,) = _encoded(iter([raw]), preprocessing, False, _IN_MEMORY)
    return chunk.examples


def _encoded(blocks: Iterator[Raw], preprocessing: Preprocessing, labels: bool, path: str) -> Iterator[Chunk]:
    encoder, layout, total, shortened = Encoder(preprocessing, labels), preprocessing.layout, 0, 0
    new_ids = {role: 0 for role in layout.roles if role.kind == "id"}
    too_long = Counter[str]()
    for whole in blocks:
        raw, cuts = in_pieces(in_time_order(whole, layout), layout)
        too_long.update(cuts)
        examples, lost = cut(encoder.encode(with_word_features(raw, layout)), layout.max_length)
        total, shortened = total + raw.count, shortened + lost
        for role in new_ids:
            new_ids[role] += int(np.count_nonzero(examples.inputs[role.input].values == 0))
        tokens = {
            name: [sequence[: layout.max_length] for sequence in values.sequences()]
            for name, values in raw.inputs.items()
            if isinstance(values, Coded) and values.lengths is not None
        }
        if raw.words:
            tokens = {DEFAULT_INPUT: [list(filter(None, words)) for words in raw.words.sequences()]}
            shape = Shape("tokens", examples.inputs[DEFAULT_INPUT].shape.dims, ragged=True)
            examples.inputs[WORD_STARTS] = raw.words.as_column(raw.words.look_up(bool), shape)
        yield Chunk(examples, tokens or None, raw.origin.files, raw.origin)
    if not total:
        raise DataError(f"{path} contains no examples.")
    encoder.finish(path)
    for role in filter(new_ids.get, new_ids):
        rows = counted(new_ids[role], "row")
        log.warning("%s, column %s: %s with an id not seen in training.", path, quoted(role.column), rows)
    for name in +too_long:
        log.warning("%s: cut %s to %d tokens.", path, counted(too_long[name], "text"), longest_input(layout, name))
    if shortened:
        log.warning("%s: max_length cut %s to %d steps.", path, counted(shortened, "sequence"), layout.max_length)


def _recognise(path: str, layout: Layout) -> tuple[str, str | IdxFiles]:
    """A model that reads arrays takes them from any kind of file."""
    check_exists(path)
    if layout.format not in ARRAY_FORMATS:
        return layout.format, path
    if os.path.isdir(path):
        return "npz" if any(name.endswith(".npy") for name in entries(path)) else "images", path
    if is_picture(path):
        return "images", path
    with open_bytes(path) as file:
        start = file.read(6)
    if start.startswith(b"\0\0"):
        return "idx", beside(path)
    if start.startswith((b"PK", b"\x93NUMPY")):
        return "npz", path
    raise DataError(f"{path}: the model reads arrays. Give an .npz or .npy file, an IDX file, or images.")


def _from_arrays(data: Mapping[str, Any], layout: Layout) -> Raw:
    try:
        arrays = {key: np.asarray(values) for key, values in data.items() if values is not None}
    except ValueError:
        raise DataError("The examples differ in shape. Pad sequences to one length, and give `lengths`.") from None
    if len(layout.arrays) == 1 and list(arrays) == ["x"]:
        arrays = {key_of(next(iter(layout.arrays)), arrays): arrays["x"]}
    headers = {key: Header(values.shape, values.dtype) for key, values in arrays.items()}
    keys = wanted_keys(_IN_MEMORY, headers, layout.arrays, labels=False)
    return raw_from_arrays({key: arrays[key] for key in keys}, layout, Origin(_IN_MEMORY))


def _from_rows(data: Any, layout: Layout) -> Raw:
    from trainctl.data.formats.table.frames import MemoryTable
    from trainctl.data.formats.table.reader import read_table

    columns = [role.column for role in layout.roles if layout.history or not role.is_label]
    if hasattr(data, "to_frame") and len(columns) == 1 and columns[0] not in getattr(data, "index", ()):
        data = {columns[0]: data}  # a Series is one row, unless the model reads just one column
    if not hasattr(data, "items") and not hasattr(data, "columns"):
        data = [data] if isinstance(data, str) else _as_list(data)
        if len(columns) == 1:
            data = [row if isinstance(row, Mapping) else {columns[0]: row} for row in data]
        if not data or not all(isinstance(row, Mapping) for row in data):
            raise DataError(f"The model reads a table. Give a list of rows, such as [{{{columns[0]!r}: ...}}].")
    return next(read_table(MemoryTable(_IN_MEMORY, data), Request(layout, labels=False, new_file=True)))


def _from_texts(data: Any, layout: Layout) -> Raw:
    texts = _as_list(data)
    if texts and all(isinstance(text, str) for text in texts):
        texts = texts if layout.format == "text" else [text.strip() for text in texts]
        tokens = tokenize(texts, "whitespace" if layout.format == "conll" else layout.tokens_of(DEFAULT_INPUT))
        if layout.format == "text" and layout.tokenizers:
            tokens = Coded.of_sequences([whole_pieces(text, layout.tokenizers[DEFAULT_INPUT]) for text in texts])
    elif texts and all(_as_list(words) and all(isinstance(word, str) for word in words) for words in texts):
        tokens = Coded.of_sequences(texts)
    else:
        raise DataError("The model reads text. Give a list of strings, or of lists of tokens.")
    return Raw(len(texts), Origin(_IN_MEMORY), {DEFAULT_INPUT: tokens})


def _as_list(values: Any) -> list[Any]:
    """Empty for anything but a sequence of values."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    return list(values) if isinstance(values, Sequence) and not isinstance(values, str | bytes) else []
