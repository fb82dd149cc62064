"""A sweep from its request to its winner."""

import hashlib
import json
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec

from trainctl.config import Config, LoadedConfig, load_config
from trainctl.core.errors import DataError, TrainctlError, UsageError
from trainctl.core.settings.convert import to_plain
from trainctl.data.settings import IdxFiles
from trainctl.runs import ranks
from trainctl.runs.evaluate import evaluate_run
from trainctl.runs.history import improvement_sign, watched_metric
from trainctl.runs.outcome import compared_settings, unlike_scores
from trainctl.runs.resuming import differences
from trainctl.runs.setup import build_task, prepare
from trainctl.runs.signals import Interrupted, Signals
from trainctl.runs.sweep.record import SweepRecord, Trial
from trainctl.runs.sweep.space import Choice, Space
from trainctl.runs.sweep.trials import Trials
from trainctl.store.folder import RUNS, Record, RunFolder

USUAL_TRIALS = 20  # of a search with a range
_CONTINUE = "Run the same command to continue."
_TRAINING_ROWS = ("data.train", "data.limit", "data.split_seed", "data.order_by", "data.group")


@dataclass(frozen=True)
class Request:
    config: str
    tries: Sequence[str]
    overrides: Sequence[str] = ()
    out: Path | None = None
    trials: int | None = None
    seconds: float | None = None  # summed over restarts. Trials that are running then are saved
    metric: str | None = None
    parallel: int | None = None

    def load(self, overrides: Sequence[str]) -> LoadedConfig:
        return load_config(self.config, [*self.overrides, *overrides])

    def allows(self, choice: Choice) -> bool:
        try:
            self.load(Trial("", choice).overrides)
        except UsageError:
            return False
        return True


class SweepObserver:
    """Shows nothing. Under MPI only rank 0's is called."""

    def downloading(self, name: str, done: int, total: int | None) -> None:
        """So many bytes of a data set's file have come."""

    def began(self, folder: Path, record: SweepRecord, most: int | None, at_once: int) -> None:
        """`most` trials in all, unless only the time ends the sweep."""

    def advanced(self) -> None:
        """Now and then."""

    def trial_ended(self, trial: Trial) -> None:
        """It is in the record."""


@dataclass(frozen=True)
class SweepResult:
    folder: Path
    record: SweepRecord
    best: Trial
    test: Record  # the winner's test_loss and so on


def sweep(request: Request, observer: SweepObserver) -> SweepResult | None:
    """Under mpiexec every rank makes the same call, and only rank 0 gets the result."""
    signals = Signals()
    with ExitStack() as cleanup:
        cluster = ranks.join(lambda: request.load(()).config)
        cleanup.enter_context(signals.watching())
        cleanup.enter_context(ranks.only_rank_0_speaks(cluster.rank))
        cleanup.enter_context(cluster.guard())
        observer = SweepObserver() if cluster.rank else observer
        space = Space(request.tries, request.load(()).config.seed, request.allows)
        corners = [request.load(Trial("", choice).overrides) for choice in space.corners()]  # before any training
        asked, has_test, cores = _checked(request, corners, observer)
        cores = ranks.threads_per_rank(cluster, cores)
        identity = [asked.config, asked.tries, asked.metric, asked.fingerprints]
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:6]
        folder = Path(cluster.share(str(request.out or RUNS / f"{Path(request.config).stem}-sweep-{digest}")))
        record = asked if cluster.rank else _claimed(folder, asked, cleanup)
        search = _Search(request, space, record, folder, observer)
        at_once = 1 if cluster.size > 1 else min(request.parallel or cores, search.most or cores)
        observer.began(folder, record, search.most, at_once * cluster.size)
        trials = Trials(request.load, folder, record.metric, max(1, cores // at_once), signals)
        try:
            with trials.within(cluster.share(search.seconds_left)):
                if cluster.size > 1:
                    trials.on_ranks(cluster, search.begin, search.end)
                else:
                    trials.on_threads(at_once, search.begin, search.end, observer.advanced)
        except (TrainctlError, OSError, MemoryError) as error:
            error.__notes__ = [f"The sweep in {folder} is intact. {_CONTINUE}"]  # in place of advice on one trial
            raise
        if signals.received:
            raise Interrupted(signals.received, f"Interrupted, and saved. {_CONTINUE}")
        signals.stop = None
        if cluster.rank:
            return None
        if _fingerprints(corners) != record.fingerprints:
            record.fingerprints = []  # so that it cannot go on, whichever data comes back
            record.write(folder)
            raise DataError("The data changed during the sweep, so its trials cannot be ranked. Choose another --out.")
        return _result(folder, record, has_test, cores)


def _checked(
    request: Request, corners: list[LoadedConfig], observer: SweepObserver
) -> tuple[SweepRecord, bool, int | None]:
    """A new record; whether there is a test split; and the config's threads."""
    config, (dataset, network) = corners[0].config, prepare(corners[0], observer.downloading)
    metric = request.metric or watched_metric(config)
    metric = metric if metric.startswith(("validation_", "train_")) else f"validation_{metric}"
    if metric.partition("_")[0] not in dataset.splits:
        raise UsageError(
            "A sweep needs a validation split to rank the trials. Add one, as with --set data.validation=0.2."
        )
    build_task(config, dataset, network)  # which finds more of the config's faults, before any trial
    higher_is_better = improvement_sign(metric, config.metrics_by_output) > 0
    _check_comparable([corner.config for corner in corners], metric, dataset.preprocessing.next_token)
    plain = to_plain(config)
    plain["train"]["threads"] = None  # a sweep may go on with other threads
    asked = SweepRecord(
        sweep_format=1,
        config=plain,
        tries=list(request.tries),
        metric=metric,
        higher_is_better=higher_is_better,
        fingerprints=_fingerprints(corners),
    )
    return (
        msgspec.json.decode(msgspec.json.encode(asked), type=SweepRecord),
        "test" in dataset.splits,
        config.train.threads,
    )


def _check_comparable(configs: list[Config], metric: str, is_language_model: bool) -> None:
    first = compared_settings(configs[0])
    changed = {change.key for config in configs for change in differences(first, compared_settings(config))}
    if not is_language_model:  # whose labels are its tokens
        changed.discard("data.tokens")
    if metric.startswith("validation_") and isinstance(configs[0].data.validation, str | IdxFiles):
        changed -= set(_TRAINING_ROWS)
    if unlike := unlike_scores(sorted(changed), metric):
        advice = "Train those runs one by one, and score them on one file with `trainctl eval --data`."
        if unlike_scores([unlike], "validation_accuracy") is None:
            advice = "Rank by another score, with --metric."
        elif unlike in _TRAINING_ROWS:
            advice = "Give data.validation a file of its own."
        raise UsageError(f"{unlike} changes what {metric} measures, so the trials cannot be ranked by it. {advice}")


def _fingerprints(corners: list[LoadedConfig]) -> list[dict[str, str]]:
    """One for each set of files. No trial sees the test split."""
    by_files = {tuple(corner.config.data.paths): corner for corner in reversed(corners)}
    found = (prepare(corner)[0].fingerprint() for corner in by_files.values())
    return [{part: digest for part, digest in parts.items() if not part.startswith("test")} for parts in found]


def _claimed(folder: Path, asked: SweepRecord, cleanup: ExitStack) -> SweepRecord:
    """The folder's own record, if it is of the same search."""
    if folder.is_file() or RunFolder(folder).holds_run():
        raise UsageError(f"{folder} is a {'file' if folder.is_file() else 'run'}. Choose another --out.")
    SweepRecord.read(folder)  # so that a folder which is refused gets no lock file
    cleanup.enter_context(RunFolder(folder).lock())
    if (found := SweepRecord.read(folder)) is None:
        if any(folder.glob("trial-*")):
            raise UsageError(f"{folder} contains trials, but no record of their sweep. Choose another --out.")
        return asked
    for part, name in (("tries", "--try"), ("metric", "metric"), ("config", "config")):
        if getattr(found, part) != getattr(asked, part):
            raise UsageError(
                f"{folder} contains a sweep with a different {name}. Repeat its command, or choose another --out."
            )
    if found.fingerprints != asked.fingerprints:
        raise DataError(
            f"The data has changed since the sweep in {folder} began, or is not known to be the same, so new trials "
            "cannot be ranked against its own. Restore the data, or choose another --out."
        )
    return found


class _Search:
    """Hands out trials, the unfinished ones first, and keeps the record."""

    def __init__(
        self, request: Request, space: Space, record: SweepRecord, folder: Path, observer: SweepObserver
    ) -> None:
        self._space, self._record, self._folder, self._observer = space, record, folder, observer
        self._waiting = [trial for trial in record.trials if trial.status in ("unfinished", "failed")]
        self._started, self._seconds = time.monotonic() - record.seconds, request.seconds
        self.most = request.trials or (None if request.seconds else USUAL_TRIALS)
        if space.is_grid:
            self.most = min(request.trials or space.grid_size, space.grid_size)

    @property
    def seconds_left(self) -> float:
        return (self._seconds or math.inf) - (time.monotonic() - self._started)

    def begin(self) -> Trial | None:
        record, trials = self._record, self._record.trials
        if trials and self.seconds_left <= 0:
            return None
        if self._waiting:
            return self._waiting.pop(0)
        if self.most and len(trials) >= self.most:
            return None
        tried = [(trial.choice, None if trial.status == "unfinished" else record.loss(trial)) for trial in trials]
        trials.append(Trial(f"trial-{len(trials) + 1:03}", self._space.next_choice(tried)))
        self._write()
        return trials[-1]

    def end(self, trial: Trial) -> None:
        self._record.trials = [trial if other.name == trial.name else other for other in self._record.trials]
        self._write()
        if trial.status != "unfinished":
            self._observer.trial_ended(trial)

    def _write(self) -> None:
        self._record.seconds = time.monotonic() - self._started
        self._record.write(self._folder)


def _result(folder: Path, record: SweepRecord, has_test: bool, threads: int) -> SweepResult:
    best = record.ranked()[0]
    if best.score is None and any(trial.status == "unfinished" for trial in record.trials):
        raise TrainctlError(
            f"The time was up before any trial gave a score. They are saved in {folder}: to continue, run the same "
            "command with a longer --time."
        )
    if best.score is None:
        raise TrainctlError(f"No trial gave a score. The first, {best.name}: {best.problem}")
    test = evaluate_run(folder / best.name, "test", threads=threads).metrics if has_test else {}
    return SweepResult(folder, record, best, {f"test_{name}": value for name, value in test.items()})
