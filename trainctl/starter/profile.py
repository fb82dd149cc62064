"""What one column of a table holds."""

import functools
import re
from collections import Counter

import numpy as np

from trainctl.data.formats.table.cells import Cells, select, texts, to_numpy
from trainctl.data.formats.table.numeric import plain_numbers
from trainctl.data.layout import MISSING_VALUES, Role
from trainctl.data.numbers import Missing, number_in, surveyed
from trainctl.data.spelling import NESTED

MISSING = Missing(MISSING_VALUES)
FEW_VALUES = 20
_SAMPLED_CELLS = 2000
_NUMBER = r"[-+]?\d[\d.,]*"
_WITH_UNIT = re.compile(rf"{_NUMBER} ?([^\d\s.,:/+-]\D{{0,14}})|(\D{{1,4}}) {_NUMBER}")


class Profile:
    def __init__(self, name: str, cells: Cells) -> None:
        found = cells.dictionary_encode("encode")
        distinct, codes = found.dictionary, to_numpy(found.indices, np.int32)
        self._distinct = distinct
        others = np.flatnonzero(np.isnan(plain_numbers(distinct, ".")))
        words = dict(zip(others.tolist(), map(str.strip, texts(select(distinct, others))), strict=True))
        gaps = [code for code, word in words.items() if MISSING.among_numbers(word)]
        self.name, self.rows, self.present = name, len(codes), ~np.isin(codes, gaps)
        self.name_words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
        self.words = set(words.values())  # all cells but plain numbers
        self.is_nested = any(word.startswith(NESTED) for word in words.values())
        filled = np.flatnonzero(self.present)
        self.filled = len(filled)
        self.sample = [cell.strip() for cell in texts(select(cells, filled[:: len(filled) // _SAMPLED_CELLS + 1]))]
        self.units = Counter(found[1] or found[2] for found in map(_WITH_UNIT.fullmatch, self.sample) if found)
        unit, count = (self.units.most_common(1) or [("", 0)])[0]
        is_usual = count >= 0.9 * len(self.sample) and len(set(self.sample)) > FEW_VALUES / 2
        self.role, share = surveyed(Role(name, "number", unit=unit if is_usual else ""), self.sample)
        has_placeholders = len(distinct) - len(words) > FEW_VALUES and len(words) - len(gaps) <= 3  # in most rows, even
        self.is_numeric = share >= 0.5 or has_placeholders
        self.strays: list[str] = []  # in a column of numbers
        self.keys = np.where(self.present, codes, np.nan)  # of each row: its number, or else its cell's code
        if self.is_numeric:
            numbers = plain_numbers(distinct, mark := self.role.decimal or ".")
            left = np.setdiff1d(np.flatnonzero(np.isnan(numbers)), gaps)
            for code, cell in zip(left.tolist(), texts(select(distinct, left)), strict=True):
                try:
                    numbers[code] = number_in(cell, self.role, mark)
                except ValueError:
                    self.strays.append(cell.strip())
            self.keys = numbers[codes]
        self.values = np.unique(self.keys[~np.isnan(self.keys)])
        self.distinct = len(self.values) + len(self.strays)
        self.repeats = self.filled / max(self.distinct, 1)
        self.is_whole = self.is_numeric and not self.role.unit and bool((self.values == np.floor(self.values)).all())
        self.has_leading_zeros = self.is_whole and any(re.fullmatch(r"0\d+", cell) for cell in self.sample)

    def cells(self) -> list[str]:
        """Each distinct one that is not missing."""
        return [cell.strip() for cell in texts(self._distinct) if not MISSING.among_numbers(cell)]

    def is_named(self, words: set[str]) -> bool:
        return not words.isdisjoint(self.name_words)

    @functools.cached_property
    def sentinel(self) -> int | None:
        """A number such as -999 that recurs far below the others, as instruments write for no reading."""
        if not self.is_numeric or len(self.values) <= FEW_VALUES / 2:
            return None
        lowest, second, highest = self.values[[0, 1, -1]].tolist()
        stands_apart = lowest <= -9 and second > lowest / 4 and second - lowest > (highest - second) / 10
        recurs = np.count_nonzero(self.keys == lowest) >= 3
        return int(lowest) if stands_apart and recurs and lowest.is_integer() and not self.role.unit else None
