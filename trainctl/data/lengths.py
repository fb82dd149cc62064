"""Sequence lengths: cutting at `max_length`, and buckets."""

import logging
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.examples import Column, Examples, longest_lengths
from trainctl.data.batch import Origin
from trainctl.data.settings import DataSettings

_AUTOMATIC_BUCKETS = 6
log = logging.getLogger("trainctl")


def cut(examples: Examples, most: int | None) -> tuple[Examples, Array]:
    """Keep the first `most` steps of each sequence and of its labels. Also returns whether each example lost steps."""
    lengths = None if most is None else longest_lengths(examples)
    if most is None or lengths is None:
        return examples, np.zeros(0, bool)

    def shortened(column: Column) -> Column:
        if column.lengths is None:
            return column
        shape = replace(column.shape, dims=(min(column.shape.dims[0], most), *column.shape.dims[1:]))
        return replace(column, shape=shape, lengths=np.minimum(column.lengths, most))

    inputs = {name: shortened(column) for name, column in examples.inputs.items()}
    return replace(examples, inputs=inputs).with_labels(lambda _, labels: shortened(labels)), lengths > most


def choose_buckets(
    settings: DataSettings, splits: Mapping[str, Examples], origins: Mapping[str, Origin]
) -> tuple[int, ...] | None:
    """The buckets' lengths, checked against every split."""
    if settings.buckets is None or not splits:
        return None
    lengths = {name: found for name, split in splits.items() if (found := longest_lengths(split)) is not None}
    if not lengths:
        log.warning("data.buckets has no effect, as no input is a sequence.")
        return None
    if settings.buckets == "auto":
        ordered = np.sort(next(iter(lengths.values())))
        edges = ordered[np.arange(1, _AUTOMATIC_BUCKETS) * len(ordered) // _AUTOMATIC_BUCKETS]
        return tuple(sorted({*edges.tolist(), max(int(found.max()) for found in lengths.values())}))
    largest = settings.buckets[-1]
    for name, found in lengths.items():
        if found.max() > largest:
            where = origins[name][int(splits[name].indices[found.argmax()])]
            raise ConfigError(
                f"{where} has {found.max()} steps, beyond the largest bucket, {largest}. "
                f"Add a larger bucket, use `buckets: auto`, or cut sequences with `max_length: {largest}`.",
                ("data", "buckets"),
            )
    return settings.buckets
