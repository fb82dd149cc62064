"""What goes into a run's report."""

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trainctl.config import dump_config
from trainctl.config.sharing import shareable
from trainctl.core.arrays import Array
from trainctl.core.errors import TrainctlError
from trainctl.inference.targets import Targets
from trainctl.nn.network import Network
from trainctl.reports.forecasts import ShownSeries, shown_series
from trainctl.reports.importance import column_importance
from trainctl.reports.mistakes import Mistake, Reviewer
from trainctl.reports.probabilities import Curves, calibration, curves_of
from trainctl.runs.evaluate import Evaluation, evaluate_run
from trainctl.runs.history import mean_by_epoch
from trainctl.runs.outcome import outcome
from trainctl.store.folder import MODELS, Record, RunFolder
from trainctl.store.model_file import load_model

if TYPE_CHECKING:
    from trainctl.core.checksums import Progress

_MOST_MISTAKES = 24
_MOST_SCATTERS = 4


@dataclass
class Review:
    """What the report shows of one output."""

    evaluation: Evaluation
    mistakes: list[Mistake] = field(default_factory=list)
    scatters: dict[str, Array] = field(default_factory=dict)  # by numeric target: (points, 2), actual and predicted
    series: list[ShownSeries] = field(default_factory=list)
    curves: Curves | None = None
    calibration: Array | None = None  # of the predicted class, among more than two
    importance: dict[str, float] = field(default_factory=dict)


@dataclass
class Report:
    name: str
    outcome: Record
    records: list[Record]
    config: str
    network: Network | None = None
    evaluation: Evaluation | None = None
    reviews: dict[str, Review] = field(default_factory=dict)  # by output
    notice: str = ""  # why there is no evaluation, or that its data has changed. It names no file


def build_report(
    folder: RunFolder,
    split: str | None = None,
    weights: str = "final",
    threads: int | None = None,
    progress: "Progress | None" = None,
) -> Report:
    """A run that has no model yet, or whose data has gone, still has its curves and its config."""
    config, cause = dump_config(shareable(folder.config())), ""
    report = Report(folder.path.resolve().name, outcome(folder), mean_by_epoch(folder.records()), config)
    if weights == "final" and (folder.is_resumed_and_unfinished() or not (folder.path / MODELS[weights]).exists()):
        report.notice = "The run has not ended, so it has no model to score."
    else:
        report.network = load_model(folder.path, weights).member(0).network
        try:
            report.evaluation = evaluate_run(folder.path, split, None, weights, threads, progress)
            if report.evaluation.notice:
                report.notice = f"The {report.evaluation.split} split may have changed since training."
        except TrainctlError as problem:
            if split is not None:
                raise
            report.notice = "The model could not be scored: its data may have moved, or changed since training."
            cause = f" {problem}"
    if report.evaluation is None:
        logging.getLogger("trainctl").warning("%s%s", report.notice, cause)
    else:
        report.reviews = {name: _review(own, threads) for name, own in report.evaluation.by_output.items()}
    return report


def _review(evaluation: Evaluation, threads: int | None) -> Review:
    review = Review(evaluation)
    if evaluation.model.loss.targets == "none" or not evaluation.tally.targets:
        return review
    reviewer, targets = Reviewer(evaluation, threads), Targets(evaluation.model)
    review.mistakes = reviewer.worst(_MOST_MISTAKES)
    if not targets.has_probabilities:
        review.scatters = dict(zip(targets.label_names[:_MOST_SCATTERS], reviewer.actual_and_predicted(), strict=False))
    elif targets.has_classes and len(targets.names) > 2:
        review.calibration = calibration(*reviewer.confidences())
    else:
        review.curves = curves_of(evaluation)
    review.series = shown_series(evaluation)
    review.importance = column_importance(evaluation, threads)
    return review
