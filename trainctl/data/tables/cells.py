"""A column's cells in one block of rows: as strings, or still as spans of the file's bytes.

Making a Python string of every cell would take most of the time of loading a large table, so spans are turned into
numbers and category codes by whole-array operations. What those cannot settle is left to the code for strings.
"""

from dataclasses import dataclass, replace

import numpy as np

from trainctl.core.examples import Array
from trainctl.data.raw import Coded

MARGIN = 64  # bytes before the first cell, so that every cell has this many before its end
_LONGEST_NUMBER = 32
_LARGEST_EXPONENT = 99
_POWERS_OF_TEN = 10.0 ** np.arange(256)
_FEW_CELLS = 16  # are quicker to parse one by one
_NOWHERE = np.zeros(0, np.intp)
_HASH_BITS = 16
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_LAST_BYTES = np.array([2**64 - 2 ** (64 - 8 * count) for count in range(9)], np.uint64)  # masks, little-endian


@dataclass(frozen=True)
class Strings:
    cells: list[str]

    def __len__(self) -> int:
        return len(self.cells)

    def select(self, rows: Array) -> "Strings":
        return Strings([self.cells[row] for row in rows.tolist()])

    def texts(self) -> list[str]:
        return self.cells

    def coded(self) -> Coded:
        return Coded.of(self.cells)

    def bare_numbers(self, mark: str | None) -> Array:
        content = b"".join([b"\0" * MARGIN, "\n".join(self.cells).encode(errors="replace"), b"\n"])
        ends = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n"))
        if len(ends) != len(self):
            return np.full(len(self), np.nan)
        return Spans(content, ends, np.diff(ends, prepend=MARGIN - 1) - 1, escaped=False).bare_numbers(mark)


@dataclass(frozen=True)
class Spans:
    content: bytes  # UTF-8, with no NUL after the margin
    ends: Array
    lengths: Array
    escaped: bool  # "" in a cell stands for a quote

    def __len__(self) -> int:
        return len(self.ends)

    def select(self, rows: Array | slice) -> "Spans":
        return Spans(self.content, self.ends[rows], self.lengths[rows], self.escaped)

    def texts(self) -> list[str]:
        spans = map(slice, (self.ends - self.lengths).tolist(), self.ends.tolist())
        texts = list(map(bytes.decode, map(self.content.__getitem__, spans)))
        return [text.replace('""', '"') for text in texts] if self.escaped else texts

    def coded(self) -> Coded:
        """Cells that hash to one slot of a table take the code of the last of them, if they are equal to it."""
        longest = int(self.lengths.max())
        if longest > MARGIN:
            return Coded.of(self.texts())
        words = [
            self._eight_bytes(back) & _LAST_BYTES[np.clip(self.lengths - back, 0, 8)]
            for back in range(0, max(longest, 1), 8)
        ]
        hashes = np.zeros(len(self), np.uint64)
        for word in words:
            hashes = ((hashes >> np.uint64(29)) ^ hashes ^ word) * _HASH_FACTOR
        slots = (hashes >> np.uint64(64 - _HASH_BITS)).view(np.int64)
        rows, table = np.arange(len(self)), np.empty(2**_HASH_BITS, np.int64)
        table[slots] = rows
        models = table[slots]
        for word in words:
            differs = word != word[models]
            models[differs] = rows[differs]
        distinct = np.flatnonzero(models == rows)
        names, codes = Coded.of(self.select(distinct).texts()), np.empty(len(self), np.int32)
        codes[distinct] = names.codes
        return Coded(names.names, codes[models])

    def bare_numbers(self, mark: str | None) -> Array:
        """Float64 for cells such as -12.5 or 1.25e+01, with `mark` as the decimal mark; NaN for all others."""
        everything = np.frombuffer(self.content, np.uint8)
        if everything[self.ends[0] - self.lengths[0]] == ord(" "):  # a space after each delimiter
            spaced = (everything.take(self.ends - self.lengths) == ord(" ")) & (self.lengths > 0)
            self = replace(self, lengths=self.lengths - spaced)
        numbers = self._decimals(mark)
        left = np.flatnonzero(np.isnan(numbers))
        for back in (4, 3, 2):  # where the e stands, from the end
            if len(left) > _FEW_CELLS:
                scientific = ((everything.take(self.ends[left] - back) | 0x20) == ord("e")) & (
                    self.lengths[left] > back
                )
                if len(rows := left[scientific]):
                    numbers[rows] = self.select(rows)._with_exponent(mark, back)
                    left = left[~scientific]
        return numbers

    def _with_exponent(self, mark: str | None, back: int) -> Array:
        numbers = replace(self, ends=self.ends - back, lengths=self.lengths - back)._decimals(mark)
        exponents = replace(self, lengths=np.full_like(self.lengths, back - 1))._decimals(None)
        usable = np.abs(exponents) <= _LARGEST_EXPONENT
        powers = _POWERS_OF_TEN.take(np.abs(np.where(usable, exponents, 0)).astype(np.intp))
        return np.where(usable, np.where(exponents < 0, numbers / powers, numbers * powers), np.nan)

    def _decimals(self, mark: str | None) -> Array:
        everything = np.frombuffer(self.content, np.uint8)
        first = everything.take(self.ends - self.lengths)
        negative = first == ord("-")
        sizes = np.minimum(self.lengths, _LONGEST_NUMBER + 2).astype(np.uint8) - (negative | (first == ord("+")))
        longest = min(max(int(sizes.max()), 1), _LONGEST_NUMBER)
        width = -(-longest // 8) * 8
        # (longest, cells), aligned at the cells' ends: row i holds each cell's byte that is places[i] from its end.
        windows = np.ndarray((len(everything) - width + 1,), f"V{width}", self.content, strides=(1,))
        characters = np.ascontiguousarray(windows[self.ends - width].view(np.uint8).reshape(-1, width).T[-longest:])
        places = np.arange(longest, dtype=np.uint8)[::-1, None]
        inside = places < sizes
        is_mark = ((characters == ord(mark or "\0")) & inside).view(np.uint8)
        values = characters - np.uint8(ord("0"))
        is_digit = ((values < 10) & inside).view(np.uint8)
        digits, marks = is_digit.sum(0, dtype=np.uint8), is_mark.sum(0, dtype=np.uint8)
        # Join neighbours into numbers of 2, 4 and 8 digits, each in the narrowest type. The mark counts as a 0.
        values *= is_digit
        for shift in (np.uint8(10), np.uint16(10**2), np.uint32(10**4)):
            odd = len(values) % 2  # pairs are counted from the end
            joined = values[1 - odd :: 2].astype(shift.dtype)
            joined[odd:] += values[odd::2] * shift
            values = joined
        numbers: Array = values[0].astype(np.float64)
        for value in values[1:]:
            numbers *= 1e8
            numbers += value
        if marks.any():  # 12.5 has become 1205: take out 9 * 12 * 10, and divide by 10
            scales = _POWERS_OF_TEN.take((is_mark * places).sum(0, dtype=np.uint8))
            numbers -= np.rint(numbers / (10 * scales)) * scales * (9 * marks)
            numbers /= scales
        numbers *= 1 - 2 * negative.view(np.int8)
        numbers[(digits + marks != sizes) | (marks > 1) | (digits == 0)] = np.nan
        return numbers

    def _eight_bytes(self, back: int) -> Array:
        """Those that end `back` bytes before each cell's end."""
        windows = np.ndarray((len(self.content) - 7,), "<u8", self.content, strides=(1,))
        return windows[self.ends - (back + 8)]


CellColumn = Strings | Spans


def cut_regular(text: str, delimiter: str, width: int) -> list[Spans] | None:
    """The columns of some lines; None unless each line is one row of `width` cells, quoted by the rules if at all."""
    if not delimiter.isascii() or delimiter == " ":
        return None
    if text.endswith(("\n\n", "\n\r\n")):
        text = text.rstrip("\r\n")
    content = b"".join([b"\0" * MARGIN, text.encode(errors="replace"), b"" if text.endswith("\n") else b"\n"])
    everything = np.frombuffer(content, np.uint8)
    newlines = everything == ord("\n")
    breaks = newlines | (everything == ord(delimiter))
    quoted, rows = b'"' in content, np.count_nonzero(newlines)
    ends, escaped = np.flatnonzero(breaks) if np.count_nonzero(breaks) == rows * width else _NOWHERE, False
    if quoted and not (len(ends) and _quotes_only_enclose(everything, ends)):
        ends, escaped = _outside_quotes(everything, breaks)
    if len(ends) != rows * width or not newlines[ends[width - 1 :: width]].all():
        return None
    ends = np.ascontiguousarray(ends.reshape(rows, width).T)  # (columns, rows)
    lengths = np.empty_like(ends)
    np.subtract(ends[1:], ends[:-1], out=lengths[1:])
    lengths[0] = ends[0] - np.append(MARGIN - 1, ends[-1, :-1])
    lengths -= 1
    if b"\r" in content:
        windows_ends = everything[ends[-1] - 1] == ord("\r")
        if np.count_nonzero(windows_ends) != np.count_nonzero(everything == ord("\r")):
            return None
        ends[-1] -= windows_ends
        lengths[-1] -= windows_ends
    if quoted:
        in_quotes = everything.take(ends - 1) == ord('"')
        ends -= in_quotes
        lengths -= 2 * in_quotes.view(np.int8)
    return [Spans(content, ends[place], lengths[place], escaped) for place in range(width)]


def _quotes_only_enclose(everything: Array, ends: Array) -> bool:
    """Whether every quote is the first or last byte of a cell that has both, so that these `ends` hold."""
    quoted = np.flatnonzero(everything.take(np.append(MARGIN, ends[:-1] + 1)) == ord('"'))
    lasts = ends.take(quoted) - 1
    lasts -= everything.take(lasts) == ord("\r")
    closed = (everything.take(lasts) == ord('"')) & (lasts > np.where(quoted, ends.take(quoted - 1) + 1, MARGIN))
    return bool(closed.all()) and 2 * len(quoted) == np.count_nonzero(everything == ord('"'))


def _outside_quotes(everything: Array, breaks: Array) -> tuple[Array, bool]:
    """Where cells end, or nowhere if a quote neither encloses a cell nor is doubled; and whether any is doubled."""
    is_quote = everything == ord('"')
    places = np.flatnonzero(breaks | is_quote)
    at_quote = is_quote.take(places)
    quotes = places.compress(at_quote)
    opening, closing = quotes[::2], quotes[1::2]
    if len(opening) != len(closing):
        return _NOWHERE, False
    doubled = is_quote.take(closing + 1)
    opens_cell = breaks.take(opening - 1) | is_quote.take(opening - 1) | (opening == MARGIN)
    closes_cell = breaks.take(closing + 1) | doubled | (everything.take(closing + 1) == ord("\r"))
    if not (opens_cell.all() and closes_cell.all()):
        return _NOWHERE, False
    return places.compress(~(np.bitwise_xor.accumulate(at_quote) | at_quote)), bool(doubled.any())
