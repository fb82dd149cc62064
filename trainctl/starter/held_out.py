"""Finds rows that are not independent, on which a random validation split would flatter the model."""

import re
from collections.abc import Callable

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.wording import quoted
from trainctl.starter.columns import Verdict
from trainctl.starter.draft import Draft
from trainctl.starter.profile import Profile
from trainctl.starter.relations import Target

_INDIVIDUALS = set(
    "patient subject participant person individual speaker writer author student pupil child driver player respondent "  # noqa: SIM905
    "donor animal mouse rat cow dog bird plant specimen family household session trial recording video case pid "
    "user customer client employee account device machine engine unit batch group".split()
)
_PLACES = {"store", "shop", "zip", "zipcode", "postcode", "postal", "product", "item", "sku", "site", "station", "town"}
_NOT_WHEN_RECORDED = {"birth", "birthday", "born", "dob", "built", "founded", "expiry", "expires", "due"}
_FEWEST_GROUPS = 8
_COMPARED_ROWS = 1500
_PERIODS = 8
_DRIFT = 0.1  # the share of the target's variance that lies between periods


def find_group(columns: list[Profile], verdicts: dict[str, Verdict], target: Target) -> str | None:
    """A column of ids whose rows share their target, and which a model could tell apart without it."""
    candidates = [
        column
        for column in columns
        if column.distinct >= _FEWEST_GROUPS
        and column.repeats >= 1.5
        and _holds_ids(column)
        and verdicts[column.name].use not in ("text", "date")
    ]
    effects = {column.name: target.relation(column.keys).own for column in candidates}
    for column in sorted(candidates, key=lambda column: (not column.is_named(_INDIVIDUALS), -column.distinct)):
        others = [
            other for other in columns if other is not column and verdicts[other.name].use in ("feature", "categorical")
        ]
        # Users who each rate many items are what the model is for, and not a flaw of the split.
        is_crossed = any(
            other is not column and effects[other.name] and other.distinct > 20 and _share(column.keys, other) < 0.5
            for other in candidates
        )
        if effects[column.name] > 0.95 and column.is_named(_INDIVIDUALS):
            return column.name
        if effects[column.name] and not is_crossed and _is_given_away(column, others):
            return column.name
    return None


def _holds_ids(column: Profile) -> bool:
    if column.is_named(_PLACES) or (column.is_numeric and not column.is_whole):
        return False
    is_named = column.name_words[-1:] == ["id"] or (
        column.name_words[-1:] != []
        and (
            (column.name_words[-1] in {"no", "nr", "number", "code", "name"} and column.is_named(_INDIVIDUALS))
            or column.name_words[-1] in _INDIVIDUALS
        )
    )
    return is_named or (not column.is_numeric and all(re.fullmatch(r"\S*\d\S*", cell) for cell in column.sample))


def _share(groups: Array, column: Profile) -> float:
    """How much of a column's variation lies between groups: 0 for none, and 1 if it is constant in each."""
    order = np.argsort(groups, kind="stable")
    keys, is_pair = column.keys[order], np.diff(groups[order]) == 0
    apart, together = (
        _distances(column, keys, np.roll(keys, len(keys) // 2)),
        _distances(column, keys[1:], keys[:-1])[is_pair],
    )
    return max(1 - float(together.mean() / apart.mean()), 0) if len(together) and apart.any() else 0.0


def _distances(column: Profile, one: Array, other: Array) -> Array:
    if not column.is_numeric:
        return (np.nan_to_num(one, nan=-1) != np.nan_to_num(other, nan=-1)).astype(np.float32)
    ranks = (np.searchsorted(column.values, keys).astype(np.float32) / len(column.values) for keys in (one, other))
    return np.square(next(ranks) - next(ranks))


def _is_given_away(group: Profile, others: list[Profile]) -> bool:
    """Whether the row that is most like a row in the other columns is often of its group."""
    shares = sorted(((_share(group.keys, other), place) for place, other in enumerate(others[:500])), reverse=True)[:30]
    rows = np.argsort(group.keys, kind="stable")[: group.filled]
    rows = rows[:: max(int(group.repeats) // 20, 1)][:_COMPARED_ROWS]  # several rows of many groups
    distances = np.diag(np.full(len(rows), np.inf, np.float32))
    for share, place in shares:
        keys = others[place].keys[rows]
        distances += share / (1.02 - share) * _distances(others[place], keys[:, None], keys)
    is_nearest, is_same = distances == distances.min(axis=1, keepdims=True), group.keys[rows, None] == group.keys[rows]
    found = ((is_nearest & is_same).sum(axis=1) / is_nearest.sum(axis=1)).mean()
    return bool(found > max(0.25, 3 * is_same.mean()))


def write_drift(draft: Draft, dates: list[Profile], timestamps: Callable[[Profile], Array], target: Target) -> None:
    """If the target moves with a date, the score must come from later rows than those trained on."""
    for column in dates:
        if column.is_named(_NOT_WHEN_RECORDED) or column.distinct < 2 * _PERIODS:
            continue
        times = timestamps(column)
        periods = np.searchsorted(np.nanquantile(times, np.linspace(0, 1, _PERIODS + 1)[1:-1]), times)
        if target.relation(periods.astype(float)).own < _DRIFT:
            continue
        if column.filled < column.rows:
            raise DataError(
                f"{draft.data['train']}: the target drifts with {quoted(column.name)}, so validation must take the "
                f"latest rows, but {column.rows - column.filled:,} have no date. Fill them in, or remove those rows."
            )
        draft.set("order_by", column.name, "the target drifts with it, so the latest rows are held out")
        draft.refits = True
        return
