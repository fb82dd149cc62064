"""A run's data, loaded."""

import hashlib

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.examples import Column, Examples
from trainctl.data.layout import DEFAULT_INPUT
from trainctl.data.preprocess.preprocessing import Preprocessing
from trainctl.data.raw import Origin

_DESCRIBED_TOKENS = 60


class Dataset(msgspec.Struct, frozen=True):
    splits: dict[str, Examples]
    preprocessing: Preprocessing
    notes: list[str]  # for the run's header
    buckets: tuple[int, ...] | None
    origins: dict[str, Origin]
    # Splits whose input values a published checksum vouches for, which spares hashing them again.
    checksums: dict[str, str] = {}
    # With `folds`: each training example's, from 0. The splits train and validation then both hold every example.
    fold_of: Array | None = None

    def fold(self, fold: int) -> Examples:
        return self.splits["validation"].subset(np.flatnonzero(self.fold_of == fold))

    def member(self, fold: int) -> "Dataset":
        """What the member that is validated on this fold sees."""
        training = self.splits["train"].subset(np.flatnonzero(self.fold_of != fold))
        return replace(self, splits={"train": training, "validation": self.fold(fold)}, fold_of=None)

    @property
    def sizes(self) -> dict[str, int]:
        """With each example counted once."""
        shared = "validation" if self.fold_of is not None else None
        return {split: len(examples) for split, examples in self.splits.items() if split != shared}

    def fingerprint(self) -> dict[str, str]:
        """A digest for each part, such as "train labels", that changes when the part's content does."""
        known: dict[int, bytes] = {}

        def digest(array: Array) -> bytes:
            if id(array) not in known:
                content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                known[id(array)] = hashlib.sha256(content.data).digest() + f"{array.dtype.str}{array.shape}".encode()
            return known[id(array)]

        def of_columns(columns: dict[str, Column], indices: Array, checksum: str | None) -> str:
            total = hashlib.sha256(digest(indices))
            for name, column in sorted(columns.items()):
                total.update(f"{name!a} {column.scale}".encode())
                total.update(checksum.encode() if checksum else digest(column.values))
                total.update(b"" if column.lengths is None else digest(column.lengths))
            return total.hexdigest()[:32]

        parts = {"preprocessing": hashlib.sha256(self.preprocessing.to_json().encode()).hexdigest()[:32]}
        for name, split in self.splits.items():
            parts[f"{name} inputs"] = of_columns(split.inputs, split.indices, self.checksums.get(name))
            if split.labels is not None:
                parts[f"{name} labels"] = of_columns({"": split.labels}, split.indices, None)
        if self.fold_of is not None:
            parts["validation folds"] = digest(self.fold_of).hex()[:32]
        return parts

    def describe(self, split: str, index: int) -> str:
        """An example as short text. `index` is a column index, as in `Examples.indices`."""
        stored, parts = self.preprocessing, []
        for name, column in self.splits[split].inputs.items():
            if name in stored.layout.word_features:
                continue
            if name in stored.vocabularies:
                ids = column.padded(np.array([index])).ravel().tolist()
                text = stored.decode(name, ids[:_DESCRIBED_TOKENS])
                text += " ..." if len(ids) > _DESCRIBED_TOKENS else ""
                parts.append(text if name == DEFAULT_INPUT else f"{name}={text}")
            elif stored.features:
                parts += [f"{key}={value}" for key, value in stored.column_values(column.values[index]).items()]
        origin = self.origins[split]
        return ", ".join(parts) or (origin.files[index] if origin.files else f"example {index + 1}")
