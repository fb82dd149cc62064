"""A column of categories, one-hot; and a column of ids, for an embedding."""

import functools
import itertools
import logging
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.examples import Column
from trainctl.core.wording import counted, listed, quoted
from trainctl.data.batch import Origin, Strings
from trainctl.data.dates import iso_date, parse
from trainctl.data.encoders.base import Encoder, Fitting, Remarks
from trainctl.data.encoders.text import commonest
from trainctl.data.sources.base import Source
from trainctl.data.spelling import (
    NESTED,
    NESTED_ADVICE,
    TRUTHS,
    Missing,
    by_value,
    cell_text,
    loose,
    respellings,
    sorted_names,
    tidy,
    unique_places,
)

UNSEEN = -1
log = logging.getLogger("trainctl")


def names_in(cells: Any, column: str, origin: Origin, source: Source, takes_lists: bool = False) -> Strings:
    """A name for each cell, as it is written."""
    if isinstance(cells, list):
        names = Strings.of(map(cell_text, cells))
    else:
        from trainctl.data.cells import strings

        names = strings(cells)
    if (
        isinstance(cells, list)
        and source.names_truths_in_lower_case
        and any(cell is True or cell is False for cell in cells)
    ):
        names = names.renamed(lambda name: name.lower() if name in ("True", "False") else name)
    for code, name in enumerate(names.names if isinstance(cells, list) and not takes_lists else ()):
        if name.startswith(NESTED):
            where = origin[names.first_example_with(code)]
            if source.request.reading.format == "lines":
                raise DataError(
                    f"{where} has several labels. To learn sets of labels, train with `loss: sigmoid_cross_entropy`."
                )
            raise DataError(f"{where}, column {quoted(column)} contains {NESTED_ADVICE}.")
    return names


class Places(dict[str, int]):
    """The place of each name in a list. Any other is looked for by its value, and then gets `unknown`."""

    def __init__(self, names: list[str], unknown: int) -> None:
        super().__init__(zip(names, itertools.count()))
        self._names, self._unknown = names, unknown

    @functools.cached_property
    def _by_value(self) -> dict[str, int]:
        """If all are such as Y and N, True and 1 are one of them."""
        are_truths = all(name.lower() in TRUTHS for name in self._names if name)
        return unique_places(str(int(TRUTHS[n.lower()])) if are_truths and n else by_value(n) for n in self._names)

    def __missing__(self, name: str) -> int:
        return self._by_value.get(by_value(name), self._unknown)


class _Names(Encoder, frozen=True, kw_only=True):
    keeps_digits: bool = False  # training had strings such as "250" and "250.0", which stay apart

    def read(self, cells: Any, origin: Origin, source: Source) -> Strings:
        return names_in(cells, self.column, origin, source).renamed(functools.partial(self.name_of, source.missing))

    def name_of(self, missing: Missing, cell: str) -> str:
        """ "" is missing."""
        return "" if missing.among_words(cell) else tidy(cell, self.keeps_digits)

    def _tell_of_unseen(self, count: Any, what: str, origin: Origin, remarks: Remarks) -> None:
        where = f"{origin.path}, column {quoted(self.column)}"
        remarks.add(self.column, "unseen", count, lambda n: f"{where}: {counted(n, 'row')} with {what}.")


class SeriesEncoder(Encoder, frozen=True, kw_only=True, tag="series"):
    """Names that tell a forecast's series apart. None is missing, since NA may well be a region."""

    def read(self, cells: Any, origin: Origin, source: Source) -> Strings:
        return names_in(cells, self.column, origin, source).renamed(tidy)


class CategoryEncoder(_Names, frozen=True, kw_only=True, tag="category"):
    categories: list[str] = []

    @property
    def width(self) -> int:
        return len(self.categories)

    def fit(self, values: Strings, fitting: Fitting) -> Self | None:
        if all(iso_date(name) for name in values.names if name):
            values = values.renamed(lambda name: iso_date(name) or "")
        counts = values.counts(fitting.rows).tolist()
        if slips := respellings(values.names, counts)[0]:
            log.info("Column %s: %s read as %s.", quoted(self.column), listed(slips, 3), listed(slips.values(), 3))
        names = {name for name, count in zip(values.names, counts, strict=True) if count and name not in slips}
        if len(names) > max(50, len(fitting.rows) / 2):
            log.warning(
                "Column %s has %s in %s, too many to learn from. Consider `ignore`, `text_columns` or `id_columns`.",
                *(quoted(self.column), counted(len(names), "distinct value"), counted(len(fitting.rows), "row")),
            )
        return None if names == {""} else replace(self, categories=sorted_names(names - {""}) + [""] * ("" in names))

    @functools.cached_property
    def _places(self) -> Places:
        return Places(self.categories, UNSEEN)

    @functools.cached_property
    def _near(self) -> tuple[dict[str, int], dict[str, int]]:
        """By a loose spelling, and by date if all are dates."""
        are_dates = all(iso_date(name) for name in self.categories if name)
        dates = unique_places(iso_date(name) or "" for name in self.categories) if are_dates else {}
        return unique_places(map(loose, self.categories)), dates

    def place_of(self, name: str) -> int:
        if name in self._places:
            return self._places[name]
        spelled, dates = self._near
        if dates and name:
            return dates.get(iso_date(name) or "?", UNSEEN)
        return spelled.get(loose(name), self._places[name])

    def transform(self, values: Strings, origin: Origin, remarks: Remarks) -> Array:
        """Each row's place among the categories, or UNSEEN."""
        places = values.look_up(self.place_of)
        if places.min() > UNSEEN:
            return places
        rows = np.flatnonzero(places == UNSEEN)
        for code in np.unique(values.codes[rows]).tolist() if self._near[1] else ():
            if not iso_date(name := values.names[code]) and (parse(name, True) or parse(name, False)):
                raise DataError(
                    f"{origin[values.first_example_with(code)]}, column {quoted(self.column)}: cannot tell which "
                    f"date {quoted(name)} is. Write dates as the training data did, such as 2024-01-31."
                )
        first = quoted(name) if (name := values.names[values.codes[rows[0]]]) else "a missing value"
        what = f"a category not seen in training, such as {first}, read as all zeros"
        self._tell_of_unseen(len(rows), what, origin, remarks)
        return places

    def parts(self, values: Strings, origin: Origin, remarks: Remarks) -> list[tuple[Any, ...]]:
        return [(self.transform(values, origin, remarks), self.width)]

    def show(self, features: Array) -> str:
        return (self.categories[int(features.argmax())] or "(missing)") if features.any() else "(unseen)"


class IdEncoder(_Names, frozen=True, kw_only=True, tag="id"):
    """`vocabulary[i]` has the id i. Id 0 stands for any other."""

    vocabulary: list[str] = []

    def fit(self, values: Strings, fitting: Fitting) -> Self:
        return replace(self, vocabulary=commonest(values, fitting, usual_min_count=1))

    @functools.cached_property
    def ids(self) -> Places:
        return Places(self.vocabulary, 0)

    def transform(self, values: Strings, origin: Origin, remarks: Remarks) -> Column:
        ids = values.look_up(self.ids.__getitem__)
        if remarks.is_new_file:
            self._tell_of_unseen(np.count_nonzero(ids == 0), "an id not seen in training", origin, remarks)
        return values.as_column(ids, len(self.vocabulary))

    def spelled(self, ids: list[int]) -> list[str]:
        return [self.vocabulary[number] for number in ids]

    def decode(self, ids: list[int]) -> str:
        return " ".join(self.spelled(ids))
