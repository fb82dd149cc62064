"""`trainctl compare`"""

from dataclasses import asdict
from pathlib import Path

import click

from trainctl.cli.options import PATH, json_option
from trainctl.core.system import wildcard_matches


@click.command("compare")
@click.argument("runs", nargs=-1, type=PATH, metavar="[RUN]...")
@json_option
def command(runs: tuple[Path, ...], as_json: bool) -> None:
    """Show runs side by side: their results, and the settings in which they differ.

    Default: every run under ./runs. Give a sweep's folder to compare its trials.
    """
    from trainctl.reports.compare import compare_runs
    from trainctl.ui.comparison import show_comparison
    from trainctl.ui.console import print_json

    comparison = compare_runs([Path(match) for run in runs for match in wildcard_matches(str(run))])
    if as_json:
        print_json(asdict(comparison))
    else:
        show_comparison(comparison)
