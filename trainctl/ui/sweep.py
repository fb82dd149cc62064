"""A sweep's progress, and its trials in order of their scores."""

import time
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from trainctl.config.merging import value_of
from trainctl.core.system import shell_words
from trainctl.core.wording import counted
from trainctl.runs.sweep.record import SweepRecord, Trial
from trainctl.runs.sweep.search import SweepObserver, SweepResult
from trainctl.ui.console import err, out, plain
from trainctl.ui.numbers import duration_text, metric_text
from trainctl.ui.status import StatusLine

_MOST_ROWS = 30


class SweepDisplay(StatusLine, SweepObserver):
    def began(self, folder: Path, record: SweepRecord, most: int | None, at_once: int) -> None:
        self.clear()
        self._record, self._most, self._started = record, most, time.monotonic()
        size = counted(most, "trial") if most else "trials until the time is up"
        earlier = f"; {self._ended()} have ended" if record.trials else ""
        err.print(
            plain(f"Sweep in {folder}: {size}, {at_once} at a time, by {record.metric}{earlier}."), soft_wrap=True
        )

    def advanced(self) -> None:
        best, ended = self._record.ranked()[0].score, self._ended()
        details = [
            duration_text(time.monotonic() - self._started),
            *([] if best is None else [f"best {metric_text(best)}"]),
        ]
        self.show(
            f"trials {ended}/{self._most}" if self._most else f"trials {ended}",
            ended / self._most if self._most else None,
            details,
        )

    def trial_ended(self, trial: Trial) -> None:
        self.postpone()
        problem = f"  {trial.problem}" if trial.status == "failed" else ""
        err.print(plain(f"{trial.name}  {_score(trial)}  {' '.join(trial.overrides)}{problem}"), soft_wrap=True)

    def _ended(self) -> int:
        return sum(trial.status != "unfinished" for trial in self._record.trials)


def _score(trial: Trial) -> str:
    return trial.status if trial.score is None else metric_text(trial.score)


def show_ranking(result: SweepResult) -> None:
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, header_style="bold", border_style="dim")
    for heading in ("trial", result.record.metric, *result.best.choice):
        table.add_column(plain(heading), overflow="fold")
    ranked = result.record.ranked()
    for trial in ranked[:_MOST_ROWS]:
        style = "bold green" if trial.name == result.best.name else ""
        table.add_row(*(plain(cell, style) for cell in (trial.name, _score(trial), *trial.choice.values())))
    out.print("", table)
    if len(ranked) > _MOST_ROWS:
        out.print(plain(f"and {len(ranked) - _MOST_ROWS:,} more", "dim"))
    if stopped := sum(trial.status == "unfinished" for trial in ranked):
        out.print(plain(f"The time ran out in {counted(stopped, 'trial')}. To continue, raise --time.", "dim"))
    run = str(result.folder / result.best.name)
    settings = shell_words(*(word for setting in result.best.overrides for word in ("--set", setting)))
    out.print(plain(f"\nThe best is {run}: {settings}"), soft_wrap=True)
    if result.test:
        out.print(
            plain("  ".join(f"{key} {metric_text(value)}" for key, value in result.test.items()), "bold"),
            soft_wrap=True,
        )
    err.print(plain(f"Next: trainctl eval {shell_words(run)}", "dim"), soft_wrap=True)


def sweep_json(result: SweepResult) -> dict[str, Any]:
    def described(trial: Trial) -> dict[str, Any]:
        settings = {key: value_of(text) for key, text in trial.choice.items()}
        found = {
            "run": str(result.folder / trial.name),
            "settings": settings,
            "status": trial.status,
            "score": trial.score,
        }
        return found | ({"problem": trial.problem} if trial.problem else {})

    best, trials = described(result.best), list(map(described, result.record.ranked()))
    winner = {"best_run": best["run"], "best": best["settings"], "metric": result.record.metric, "score": best["score"]}
    return winner | result.test | {"trials": trials}
