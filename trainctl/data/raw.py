"""Examples as a file holds them, before vocabularies, class names and scaling are applied."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.examples import Column
from trainctl.core.shapes import Shape

_COUNTING_BLOCK = 2**22  # bincount copies its input to int64


def _numbering() -> defaultdict[str, int]:
    return defaultdict(itertools.count().__next__)


class Coded(msgspec.Struct, frozen=True):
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

    def as_column(self, numbers: Array, shape: Shape) -> Column:
        """With a number in place of each code."""
        starts = None if self.lengths is None else np.cumsum(self.lengths, dtype=np.int64) - self.lengths
        return Column(numbers, shape, starts, self.lengths)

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


class Origin(msgspec.Struct, frozen=True):
    """Where each example came from."""

    path: str
    lines: Array | None = None  # from 1
    files: list[str] | None = None
    first: int = 0  # the number of examples before these
    noun: str = "line"  # what `lines` counts
    kept: dict[str, list[str]] = {}  # the cells of a table's columns that identify them

    def __getitem__(self, index: int) -> str:
        if self.files is not None:
            return self.files[index]
        if self.lines is not None and self.noun != "example":
            return f"{self.path}, {self.noun} {self.lines[index]}"
        number = self.first + index + 1 if self.lines is None else self.lines[index]
        return f"{self.path}, example {number} (counting from 1)"

    def part(self, start: int, stop: int) -> "Origin":
        lines = None if self.lines is None else self.lines[start:stop]
        kept = {name: cells[start:stop] for name, cells in self.kept.items()}
        return Origin(self.path, lines, self.files and self.files[start:stop], self.first + start, self.noun, kept)


Values = Coded | Column


class Raw(msgspec.Struct, frozen=True):
    count: int
    origin: Origin
    inputs: dict[str, Values] = {}  # arrays, tokens and ids, by input
    cells: dict[str, Values] = {}  # a table's features, by column; NaN or "" if missing
    labels: Values | None = None  # the label "" is no target
    words: Coded | None = None  # of tagged sentences in a tokenizer's pieces: the word that each piece starts, or ""
    times: dict[str, Column] = {}  # the columns of `order_by`

    def take(self, order: Array) -> "Raw":
        """A table's rows in another order."""
        origin, places = self.origin, order.tolist()
        kept = {name: [cells[place] for place in places] for name, cells in origin.kept.items()}
        return Raw(
            self.count,
            replace(origin, lines=order + 1 if origin.lines is None else origin.lines[order], kept=kept),
            {name: _taken(values, order) for name, values in self.inputs.items()},
            {name: _taken(values, order) for name, values in self.cells.items()},
            None if self.labels is None else _taken(self.labels, order),
            times={name: replace(column, values=column.values[order]) for name, column in self.times.items()},
        )

    def part(self, start: int, stop: int) -> "Raw":
        """Consecutive examples; no array is copied."""
        return Raw(
            min(stop, self.count) - start,
            self.origin.part(start, stop),
            {name: _part(values, start, stop) for name, values in self.inputs.items()},
            {name: _part(values, start, stop) for name, values in self.cells.items()},
            None if self.labels is None else _part(self.labels, start, stop),
            None if self.words is None else self.words.part(start, stop),
        )


def _taken(values: Values, order: Array) -> Values:
    if isinstance(values, Column):
        return replace(values, values=values.values[order])
    if values.lengths is None:
        return Coded(values.names, values.codes[order])
    lengths = values.lengths[order]
    moves = np.cumsum(values.lengths)[order] - np.cumsum(lengths)
    return Coded(values.names, values.codes[np.repeat(moves, lengths) + np.arange(len(values.codes))], lengths)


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
    coded: defaultdict[tuple[str, str], CodedJoiner] = defaultdict(CodedJoiner)
    numbers: defaultdict[tuple[str, str], bytearray] = defaultdict(bytearray)  # grows in place, unlike an array
    blocks, kept = iter(blocks), defaultdict[str, list[str]](list)
    start, lines, count = list(itertools.islice(blocks, 2)), [], 0
    for block in itertools.chain(start, blocks):
        count += block.count
        lines.append(block.origin.lines)
        labels = {} if block.labels is None else {"": block.labels}
        for name, cells in block.origin.kept.items():
            kept[name] += cells
        groups: dict[str, Mapping[str, Values]] = {
            "inputs": block.inputs,
            "cells": block.cells,
            "labels": labels,
            "times": block.times,
        }
        for group, members in groups.items():
            for name, values in members.items():
                if isinstance(values, Column):
                    if len(start) > 1:  # arrays come whole, and may be too large to copy
                        numbers[group, name] += values.values.data
                else:
                    coded[group, name].add(values)
                    if watch and group != "inputs":
                        watch(name, len(coded[group, name].numbers))
    if len(start) < 2:
        return start[0] if start else None

    def joined(group: str, name: str, last: Values) -> Values:
        return coded[group, name].result() if isinstance(last, Coded) else joined_numbers(group, name, last)

    def joined_numbers(group: str, name: str, last: Column) -> Column:
        values = np.frombuffer(numbers[group, name], last.values.dtype)
        return replace(last, values=values.reshape(-1, *last.values.shape[1:]))

    return Raw(
        count,
        replace(block.origin, lines=np.concatenate([part for part in lines if part is not None]), kept=dict(kept)),
        {name: joined("inputs", name, last) for name, last in block.inputs.items()},
        {name: joined("cells", name, last) for name, last in block.cells.items()},
        None if block.labels is None else joined("labels", "", block.labels),
        times={name: joined_numbers("times", name, last) for name, last in block.times.items()},
    )
