"""Examples as a file holds them, before vocabularies, class names and scaling are applied."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, cast

import numpy as np

from trainctl.core.examples import Array, Column
from trainctl.data.threads import map_in_two

_COUNTING_BLOCK = 2**22  # bincount copies its input to int64


def _numbering() -> defaultdict[str, int]:
    return defaultdict(itertools.count().__next__)


def starts_of(lengths: Array) -> Array:
    return np.cumsum(lengths, dtype=np.int64) - lengths


@dataclass(frozen=True)
class Coded:
    """Strings as indices into their distinct values: one per example, or `lengths[i]` in a row for example i.

    For next-token prediction `codes` runs one past the last example, to hold its last label.
    """

    names: list[str]
    codes: Array  # int32
    lengths: Array | None = None  # int64

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        numbers = _numbering()
        codes = np.fromiter(map(numbers.__getitem__, texts), np.int32)
        return cls(list(numbers), codes)

    @classmethod
    def of_sequences(cls, sequences: Sequence[Sequence[str]]) -> Self:
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        return replace(cls.of(itertools.chain.from_iterable(sequences)), lengths=lengths)

    def __len__(self) -> int:
        return len(self.codes if self.lengths is None else self.lengths)

    def renamed(self, rename: Callable[[str], str]) -> "Coded":
        """Strings that get the same new name get the same code."""
        names = Coded.of(map(rename, self.names))
        codes = self.codes if len(names.names) == len(self.names) else names.codes[self.codes]
        return Coded(names.names, codes, self.lengths)

    def counts(self, examples: Array | None = None) -> Array:
        """How often each name occurs, in all examples or in some."""
        codes = self.codes
        if examples is not None and len(examples) < len(self):
            chosen = membership(examples, len(self), self.lengths)
            codes = codes[: len(chosen)][chosen]
        total = np.zeros(len(self.names), np.int64)
        step = max(_COUNTING_BLOCK, len(self.names))
        for start in range(0, len(codes), step):
            total += np.bincount(codes[start : start + step], minlength=len(self.names))
        return total

    def look_up(self, number_of: Callable[[str], int]) -> Array:
        numbers: Array = np.fromiter(map(number_of, self.names), np.int32, len(self.names))[self.codes]
        return numbers

    def first_example_with(self, code: int) -> int:
        position = int(np.argmax(self.codes == code))
        return position if self.lengths is None else int(np.searchsorted(np.cumsum(self.lengths), position, "right"))

    def part(self, start: int, stop: int) -> "Coded":
        if self.lengths is None:
            return Coded(self.names, self.codes[start:stop])
        first, after = self.lengths[:start].sum(), len(self.codes) - self.lengths[stop:].sum()
        return Coded(self.names, self.codes[first:after], self.lengths[start:stop])

    def sequences(self) -> list[list[str]]:
        texts = map(self.names.__getitem__, self.codes.tolist())
        lengths = [1] * len(self) if self.lengths is None else self.lengths.tolist()
        return [list(itertools.islice(texts, length)) for length in lengths]


def membership(examples: Array, count: int, lengths: Array | None) -> Array:
    """Which of `count` packed examples' values belong to the chosen ones."""
    chosen = np.zeros(count, bool)
    chosen[examples] = True
    return chosen if lengths is None else np.repeat(chosen, lengths)


class CodedJoiner:
    """Joins blocks as they come, so that each distinct string is held once."""

    def __init__(self) -> None:
        self.numbers = _numbering()
        self._codes: list[Array] = []
        self._lengths: list[Array] = []

    def add(self, block: Coded) -> None:
        self._codes.append(block.look_up(self.numbers.__getitem__))
        if block.lengths is not None:
            self._lengths.append(block.lengths)

    def result(self) -> Coded:
        codes = np.concatenate(self._codes or [np.zeros(0, np.int32)])
        self._codes.clear()
        return Coded(list(self.numbers), codes, np.concatenate(self._lengths) if self._lengths else None)


@dataclass(frozen=True)
class Origin:
    """Where each example came from."""

    path: str
    lines: Array | None = None
    files: list[str] | None = None
    first: int = 0  # the number of examples before these

    def __getitem__(self, index: int) -> str:
        if self.files is not None:
            return self.files[index]
        if self.lines is not None:
            return f"{self.path}, line {self.lines[index]}"
        return f"{self.path}, example {self.first + index}"


Values = Coded | Column


@dataclass(frozen=True)
class Raw:
    count: int
    origin: Origin
    inputs: dict[str, Values] = field(default_factory=dict)  # arrays, tokens and ids, by input
    cells: dict[str, Values] = field(default_factory=dict)  # a table's features, by column; NaN or "" if missing
    labels: Values | None = None  # the label "" is no target

    def part(self, start: int, stop: int) -> "Raw":
        """Consecutive examples; no array is copied."""
        lines, files = self.origin.lines, self.origin.files
        return Raw(
            min(stop, self.count) - start,
            Origin(
                self.origin.path,
                None if lines is None else lines[start:stop],
                None if files is None else files[start:stop],
                self.origin.first + start,
            ),
            {name: _part(values, start, stop) for name, values in self.inputs.items()},
            {name: _part(values, start, stop) for name, values in self.cells.items()},
            None if self.labels is None else _part(self.labels, start, stop),
        )


def _part(values: Values, start: int, stop: int) -> Values:
    if isinstance(values, Coded):
        return values.part(start, stop)
    if values.starts is None or values.lengths is None:
        return replace(values, values=values.values[start:stop])
    starts = values.starts[start:stop]
    after = values.starts[stop] if stop < len(values) else len(values.values)
    return Column(
        values.values[starts[0] : after], values.shape, starts - starts[0], values.lengths[start:stop], values.scale
    )


def join(blocks: Iterable[Raw], watch: Callable[[str, int], None] | None = None) -> Raw | None:
    """All of a file's blocks as one. `watch` hears how many distinct values a column ("" for labels) has so far."""
    blocks = iter(blocks)
    first, second = next(blocks, None), next(blocks, None)
    if first is None or (second is None and watch is None):
        return first
    coded: defaultdict[tuple[str, str], CodedJoiner] = defaultdict(CodedJoiner)
    numbers: defaultdict[tuple[str, str], list[Column]] = defaultdict(list)
    lines, count = [], 0
    for block in itertools.chain([first] if second is None else [first, second], blocks):
        count += block.count
        lines.append(block.origin.lines)
        labels = {} if block.labels is None else {"": block.labels}
        for group, members in (("inputs", block.inputs), ("cells", block.cells), ("labels", labels)):
            for name, values in members.items():
                if isinstance(values, Column):
                    numbers[group, name].append(values)
                    continue
                coded[group, name].add(values)
                if watch and group != "inputs":
                    watch(name, len(coded[group, name].numbers))
    if second is None:
        return first

    def joined(key: tuple[str, str]) -> Values:
        if key in coded:
            return coded.pop(key).result()
        parts = numbers.pop(key)
        return replace(parts[0], values=np.concatenate([part.values for part in parts]))

    keys = [*coded, *numbers]
    whole = dict(zip(keys, map_in_two(joined, keys, count * len(keys)), strict=True))
    return Raw(
        count,
        Origin(first.origin.path, np.concatenate(cast(list[Array], lines))),
        {name: whole["inputs", name] for name in first.inputs},
        {name: whole["cells", name] for name in first.cells},
        whole.get(("labels", "")),
    )
