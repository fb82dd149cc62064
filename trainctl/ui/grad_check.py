"""The table and the verdict of `trainctl grad-check`."""

import math

from rich import box
from rich.table import Column, Table
from rich.text import Text

from trainctl.gradcheck.report import Check, Report
from trainctl.ui.console import out, plain

_LISTED_FAILURES = 12


def print_report(report: Report, by_operator: bool) -> None:
    """`by_operator` gives each layer type or loss one row, with the worst of its cases."""
    checks = report["checks"]
    out.print(_table(checks, by_operator))
    for note in report["notes"]:
        out.print(plain(note, "dim"))
    failed = [check for check in checks if not check["passed"]]
    for check in failed[:_LISTED_FAILURES]:
        out.print(Text.assemble(("FAILED ", "bold red"), plain(_failure(check))))
    if failed:
        rest = " --json lists them all." if len(failed) > _LISTED_FAILURES else ""
        out.print(plain(f"{len(failed):,} of {len(checks):,} checks failed.{rest}", "bold red"))
    else:
        largest = max(check["max_error"] for check in checks)
        out.print(plain(f"All {len(checks):,} checks passed. The largest relative error is {largest:.1e}.", "green"))


def _table(checks: list[Check], by_operator: bool) -> Table:
    rows: dict[str, dict[str, list[Check]]] = {}
    for check in checks:
        whole = check["operator"] == "network"
        label = check["name"].partition(" (")[0] if whole else check["operator"] if by_operator else check["name"]
        rows.setdefault(label, {}).setdefault(f"{check['mode']}\n{check['grad_req']}", []).append(check)
    columns = [Column(header, justify="right", no_wrap=True) for header in next(iter(rows.values()))]
    table = Table(Column("relative error", overflow="fold"), *columns, "", box=box.SIMPLE_HEAD, pad_edge=False)
    for label, cells in rows.items():
        passed = all(check["passed"] for cell in cells.values() for check in cell)
        table.add_row(plain(label), *map(_cell, cells.values()), Text("ok", "green") if passed else Text("FAIL", "red"))
    return table


def _cell(checks: list[Check]) -> Text:
    error = max(check["max_error"] for check in checks)
    shown = "wrong" if math.isinf(error) else f"{error:.0e}" if error else "0"
    return Text(shown, "" if all(check["passed"] for check in checks) else "bold red")


def _failure(check: Check) -> str:
    error = check["max_error"]
    how = "wrong" if math.isinf(error) else f"off by {error:.1e}, with a tolerance of {check['tolerance']:.0e}"
    return f"{check['name']}, {check['mode']} mode, {check['grad_req']}: {check['worst']}: {how}."
