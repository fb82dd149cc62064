"""`trainctl report`"""

from pathlib import Path

import click

from trainctl.cli.options import (
    PATH,
    device_option,
    overwrite_option,
    run_argument,
    split_option,
    threads_option,
    weights_option,
)


@click.command("report")
@run_argument
@click.option("--out", "path", type=PATH, metavar="FILE.html", help="Default: report.html in the run's folder.")
@split_option
@overwrite_option
@weights_option
@threads_option
@device_option
def command(
    run: Path | None, path: Path | None, split: str | None, overwrite: bool, weights: str, threads: int | None
) -> None:
    """Write one self-contained HTML page on a run: scores, curves, important columns, worst mistakes and config.

    RUN is a run's folder. Default: the newest run under ./runs.
    """
    from trainctl.cli.destinations import check_destination
    from trainctl.core.files import replace_file
    from trainctl.reports.report import build_report
    from trainctl.store.folder import find_run
    from trainctl.ui.console import out
    from trainctl.ui.pages.report import report_page
    from trainctl.ui.status import StatusLine

    folder = find_run(run)
    path = path or folder.path / "report.html"
    check_destination(path, [".html", ".htm"], folder.path, overwrite)
    with StatusLine() as status:
        report = build_report(folder, split, weights, threads, status.downloading)
    replace_file(path, report_page(report).encode())
    out.print(f"Wrote {path}.", soft_wrap=True)
