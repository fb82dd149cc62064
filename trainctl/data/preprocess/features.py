"""A table's columns as one vector: numbers standardised, and categories one-hot."""

import functools
import logging
import math
from collections.abc import Collection, Sequence

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.threads import map_in_two
from trainctl.core.wording import counted, listed, quoted
from trainctl.data import limits
from trainctl.data.clock import DAY, written
from trainctl.data.preprocess.calendar import VALUES_PER_CYCLE, Cycle, cycle_features, varying_cycles
from trainctl.data.raw import Coded, Raw
from trainctl.data.spelling import ISO_DATE, iso_date, loose, respellings, sorted_names, unpadded, unpadded_places

_VALUES_AT_ONCE = 2**19  # of the matrix, so that they stay in cache while each column is written
_UNSEEN = -1
log = logging.getLogger("trainctl")


class Feature(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """A numeric column, or with `categories` a one-hot one, in which "" stands for a missing value."""

    column: str
    mean: float = 0.0
    std: float = 1.0
    categories: list[str] | None = None
    extremes: tuple[float, float] | None = None
    typical: float = 0.0  # the median size of the numbers that are not zero
    cycles: list[Cycle] | None = None  # of a date, whose number is its trend: its places in these follow

    @property
    def kind(self) -> str:
        return "category" if self.categories is not None else "number" if self.cycles is None else "date"

    @property
    def width(self) -> int:
        return 1 + VALUES_PER_CYCLE * len(self.cycles or ()) if self.categories is None else len(self.categories)

    @functools.cached_property
    def _places(self) -> tuple[dict[str, int], dict[str, int]]:
        exact = {name: place for place, name in enumerate(self.categories or ())}
        near = {loose(name): place for name, place in exact.items()}
        return exact, near | unpadded_places(self.categories or ())

    @functools.cached_property
    def holds_dates(self) -> bool:
        return any(names := self.categories or ()) and all(ISO_DATE.fullmatch(name) for name in names if name)

    def place_of(self, value: str) -> int:
        exact, near = self._places
        if value in exact:
            return exact[value]
        return near.get((self.holds_dates and iso_date(value)) or loose(unpadded(value)), _UNSEEN)

    def show(self, values: Array) -> str:
        """The cell that this column's part of an example stands for."""
        if np.isnan(values[0]) or (self.cycles and not values.any()):
            return "(missing)"
        if self.cycles is not None:
            unit = DAY if "day" not in self.cycles else 60  # float32 is good for a minute in ten years
            return written(round((self.mean + float(values[0]) * self.std) / unit) * unit)
        if self.categories is None:
            offset = float(values[0]) * self.std  # float32, so good for six digits
            decimals = 6 - math.ceil(math.log10(abs(offset))) if 0 < abs(offset) < math.inf else 300
            return f"{round(self.mean + offset, decimals) + 0.0:.6g}"
        return (self.categories[int(values.argmax())] or "(missing)") if values.any() else "(unseen)"


def fit_numbers(column: str, values: Array) -> Feature:
    """A constant column is only centred."""
    low, high = float(values.min()), float(values.max())
    sizes = np.abs(values[:: len(values) // 1000 + 1])
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
    mean = low if low == high else float(values.mean())
    std = float(values.std(mean=np.array([mean]))) or 1.0
    return Feature(column, mean, std, extremes=(low, high), typical=typical)


def fit_features(raw: Raw, training: Array, dates: Collection[str] = ()) -> list[Feature]:
    def fit(column: str) -> Feature | None:
        if isinstance(cells := raw.cells[column], Coded):
            return _fit_categories(column, cells, training)
        values = cells.values if len(training) == raw.count else cells.values.take(training)
        values = values[~gaps] if (gaps := np.isnan(values)).any() else values
        if column in dates and len(values):
            return msgspec.structs.replace(fit_numbers(column, values), cycles=varying_cycles(values))
        return fit_numbers(column, values) if len(values) else None

    features = map_in_two(fit, list(raw.cells), raw.count)
    for column in (column for column, feature in zip(raw.cells, features, strict=True) if feature is None):
        log.warning("%s: column %s has no value to train on, and is left out.", raw.origin.path, quoted(column))
    return [feature for feature in features if feature is not None]


def _fit_categories(column: str, cells: Coded, training: Array) -> Feature | None:
    if all(iso_date(name) for name in cells.names if name):
        cells = cells.renamed(lambda name: iso_date(name) or "")
    counts = cells.counts(training).tolist()
    merged = respellings(cells.names, counts)
    if merged:
        log.warning("Column %s: %s read as %s.", quoted(column), listed(merged, 3), listed(merged.values(), 3))
    names = {name for name, count in zip(cells.names, counts, strict=True) if count and name not in merged}
    if names == {""}:
        return None
    if len(names) > max(50, len(training) / 2):
        log.warning(
            "Column %s has %s in %s, too many to learn from. Consider `ignore`, `text_columns` or `id_columns`.",
            *(quoted(column), counted(len(names), "distinct value"), counted(len(training), "row")),
        )
    return Feature(column, categories=sorted_names(names - {""}) + [""] * ("" in names))


def encode_features(
    raw: Raw, features: Sequence[Feature], unseen: dict[str, tuple[int, str]], keep_missing: bool
) -> Array:
    """(N, F) float32. Adds to `unseen`, per column, how many cells had a new category, and the first of them."""
    width = sum(feature.width for feature in features)
    widest = max(features, key=lambda feature: feature.width)
    limits.check_fits(
        raw.count * width * 4,
        f"{raw.origin.path}: {raw.count:,} rows of {width:,} features",
        f"The widest column is {quoted(widest.column)}; see `ignore`, `id_columns` and `limit`.",
    )
    sources = []
    for feature in features:
        cells = raw.cells[feature.column]
        sources.append(_category_places(raw, feature, cells, unseen) if isinstance(cells, Coded) else cells.values)
    matrix = np.zeros((raw.count, width), np.float32)
    step = max(_VALUES_AT_ONCE // width, 1024)

    def fill(start: int) -> None:
        rows, offset = matrix[start : start + step], 0
        row_starts = np.arange(0, rows.size, width)
        for feature, source in zip(features, sources, strict=True):
            values = source[start : start + step]
            if feature.categories is None:
                rows[:, offset] = standardized(values, feature, raw, start, keep_missing)
                if feature.cycles:
                    rows[:, offset + 1 : offset + feature.width] = cycle_features(values, feature.cycles)
            else:  # an unseen category writes a zero to the column's first place
                rows.reshape(-1)[row_starts + (offset + np.maximum(values, 0))] = values != _UNSEEN
            offset += feature.width

    map_in_two(fill, range(0, raw.count, step), raw.count)
    return matrix


def standardized(values: Array, feature: Feature, raw: Raw, start: int = 0, keep_missing: bool = False) -> Array:
    """Float32, with missing values at the mean unless they are kept."""
    with np.errstate(over="ignore"):
        result: Array = ((values - feature.mean) / feature.std).astype(np.float32)
    if not np.isfinite(result).all():
        if (infinite := np.isinf(result)).any():
            row = int(infinite.argmax())
            raise DataError(
                f"{raw.origin[start + row]}, column {quoted(feature.column)}: {values[row]:g} is too far from the "
                f"training data's values (mean {feature.mean:g}) to compute with."
            )
        result[np.isnan(result)] = np.nan if keep_missing else 0
    return result


def _category_places(raw: Raw, feature: Feature, cells: Coded, unseen: dict[str, tuple[int, str]]) -> Array:
    places = cells.look_up(feature.place_of)
    rows = np.flatnonzero(places == _UNSEEN)
    if not len(rows):
        return places
    new = {code: cells.names[code] for code in np.unique(cells.codes[rows]).tolist()}
    if feature.holds_dates:
        for code, name in new.items():
            if name and not iso_date(name):
                raise DataError(
                    f"{raw.origin[cells.first_example_with(code)]}, column {quoted(feature.column)}: cannot tell "
                    f"which date {quoted(name)} is. Write dates as the training data did, such as 2024-01-31."
                )
    count, first = unseen.get(feature.column, (0, new[int(cells.codes[rows[0]])]))
    unseen[feature.column] = (count + len(rows), first)
    return places
