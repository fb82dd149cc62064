"""A trained model, ready to predict."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.device import chosen_device, using_device
from trainctl.core.errors import OUTPUT, UsageError
from trainctl.core.examples import Examples
from trainctl.core.machine import available_cpus
from trainctl.core.system import HUGE_PAGE, map_small_pages
from trainctl.data.new_data import WORD_STARTS, Chunk, chunk_from, forecast_chunks
from trainctl.data.plain_values import Inputs, plain_reader
from trainctl.inference.batches import Batch, batches, with_free_lengths
from trainctl.inference.forecasts import (
    Future,
    check_forecasts,
    dated,
    first_steps,
    in_rows,
    joined_steps,
    steps_in_a_row,
)
from trainctl.inference.prediction import Prediction, Predictions
from trainctl.inference.targets import Targets
from trainctl.nn.batch_size import bounded_batch, flat_window, forward_batch
from trainctl.runs.stored_data import read_new_file
from trainctl.store.model_file import StoredModel, load_model

if TYPE_CHECKING:
    from trainctl.nn.runner import Result, Runner

RawOutputs = dict[str, "Result"]  # by output; the values are padded to the batch's longest


class Model:
    """Made by `trainctl.load`."""

    def __init__(self, stored: StoredModel, threads: int | None = None, device: str = "auto") -> None:
        self._stored, self._threads, self._device = stored, threads, chosen_device(device)
        self._network = with_free_lengths(stored.network)
        self._targets = {name: Targets(own) for name, own in stored.each_output().items()}
        self._capacities: dict[tuple[bool, int], int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_runner", "_plain")}

    @property
    def class_names(self) -> Any:
        """A list, or None for numbers. With several outputs, a dict of those."""
        names = {name: list(own.names) if own.has_probabilities else None for name, own in self._targets.items()}
        return names.get(OUTPUT, names)

    def predict(self, data: Any, lengths: Any = None, *, overrides: Sequence[str] = ()) -> Any:
        """Preprocess `data` as the training data was, and run the network on it in eval mode.

        Returns a Prediction, or for several outputs a mapping of them by layer.
        Arrays: an array, or a dict of them by input, with `lengths` if they are padded. Tables: a list of dict rows,
        a dict of columns or a data frame. Text: a string, or a list of strings or of lists of tokens.
        A pathlib.Path is a file or folder, as for `trainctl predict`, and `overrides` are its --set.
        """
        inputs = self._plain(data) if lengths is None and not overrides else None
        if inputs and (raw := self._runner.run_few(inputs)):
            if OUTPUT in raw:
                return self._interpret(OUTPUT, *raw[OUTPUT])
            return Predictions({name: self._interpret(name, *own) for name, own in raw.items()})
        if lengths is not None:
            if self._stored.preprocessing.format != "npz" or isinstance(data, os.PathLike):
                raise UsageError("`lengths` applies only to padded arrays of sequences.")
            data = {**(data if isinstance(data, dict) else {"x": data}), "lengths": lengths}
        chunks = iter([Chunk.of(inputs)]) if inputs else self._chunks(data, overrides, is_future=False)
        passes = [(batch, self._forward(batch.examples)) for batch in self._batches(chunks, is_streamed=False)]
        found = {name: self._joined(name, [(batch, *own[name]) for batch, own in passes]) for name in self._targets}
        if OUTPUT in found:
            return in_rows(self._stored, found[OUTPUT], steps_in_a_row(passes[0][0]))
        return Predictions(found)

    def forecast(self, data: Any, *, overrides: Sequence[str] = ()) -> Future:
        """A dated row for each series and each step after its last value. It takes a table as `predict` does."""
        check_forecasts(self._stored)
        chunks = self._chunks(data, overrides, is_future=True)
        return Future(dated(self._stored, stream_predictions(self, chunks)))

    def _chunks(self, data: Any, overrides: Sequence[str], is_future: bool) -> Iterator[Chunk]:
        preprocessing = self._stored.preprocessing
        if isinstance(data, os.PathLike):
            overrides = [overrides] if isinstance(overrides, str) else overrides
            return read_new_file(Path(data), preprocessing, False, overrides, is_future=is_future)
        if overrides:
            raise UsageError("`overrides` say how a file is read. Give the file as a pathlib.Path.")
        if preprocessing.forecast:
            return forecast_chunks(data, preprocessing, is_future)
        return iter([chunk_from(data, preprocessing)])

    def _joined(self, name: str, parts: list[tuple[Batch, Array, Array | None, Array | None]]) -> Prediction:
        batches, outputs, lengths, softmax = zip(*parts, strict=True)
        dims = max(self._padded_dims(name, batch.examples, own) for batch, own in zip(batches, outputs, strict=True))
        if len(parts) == 1 and outputs[0].shape[1:] == dims:
            return self._interpret(name, outputs[0], lengths[0], softmax[0], batches)
        count, filled = sum(map(len, outputs)), sum(own.size for own in outputs)
        whole, done = _zeros((count, *dims), np.dtype(np.float32), filled), 0
        for own in outputs:
            whole[done : done + len(own), : own.shape[1]] = own
            done += len(own)
        steps, chances = (None if own[0] is None else np.concatenate(own) for own in (lengths, softmax))
        return self._interpret(name, whole, steps, chances, batches)

    @cached_property
    def _plain(self) -> Callable[[Any], Inputs | None]:
        return plain_reader(self._stored.preprocessing)

    @cached_property
    def _runner(self) -> "Runner":
        from trainctl.nn.runner import Runner  # late, so that bad input is refused before the back end is imported

        with using_device(self._device):
            weights = replace(self._stored, network=self._network).module(self._threads)
        return Runner(weights, weights.threads, [name for name, own in self._targets.items() if own.is_softmax])

    def _capacity(self, is_streamed: bool, steps: int) -> int:
        """A small network takes more than in evaluating, since each batch is a round of Python here."""
        if (key := (is_streamed, steps)) not in self._capacities:
            network, threads = self._network, self._threads or available_cpus()
            is_flat = not any(shape.has_steps for shape in network.inputs.values())
            most = flat_window(network, is_streamed) if is_flat else bounded_batch(network, steps)
            self._capacities[key] = max(forward_batch(network, threads, steps), most)
        return self._capacities[key]

    def _batches(self, chunks: Iterator[Chunk], is_streamed: bool = True) -> Iterator[Batch]:
        return batches(self._network, chunks, partial(self._capacity, is_streamed))

    def _forward(self, examples: Examples) -> RawOutputs:
        raw, starts = self._runner.run(examples), examples.inputs.get(WORD_STARTS)
        for name, (values, steps, _) in raw.items():
            if starts and steps is not None:
                raw[name] = *_by_word(values, starts.padded(examples.indices)), None
        return raw

    def _padded_dims(self, name: str, examples: Examples, outputs: Array) -> tuple[int, ...]:
        """An example's shape in an array of all outputs: as long as its input's padding, whatever the batch."""
        if not self._targets[name].per_step or WORD_STARTS in examples.inputs:
            return outputs.shape[1:]
        padded = {key: column.shape.dims[0] for key, column in examples.inputs.items() if column.shape.has_steps}
        return max(
            self._network.output_steps(padded, self._network.output_nodes[name]), outputs.shape[1]
        ), outputs.shape[2]

    def _interpret(
        self, name: str, outputs: Array, lengths: Array | None, softmax: Array | None, batches: Sequence[Batch] = ()
    ) -> Prediction:
        targets = self._targets[name]
        real = None if lengths is None else np.arange(outputs.shape[1]) < lengths[:, None]
        scores = (
            outputs[real] if real is not None else outputs if outputs.ndim == 2 else outputs.reshape(len(outputs), -1)
        )
        predictions = targets.predictions(scores)
        probabilities = targets.probabilities(scores) if softmax is None and targets.has_probabilities else softmax
        bounds = targets.bounds(scores) or []
        if real is not None:
            bounds = [_spread(bound, real, 0) for bound in bounds]
            blank = None if predictions.dtype == object else -1 if targets.has_classes else 0
            predictions = _spread(predictions, real, blank)
            probabilities = None if probabilities is None else _spread(probabilities, real, 0)
        if not batches:
            return Prediction(predictions, probabilities, outputs, lengths, targets.form, None, None, None, *bounds)
        texts = (next(iter(batch.tokens.values())) for batch in batches if batch.tokens and targets.per_step)
        tokens, files = [words for text in texts for words in text], [n for batch in batches for n in batch.names or ()]
        written = [text for batch in batches for text in batch.texts]
        described = targets.form, tokens or None, files or None, written or None
        return Prediction(predictions, probabilities, outputs, lengths, *described, *bounds)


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
    """The outputs at each word's first subword, and the number of words."""
    lengths = np.count_nonzero(starts, axis=1)
    words = np.zeros((len(outputs), lengths.max(), outputs.shape[2]), outputs.dtype)
    words[np.arange(lengths.max()) < lengths[:, None]] = outputs[np.nonzero(starts)]
    return words, lengths


def load(
    run: str | os.PathLike[str] | None = None,
    *,
    weights: str = "final",
    threads: int | None = None,
    device: str = "auto",
) -> Model:
    """Open a run folder or a model.safetensors; by default the newest run under ./runs. `weights` may be "best"."""
    return Model(load_model(run, weights), threads, device)


def stream_predictions(model: Model, chunks: Iterator[Chunk]) -> Iterator[tuple[Batch, Predictions]]:
    """Each batch is padded to its own longest example."""
    for batch in model._batches(chunks):
        raw = model._forward(batch.examples)
        found, steps = {name: model._interpret(name, *own, [batch]) for name, own in raw.items()}, steps_in_a_row(batch)
        yield first_steps(batch), Predictions({name: in_rows(model._stored, own, steps) for name, own in found.items()})


def stream_outputs(
    model: Model, chunks: Iterator[Chunk]
) -> Iterator[tuple[Batch, dict[str, Array], dict[str, tuple[int, ...]]]]:
    """The raw `outputs` and any `lengths`; and for the first, the shape that an array of all gives each example."""
    for batch in model._batches(chunks):
        arrays, dims = dict[str, Array](), {}
        for name, (outputs, lengths, _) in model._forward(batch.examples).items():
            suffix = f"_{name}" * (name != OUTPUT)
            if (steps := steps_in_a_row(batch)) > 1:
                outputs = joined_steps(model._stored, outputs, steps)
            arrays |= {f"outputs{suffix}": outputs} | ({} if lengths is None else {f"lengths{suffix}": lengths})
            dims[f"outputs{suffix}"] = model._padded_dims(name, batch.examples, outputs)
        yield first_steps(batch), arrays, dims
