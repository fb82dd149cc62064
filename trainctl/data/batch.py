"""Consecutive examples of a file, column by column."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.examples import Column
from trainctl.core.shapes import Shape
from trainctl.core.wording import quoted

_COUNTING_BLOCK = 2**18  # bincount copies its input to int64


class Strings(msgspec.Struct, frozen=True):
    """Strings as indices into their distinct values: one per example, or `lengths[i]` in a row for example i.

    For next-token prediction `codes` runs one past the last example, to hold its last label.
    """

    names: list[str]
    codes: Array  # int32
    lengths: Array | None = None  # int64

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        numbers = defaultdict[str, int](itertools.count().__next__)
        codes = np.fromiter(map(numbers.__getitem__, texts), np.int32)
        return cls(list(numbers), codes)

    @classmethod
    def of_sequences(cls, sequences: Iterable[Sequence[str]]) -> Self:
        """Each is dropped before the next is made, so that they never fill the cache."""
        lengths = list[int]()

        def measured(sequence: Sequence[str]) -> Sequence[str]:
            lengths.append(len(sequence))
            return sequence

        found = cls.of(itertools.chain.from_iterable(map(measured, sequences)))
        return replace(found, lengths=np.array(lengths, np.int64))

    def __len__(self) -> int:
        return len(self.codes if self.lengths is None else self.lengths)

    def __getitem__(self, rows: slice | Array) -> "Strings":
        if self.lengths is None:
            return Strings(self.names, self.codes[rows])
        if isinstance(rows, slice):
            first, after = self.lengths[: rows.start].sum(), len(self.codes) - self.lengths[rows.stop :].sum()
            return Strings(self.names, self.codes[first:after], self.lengths[rows])
        lengths = self.lengths[rows]
        moves = np.repeat(np.cumsum(self.lengths)[rows] - np.cumsum(lengths), lengths)
        return Strings(self.names, self.codes[moves + np.arange(len(moves))], lengths)

    def renamed(self, rename: Callable[[str], str]) -> "Strings":
        """Strings that get the same new name get the same code."""
        names = Strings.of(map(rename, self.names))
        codes = self.codes if len(names.names) == len(self.names) else names.codes[self.codes]
        return Strings(names.names, codes, self.lengths)

    def split(self, parts_of: Callable[[str], Sequence[str]]) -> "Strings":
        """With a sequence for each string, or a longer one for each sequence. A distinct string is split once."""
        parts = Strings.of_sequences(map(parts_of, self.names))[self.codes]
        if self.lengths is None or parts.lengths is None:
            return parts
        ends = np.r_[0, np.cumsum(parts.lengths)][np.cumsum(self.lengths)]
        return replace(parts, lengths=np.diff(ends, prepend=0))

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
        return np.fromiter(map(number_of, self.names), np.int32, len(self.names))[self.codes]

    def first_example_with(self, code: int) -> int:
        position = int(np.argmax(self.codes == code))
        return position if self.lengths is None else int(np.searchsorted(np.cumsum(self.lengths), position, "right"))

    def as_column(self, numbers: Array, vocabulary: int | None = None) -> Column:
        """With a number in place of each code."""
        if self.lengths is None:
            return Column(numbers, Shape("id", (), vocabulary=vocabulary))
        shape = Shape("tokens", (int(self.lengths.max()),), ragged=True, vocabulary=vocabulary)
        return Column(numbers, shape, np.cumsum(self.lengths, dtype=np.int64) - self.lengths, self.lengths)

    def sequences(self) -> list[list[str]]:
        texts = map(self.names.__getitem__, self.codes.tolist())
        lengths = [1] * len(self) if self.lengths is None else self.lengths.tolist()
        return [list(itertools.islice(texts, length)) for length in lengths]


class StringsJoiner:
    """Joins blocks as they come, so that each distinct string is held once."""

    def __init__(self) -> None:
        self._names: list[str] = []  # which the blocks may share
        self._numbers: dict[str, int] | None = None  # only once a block has names of its own
        self._codes = bytearray()  # which grows in place
        self._lengths: list[Array] = []

    def add(self, block: Strings) -> None:
        if self._numbers is None and (not self._names or block.names is self._names):
            self._names, codes = block.names, block.codes
        else:
            if self._numbers is None:
                self._numbers = defaultdict(
                    itertools.count(len(self._names)).__next__, zip(self._names, itertools.count())
                )
            codes = block.look_up(self._numbers.__getitem__)
        self._codes += codes.data
        if block.lengths is not None:
            self._lengths.append(block.lengths)

    def __len__(self) -> int:
        return len(self._numbers or self._names)

    def result(self) -> Strings:
        codes = np.frombuffer(self._codes, np.int32)
        return Strings(
            list(self._numbers or self._names), codes, np.concatenate(self._lengths) if self._lengths else None
        )


def membership(examples: Array, count: int, lengths: Array | None) -> Array:
    """Which of `count` packed examples' values belong to the chosen ones."""
    chosen = np.zeros(count, bool)
    chosen[examples] = True
    return chosen if lengths is None else np.repeat(chosen, lengths)


class Padded(NamedTuple):
    """An array as its file holds it: (N, ...), with the file's `lengths` if it has them."""

    values: Array
    lengths: Array | None = None


class Origin(msgspec.Struct, frozen=True):
    """Where each example came from."""

    path: str
    lines: Array  # from 1
    noun: str = "line"  # what `lines` counts
    files: list[str] | None = None
    kept: dict[str, list[str]] = {}  # the cells of a table's columns that identify them
    exact: dict[str, Array] = {}  # by column: whole numbers with more digits than their features keep
    texts: list[str] | None = None  # of sentences that came as raw text

    @classmethod
    def of_examples(cls, path: str, count: int, before: int = 0, files: list[str] | None = None) -> Self:
        return cls(path, np.arange(count) + before + 1, "example", files)

    def __getitem__(self, index: int) -> str:
        if self.files is not None:
            return self.files[index]
        return f"{self.path}, {self.noun} {self.lines[index]}" + " (counting from 1)" * (self.noun == "example")

    def cell(self, row: int, column: str, text: str) -> str:
        return f"{self[row]}, column {quoted(column)}: {quoted(text.strip())}"


class Batch(NamedTuple):
    """A source's columns are cells as the file has them. Once read, they are float64, `Strings` or a `Column`."""

    columns: dict[str, Any]
    origin: Origin

    @property
    def size(self) -> int:
        return len(self.origin.lines)

    def take(self, rows: slice | Array) -> "Batch":
        """A slice, with a start and a stop, copies no array."""
        origin = self.origin
        kept = {name: _taken(cells, rows) for name, cells in origin.kept.items()}
        origin = replace(origin, lines=origin.lines[rows], files=origin.files and _taken(origin.files, rows), kept=kept)
        origin = replace(origin, texts=_taken(origin.texts, rows)) if origin.texts else origin
        return Batch({name: _taken(values, rows) for name, values in self.columns.items()}, origin)

    def rearranged(self, rows: Array) -> "Batch":
        """As `take`, but in this batch's own dict of columns, so that only one of them is held twice."""
        for name in self.columns:
            self.columns[name] = _taken(self.columns[name], rows)
        return Batch(self.columns, Batch({}, self.origin).take(rows).origin)


def _taken(values: Any, rows: slice | Array) -> Any:
    if isinstance(values, list) and not isinstance(rows, slice):
        return [values[row] for row in rows.tolist()]
    if not isinstance(values, Column):
        return values[rows]
    if values.starts is None or values.lengths is None:
        return replace(values, values=values.values[rows])
    starts, lengths = values.starts[rows], values.lengths[rows]
    return Column(
        values.values[starts[0] : starts[-1] + lengths[-1]], values.shape, starts - starts[0], lengths, values.scale
    )


def join(batches: Iterable[Batch], watch: Callable[[str, int], None] = lambda name, count: None) -> Batch | None:
    """A file's batches, once read, as one. `watch` hears how many distinct strings a column has so far."""
    first = list(itertools.islice(batches := iter(batches), 2))
    if len(first) < 2:  # as arrays and running text come, which may be too large to copy
        for name, values in first[0].columns.items() if first else ():
            watch(name, len(getattr(values, "names", ())))
        return first[0] if first else None
    # These grow in place. Blocks that were kept for one concatenation would leave as much again in the heap.
    strings, numbers = defaultdict[str, StringsJoiner](StringsJoiner), defaultdict[str, bytearray](bytearray)
    lines, kept = bytearray(), defaultdict[str, list[str]](list)
    for batch in itertools.chain((first.pop(0) for _ in range(2)), batches):
        lines += np.ascontiguousarray(batch.origin.lines, np.int64).data
        for name, cells in batch.origin.kept.items():
            kept[name] += cells
        for name, values in batch.columns.items():
            if isinstance(values, Strings):
                strings[name].add(values)
                watch(name, len(strings[name]))
            else:
                numbers[name] += np.ascontiguousarray(values, np.float64).data
    columns = {
        name: strings[name].result() if name in strings else np.frombuffer(numbers[name]) for name in batch.columns
    }
    return Batch(columns, replace(batch.origin, lines=np.frombuffer(lines, np.int64), kept=dict(kept)))
