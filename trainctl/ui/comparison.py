"""Runs side by side, in the terminal."""

import os
from typing import Any

from rich import box
from rich.table import Table

from trainctl.reports.compare import Comparison, setting_text
from trainctl.runs.history import is_score
from trainctl.ui.console import out, plain
from trainctl.ui.numbers import duration_text, metric_text

_NARROWEST_COLUMN = 20


def result_text(key: str, value: Any) -> str:
    if value is None or is_score(key):
        return metric_text(value)
    if key == "train_seconds":
        return duration_text(value)
    return value.replace("_", " ") if isinstance(value, str) else f"{value:,}"


def show_comparison(comparison: Comparison) -> None:
    """More runs than fit across the terminal go into further tables."""
    keys = [*comparison.settings, *(f"{split} data" for split in comparison.data), *comparison.results]
    key_width = min(max(map(len, keys)), out.width * 3 // 5)
    across = max((out.width - key_width) // _NARROWEST_COLUMN, 1)
    for first in range(0, len(comparison.runs), across):
        if first:
            out.print()
        out.print(_table(comparison, slice(first, first + across), key_width))
    if len(comparison.runs) > 1 and not comparison.settings:
        out.print("The runs' settings are the same.")
    if comparison.data:
        out.print(
            f"The data differs between the runs, or is not known to be the same ({', '.join(comparison.data)}). "
            "Scores on different data are not ranked."
        )
    if any(comparison.best(key) is not None for key in comparison.results):
        out.print(plain("* the best in its row", "dim"))


def _table(comparison: Comparison, part: slice, key_width: int) -> Table:
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, header_style="bold", border_style="dim")
    table.add_column(overflow="fold", width=key_width)
    in_one_folder = len({os.path.dirname(run) for run in comparison.runs}) == 1
    for run in comparison.runs[part]:
        table.add_column(plain((in_one_folder and os.path.basename(run)) or run), overflow="fold")
    for key, values in _filled(comparison.settings, part):
        table.add_row(plain(key, "cyan"), *(plain(setting_text(value)) for value in values))
    for split, versions in _filled(comparison.data, part):
        table.add_row(plain(f"{split} data", "cyan"), *(f"version {number}" if number else "-" for number in versions))
    table.add_section()
    for key, values in _filled(comparison.results, part):
        best = comparison.best(key)
        cells = (
            plain(result_text(key, value) + " *", "bold green")
            if best is not None and value == best
            else plain(result_text(key, value))
            for value in values
        )
        table.add_row(plain(key), *cells)
    return table


def _filled(rows: dict[str, list[Any]], part: slice) -> list[tuple[str, list[Any]]]:
    return [(key, values[part]) for key, values in rows.items() if any(value is not None for value in values[part])]
