"""Finding a category or an id in ONNX, however it is spelled. Standard operators cannot rewrite a string, so the graph
holds tables and patterns of spellings. The encoder itself says what each of them means.
"""

import datetime as dt
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from trainctl.data.batch import Origin
from trainctl.data.dates import iso_date
from trainctl.data.encoders.base import Remarks
from trainctl.data.encoders.category import UNSEEN, CategoryEncoder, IdEncoder
from trainctl.data.sources.arrays import MemoryArrays
from trainctl.data.sources.base import Reading, Request
from trainctl.data.spelling import TRUTHS, Missing, by_value, loose
from trainctl.interop.onnx.builder import Builder

Ask = Callable[[Iterable[str]], dict[str, int]]
_NOT_FOUND = -2
_WHOLE = r"(?:[0-9]{1,18}|-[1-9][0-9]{0,17})(?:\.0+|,00?)?|-?[1-9][0-9]{0,17}\."
_SCIENTIFIC = r"-?[0-9](?:\.[0-9]+)?[eE]\+0[0-9]"
_SPACE = r"[\s\v\x{85}\pZ]"
_OTHER_SPACES = "\t\n\r\u00a0\u3000"
_KEYS_AT_ONCE = 63  # with more, a pattern could pass a runtime's limit on its size
_OTHER_WIDTH = {unicodedata.normalize("NFKC", chr(code)): chr(code) for code in range(0xFF01, 0xFFA0)}
_LOOK_ALIKES = _OTHER_WIDTH | {"'": "\uff07\u2019", "-": "\uff0d\u2013"}
_FOLDED_TO_TWO = {letter.casefold(): letter for letter in "ßİ"}
_DAYS = ["%Y-%m-%d", "%Y%m%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%d-%b-%Y", "%d %b %Y"]
_DAYS += ["%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y"]
_CLOCKS = ("", " %H:%M", " %H:%M:%S", "T%H:%M", "T%H:%M:%S")


def places(graph: Builder, encoder: CategoryEncoder | IdEncoder, reading: Reading) -> str:
    """Declares the column's input, and gives int64 (N): each one's id, or its place among the categories."""
    source = MemoryArrays("", {}, Request(reading, labels=False))

    def ask(spellings: Iterable[str]) -> dict[str, int]:
        if not (cells := sorted(set(spellings))):
            return {}
        origin = Origin.of_examples("", len(cells))
        found = encoder.transform(encoder.read(cells, origin, source), origin, Remarks())
        return dict(zip(cells, (found if isinstance(found, np.ndarray) else found.values).tolist(), strict=True))

    graph.scope, is_category = encoder.column, isinstance(encoder, CategoryEncoder)
    names = encoder.categories if isinstance(encoder, CategoryEncoder) else encoder.vocabulary
    written, unknown = graph.input(encoder.column, object, ["batch"]), UNSEEN if is_category else 0
    spellings = (own for name in names for own in _spellings(name, is_category))
    table = ask([*Missing(reading.missing_values).spellings, *spellings, *_truths(names)])

    def search() -> str:
        cells = _stripped(graph, written)
        others = [*_by_number(graph, cells, names, ask), *(_loosely(graph, cells, names, ask) if is_category else ())]
        other = graph.op("Max", *others, graph.integers(unknown))  # each is UNSEEN where it finds nothing
        listed = graph.look_up(cells, table, _NOT_FOUND)
        return graph.op("Where", graph.op("Equal", listed, graph.integers(_NOT_FOUND)), other, listed)

    found = graph.look_up(written, table, _NOT_FOUND)
    lacks_some = graph.op("Equal", graph.op("ReduceMin", found), graph.integers(_NOT_FOUND))
    return graph.either(lacks_some, search, lambda: found, np.int64)


def _stripped(graph: Builder, cells: str) -> str:
    """A split strips plain spaces. Any other kind is split at, where that leaves just one part that is not blank."""

    def without_others() -> str:
        rest = cells
        for space in _OTHER_SPACES:
            parts = _parts(graph, rest, delimiter=space)
            filled = graph.cast(graph.op("Not", graph.op("RegexFullMatch", parts, pattern=f"{_SPACE}*")), np.int64)
            count = graph.op("ReduceSum", filled, axes=[1], keepdims=0)
            only = graph.op("GatherND", parts, graph.op("ArgMax", filled, axis=1), batch_dims=1)
            rest = graph.op("Where", graph.op("Less", count, graph.integers(2)), only, rest)
        return rest

    has_others = graph.op("RegexFullMatch", cells, pattern=f"(?s).*[{_OTHER_SPACES}].*")
    some_have = graph.cast(graph.op("ReduceMax", graph.cast(has_others, np.int64)), np.bool_)
    return _first_part(graph, graph.either(some_have, without_others, lambda: cells, object), maxsplit=0)


def _parts(graph: Builder, cells: str, **how: Any) -> str:
    """(N, parts), with a blank at the end, since a split of only blanks gives no column at all."""
    blanks = graph.column(graph.op("Expand", graph.text(""), graph.op("Shape", cells)))
    return graph.op("Concat", graph.op("StringSplit", cells, others=1, **how), blanks, axis=1)


def _first_part(graph: Builder, cells: str, **how: Any) -> str:
    return graph.op("Gather", _parts(graph, cells, **how), graph.integers(0), axis=1)


def _spellings(name: str, is_category: bool) -> Iterator[str]:
    yield from (name, unicodedata.normalize("NFD", name), name.replace(" ", "\u00a0"))
    if re.fullmatch(r"-?\d+[.,]\d+", name):
        short = by_value(name.replace(",", "."))
        padded = [short, *(f"{short}{'.' * ('.' not in short)}{'0' * count}" for count in range(1, 7))]
        yield from (own.replace(".", mark) for own in padded for mark in ".,")
    if is_category:  # a short name has no pattern
        other_width = "".join(_OTHER_WIDTH.get(own, own) for own in unicodedata.normalize("NFD", name))
        yield from (other_width, unicodedata.normalize("NFKC", name))
    if is_category and (written := iso_date(name)):
        date = dt.datetime.fromisoformat(written)
        quarters = [own.format(date.year, (date.month + 2) // 3) for own in ("{}Q{}", "{}-Q{}", "{} Q{}", "Q{1} {0}")]
        for text in (*(date.strftime(day + clock) for day in _DAYS for clock in _CLOCKS), *quarters):
            yield from (own for own in (text, re.sub(r"(?<![\d:])0", "", text)) if iso_date(own) == written)


def _truths(names: list[str]) -> list[str]:
    if not any(name.lower() in TRUTHS or by_value(name) in ("0", "1") for name in names):
        return []
    return ["0", "1", "0.0", "1.0", *(spell(word) for word in TRUTHS for spell in (str.lower, str.upper, str.title))]


def _by_number(graph: Builder, cells: str, names: list[str], ask: Ask) -> Iterator[str]:
    """007, 7.0, 7,00 and 7e+00 are 7."""
    numbers = {int(re.split("[.,]", name)[0]) for name in names if re.fullmatch(_WHOLE, name)}
    if not (table := {int(cell[:-2]): place for cell, place in ask(f"{number}.0" for number in numbers).items()}):
        return
    is_plain, is_scientific = (graph.op("RegexFullMatch", cells, pattern=own) for own in (_WHOLE, _SCIENTIFIC))
    digits = graph.op("Where", is_plain, cells, graph.text("0"))
    for mark in ".,":
        digits = _first_part(graph, digits, delimiter=mark)
    value = graph.cast(graph.op("Where", is_scientific, cells, graph.text("0.5")), np.float64)
    number = graph.op("Where", is_plain, graph.cast(digits, np.int64), graph.cast(value, np.int64))
    is_whole = graph.op("Or", is_plain, graph.op("Equal", graph.op("Floor", value), value))
    yield graph.op("Where", is_whole, graph.look_up(number, table, UNSEEN), graph.integers(UNSEEN))


def _loosely(graph: Builder, cells: str, names: list[str], ask: Ask) -> Iterator[str]:
    """As `spelling.loose` compares. A cell fits one key at most, so each pattern gives a bit of that key's number."""
    dotted = ask(f"{key}." for key in map(loose, names) if loose(f"{key}.") == key)
    keys = [(_pattern(cell[:-1]), place) for cell, place in dotted.items() if place != UNSEEN]
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        numbered, bits = dict(enumerate(keys[start : start + _KEYS_AT_ONCE], 1)), []
        for bit in (1 << power for power in range(len(numbered).bit_length())):
            chosen = "|".join(pattern for number, (pattern, _) in numbered.items() if number & bit)
            fits = graph.op("RegexFullMatch", cells, pattern=f"(?i){_SPACE}*(?:{chosen}){_SPACE}*")
            bits.append(graph.op("Where", fits, graph.integers(bit), graph.integers(0)))
        total = functools.reduce(functools.partial(graph.op, "Add"), bits)
        yield graph.look_up(total, {number: place for number, (_, place) in numbered.items()}, UNSEEN)


def _pattern(key: str) -> str:
    """In RE2's syntax, for any letter case."""

    def letter(own: str) -> str:
        return "[" + "".join(c if c.isalnum() else rf"\x{{{ord(c):x}}}" for c in own + _LOOK_ALIKES.get(own, "")) + "]"

    def composed_or_not(own: str) -> str:
        whole, parts = _FOLDED_TO_TWO.get(own, own), unicodedata.normalize("NFD", own)
        return letter(own) if parts == whole else f"(?:{letter(whole)}|{''.join(map(letter, parts))})"

    units = re.findall("|".join([*_FOLDED_TO_TWO, "."]), key)
    words = "".join(f"{_SPACE}+" if own == " " else composed_or_not(own) for own in units)
    return f"{words}(?:{_SPACE}*{letter('.')}){'?' * (not key.endswith('.'))}"
