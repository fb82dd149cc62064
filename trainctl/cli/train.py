"""`trainctl train`"""

import click

from trainctl.cli.options import device_option_with, json_option, set_option, threads_option


@click.command("train")
@click.argument("config", required=False, type=click.Path())
@click.option("--out", type=click.Path(), metavar="RUN", help="The run's folder. Default: a new one under ./runs.")
@click.option(
    "--resume",
    is_flag=False,
    flag_value="",
    type=click.Path(),
    metavar="[RUN]",
    help="Continue a run, instead of training a CONFIG. Default: the newest under ./runs.",
)
@set_option
@threads_option
@device_option_with()
@click.option("--overwrite", is_flag=True, help="Replace the run in --out. Other files there are kept.")
@json_option
def command(
    config: str | None,
    out: str | None,
    resume: str | None,
    overrides: tuple[str, ...],
    threads: int | None,
    device: str | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Train the network that CONFIG describes, or resume a run.

    Ctrl-C finishes the update, saves, and prints the command to resume the run.
    """
    from trainctl.runs.api import train
    from trainctl.ui.console import print_json
    from trainctl.ui.training import TrainingDisplay

    if resume is not None and (config or out or overwrite):
        raise click.UsageError("--resume uses the run's own config and folder: remove CONFIG, --out and --overwrite.")
    overrides += tuple(f"train.{key}={value}" for key, value in (("threads", threads), ("device", device)) if value)
    with TrainingDisplay(results_on_stderr=as_json) as display:
        result = train(
            config, resume or out or None, overrides, overwrite=overwrite, resume=resume is not None, observer=display
        )
    if display.was_used:
        display.show_result(result)
        if as_json:
            print_json(result.to_dict())
