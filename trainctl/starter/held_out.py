"""Finds rows that are not independent, on which a random validation split would flatter the model."""

import logging
import re

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.shuffling import mix
from trainctl.core.wording import quoted
from trainctl.starter.columns import Verdict
from trainctl.starter.draft import Draft
from trainctl.starter.profile import FEW_VALUES, Profile
from trainctl.starter.relations import Target

_INDIVIDUALS = set(
    "patient subject participant person individual speaker writer author student pupil child driver player respondent "  # noqa: SIM905
    "donor animal mouse rat cow dog bird plant specimen family household session trial recording video case pid "
    "user customer client employee account device machine engine unit batch group".split()
)
_ID_ENDINGS = {"no", "nr", "number", "code", "name"}
_RECURRING = set(  # new rows will mostly have values that training had
    "store shop zip zipcode postcode postal product item sku site station town city county state country region "  # noqa: SIM905
    "district neighborhood neighbourhood brand make model category type".split()
)
_NOT_WHEN_RECORDED = {"birth", "birthday", "born", "dob", "built", "founded", "expiry", "expires", "due"}
_YEAR_WORDS = {"year", "yr", "fy", "jahr", "jaar", "anno", "año", "année"}
_OF_THE_RECORD = {"fiscal", "calendar", "sale", "sold", "order", "report", "survey", "of"}  # as in year_of_sale
_CYCLES = {"day": 366, "week": 53, "month": 12, "quarter": 4}  # the most of each in a year
_FEWEST_GROUPS = 8
_FEWEST_UNNAMED_GROUPS = 30  # fewer are likelier to be an ordinary category
GROUP_REASON = "rows with the same value stay in one split, so the score is that on new ones"
_COMPARED_ROWS = 1500
_PERIODS = 8
_DRIFT = 0.1  # the share of the target's variance that lies between periods
log = logging.getLogger("trainctl")


def rows_without_copies(columns: list[Profile]) -> Array:
    """A mask. In copies, every column would seem to bear on the target value by value."""
    rows = columns[0].rows
    compared = [c for c in columns if c.repeats > 1 or (c.is_numeric and not c.is_whole)]  # a copy has its own id
    if sum(np.log(max(column.distinct, 1)) for column in compared) < np.log(1e4 * rows):  # rows may be equal by chance
        return np.ones(rows, bool)
    hashes = np.zeros(rows, np.uint64)
    for column in compared:
        hashes = mix(hashes ^ column.keys.view(np.uint64))
    _, firsts, kinds, counts = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    return (firsts[kinds] == np.arange(rows)) | (counts[kinds] > rows / 20)  # so common a row is no copy


def find_group(draft: Draft, columns: list[Profile], verdicts: dict[str, Verdict], target: Target) -> Profile | None:
    """A column of ids whose rows share their target, and which a model could tell apart. Writes it as `group`."""
    plain = [column for column in columns if _is_plain(verdicts[column.name])]
    effects = {column: _group_effect(column, target) for column in plain}
    candidates = [column for column, effect in effects.items() if effect]
    features = [column for column in columns if verdicts[column.name].use in ("feature", "categorical")]
    items = [c for c in columns if verdicts[c.name].use in ("id", "categorical") and c.distinct > FEW_VALUES]
    for column in sorted(candidates, key=lambda c: (not _holds_ids(c), not c.is_named(_INDIVIDUALS), -c.distinct)):
        is_sure, effect = _holds_ids(column), effects[column]
        # Users who each rate many items are what the model is for, and not a flaw of the split.
        rivals = [other for other in candidates if other.distinct > FEW_VALUES and (_holds_ids(other) or not is_sure)]
        is_crossed = any(_share(column.keys, other) < 0.5 for other in rivals)
        is_individual = is_sure and column.is_named(_INDIVIDUALS)
        if effect > 0.95 and (is_individual or column.distinct >= FEW_VALUES):
            is_group = True
        elif is_crossed or not (is_sure or column.distinct >= _FEWEST_UNNAMED_GROUPS):
            is_group = False
        else:
            others = [other for other in features if other is not column]
            has_items = any(other is not column and _share(column.keys, other) < 0.5 for other in items)
            is_group = (is_individual and effect > 0.5 and not has_items) or _is_given_away(column, others)
        if is_group:
            draft.set("group", column.name, GROUP_REASON)
            message = "The rows come in groups by %s. To predict for these same ones, remove `group`."
            log.log(logging.INFO if is_sure else logging.WARNING, message, quoted(column.name))
            return column
    return None


def _is_plain(verdict: Verdict) -> bool:
    """Neither free text nor dates, nor left out for a flaw such as mixed units."""
    return verdict.use not in ("text", "date") and (verdict.use != "ignore" or verdict.is_sure)


def _group_effect(column: Profile, target: Target) -> float:
    """The share of the target's variance that lies between its values; 0 if they cannot be ids of groups."""
    is_measured = column.is_numeric and not column.is_whole
    if is_measured or column.repeats < 1.5 or column.distinct < _FEWEST_GROUPS or column.is_named(_RECURRING):
        return 0
    if _holds_ids(column):
        return target.relation(column.keys).own
    if column.distinct < FEW_VALUES:
        return 0
    own, smooth = target.relation(column.keys)
    by_chance = max(0.25, 2.5 / np.sqrt(column.distinct))  # among few ids, neighbours may happen to be alike
    return 0 if column.is_numeric and smooth > by_chance * own else own


def _holds_ids(column: Profile) -> bool:
    """By its name, such as patient or visit_id, or by cells such as P017."""
    if column.last_word == "id" or column.last_word in _INDIVIDUALS:
        return True
    if column.last_word in _ID_ENDINGS and column.is_named(_INDIVIDUALS):
        return True
    return not column.is_numeric and all(re.fullmatch(r"\S*\d\S*", cell) for cell in column.sample)


def is_constant_within(group: Profile, column: Profile) -> bool:
    return _share(group.keys, column) > 0.99


def _share(groups: Array, column: Profile) -> float:
    """How much of a column's variation lies between groups: 0 for none, and 1 if it is constant in each."""
    order = np.argsort(groups, kind="stable")
    keys, is_pair = column.keys[order], np.diff(groups[order]) == 0
    apart = _distances(column, keys, np.roll(keys, len(keys) // 2))
    together = _distances(column, keys[1:], keys[:-1])[is_pair]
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


def counts_time(column: Profile) -> bool:
    """Whether its numbers are the years of the rows, or count the days or weeks since a start."""
    if not (column.is_whole and column.is_complete):
        return False
    if column.is_named(_YEAR_WORDS) and set(column.name_words) <= _YEAR_WORDS | _OF_THE_RECORD:
        return bool(column.values[0] >= 1800 and column.values[-1] <= 2200)
    if cycle := _CYCLES.get(" ".join(column.name_words)):
        never_falls = column.distinct > FEW_VALUES and (np.diff(column.keys) >= 0).all()
        return bool(never_falls or column.values[-1] > cycle)
    return False


def write_drift(draft: Draft, times_of: dict[Profile, Array], target: Target) -> None:
    """If the target moves with a column of times, the score must come from later rows than those trained on."""
    for column, times in times_of.items():
        if column.is_named(_NOT_WHEN_RECORDED) or column.distinct < 3:
            continue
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
