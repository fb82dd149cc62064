"""What one example of a value looks like."""

import math
from typing import Literal

import msgspec

Kind = Literal["id", "vector", "image", "tokens", "sequence"]


class Shape(msgspec.Struct, frozen=True):
    """`dims` is () for an id, (F,) for a vector, (C, H, W) for an image, (T,) for tokens, (T, F) for a sequence."""

    kind: Kind
    dims: tuple[int, ...]
    ragged: bool = False  # examples carry their own lengths; T is then only the longest seen
    vocabulary: int | None = None  # the number of ids, where the data source knows it

    @classmethod
    def of_numbers(cls, dims: tuple[int, ...], ragged: bool = False) -> "Shape":
        """The rank, 1 to 3, gives the kind."""
        kinds: tuple[Kind, ...] = ("vector", "sequence", "image")
        return cls(kinds[len(dims) - 1], dims, ragged)

    @property
    def holds_ids(self) -> bool:
        return self.kind in ("id", "tokens")

    @property
    def has_steps(self) -> bool:
        return self.kind in ("tokens", "sequence")

    @property
    def features(self) -> int:
        """The last axis, or an image's channels; 1 for ids."""
        if self.holds_ids:
            return 1
        return self.dims[0] if self.kind == "image" else self.dims[-1]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def step_size(self) -> int:
        """The values in one step; without steps, in the whole example."""
        return self.features if self.has_steps else self.size

    def with_features(self, features: int) -> "Shape":
        dims = (features, *self.dims[1:]) if self.kind == "image" else (*self.dims[:-1], features)
        return Shape(self.kind, dims, self.ragged)

    def __str__(self) -> str:
        sizes = [str(size) for size in self.dims]
        if self.ragged:
            sizes[0] = "T"
        return f"{self.kind} ({', '.join(sizes)})" if sizes else self.kind
