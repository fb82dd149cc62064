"""A trained model, ready to predict."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.core.examples import Examples
from trainctl.core.machine import available_cpus
from trainctl.core.system import HUGE_PAGE, map_small_pages
from trainctl.data.new_data import WORD_STARTS, Chunk, examples_from
from trainctl.inference.batches import Batch, batches, with_free_lengths
from trainctl.inference.prediction import Prediction
from trainctl.inference.targets import Targets
from trainctl.nn.batch_size import bounded_batch, forward_batch
from trainctl.runs.stored_data import read_new_file
from trainctl.store.model_file import StoredModel, load_model

if TYPE_CHECKING:
    from trainctl.nn.module import Module


class Model:
    """Made by `trainctl.load`."""

    def __init__(self, stored: StoredModel, threads: int | None = None) -> None:
        self._stored, self._threads = stored, threads
        self._network = with_free_lengths(stored.network)
        self._targets = Targets(stored)

    @property
    def class_names(self) -> list[str] | None:
        return list(self._targets.names) if self._targets.has_probabilities else None

    def predict(self, data: Any, lengths: Any = None, *, overrides: Sequence[str] = ()) -> Prediction:
        """Preprocess `data` as the training data was, and run the network on it in eval mode.

        Arrays: an array, or a dict of them by input, with `lengths` if they are padded. Tables: a list of dict rows,
        a dict of columns or a data frame. Text: a string, or a list of strings or of lists of tokens.
        A pathlib.Path is a file or folder, as for `trainctl predict`, and `overrides` are its --set.
        """
        preprocessing = self._stored.preprocessing
        if lengths is not None:
            if preprocessing.format != "npz" or isinstance(data, os.PathLike):
                raise UsageError("`lengths` applies only to padded arrays of sequences.")
            data = {**(data if isinstance(data, dict) else {"x": data}), "lengths": lengths}
        if isinstance(data, os.PathLike):
            chunks = read_new_file(
                Path(data), self._stored, False, [overrides] if isinstance(overrides, str) else overrides
            )
        elif overrides:
            raise UsageError("`overrides` say how a file is read. Give the file as a pathlib.Path.")
        else:
            chunks = iter([Chunk(examples_from(data, preprocessing), None, None, None)])
        parts = [(batch, *self._forward(batch.examples)) for batch in self._batches(chunks)]
        dims = max(self._padded_dims(batch.examples, outputs) for batch, outputs, _ in parts)
        count, filled = sum(len(outputs) for _, outputs, _ in parts), sum(outputs.size for _, outputs, _ in parts)
        whole, done = _zeros((count, *dims), np.dtype(np.float32), filled), 0
        for _, outputs, _ in parts:
            whole[done : done + len(outputs), : outputs.shape[1]] = outputs
            done += len(outputs)
        steps = [lengths for _, _, lengths in parts if lengths is not None]
        return self._interpret(whole, np.concatenate(steps) if steps else None, [batch for batch, _, _ in parts])

    @cached_property
    def _module(self) -> "Module":
        return replace(self._stored, network=self._network).module(self._threads)

    def _capacity(self, steps: int) -> int:
        """A small network takes more than in evaluating, since each batch is a round of Python here."""
        threads = self._module.threads or available_cpus()
        return max(forward_batch(self._network, threads, steps), bounded_batch(self._network, steps))

    def _batches(self, chunks: Iterator[Chunk]) -> Iterator[Batch]:
        return batches(self._network, chunks, self._capacity)

    def _forward(self, examples: Examples) -> tuple[Array, Array | None]:
        """The outputs, padded to the longest of these, and their lengths."""
        module = self._module
        with module.lock:  # so that the lengths are this pass's, when Python threads share the model
            outputs = module.forward(examples)
            lengths = np.array(module.output_lengths) if self._targets.per_step else None
        if lengths is not None and (starts := examples.inputs.get(WORD_STARTS)):
            return _by_word(outputs, starts.padded(examples.indices))
        return outputs, lengths

    def _padded_dims(self, examples: Examples, outputs: Array) -> tuple[int, ...]:
        """Of one output in an array of all: as wide as the input's own padding makes it, whatever the batch."""
        if not self._targets.per_step or WORD_STARTS in examples.inputs:
            return outputs.shape[1:]
        padded = {name: column.shape.dims[0] for name, column in examples.inputs.items() if column.shape.has_steps}
        return max(self._network.output_steps(padded), outputs.shape[1]), outputs.shape[2]

    def _interpret(self, outputs: Array, lengths: Array | None, batches: list[Batch]) -> Prediction:
        targets = self._targets
        real = None if lengths is None else np.arange(outputs.shape[1]) < lengths[:, None]
        scores = outputs.reshape(len(outputs), -1) if real is None else outputs[real]
        predictions = np.array(targets.predictions(scores))
        probabilities = targets.probabilities(scores) if targets.has_probabilities else None
        if real is not None:
            blank = None if predictions.dtype == object else -1 if targets.has_classes else 0
            predictions = _spread(predictions, real, blank)
            probabilities = None if probabilities is None else _spread(probabilities, real, 0)
        texts = (next(iter(batch.tokens.values())) for batch in batches if batch.tokens and targets.per_step)
        tokens, files = [words for text in texts for words in text], [n for batch in batches for n in batch.names or ()]
        return Prediction(predictions, probabilities, outputs, lengths, targets.form, tokens or None, files or None)


def _spread(values: Array, real: Array, blank: int | None) -> Array:
    """From (real steps, ...) to (examples, steps, ...)."""
    shape = real.shape + values.shape[1:]
    padded = _zeros(shape, values.dtype, values.size) if blank == 0 else np.full(shape, blank, values.dtype)
    padded[real] = values
    return padded


def _zeros(shape: tuple[int, ...], dtype: np.dtype[Any], filled: int) -> Array:
    """Where so few values will be `filled` in that most are padding, that takes no memory. NumPy's huge pages would."""
    size = math.prod(shape)
    if size < max(8 * filled, HUGE_PAGE):
        return np.zeros(shape, dtype)
    return np.frombuffer(map_small_pages(size * dtype.itemsize), dtype).reshape(shape)


def _by_word(outputs: Array, starts: Array) -> tuple[Array, Array]:
    """The outputs at each word's first piece, and the number of words."""
    lengths = np.count_nonzero(starts, axis=1)
    words = np.zeros((len(outputs), lengths.max(), outputs.shape[2]), outputs.dtype)
    words[np.arange(lengths.max()) < lengths[:, None]] = outputs[np.nonzero(starts)]
    return words, lengths


def load(run: str | os.PathLike[str] | None = None, *, weights: str = "final", threads: int | None = None) -> Model:
    """Open a run folder or a model.safetensors; by default the newest run under ./runs. `weights` may be "best"."""
    return Model(load_model(run, weights), threads)


def stream_predictions(model: Model, chunks: Iterator[Chunk]) -> Iterator[tuple[Batch, Prediction]]:
    """Each batch is padded to its own longest example."""
    for batch in model._batches(chunks):
        yield batch, model._interpret(*model._forward(batch.examples), [batch])


def stream_outputs(model: Model, chunks: Iterator[Chunk]) -> Iterator[tuple[Batch, dict[str, Array], tuple[int, ...]]]:
    """The raw `outputs` and any `lengths`, and the shape that an array of all outputs gives each."""
    for batch in model._batches(chunks):
        outputs, lengths = model._forward(batch.examples)
        arrays = {"outputs": outputs} | ({} if lengths is None else {"lengths": lengths})
        yield batch, arrays, model._padded_dims(batch.examples, outputs)
