"""Judges what each column of a table is good for, from its first rows."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from trainctl.core.wording import counted
from trainctl.data.spelling import iso_date, tidy
from trainctl.data.tables.numbers import Missing, is_number, survey_cells

_ID_WORDS = {"id", "uuid", "key", "index", "idx", "number", "no", "nr", "row", "unnamed"}
_CODE_WORDS = {"zip", "zipcode", "postcode", "code"}
_CLASS_WORDS = {"class", "label", "type", "category", "digit", "species", "group", "cluster"}
_AMOUNT_WORDS = {"quality", "score", "rating", "stars", "count", "age", "grade", "price", "amount", "number", "num"}
_SLASHED_DATE = re.compile(r"\d\d?[-/]\d\d?[-/]\d\d(\d\d)?")
_STAND_INS = re.compile(r"[-–.*]+|#.*|none|nil|missing|unknown|n\.?[ad]\.?|-?inf(inity)?", re.IGNORECASE)
_MOST_CATEGORIES = 200
_FEW_VALUES = 20


@dataclass(frozen=True)
class Verdict:
    use: Literal["feature", "categorical", "text", "id", "ignore"]
    reason: str = ""


class Profile:
    def __init__(self, name: str, cells: list[str], missing: Missing) -> None:
        self.name, self.rows = name, len(cells)
        self.values = [cell.strip() for cell in cells if not missing.among_numbers(cell)]
        self.counts = Counter(map(tidy, self.values))
        survey = survey_cells(name, self.values[:: len(self.values) // 2000 + 1])
        self.numeric = survey.numeric_share >= 0.5
        strays = {cell for cell in set(self.values) if not is_number(cell, survey.unit)} if self.numeric else set()
        self.stand_ins = sorted(filter(_STAND_INS.fullmatch, strays))  # that mean "no value"
        self.strays = strays.difference(self.stand_ins)
        self._words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
        self._whole = all(value.removeprefix("-").isdecimal() for value in self.counts.keys() - set(self.stand_ins))

    def holds_classes(self) -> bool:
        """As a target. A few whole numbers from 0 or 1 are codes, unless the column's name speaks of an amount."""
        distinct = len(self.counts)
        if not self.numeric or distinct <= 2 or (self.strays and distinct <= _FEW_VALUES):
            return True
        if not self._whole or _AMOUNT_WORDS.intersection(self._words):
            return False
        if _CLASS_WORDS.intersection(self._words):
            return distinct <= self.rows / 4
        codes = ({str(first + code) for code in range(distinct)} for first in (0, 1, -1))
        return distinct <= _FEW_VALUES and set(self.counts) in codes

    def verdict(self) -> Verdict:
        distinct, filled = len(self.counts), len(self.values)
        repeats = filled / max(distinct, 1)
        if not filled:
            return Verdict("ignore", "empty")
        if distinct == 1 and (filled == self.rows or self.numeric):
            return Verdict("ignore", "the same in every row")
        if 2 * sum(map(_is_date, self.values[:200])) > len(self.values[:200]):
            return Verdict("ignore", "dates")
        named_id = bool(self._words) and self._words[-1] in _ID_WORDS and distinct > _FEW_VALUES
        if self.numeric and not self.strays:
            if self._whole and distinct == self.rows > _FEW_VALUES and self._counts_rows():
                return Verdict("ignore", "numbers the rows")
            if not (self._whole and (named_id or _CODE_WORDS.intersection(self._words))):
                return Verdict("feature")
        elif not self.numeric and sum(len(value.split()) for value in self.values[:500]) >= 3 * len(self.values[:500]):
            if 2 * filled < self.rows:
                return Verdict("ignore", f"free text, in only {counted(filled, 'row')}")
            if distinct > _FEW_VALUES and repeats < 4:
                return Verdict("text")
        if (distinct <= _FEW_VALUES and repeats > 1) or (distinct <= _MOST_CATEGORIES and repeats >= 5):
            return Verdict("categorical" if self.numeric else "feature")
        if repeats >= 5:
            return Verdict("id")
        if self.strays and len(self.strays) < 0.05 * distinct:
            return Verdict("feature")  # training names the line of each stray word, which is better mended than hidden
        return Verdict("ignore", f"{counted(distinct, 'distinct value')} in {counted(self.rows, 'row')}, like an id")

    def _counts_rows(self) -> bool:
        numbers = [int(value) for value in self.counts if len(value) < 19 and value not in self.stand_ins]
        return bool(numbers) and numbers == list(range(numbers[0], numbers[0] + self.rows))


def _is_date(value: str) -> bool:
    day = re.split(r"[T ](?=\d\d?:)", value[:40])[0]
    return bool(iso_date(day) or _SLASHED_DATE.fullmatch(day))
