"""Fitting a stored network to new examples: of any length that it can take, and a bounded number at a time."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError, ExampleError
from trainctl.core.examples import Examples, longest_lengths
from trainctl.data.forecast import Forecasts
from trainctl.data.new_data import Chunk
from trainctl.nn.checks import first_unknown_id
from trainctl.nn.network import Network

_MOST_PADDING, _FREE_STEPS = 4, 2048  # a batch, once padded, has at most so many times its real steps, plus these


@dataclass(frozen=True)
class SplitChunk(Chunk):
    """Examples of a run's split."""

    places: dict[str, Array]  # columns that say which they are, by the examples' indices


@dataclass(frozen=True)
class Batch(SplitChunk):
    first: int  # the number of examples before these

    @property
    def texts(self) -> list[str]:
        """The sentences, if they came as raw text; else empty."""
        texts = self.origin and self.origin.texts
        return [texts[index] for index in self.examples.indices.tolist()] if texts else []


def with_free_lengths(network: Network) -> Network:
    """The same network for sequences of any length, unless a layer such as flatten needs training's length."""
    try:
        return network.with_inputs(
            {name: replace(shape, ragged=shape.has_steps) for name, shape in network.inputs.items()}
        )
    except ConfigError:
        return network


def lengths_of(examples: Examples) -> dict[str, Array]:
    columns = examples.inputs.items()
    return {name: column.lengths[examples.indices] for name, column in columns if column.lengths is not None}


def longest(examples: Examples) -> int:
    return max((int(lengths.max()) for lengths in lengths_of(examples).values()), default=1)


def batches(
    network: Network, chunks: Iterator[Chunk], capacity: Callable[[int], int], limit: int | None = None
) -> Iterator[Batch]:
    """The first `limit` examples, checked against the network, in order. `capacity` is how many of a length fit."""
    done, capacity = 0, functools.cache(capacity)
    for chunk in chunks:
        indices = chunk.examples.indices[: None if limit is None else limit - done]
        lengths = longest_lengths(chunk.examples.subset(indices))
        together = chunk.origin.together if isinstance(chunk.origin, Forecasts) else 1
        for part in _parts(len(indices), lengths, capacity, together):
            examples = Examples(chunk.examples.inputs, None, indices[part])
            with chunk.naming_examples():
                _check(network, examples)
            tokens = {name: texts[part] for name, texts in (chunk.tokens or {}).items()}
            places = chunk.places if isinstance(chunk, SplitChunk) else {}
            yield Batch(examples, tokens or None, chunk.names and chunk.names[part], chunk.origin, places, done)
            done += len(examples)
        if done == limit:
            return


def _parts(count: int, lengths: Array | None, capacity: Callable[[int], int], together: int) -> Iterator[slice]:
    """Results are padded to a batch's longest example, so a long one shares its batch with few short ones."""
    if lengths is None or count == 1:
        size = max(capacity(1) // together, 1) * together if count > 1 else 1
        yield from (slice(start, start + size) for start in range(0, count, size))
        return
    start = 0
    while start < count:
        steps = lengths[start : start + capacity(int(lengths[start]))]
        counts, widths = np.arange(1, len(steps) + 1), np.maximum.accumulate(steps)
        distinct, places = np.unique(widths, return_inverse=True)
        fits = counts <= np.array([capacity(width) for width in distinct.tolist()])[places]
        fits &= counts * widths <= _MOST_PADDING * np.cumsum(steps) + _FREE_STEPS
        size = int(np.flatnonzero(fits)[-1]) + 1
        yield slice(start, start + size)
        start += size


def _check(network: Network, examples: Examples) -> None:
    """The engine would refuse the same, but with advice for someone who can still change the network."""
    lengths, places = lengths_of(examples), examples.indices
    for name, shape in ((name, network.inputs[name]) for name in network.live_inputs):
        if shape.has_steps and not shape.ragged and (wrong := np.flatnonzero(lengths[name] != shape.dims[0])).size:
            raise ExampleError(
                places[wrong[0]],
                f"has {lengths[name][wrong[0]]} steps. "
                f"This network flattens or reshapes {name}, so it needs exactly {shape.dims[0]}, as in training.",
            )
    network.output_lengths(lengths, places)
    if unknown := first_unknown_id(network, examples.inputs, places):
        example, value, node = unknown
        known = f"layer {node.name} knows only ids from 0 to {node.layer.id_count - 1}"
        raise ExampleError(example, f"has the id {value}, but {known}.")
