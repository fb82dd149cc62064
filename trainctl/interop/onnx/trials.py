"""A few real examples for an exported file: what it takes for them, and what `predict` says that it must give."""

import datetime as dt
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from trainctl.config import load_config
from trainctl.core.arrays import Array
from trainctl.core.errors import OUTPUT, DataError
from trainctl.core.examples import Column, Examples
from trainctl.core.extras import require
from trainctl.data.catalog.sources import resolve
from trainctl.data.catalog.store import is_downloaded
from trainctl.data.encoders.array import ArrayEncoder
from trainctl.data.encoders.number import DateEncoder, NumberEncoder
from trainctl.data.new_data import Chunk, open_file, read_examples
from trainctl.data.pipeline import Pipeline, slot
from trainctl.data.reading import read_batches
from trainctl.data.settings import IdxFiles
from trainctl.data.sources.base import Reading
from trainctl.inference.model import Model, stream_outputs
from trainctl.inference.prediction import Prediction
from trainctl.inference.targets import Targets
from trainctl.interop.onnx.model import LENGTHS, of_output
from trainctl.interop.onnx.texts import MASK, SEGMENT, TokenizerFile
from trainctl.nn.outputs import score_name
from trainctl.store.folder import CONFIG
from trainctl.store.model_file import StoredModel

_ROWS, _LARGE_EXAMPLES, _CONTEXTS = 200, 16, 2  # of vectors; of sequences and images; of a language model
_TOLERANCE = 1e-3  # of a probability, or of a number's size


class Wanted(NamedTuple):
    values: Array
    tolerance: Array | float  # a class has none, but in a tie, where it is infinite


class Trial(NamedTuple):
    feed: dict[str, Array]  # it may have more than the file takes
    wanted: dict[str, Wanted]  # by output
    places: list[str]  # of the examples, in their file


class Sample(NamedTuple):
    path: str
    pipeline: Pipeline
    given: Collection[str] = ()  # the reading options that hold for it

    @classmethod
    def of_training(cls, model: StoredModel) -> "Sample":
        """Nothing is downloaded for it."""
        if not (config := model.path.parent / CONFIG).is_file():
            raise DataError(f"{model.path} has no {CONFIG} next to it, so its data is unknown.")
        files, pipeline = resolve(load_config(config).config.data), model.preprocessing
        if files.named and not is_downloaded(files.settings.source, files.named):
            raise DataError(f"{files.settings.source} is not on this machine.")
        place, reading = files.place("train"), replace(pipeline.reading, labelled=True)
        path = place.images if isinstance(place, IdxFiles) else place
        return cls(path, replace(pipeline, reading=reading), Reading.__struct_fields__)

    @property
    def size(self) -> int:
        are_small = all(shape.kind in ("vector", "id") for shape in self.pipeline.inputs.values())
        return _CONTEXTS if self.pipeline.next_token else _ROWS if are_small else _LARGE_EXAMPLES


def of_network(model: StoredModel, sample: Sample) -> Trial:
    chunk = next(read_examples(sample.path, sample.pipeline, False, sample.given))
    inputs = {name: chunk.examples.inputs[name] for name in model.network.inputs}
    first = Chunk(Examples(inputs, None, chunk.examples.indices[: sample.size]), None, None, chunk.origin)
    batch, arrays, _ = next(stream_outputs(Model(model), iter([first])))
    feed, rows = dict[str, Array](), batch.examples.indices
    for name, column in inputs.items():
        if column.lengths is not None:
            feed |= dict.fromkeys((LENGTHS, f"{name}_{LENGTHS}"), column.lengths[rows])
    feed |= {name: column.padded(rows) for name, column in inputs.items()}
    raw = {of_output(OUTPUT, name): arrays[of_output("outputs", name)] for name in model.network.output_nodes}
    wanted = {name: Wanted(values, _TOLERANCE * np.abs(values).max(initial=1)) for name, values in raw.items()}
    assert chunk.origin is not None
    return Trial(feed, wanted, [chunk.origin[row] for row in rows.tolist()])


def of_whole(model: StoredModel, sample: Sample, tokenizers: Sequence[TokenizerFile]) -> Trial:
    """The file and `predict` get the same raw values."""
    pipeline, source = open_file(sample.path, sample.pipeline, False, sample.given)
    encoders, rows = model.preprocessing.input_encoders, slice(sample.size)
    texts = [own.column for own in encoders if not isinstance(own, NumberEncoder | DateEncoder | ArrayEncoder)]
    slots = {name: own for name, own in pipeline.slots(False).items() if name.startswith("input")}
    if not (batch := next(read_batches(pipeline, source, slots, texts), None)):
        raise DataError(f"{sample.path} contains no examples.")
    given: dict[str, Any] = {name: cells[rows] for name, cells in batch.origin.kept.items()}
    feed, count = {name: np.array(cells, object) for name, cells in given.items()}, min(batch.size, sample.size)
    for encoder in encoders:
        name, values = encoder.column, batch.columns[slot("input", encoder)]
        if isinstance(encoder, DateEncoder):
            feed[name] = values[rows] - (encoder.style.clock or 0)
            start = dt.datetime(1970, 1, 1, tzinfo=None if encoder.style.clock is None else dt.UTC)
            given[name] = [None if math.isnan(own) else start + dt.timedelta(seconds=own) for own in feed[name]]
        elif isinstance(encoder, NumberEncoder):
            feed[name] = given[name] = values[rows]
        elif isinstance(encoder, ArrayEncoder):
            feed |= (arrays := _unscaled(encoder, values, np.arange(count)))
            given |= arrays
    feed |= {name: ids for own in tokenizers for name, ids in _tokenized(own, given).items()}
    found = Model(model).predict(given[texts[0]] if pipeline.format == "lines" else given)
    wanted = {
        score_name(output, name): values
        for output, own in model.each_output().items()
        for name, values in _answers(own, found if output == OUTPUT else found[output]).items()
    }
    return Trial(feed, wanted, [batch.origin[row] for row in range(count)])


def _unscaled(encoder: ArrayEncoder, column: Column, rows: Array) -> dict[str, Array]:
    values = replace(column, scale=column.scale / (encoder.factor or 1)).padded(rows)
    arrays = {encoder.column: np.rint(values).astype(np.uint8) if encoder.pixel_bytes else values}
    return arrays | ({LENGTHS: column.lengths[rows]} if encoder.shape.ragged and column.lengths is not None else {})


def _tokenized(file: TokenizerFile, cells: dict[str, Any]) -> dict[str, Array]:
    """As the manual tells the file's user to."""
    sides = [list(map(str.strip, cells[column])) for column in file.columns]
    texts = sides[0] if len(sides) == 1 else list(zip(*sides, strict=True))
    found = require("tokenizers", "pretrained").Tokenizer.from_str(file.content).encode_batch(texts)
    fields = {"": "ids", MASK: "attention_mask", SEGMENT: "type_ids"}
    return {file.input + suffix: np.array([getattr(own, field) for own in found]) for suffix, field in fields.items()}


def _answers(model: StoredModel, found: Prediction) -> dict[str, Wanted]:
    targets = Targets(model)
    if (shares := found.probabilities) is None:
        count, mean = len(targets.form.names), model.preprocessing.target_mean
        centre, scales = 0 if mean is None else np.resize(mean, count), targets.scales[:count]
        sizes = {name: np.maximum(np.abs(values - centre), scales) for name, values in found.numbers().items()}
        return {name: Wanted(values, _TOLERANCE * sizes[name]) for name, values in found.numbers().items()}
    if targets.is_multi_label or targets.scoring.has_threshold:
        margins = (
            shares if targets.is_multi_label else shares[:, targets.scoring.positive]
        ) - targets.scoring.threshold
    else:
        margins = shares.max(axis=1) - np.sort(shares)[:, -2:][:, 0]
    ties = np.where(np.abs(margins) < 2 * _TOLERANCE, np.inf, 0)
    return {"probabilities": Wanted(shares, _TOLERANCE), "prediction": Wanted(found.predictions, ties)}
