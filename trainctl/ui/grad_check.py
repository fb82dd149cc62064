"""The table and the verdict of `trainctl grad-check`."""

import math

from rich import box
from rich.table import Column, Table
from rich.text import Text

from trainctl.gradcheck.report import Check, Report
from trainctl.ui.console import out, plain

_LISTED_FAILURES = 12
_VERDICTS = {True: ("ok", "green"), False: ("FAIL", "bold red"), None: ("unsure", "yellow")}


def print_report(report: Report, by_operator: bool) -> None:
    """`by_operator` gives each layer type or loss one row, with the worst of its cases."""
    checks = report["checks"]
    if differences := [check for check in checks if "part" not in check]:
        out.print(_table("finite differences", differences, by_operator))
    if updates := [check for check in checks if "part" in check]:
        out.print(_table("training's own updates", updates, False))
    for note in report["notes"]:
        out.print(plain(note, "dim"))
    passed, failed, noisy = ([check for check in checks if check["passed"] is each] for each in (True, False, None))
    for check in sorted(failed, key=lambda check: "part" not in check)[:_LISTED_FAILURES]:
        out.print(Text.assemble(("FAILED ", "bold red"), plain(_failure(check))))
    largest = f"The largest relative error is {max((check['max_error'] for check in passed), default=0):.1e}."
    if failed:
        rest = " --json lists them all." if len(failed) > _LISTED_FAILURES else ""
        out.print(plain(f"{len(failed):,} of {len(checks):,} checks failed.{rest}", "bold red"))
    elif noisy:
        rest = f"{len(noisy):,} {'is' if len(noisy) == 1 else 'are'} too noisy to show an error of 1%"
        out.print(plain(f"{len(passed):,} of {len(checks):,} checks passed, and {rest}. {largest}", "yellow"))
    else:
        out.print(plain(f"All {len(checks):,} checks passed. {largest}", "green"))


def _table(title: str, checks: list[Check], by_operator: bool) -> Table:
    rows: dict[str, dict[str, list[Check]]] = {}
    for check in checks:
        whole = check["operator"] == "network"
        label = check["name"].partition(" (")[0] if whole else check["operator"] if by_operator else check["name"]
        header = check.get("part") or f"{check['mode']}\n{check['grad_req']}"
        rows.setdefault(label, {}).setdefault(header, []).append(check)
    headers = list(dict.fromkeys(header for cells in rows.values() for header in cells))
    columns = [Column(header, justify="right", no_wrap=True) for header in headers]
    table = Table(Column(title, overflow="fold"), *columns, "", box=box.SIMPLE_HEAD, pad_edge=False)
    for label, cells in rows.items():
        word, style = _VERDICTS[_verdict([check for cell in cells.values() for check in cell])]
        table.add_row(plain(label), *(_cell(cells.get(header, [])) for header in headers), Text(word, style))
    return table


def _verdict(checks: list[Check]) -> bool | None:
    found = {check["passed"] for check in checks}
    return next(each for each in (False, None, True) if each in found)


def _cell(checks: list[Check]) -> Text:
    if not checks:
        return Text()
    error, verdict = max(check["max_error"] for check in checks), _verdict(checks)
    shown = "noisy" if verdict is None else "wrong" if math.isinf(error) else f"{error:.0e}" if error else "0"
    return Text(shown, "" if verdict else _VERDICTS[verdict][1])


def _failure(check: Check) -> str:
    error = check["max_error"]
    how = "wrong" if math.isinf(error) else f"off by {error:.1e}, with a tolerance of {check['tolerance']:.0e}"
    if "part" not in check:
        return f"{check['name']}, {check['mode']} mode, {check['grad_req']}: {check['worst']}: {how}."
    cause = f" {check['cause']}." if check["cause"] else ""
    places = {"Layer": check["layers"], "Kernel": check["kernels"]}
    where = "".join(f" {word}{'s' * (len(names) > 1)}: {', '.join(names)}." for word, names in places.items() if names)
    return f"{check['name']}: {check['worst']}: {how}.{cause}{where}"
