"""`trainctl sweep`"""

from pathlib import Path

import click

from trainctl.cli.options import device_option_with, json_option, set_option, threads_option


@click.command("sweep")
@click.argument("config", type=click.Path())
@click.option(
    "--try",
    "tries",
    multiple=True,
    required=True,
    metavar="KEY=VALUES",
    help="Values A,B,C, or a range LOW..HIGH or LOW..HIGH:log. May be repeated.",
)
@click.option(
    "--trials", type=click.IntRange(1), metavar="N", help="Total trials. Default: the whole grid, or 20 with a range."
)
@click.option(
    "--time",
    "seconds",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Stop after this long, and save the trials that are running.",
)
@click.option(
    "--metric", metavar="NAME", help="The metric to rank by. Default: the early stopping metric, or validation_loss."
)
@click.option("--out", type=click.Path(path_type=Path), metavar="FOLDER", help="Default: one under ./runs.")
@click.option(
    "--parallel", type=click.IntRange(1, 1024), metavar="N", help="Trials at a time. Default: one per thread."
)
@set_option
@threads_option
@device_option_with()
@json_option
def command(
    config: str,
    tries: tuple[str, ...],
    trials: int | None,
    seconds: float | None,
    metric: str | None,
    out: Path | None,
    parallel: int | None,
    overrides: tuple[str, ...],
    threads: int | None,
    device: str | None,
    as_json: bool,
) -> None:
    """Train CONFIG with several settings, and find those with the best validation score.

    Every trial is an ordinary run. To continue a stopped sweep, repeat the command. Ranges need the sweep extra.
    """
    from trainctl.runs.sweep.search import Request, sweep
    from trainctl.ui.console import print_json
    from trainctl.ui.sweep import SweepDisplay, show_ranking, sweep_json

    overrides += (f"train.threads={threads}",) if threads else ()
    overrides += (f"train.device={device}",) if device else ()
    with SweepDisplay() as display:
        result = sweep(Request(config, tries, overrides, out, trials, seconds, metric, parallel), display)
    if result and as_json:
        print_json(sweep_json(result))
    elif result:
        show_ranking(result)
