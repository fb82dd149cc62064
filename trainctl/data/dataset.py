"""A run's data, loaded."""

import hashlib

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.examples import Examples
from trainctl.data.batch import Origin
from trainctl.data.identity import TrainedRows
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Pipeline

_DESCRIBED_TOKENS = 60


class Dataset(msgspec.Struct, frozen=True):
    splits: dict[str, Examples]
    preprocessing: Pipeline
    notes: list[str]  # for the run's header
    buckets: tuple[int, ...] | None
    origins: dict[str, Origin]
    digests: dict[str, str]  # of each split's inputs and labels, as they were read
    # With `folds`: each training example's, from 0. The splits train and validation then share their examples.
    fold_of: Array | None = None
    trained: TrainedRows | None = None  # what a model will have learnt from, with what init_from's had

    def fold(self, fold: int) -> Examples:
        return self.splits["validation"].subset(np.flatnonzero(self.fold_of == fold))

    def of_output(self, name: str) -> "Dataset":
        splits = {split: examples.of_output(name) for split, examples in self.splits.items()}
        return replace(self, splits=splits, preprocessing=self.preprocessing.of_output(name))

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
        folds = {} if self.fold_of is None else {"validation folds": digest(self.fold_of)}
        return {"preprocessing": digest(msgspec.json.encode(self.preprocessing))} | self.digests | folds

    def describe(self, split: str, index: int) -> str:
        """An example as short text. `index` is a column index, as in `Examples.indices`."""
        stored, origin, parts = self.preprocessing, self.origins[split], []
        for name, column in self.splits[split].inputs.items():
            if name in stored.tokens and name not in stored.word_features:
                ids = column.padded(np.array([index])).ravel().tolist()
                text = stored.tokens[name].decode(ids[:_DESCRIBED_TOKENS]) + " ..." * (len(ids) > _DESCRIBED_TOKENS)
                parts.append(text if name == DEFAULT_INPUT else f"{name}={text}")
            elif name == DEFAULT_INPUT and stored.features:
                parts += [
                    f"{key}={cell}" for key, cell in stored.column_values(column.values[index], origin, index).items()
                ]
        has_place = origin.files or stored.format == "table"
        return ", ".join(parts) or (origin[index] if has_place else f"example {index + 1}")


def digest(content: Array | bytes) -> str:
    return hashlib.sha256(content if isinstance(content, bytes) else content.data).hexdigest()[:32]
