"""A run's report as one HTML page."""

import math
from collections.abc import Iterator

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import OUTPUT
from trainctl.core.wording import counted
from trainctl.inference.explain.cards import Bars
from trainctl.inference.targets import visible
from trainctl.nn.network import Network
from trainctl.reports.mistakes import Mistake
from trainctl.reports.report import Report, Review
from trainctl.runs.baseline import verdict
from trainctl.runs.evaluate import ClassRow, Evaluation
from trainctl.runs.forecast_errors import ErrorRow
from trainctl.runs.history import is_score
from trainctl.store.folder import Record
from trainctl.ui.colours import image_colours
from trainctl.ui.comparison import result_text
from trainctl.ui.evaluation import error_tables, score_notes
from trainctl.ui.numbers import count_text, metric_text
from trainctl.ui.pages.charts import Points, bar_chart, line_chart, scatter_chart, series_chart, share_chart
from trainctl.ui.pages.markup import Markup, image_tag, page, section, table, tag

_MOST_CLASSES = 20
_MOST_COLUMNS = 20
_LONGEST_LABEL = 24


def report_page(report: Report) -> str:
    done = {key: result_text(key, value) for key, value in report.outcome.items()}
    subtitle = (
        f"{done['status'].capitalize()}: {counted(report.outcome['epochs'], 'epoch')} and "
        f"{counted(report.outcome['updates'], 'update')}, in {done['train_seconds']} of training."
    )
    evaluation = report.evaluation
    if evaluation:
        scored = f"the {evaluation.split} split, {counted(evaluation.examples, 'example')}"
        scored += ", out of fold" * evaluation.is_out_of_fold + ", before the refit" * evaluation.is_before_refit
        subtitle += f" Scores are those of {evaluation.model.path.name} on {scored}."
        if evaluation.model.refit:
            subtitle += " The curves are from before the refit on the training and validation splits together."
        elif evaluation.model.folds:
            subtitle += " The curves are the folds' means, and the network shown is one fold's."
    curves, only = list(_curves(report.records)), report.reviews.get(OUTPUT)
    return page(
        report.name,
        subtitle,
        tag("div", report.notice, class_="card notice") if report.notice else None,
        _scores(evaluation) if evaluation else None,
        section("Training", tag("div", curves, class_="grid gallery", style="--least: 340px")) if curves else None,
        (part for name, own in report.reviews.items() for part in _review("" if only else f"{name}: ", own)),
        section("Network", _layers(report.network)) if report.network else None,
        section("Config", tag("pre", report.config, class_="card")),
    )


def _review(prefix: str, review: Review) -> Iterator[Markup]:
    """The `prefix` of each title names the output."""
    evaluation, charts = review.evaluation, list(_probabilities(review))
    parts = {
        "Classes": evaluation.classes and evaluation.tally.targets and _classes(evaluation),
        "Probabilities": charts and tag("div", charts, class_="grid gallery", style="--least: 340px"),
        "Forecasts": review.series and _forecasts(review),
        "Predictions": review.scatters and _scatters(review.scatters),
        "Importance of the columns": review.importance and _importance(review.importance),
        "Worst mistakes": review.mistakes and _mistakes(review.mistakes),
    }
    return (section(prefix + (title.lower() if prefix else title), part) for title, part in parts.items() if part)


def _scores(evaluation: Evaluation) -> Iterator[Markup]:
    if warning := verdict(evaluation.metrics, evaluation.baseline):
        yield tag("div", warning, class_="card notice")
    for output, own in evaluation.by_output.items():
        tiles = (
            tag(
                "div",
                tag("span", f"{own.split} {name}", class_="muted"),
                tag("strong", metric_text(value)),
                tag("span", f"baseline {metric_text(own.baseline[name])}", class_="muted") if own.baseline else None,
                class_="card",
            )
            for name, value in own.metrics.items()
        )
        if output != OUTPUT:
            yield tag("h2", output)
        yield tag("div", tiles, class_="grid tiles")
        if notes := score_notes(own):
            yield tag("p", notes, class_="muted")


def _probabilities(review: Review) -> Iterator[Markup]:
    diagonal, axes = [(0, 0), (1, 1)], ("predicted probability", "observed share")
    trusted = "Probabilities on the dashed line can be taken at face value."
    if review.calibration is not None and (bins := review.calibration.tolist()):
        yield share_chart("Calibration of the predicted class", trusted, axes, bins, diagonal, bins)
    if curves := review.curves:
        name, (recall, precision, false_rate) = _shortened(curves.name), curves.decided
        yield share_chart(
            f"Precision and recall: {name}",
            f"Average precision {curves.average_precision:.3f}. The dot is the threshold; the dashes, chance.",
            ("recall", "precision"),
            [(0, curves.precision_recall[0, 1]), *curves.precision_recall.tolist()],
            [(0, curves.share), (1, curves.share)],
            [(recall, precision)],
        )
        rates, bins = ("false positive rate", "true positive rate"), curves.calibration.tolist()
        area = f"AUC {curves.auc:.3f}."
        yield share_chart(f"ROC: {name}", area, rates, curves.roc.tolist(), diagonal, [(false_rate, recall)])
        yield share_chart(f"Calibration: {name}", trusted, axes, bins, diagonal, bins)


def _forecasts(review: Review) -> list[Markup]:
    def errors(heading: str, rows: list[ErrorRow], note: str) -> Markup:
        cells = (
            [row.name, count_text(row.targets), metric_text(row.mae), metric_text(row.baseline_mae)] for row in rows
        )
        return tag("div", table([heading, "targets", "mae", "baseline"], cells), tag("p", note, class_="muted"))

    assert review.evaluation.forecast is not None
    tables = (errors(*found) for found in error_tables(review.evaluation.forecast))
    return [
        tag("div", map(series_chart, review.series), class_="grid gallery", style="--least: 420px"),
        tag("div", tables, class_="grid", style="--least: 420px; margin-top: 16px"),
    ]


def _importance(rises: dict[str, float]) -> list[Markup]:
    names = list(rises)[:_MOST_COLUMNS]
    note = "The rise in the loss when a column is shuffled. Columns that say the same thing share their importance."
    if len(names) < len(rises):
        note += f" These are the first {len(names)} of {len(rises):,}."
    bars = Bars("", names, np.array([rises[name] for name in names]), signed=False)
    return [tag("p", note, class_="muted"), tag("div", bar_chart(bars), class_="card")]


def _curves(records: list[Record]) -> Iterator[Markup]:
    def points(key: str) -> Points:
        return [(row["epoch"], row[key]) for row in records if row.get(key) is not None and math.isfinite(row[key])]

    keys = dict.fromkeys(key for record in records for key in record)
    for name in dict.fromkeys(key.partition("_")[2] for key in keys if is_score(key)):
        if series := {split: found for split in ("train", "validation") if (found := points(f"{split}_{name}"))}:
            yield line_chart(name, series)
    if len({rate for _, rate in points("learning_rate")}) > 1:
        yield line_chart("learning rate", {"": points("learning_rate")})


def _classes(evaluation: Evaluation) -> list[Markup]:
    rows = evaluation.labels or evaluation.classes
    shown = sorted(sorted(range(len(rows)), key=lambda index: -rows[index].targets)[:_MOST_CLASSES])
    scores = table(
        ["class", "targets", "precision", "recall", "f1"],
        (
            [_label(row), count_text(row.targets), *(f"{score:.3f}" for score in (row.precision, row.recall, row.f1))]
            for row in (rows[index] for index in shown)
        ),
    )
    note = f"The {len(shown)} most common of {len(rows):,} classes." if len(shown) < len(rows) else ""
    if unseen := evaluation.tally.unseen:
        note += f" {counted(round(unseen), 'label')} not seen in training count as wrong, and are not shown."
    layout = f"--least: {420 if len(shown) <= 11 else 1000}px"
    confusion = _confusion(evaluation, evaluation.classes, [0, 1] if evaluation.labels else shown)
    cards = tag("div", confusion, scores, class_="grid", style=layout)
    return [tag("p", note, class_="muted"), cards] if note else [cards]


def _label(row: ClassRow) -> str:
    return _shortened(visible(row.name))


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…"


def _confusion(evaluation: Evaluation, rows: list[ClassRow], shown: list[int]) -> Markup:
    counts = {
        (truth, guess): count
        for truth, guess, count in zip(*(own.tolist() for own in evaluation.confusions()), strict=True)
    }

    def cell(truth: int, guess: int) -> Markup:
        if not (count := counts.get((truth, guess), 0)):
            return tag("td", "·", class_="empty")
        share = count / rows[truth].targets
        # The root lets rare mistakes show beside a full diagonal.
        colour = f"var(--{'first' if truth == guess else 'second'}) {8 + 50 * math.sqrt(share):.0f}%"
        hint = f"{share:.1%} of {rows[truth].name} predicted as {rows[guess].name}"
        return tag("td", count_text(count), title=hint, style=f"background: color-mix(in srgb, {colour}, transparent)")

    labels = [_label(rows[index]) for index in shown]
    upright = "upright" if max(map(len, labels)) > max(48 // len(labels), 4) else None
    head = tag("tr", tag("th"), (tag("th", tag("span", label, class_=upright)) for label in labels))
    body = (
        tag("tr", tag("th", label), (cell(truth, guess) for guess in shown))
        for truth, label in zip(shown, labels, strict=True)
    )
    return tag(
        "div",
        tag("h3", "Confusion matrix"),
        tag("p", "Rows are true classes, and columns predicted ones.", class_="muted"),
        tag("table", tag("thead", head), tag("tbody", body), class_="confusion"),
        class_="card scroll",
    )


def _scatters(scatters: dict[str, Array]) -> Markup:
    finite = {name: points[np.isfinite(points).all(axis=1)].tolist() for name, points in scatters.items()}
    charts = (scatter_chart(f"{name}: predicted against actual", points) for name, points in finite.items() if points)
    return tag("div", charts, class_="grid gallery", style="--least: 420px")


def _mistakes(mistakes: list[Mistake]) -> Markup:
    images = [
        tag(
            "figure",
            image_tag(image_colours(mistake.image), mistake.example),
            tag("figcaption", "is ", tag("strong", mistake.truth)),
            tag("figcaption", "got ", tag("strong", mistake.guess)),
            class_="card",
            title=mistake.origin,
        )
        for mistake in mistakes
        if mistake.image is not None
    ]
    if images:
        return tag("div", images, class_="grid gallery")
    rows = (
        [
            [tag("div", mistake.example), tag("div", mistake.origin, class_="muted")],
            tag("div", mistake.truth, class_="verdict"),
            tag("div", mistake.guess, class_="verdict"),
            f"{mistake.loss:.3g}",
        ]
        for mistake in mistakes
    )
    return table(["example", "true", "predicted", "loss"], rows, text_columns=3)


def _layers(network: Network) -> Markup:
    def owned(prefix: str) -> str:
        specs = (spec for name, spec in network.tensors.items() if name.startswith(prefix) and not spec.is_statistic)
        return f"{sum(math.prod(spec.shape) for spec in specs):,}"

    rows = [[node.name, node.layer.type_name, str(node.shape), owned(f"{node.name}.")] for node in network.nodes]
    return table(["layer", "type", "output", "parameters"], [*rows, ["total", "", "", owned("")]], text_columns=3)
