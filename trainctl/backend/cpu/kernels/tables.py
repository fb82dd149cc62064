"""Loading a large table: the cells and numbers of its text, and its rows of features."""

import math
from typing import Any

from llvmlite import ir
from numba import types

from trainctl.backend.jit.pointers import (
    INT32,
    WORD,
    Bytes,
    Doubles,
    Floats,
    Int32s,
    Ints,
    address,
    count_ones,
    doubles_at,
    floats_at,
    primitive,
    trailing_zeros,
)

_LINE_FEED, _MINUS, _ZERO = b"\n-0"
_MOST_DIGITS = 15  # a float64 holds them exactly, as it does the power of ten, so one division rounds correctly
_LONGEST_GAP = 4  # letters of a word that may stand for a missing number, as NA and null do
_CACHED_ROWS, _CACHED_FEATURES = 64, 2**13
_SEEN = 16  # bytes at once. No branch then depends on the length of a number, which cannot be predicted
_BYTES = ir.VectorType(ir.IntType(8), _SEEN)


def _repeated(builder: Any, byte: Any) -> Any:
    first = ir.VectorType(INT32, _SEEN)(None)
    return builder.shuffle_vector(builder.insert_element(_BYTES(None), byte, WORD(0)), _BYTES(None), first)


def _load(builder: Any, place: Any) -> Any:
    return builder.load(builder.inttoptr(place, _BYTES.as_pointer()), align=1, typ=_BYTES)


@primitive(types.int64, types.int64, types.uint8, types.uint8)
def _among(builder: Any, place: Any, low: Any, count: Any) -> Any:
    """A bit for each of the bytes at this address: whether it is one of the `count` from `low` on."""
    above = builder.sub(_load(builder, place), _repeated(builder, low))
    flags = builder.icmp_unsigned("<", above, _repeated(builder, count))
    return builder.zext(builder.bitcast(flags, ir.IntType(_SEEN)), WORD)


@primitive(types.int64, types.int64, types.uint8, types.uint8)
def _digits_before(builder: Any, end: Any, count: Any, unbroken: Any) -> Any:
    """The value of `count` digits. One byte stands between the last `unbroken` of them and the others."""

    def last(count: Any, chosen: Any, others: Any) -> Any:
        from_the_end = _BYTES(list(range(_SEEN))[::-1])
        return builder.select(builder.icmp_signed("<", from_the_end, _repeated(builder, count)), chosen, others)

    late, early = (_load(builder, builder.sub(end, WORD(_SEEN + moved))) for moved in (0, 1))
    values = last(count, builder.sub(last(unbroken, late, early), _BYTES([_ZERO] * _SEEN)), _BYTES(None))
    for digits in (1, 2, 4):  # in each value, before it is joined with its neighbour
        lanes = _SEEN // (2 * digits)
        pairs = builder.bitcast(values, kind := ir.VectorType(ir.IntType(16 * digits), lanes))
        high = builder.mul(builder.and_(pairs, kind([256**digits - 1] * lanes)), kind([10**digits] * lanes))
        values = builder.add(high, builder.lshr(pairs, kind([8 * digits] * lanes)))
    high, low = (builder.extract_element(values, WORD(place)) for place in (0, 1))
    return builder.add(builder.mul(high, WORD(10**8)), low)


@primitive(types.CPointer(types.int32), types.int64)
def _int32s_at(builder: Any, place: Any) -> Any:
    return builder.inttoptr(place, INT32.as_pointer())


def split(count: Ints, ends: Int32s, most: int, text: Bytes, size: int, delimiter: int) -> None:
    """Where each cell ends. It stops once there are more than `most`; `ends` has room for 32 beyond those."""
    at, found = 0, 0
    while at + _SEEN <= size and found <= most:
        bits = _among(address(text + at), delimiter, 1) | _among(address(text + at), _LINE_FEED, 1)
        target, found = ends + found, found + count_ones(bits)
        while bits:
            for place in range(3):  # more than there may be, for a loop that seldom goes round again
                target[place], bits = at + trailing_zeros(bits), bits & bits - 1
            target = target + 3
        at += _SEEN
    while at < size and found <= most:
        ends[found] = at
        found += text[at] == delimiter or text[at] == _LINE_FEED
        at += 1
    count[0] = found


def parse(
    numbers: Doubles,
    found: Bytes,
    ends: Int32s,
    rows: int,
    width: int,
    text: Bytes,
    head: Bytes,
    mark: int,
    tens: Doubles,
) -> None:
    """Each column's numbers, as long as its cells are like -12.5, or are empty or short words, which give NaN.

    numbers: (width, rows). found: (width), with the bit 1 for any other cell, 2 for a decimal mark, 4 for one that
    cannot separate thousands, and 8 for a short word. ends: (rows, width), after a -1. `head` is the text's first 17
    bytes, with 17 before them. tens: (2, 16), the powers of ten and their negatives.
    """
    for row in range(rows):
        for column in range(width):
            if found[column] & 1:
                continue
            start, end = ends[row * width + column - 1] + 1, ends[row * width + column]
            sign = int(text[start] == _MINUS)
            size, after = end - start - sign, address(text if end > _SEEN else head + _SEEN + 1) + end
            if size == 0 or size > _SEEN or not 0 <= text[start + sign] - _ZERO <= 9:
                numbers[column * rows + row] = math.nan
                found[column] |= 1 if size > _LONGEST_GAP else 8 * (end > start)
                continue
            others = (_among(after - _SEEN, _ZERO, 10) ^ 0xFFFF) >> _SEEN - size  # a bit for each byte after the sign
            if others:
                whole = trailing_zeros(others)
                decimals, first = size - whole - 1, text + start + sign
                is_other = (others != 1 << whole) | (first[whole] != mark) | (decimals == 0)
                found[column] |= is_other + 2 + 4 * ((decimals != 3) | (whole > 3) | (first[0] == _ZERO))
                digits = _digits_before(after, size - 1, decimals)
            else:
                found[column] |= size > _MOST_DIGITS
                decimals, digits = 0, _digits_before(after, size, size)
            numbers[column * rows + row] = digits / tens[16 * sign + decimals]


def gather(cells: Bytes, offsets: Int32s, text: Bytes, starts: Int32s, rows: int) -> None:
    """Copies a column's cells, which begin at `starts`, to `offsets`."""
    for row in range(rows):
        source, target = text + starts[row], cells + offsets[row]
        for at in range(offsets[row + 1] - offsets[row]):
            target[at] = source[at]


def fill(is_infinite: Ints, matrix: Floats, rows: int, width: int, parts: Ints, scales: Doubles, count: int) -> None:
    """Writes `count` columns into the zeros of matrix, (rows, width).

    parts: (count, 4), each one's address as floats, as places of a 1 or as doubles, and then its place in a row.
    scales: (count, 3), for doubles: the mean, the std and the value for NaN.
    """
    step = max(_CACHED_FEATURES // width, _CACHED_ROWS)
    for start in range(0, rows, step):
        for part in range(count):
            floats, places, doubles = parts[4 * part], parts[4 * part + 1], parts[4 * part + 2]
            block, target = range(start, min(start + step, rows)), matrix + parts[4 * part + 3]
            if floats:
                for row in block:
                    target[row * width] = floats_at(floats)[row]
            elif places:
                for row in block:
                    place = _int32s_at(places)[row]
                    target[row * width + max(place, 0)] = place >= 0
            else:
                mean, std, missing = scales[3 * part], scales[3 * part + 1], scales[3 * part + 2]
                for row in block:
                    value = (doubles_at(doubles)[row] - mean) / std
                    target[row * width] = value if value == value else missing
                    if math.isinf(target[row * width]):
                        is_infinite[0] = 1
