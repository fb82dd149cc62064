"""Which of the training file's examples are held out, so that a validation score is one for new data."""

import bisect
import zlib
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.wording import counted
from trainctl.data.batch import Batch
from trainctl.data.encoders.classes import ClassEncoder
from trainctl.data.encoders.image import ImageColumnEncoder
from trainctl.data.encoders.indices import IndexEncoder
from trainctl.data.forecast import SERIES, Series, StoredForecast
from trainctl.data.identity import Keys, TrainedRows, are_rare, copies, first_rows, row_keys, share_labels
from trainctl.data.pipeline import Pipeline, slot
from trainctl.data.reading import times_of
from trainctl.data.settings import DataSettings
from trainctl.data.spelling import loose
from trainctl.data.splits import TRAINING, assign, joined_groups

_FEWEST_IN_COMBINATION = 10  # examples, on average
GROUP = "group"  # the slot of the column that `group` names


class HeldOut(NamedTuple):
    assignment: Array  # each example's fold, as `splits.assign` gives it
    notes: list[str]
    trained: TrainedRows | None = None  # what the model will have learnt from


def hold_out(
    batch: Batch, keys: Keys, pipeline: Pipeline, settings: DataSettings, trained: TrainedRows | None
) -> HeldOut:
    """Rows that init_from's model has `trained` on are not held out."""
    count, folds, fraction, notes = batch.size, settings.folds or 0, settings.validation_fraction, list[str]()
    if folds > count:
        found = f"{batch.origin.path} has {counted(count, 'example')}"
        raise ConfigError(f"{found}, too few for {folds} folds. Use fewer, or none.", ("data", "folds"))
    if pipeline.assignment and len(stored := np.frombuffer(zlib.decompress(pipeline.assignment), np.uint8)) == count:
        return HeldOut(stored, notes)
    own = identities(batch, keys)
    known = None if trained is None else _folds_trained(own, trained, folds)
    if not folds and not fraction:
        assignment = np.full(count, TRAINING, np.uint8)
    elif folds and pipeline.is_running_text:  # consecutive parts of the text
        assignment = (np.arange(count) * folds // count).astype(np.uint8)
    elif not folds and pipeline.forecast:
        assignment = _latest_steps(batch.columns[SERIES], pipeline.forecast, fraction, known)
    elif not folds and (pipeline.is_running_text or pipeline.order_by):
        assignment = np.full(count, TRAINING, np.uint8)
        assignment[_first_of_the_latest(batch, pipeline, fraction, known) :] = 0
        if (firsts := _copies(batch, keys, pipeline, notes, is_random=False)) is not None:
            assignment = assignment[firsts]
    else:
        firsts = _with_same_photos(batch, pipeline, _copies(batch, keys, pipeline, notes, is_random=True), notes)
        groups = _groups(batch, firsts, settings, notes)
        assignment = assign(count, fraction, folds, settings.split_seed, classes_of(batch, pipeline), groups, known)
    if (folds or fraction) and not all(fold in assignment for fold in range(folds or 1)):
        raise ConfigError(_why_too_few(batch, settings, known), ("data", "folds" if folds else "validation"))
    learnt = assignment == TRAINING if fraction and not folds else slice(None)
    rows = TrainedRows(own[:, learnt].ravel(), np.tile(assignment[learnt], len(own)))
    return HeldOut(assignment, notes, _with_earlier(rows, trained))


def identities(batch: Batch, keys: Keys) -> Array:
    """(1 or 2, N): the keys of the rows, and of any groups that they are in."""
    if (named := batch.columns.get(GROUP)) is None:
        return keys.rows[None]
    groups = row_keys({GROUP: named.renamed(loose)}, batch.size)
    return np.stack([keys.rows, np.where(named.look_up(bool), groups, keys.rows)])


def refuse_trained(batch: Batch, keys: Keys, trained: TrainedRows) -> None:
    """A file of its own may share some rows with the training data, but not most."""
    if 2 * (count := np.count_nonzero(_folds_trained(keys.rows[None], trained, 0) >= 0)) > batch.size:
        found = f"{count:,} of the {batch.size:,} examples of {batch.origin.path}"
        raise ConfigError(f"init_from's model has trained on {found}. Give other examples.", ("data", "validation"))


def classes_of(batch: Batch, pipeline: Pipeline) -> Array | None:
    """A number for each example's class; None unless an example has one class.

    With several outputs it stands for their classes together, as far as those combinations stay common, and the output
    with the rarest class goes first.
    """
    found = []
    for encoder in pipeline.target_encoders:
        if isinstance(encoder, ClassEncoder | IndexEncoder) and not (
            encoder.per_step or getattr(encoder, "separator", None)
        ):
            values = batch.columns[slot("target", encoder)]
            found.append(encoder.named(values).codes if isinstance(encoder, ClassEncoder) else values.values)
    if len(found) < 2:
        return next(iter(found), None)
    joint, *others = sorted(found, key=lambda own: np.unique(own, return_counts=True)[1].min())
    for other in others:
        combinations, codes = np.unique(np.c_[joint, other], axis=0, return_inverse=True)
        joint = codes.ravel() if _FEWEST_IN_COMBINATION * len(combinations) <= batch.size else joint
    return joint


def _latest_steps(series: Series, forecast: StoredForecast, fraction: float, known: Array | None) -> Array:
    """All series are cut at one time, so that none tells training of another's future."""
    starts, firsts, sizes = series.starts[:-1], series.firsts, np.diff(series.starts)
    lengths = series.lasts + 1 - starts if forecast.summary or forecast.known else sizes  # without rows still to come
    wanted = max(round(lengths.sum() * fraction), 1)
    steps = range(int((firsts + lengths).max()))
    cut = bisect.bisect(steps, -wanted, key=lambda step: -(firsts + lengths - step).clip(0, lengths).sum()) - 1
    if known is not None and len(rows := np.flatnonzero(known >= 0)):
        cut = max(cut, int((rows + (firsts - starts)[series.of(rows)]).max()) + 1)
    trained = (max(cut, 1) - firsts).clip(0, sizes)
    return np.tile(np.array([TRAINING, 0], np.uint8), len(sizes)).repeat(np.c_[trained, sizes - trained].ravel())


def _first_of_the_latest(batch: Batch, pipeline: Pipeline, fraction: float, known: Array | None) -> int:
    first = max(batch.size - max(round(batch.size * fraction), 1), 1)
    keeps_times_whole = pipeline.order_by and "copies" not in pipeline.reading.without
    if keeps_times_whole and first < batch.size:
        times = np.array(times_of(batch, pipeline))
        first = int((times == times[:, first, None]).all(axis=0).argmax()) or first
    if pipeline.order_by:  # past the rows with no time, which come first, and one with a time to learn from
        first = max(first, int(np.isnan(times_of(batch, pipeline)).any(axis=0).sum()) + 1)
    if known is not None and (known >= 0).any():
        first = max(first, int(np.flatnonzero(known >= 0)[-1]) + 1)
    return first


def _copies(batch: Batch, keys: Keys, pipeline: Pipeline, notes: list[str], is_random: bool) -> Array | None:
    """For each row, the first of those that it is a copy of. A row that is recorded again gets another time."""
    if "copies" in pipeline.reading.without:
        return None

    def copies_by(keys: Keys, pipeline: Pipeline) -> Array | None:
        return copies(keys, [batch.columns[name] for name in pipeline.slots() if name.startswith("input")])

    firsts, times = None, {found.column for found in pipeline.order_by}
    if times:
        timeless = replace(pipeline, features=[found for found in pipeline.features if found.column not in times])
        firsts = copies_by(Keys.of(batch, timeless), timeless)
    if firsts is not None and not share_labels(firsts, keys.labels):  # as the same shops on other days do not
        firsts = None
    if firsts is None and is_random:  # a split by time already keeps rows of one time together
        firsts = copies_by(keys, pipeline)
    if firsts is not None:
        repeats = counted(int(np.count_nonzero(firsts != np.arange(batch.size))), "copy", "copies")
        notes.append(f"Copies: {repeats} of other examples, each kept in its original's split")
    return firsts


def _with_same_photos(batch: Batch, pipeline: Pipeline, firsts: Array | None, notes: list[str]) -> Array | None:
    """A network would know a photo again, whatever else its row has. A common one is a placeholder."""
    encoders = (own for own in pipeline.input_encoders if isinstance(own, ImageColumnEncoder))
    if not (photos := {own.column: batch.columns[slot("input", own)] for own in encoders}):
        return firsts
    rows, (same, counts) = np.arange(batch.size), first_rows(row_keys(photos, batch.size))
    same = np.where(are_rare(counts), same, rows)
    if not (repeats := int(np.count_nonzero(same != rows))):
        return firsts
    notes.append(f"Images: {counted(repeats, 'row')} with another's image, each kept in that one's split")
    return same if firsts is None else joined_groups(firsts, same)


def _groups(batch: Batch, groups: Array | None, settings: DataSettings, notes: list[str]) -> Array | None:
    """For each row, the first of those that stay with it, given those of its copies; None if each stands alone."""
    rows = np.arange(batch.size)
    if (named := batch.columns.get(GROUP)) is None:
        return groups
    by_name = np.where(named.look_up(bool), first_rows(named.renamed(loose).codes)[0], rows)
    notes.append(f"Groups: {len(np.unique(by_name)):,} by {settings.group!r}, each kept in one split")
    return by_name if groups is None else joined_groups(groups, by_name)


def _folds_trained(keys: Array, trained: TrainedRows, folds: int) -> Array:
    """For `splits.assign`, from `identities`. A kind of row that is common may be equal to a trained one by chance."""
    order = np.argsort(trained.keys)
    places = order[np.searchsorted(trained.keys, keys, sorter=order).clip(max=len(order) - 1)]
    is_trained = trained.keys[places] == keys
    is_trained[0] &= are_rare(first_rows(keys[0])[1])
    held_in = trained.folds[trained.folds != TRAINING]
    # With as many folds, each member starts from the matching one. Otherwise all start from the first.
    own = trained.folds[places].astype(np.int64)
    if folds and held_in.max(initial=0) + 1 == folds:
        return np.where(is_trained, own, -1).max(axis=0)
    return np.where(is_trained & (own != 0), TRAINING, -1).max(axis=0)


def _with_earlier(learnt: TrainedRows, earlier: TrainedRows | None) -> TrainedRows:
    if earlier is None:
        return learnt
    others = earlier.keys[~np.isin(earlier.keys, learnt.keys)]
    return TrainedRows(np.r_[learnt.keys, others], np.r_[learnt.folds, np.full(len(others), TRAINING, np.uint8)])


def _why_too_few(batch: Batch, settings: DataSettings, known: Array | None) -> str:
    path, key = batch.origin.path, "`folds`" if settings.folds else "`validation`"
    if known is not None and (count := np.count_nonzero(known >= 0)):
        return (
            f"init_from's model has trained on {count:,} of the {batch.size:,} examples of {path}, which leaves "
            f"too few to validate on. Give a `validation` file of other examples, or remove {key}."
        )
    kinds = "groups" if settings.group else "different examples"
    return f"{path} has too few {kinds} to hold some out and still train on every class. Remove {key}."
