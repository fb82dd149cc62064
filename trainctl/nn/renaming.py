"""Tensors under another program's names and layouts: from theirs to ours, and back."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainctl.core.arrays import Array

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Source:
    """Where a tensor is in the other program's file, and how it lies there."""

    names: str | tuple[str, ...]  # several are stacked along the first axis
    heights: Dims = ()  # of the stacked ones, unless they are equal
    transposed: bool = False  # a matrix is (inputs, outputs) there; vectors are alike
    unused_rows: int = 0  # that come first there, and are written back as zeros
    leading_axes: int = 0  # of size one
    offset: float = 0.0  # ours is theirs plus this

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.names,) if isinstance(self.names, str) else self.names

    def their_shapes(self, ours: Dims) -> dict[str, Dims]:
        heights = self.heights or (ours[0] // len(self.parts),) * len(self.parts)
        shapes = [(height + self.unused_rows, *ours[1:]) for height in heights]
        return {
            name: (1,) * self.leading_axes + (shape[::-1] if self.transposed else shape)
            for name, shape in zip(self.parts, shapes, strict=True)
        }

    def read(self, tensor_of: Callable[[str], Array], into: Array) -> None:
        """A part at a time, converting it on the way, so that no second float32 copy is made."""
        first = 0
        for name in self.parts:
            part = tensor_of(name)[(0,) * self.leading_axes]
            part = (part.T if self.transposed else part)[self.unused_rows :]
            into[first : first + len(part)] = part
            first += len(part)
        if self.offset:
            into += self.offset

    def written(self, ours: Array) -> Iterator[tuple[str, Array]]:
        ours = ours - self.offset if self.offset else ours
        parts = np.split(ours, np.cumsum(self.heights)[:-1].tolist() if self.heights else len(self.parts))
        for name, part in zip(self.parts, parts, strict=True):
            if self.unused_rows:
                part = np.concatenate([np.zeros((self.unused_rows, *part.shape[1:]), part.dtype), part])
            yield name, (part.T if self.transposed else part)[(None,) * self.leading_axes]


class Renaming:
    """Each rule takes the start of our name to the start of theirs; the rest, such as `weight`, is carried over.

    `{}` stands for a number, which is carried over too. The first rule that fits wins.
    """

    def __init__(self, rules: Mapping[str, str | Sequence[str] | Source]) -> None:
        self._rules = [
            (
                re.compile(re.escape(ours).replace(re.escape("{}"), r"(\d+)") + "(.*)"),
                theirs if isinstance(theirs, Source) else Source(theirs if isinstance(theirs, str) else tuple(theirs)),
            )
            for ours, theirs in rules.items()
        ]

    def source(self, name: str) -> Source:
        for pattern, source in self._rules:
            if found := pattern.fullmatch(name):
                *numbers, rest = found.groups()
                names = tuple(part.format(*numbers) + rest for part in source.parts)
                return replace(source, names=names)
        raise KeyError(name)
