"""A run as it trains: its header, its progress, a row per epoch, and how it ended."""

import itertools
import math
import time

from msgspec.structs import replace
from rich.table import Column, Table
from rich.text import Text

from trainctl.core.device import CPU, chosen_device
from trainctl.core.system import shell_words
from trainctl.core.wording import counted, listed
from trainctl.runs.baseline import baseline_name, verdict
from trainctl.runs.history import is_score
from trainctl.runs.observer import Observer, Plan, RunResult
from trainctl.store.checkpoints import Position
from trainctl.store.folder import Record, RunFolder
from trainctl.training.metrics import metric_named
from trainctl.ui.console import err, out, plain
from trainctl.ui.numbers import duration_text, metric_text, rate_text
from trainctl.ui.status import StatusLine

LABEL_WIDTH = 10
METRIC_WIDTH = 9
TIMING_WIDTHS = {"time": 8, "examples/s": 11}


class TrainingDisplay(StatusLine, Observer):
    """The header and the progress go to standard error, and the metrics to standard output."""

    def __init__(self, results_on_stderr: bool) -> None:
        super().__init__()
        # Rows that share a terminal with the progress bar must pass through its console, to land above it.
        self._results = err if results_on_stderr or (out.is_terminal and err.is_terminal) else out
        self._columns: dict[str, int] | None = None
        self._had_ended = False
        self._trunk_started: float | None = None
        self.was_used = False  # of several ranks, only the first shows anything

    def running_trunk(self, done: int, total: int) -> None:
        self._trunk_started = self._trunk_started or time.monotonic()
        self.show("running the frozen layers once", done / total, [f"{done:,} of {total:,} examples"])

    def found_ended(self) -> None:
        self._had_ended = self.was_used = True

    def began(self, plan: Plan) -> None:
        self.clear()
        self._started, self.was_used, self._columns = time.monotonic(), True, None
        # Without the examples, which would otherwise stay in memory while a refit loads its own.
        self._plan = replace(plan, dataset=replace(plan.dataset, splits={}, origins={}, trained=None))
        self._examples = len(plan.dataset.splits["train"])
        if not plan.is_refit:
            self._run_started = self._trunk_started or self._started
        self._position = plan.resumed_at or Position()
        self._first_window = self._position.epochs * plan.windows + self._position.windows
        for label, lines in (_refit_header(plan) if plan.is_refit else _header(plan)).items():
            for index, line in enumerate(lines):
                err.print(_labelled("" if index else label, line, wrap=label != "Run"), soft_wrap=True)

    def advanced(self, position: Position, loss: float | None) -> None:
        self._position, plan = position, self._plan
        train, examples = plan.config.train, self._examples
        done = position.epochs * plan.windows + position.windows
        left = train.epochs * plan.windows - done
        if train.max_updates is not None:
            left = min(left, train.max_updates - position.updates)
        # By the clock, so that validation and saving count as well.
        seconds_left = left * (time.monotonic() - self._started) / max(done - self._first_window, 1)
        details = [
            f"{rate_text(min(position.windows * train.window, examples), position.seconds)} examples/s",
            f"{math.ceil(seconds_left)} s left" if seconds_left < 59 else f"{duration_text(seconds_left)} left",
            *([] if loss is None else [f"loss {metric_text(loss)}"]),
        ]
        self.show(f"epoch {position.epochs + 1}/{train.epochs}", position.windows / plan.windows, details)

    def evaluating(self, split: str) -> None:
        label = "trained" if split == "test" else f"epoch {self._position.epochs + 1}/{self._plan.config.train.epochs}"
        self.show(label, 1, [f"scoring the {split} split"])

    def epoch_ended(self, record: Record, is_best: bool) -> None:
        self.postpone()
        seconds = record["train_seconds"]
        # A refit's folds ignore `order_by`, so their scores only choose epochs.
        shown = "train_" if self._plan.is_refit else ""
        cells = {key: metric_text(record[key]) for key in record if is_score(key) and key.startswith(shown)}
        timing = {"time": duration_text(seconds), "examples/s": rate_text(record["examples"], seconds)}
        if not self._results.is_terminal:
            words = [f"{'refit ' * self._plan.is_refit}epoch {record['epoch']}/{self._plan.config.train.epochs}"]
            words += [f"{key} {text}" for key, text in cells.items()]
            self._results.print(
                "  ".join([*words, timing["time"], f"{timing['examples/s']} examples/s"]), soft_wrap=True
            )
            return
        if self._columns is None:
            self._columns = _fitting_columns(list(cells), self._results.width)
            self._results.print(_table_head(self._columns), soft_wrap=True)
        row = Text(f"{record['epoch']:>5}")
        for key, width in self._columns.items():
            style = "dim" if key in timing else "green" if is_best and key.startswith("validation_") else ""
            row.append(f" {(cells | timing)[key]:>{width}}", style)
        self._results.print(row.append(" *" * is_best, "green"), soft_wrap=True)

    def show_result(self, result: RunResult) -> None:
        epochs, folder = result.last_epoch or result.record.get("epoch", 0), RunFolder(result.run)
        work = f"{counted(epochs, 'epoch')}{' and a refit' * bool(result.refit)} ({counted(result.updates, 'update')})"
        if result.status == "max_updates":
            ending = f"Stopped at train.max_updates, after update {result.updates:,}."
            then = folder.resume_command
        elif self._had_ended:
            early = result.status == "early_stopped"
            more = "train.early_stopping.patience=N" if early else f"train.epochs={max(2 * epochs, 1)}"
            ending = f"This run has already finished{', stopping early' * early}, after {work}."
            then = f"{folder.resume_command} --set {more}"
        else:
            verb = "Stopped early, after" if result.status == "early_stopped" else "Finished"
            ending = f"{verb} {work} in {duration_text(time.monotonic() - self._run_started)}."
            then = f"trainctl eval {shell_words(result.run)}"
            if result.status == "early_stopped" and self._plan.resumed_at:
                stopping = self._plan.config.train.early_stopping
                also = " and worse_by" if stopping and stopping.worse_by else ""
                ending += f" To train longer, raise train.early_stopping.patience{also}."
        folds = result.record.get("folds")
        if refit := result.refit:
            how = f"in {refit['folds']} folds" if "folds" in refit else f"for {counted(refit.get('epoch', 0), 'epoch')}"
            ending += f" The model was trained again, {how}, on the training and validation splits together."
        elif folds and not self._had_ended:
            kept = ", each at the epoch that was best for the others" if self._plan.config.train.early_stopping else ""
            if exempt := self._plan.config.train.exempt_folds:
                kept = f": {exempt} at the last epoch, and the rest each at the one that was best for the others"
            ending += f" The model averages {folds} folds{kept}."
        elif result.best_epoch == 0:
            ending += " No epoch beat the starting weights, so the model has those."
        elif result.best_epoch and not self._had_ended:
            kept = ", whose weights the model has" if self._plan.config.train.early_stopping else ""
            ending += f" The best epoch was {result.best_epoch}{kept}."
        self._results.print(plain("\n" * self._results.is_terminal + ending), soft_wrap=True)
        held_out = {key: value for key, value in result.record.items() if key.startswith("validation_")}
        heading = "Before the refit: " if refit else "Out of fold: " if folds else "Saved model: "
        baseline = "Baseline: " if self._had_ended else f"Baseline ({baseline_name(self._plan.task)}): "
        for label, scores in ((heading, held_out), ("", result.test)):
            if self._results.is_terminal and sum(metric_named(key) is None for key in scores) > 1:
                self._show_table(label.removesuffix(": "), scores, result.baseline)
                continue
            self._show_scores(label, scores, "bold")
            self._show_scores(baseline, {key: result.baseline[key] for key in scores if key in result.baseline}, "")
        thresholds = result.threshold if isinstance(result.threshold, dict) else {"": result.threshold}
        for output, threshold in thresholds.items() if result.threshold else ():
            chosen = f"The threshold with the best F1 on the held-out rows is {threshold:.4g}"
            chosen += f" for {output}." if output else "."
            self._results.print(plain(chosen), soft_wrap=not self._results.is_terminal)
        if warning := verdict(held_out | result.test, result.baseline):
            self._results.print(plain(warning, "bold yellow"), soft_wrap=not self._results.is_terminal)
        err.print(plain(f"Next: {then}", "dim"), soft_wrap=True)

    def _show_table(self, heading: str, scores: Record, baseline: Record) -> None:
        """Several outputs have too many scores for a line."""
        figures = (Column(name, justify="right") for name in ("model", "baseline"))
        table = Table(Column(heading, overflow="fold"), *figures, box=None, pad_edge=False)
        for key, value in scores.items():
            table.add_row(plain(key), metric_text(value), metric_text(baseline.get(key)))
        self._results.print("", table)

    def _show_scores(self, label: str, scores: Record, style: str) -> None:
        if scores:
            shown = "  ".join(f"{key} {metric_text(value)}" for key, value in scores.items())
            self._results.print(plain(label + shown, style), soft_wrap=not self._results.is_terminal)


def _refit_header(plan: Plan) -> dict[str, list[str]]:
    folds, examples = plan.config.data.folds, counted(len(plan.dataset.splits["train"]), "example")
    lines = [f"{examples}{f' in {folds} folds' if folds else ''}; {counted(plan.config.train.epochs, 'epoch')}"]
    return {"Refit": lines + ([f"resuming after update {plan.resumed_at.updates:,}"] if plan.resumed_at else [])}


def _header(plan: Plan) -> dict[str, list[str]]:
    config, network = plan.config, plan.task.network
    train, store = config.train, config.kvstore
    folds = {"train": f" in {config.data.folds} folds"} if config.data.folds else {}
    sizes = ", ".join(f"{count:,} {split}{folds.get(split, '')}" for split, count in plan.dataset.sizes.items())
    buckets = [f"buckets: {', '.join(map(str, plan.dataset.buckets))}"] if plan.dataset.buckets else []
    weights = network.parameter_count
    inputs = ", ".join(map(str, network.inputs.values()))
    batch = f"batch {train.batch_size:,}"
    if train.accumulation_steps > 1:
        batch += f" x {train.accumulation_steps} accumulation steps = {train.window:,}"
    schedule = f" ({config.optimizer.lr_scheduler.type_name})" if config.optimizer.lr_scheduler else ""
    layout = [counted(plan.ranks, "rank")] * (plan.ranks > 1) + [counted(store.contexts, "context")] * (
        store.contexts > 1
    )
    device = chosen_device(train.device)
    layout.append(counted(plan.threads, "thread") + " per rank" * (plan.ranks > 1) if device == CPU else device)
    layout += ["optimizer state sharded"] * store.update_on_kvstore + ["2-bit gradients"] * bool(store.compression)
    losses = ", ".join(dict.fromkeys(output.loss.type_name for output in config.all_outputs))
    gives = ", ".join(str(node.shape) for node in network.output_nodes.values())
    header = {
        "Run": [str(plan.run)],
        "Data": [f"{config.data.source}: {sizes}", *plan.dataset.notes, *buckets],
        "Network": [f"{inputs} to {gives}; {counted(len(network.nodes), 'layer')}, {counted(weights, 'parameter')}"],
        "Training": [
            f"{losses}; {config.optimizer.type_name}, learning rate {config.optimizer.learning_rate:g}{schedule}",
            f"{counted(train.epochs, 'epoch')} of {counted(plan.windows, 'update')}; {batch}",
        ],
        "Layout": [", ".join(layout)],
    }
    if config.data.folds:
        header["Layout"] = [f"{header['Layout'][0]}; {plan.members_at_once} of {config.data.folds} folds at a time"]
        header["Training"].append("each epoch's scores are the folds' mean")
    if config.init_from:
        header["Network"].append(f"starts from {config.init_from.match or 'the tensors'} of {config.init_from.path}")
    if plan.frozen:
        header["Network"].append(f"frozen: {listed(plan.frozen, quotes=False)}")
    if plan.sparse and config.optimizer.lazy_update:
        header["Training"].append(
            f"lazy updates, of only the rows that each update's examples use: {listed(plan.sparse, quotes=False)}"
        )
    if at := plan.resumed_at:
        header["Resuming"] = [f"after update {at.updates:,}", *(f"changing {change}" for change in plan.changes)]
    return header


def _labelled(label: str, line: str, wrap: bool) -> Text:
    """Long lines wrap under themselves, not under the label."""
    text = plain(line)
    pieces = text.wrap(err, max(err.width - LABEL_WIDTH, 20)) if wrap and err.is_terminal else [text]
    return Text.assemble((label.ljust(LABEL_WIDTH), "bold"), Text("\n" + " " * LABEL_WIDTH).join(pieces))


def _fitting_columns(keys: list[str], room: int) -> dict[str, int]:
    """Each column's width. What does not fit is still in metrics.jsonl; validation's first figures go last."""
    widths = {key: max(len(key.partition("_")[2]) + 1, METRIC_WIDTH) for key in keys}
    training, validation = ([key for key in keys if key.startswith(split)] for split in ("train_", "validation_"))
    if validation:
        widths[validation[0]] = len(" validation")
    widths |= TIMING_WIDTHS
    # Several outputs each have a loss, and then their metrics. The first of those says most.
    losses = [key for key in validation[1:] if metric_named(key) is None]
    firsts = [key for before, key in itertools.pairwise(validation) if before in losses and key not in losses]
    firsts = firsts or validation[1:2]
    others = [key for key in validation[1:] if key not in firsts]
    spare = ["examples/s", *training[:1:-1], "time", *training[1:2], *others[::-1], training[0], *firsts[:0:-1]]
    while spare and len(widths) > 1 and len("epoch *") + sum(widths.values()) + len(widths) > room:
        del widths[spare.pop(0)]
    return widths


def _table_head(columns: dict[str, int]) -> Text:
    splits, names, previous = " " * 5, "epoch", ""
    for key, width in columns.items():
        split, _, name = key.partition("_") if is_score(key) else ("", "", key)
        splits += f" {split if split != previous else '':>{width}}"
        names += f" {name:>{width}}"
        previous = split
    return Text(f"\n{splits.rstrip()}\n{names}", "bold")
