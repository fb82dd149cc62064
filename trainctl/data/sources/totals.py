"""Finds the row of sums, and any rows such as means below it, that end a table."""

import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from trainctl.core.arrays import Array
from trainctl.data.cells import Cells, python_values, texts
from trainctl.data.numbers import numeral
from trainctl.data.sources.tables import Rows

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt|totaal|totale", re.IGNORECASE)
_MAYBE_TOTAL = re.compile(r"|all|overall|totals? .{1,30}", re.IGNORECASE)
_STATISTIC = re.compile(r"(average|avg|mean|median|min|max|count):?", re.IGNORECASE)
_COMPARED_ROWS = 200


def rows_of_totals(last: Rows, whole: Callable[[], Iterable[Rows]], by_sums: bool) -> int:
    """How many of the `last` batch's rows they are. Without `by_sums`, the name of the very last decides."""
    columns, origin = last
    firsts = [cell.strip() for cell in texts(columns[0][-5:])]
    count = 1 + by_sums * len(list(itertools.takewhile(_STATISTIC.fullmatch, reversed(firsts))))
    if count > len(firsts):
        return 0
    is_named = bool(_TOTAL.fullmatch(firsts[-count]))
    if not is_named and not (by_sums and _MAYBE_TOTAL.fullmatch(firsts[-count])):
        return 0
    cells = [texts(column[-count:])[0].strip("-\u2013 ") for column in columns]
    filled = [place for place, cell in enumerate(cells) if place and cell and not _TOTAL.fullmatch(cell)]
    totals = np.array([_amounts(columns[place][-count:])[0] for place in filled])
    if not filled or np.isnan(totals).all(axis=1).any():
        return 0
    if not is_named:  # adding up takes long, and most sums stand out
        nearby = [np.nanmax(np.abs(_amounts(columns[place][-_COMPARED_ROWS:-count])), initial=0) for place in filled]
        if np.mean(np.nanmax(np.abs(totals), axis=1) > nearby) <= 0.5:
            return 0
    sums, above = np.zeros_like(totals), 0
    for batch, rows in whole():
        above += (own := int(np.count_nonzero(rows.lines < origin.lines[-count])))
        sums += [np.nansum(_amounts(batch[place][:own]), axis=0) for place in filled]
    are_sums = (np.isclose(totals, sums, rtol=2e-3, atol=0) & (totals != 0)).any(axis=1)  # or are rounded
    return count if above > 1 and ((are_sums.any() or not by_sums) if is_named else are_sums.all()) else 0


def _amounts(cells: Cells) -> Array:
    """(N, 2): with either decimal mark, or NaN."""

    def pair(cell: Any) -> tuple[float, float]:
        if type(cell) in (int, float):
            return cell, cell
        values = found.values if isinstance(cell, str) and (found := numeral(cell)) else {}
        return values.get(".", math.nan), values.get(",", math.nan)

    return np.array(list(map(pair, python_values(cells))), np.float64).reshape(-1, 2)
