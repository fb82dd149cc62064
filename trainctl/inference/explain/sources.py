"""Where the examples to explain, and their baselines, come from."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError, UsageError
from trainctl.data.new_data import Chunk
from trainctl.inference.batches import Batch, lengths_of
from trainctl.runs.stored_data import load_split, read_new_file
from trainctl.store.model_file import StoredModel

if TYPE_CHECKING:
    from trainctl.core.checksums import Progress


def open_examples(
    model: StoredModel, data: Path | None, progress: "Progress | None", overrides: Sequence[str] = ()
) -> tuple[str, Iterator[Chunk]]:
    """A name for the examples, and the examples: a file's, or else those of the split that `eval` would score."""
    if data is not None:
        return os.path.basename(os.path.abspath(data)), read_new_file(data, model.preprocessing, False, overrides)
    stored = load_split(model, None, progress, overrides)
    split, dataset = stored.name, stored.dataset
    examples, files = dataset.splits[split], dataset.origins[split].files
    names = [files[index] for index in examples.indices] if files else None
    return f"the {split} split", iter([Chunk(examples, None, names, dataset.origins[split])])


class Baselines:
    """A file with one example, the baseline of all; or with one for each example, read alongside them."""

    def __init__(self, path: Path, model: StoredModel) -> None:
        self._path = path
        self._inputs = [name for name, shape in model.network.inputs.items() if not shape.holds_ids]
        if not self._inputs:
            raise UsageError("This model reads only tokens or ids, whose baseline is the zero vector. Drop --baseline.")
        rows = self._rows(read_new_file(path, model.preprocessing, labels=False))
        head = list(itertools.islice(rows, 2))
        self._remaining = itertools.repeat(head[0]) if len(head) == 1 else itertools.chain(head, rows)

    def _rows(self, chunks: Iterator[Chunk]) -> Iterator[dict[str, Array]]:
        for chunk in chunks:
            for index in chunk.examples.indices[:, None]:
                yield {name: chunk.examples.inputs[name].padded(index)[0] for name in self._inputs}

    def take(self, batch: Batch) -> dict[str, Array]:
        """The next baselines, padded as the batch's own inputs are."""
        examples = batch.examples
        rows, lengths = list(itertools.islice(self._remaining, len(examples))), lengths_of(examples)
        if len(rows) < len(examples):
            raise DataError(
                f"{self._path} has {batch.first + len(rows):,} baselines, fewer than there are examples. "
                "Give one baseline for all examples, or one for each."
            )
        return {
            name: self._padded([row[name] for row in rows], lengths[name], batch.first)
            if name in lengths
            else np.array([row[name] for row in rows], np.float32)
            for name in self._inputs
        }

    def _padded(self, sequences: list[Array], lengths: Array, first: int) -> Array:
        padded = np.zeros((len(sequences), lengths.max(), sequences[0].shape[1]), np.float32)
        for position, (sequence, length) in enumerate(zip(sequences, lengths, strict=True)):
            if 1 < len(sequence) < length:
                raise DataError(
                    f"{self._path}: example {first + position + 1} (counting from 1) has {length} steps, but its "
                    f"baseline has only {len(sequence)}. Give at least as many, or one step to repeat."
                )
            padded[position, :length] = sequence[:length]
        return padded
