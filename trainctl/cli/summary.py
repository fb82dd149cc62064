"""`trainctl summary`."""

import click

from trainctl.cli.options import device_option, json_option, set_option, threads_option


@click.command("summary")
@click.argument("config", type=click.Path())
@click.option("--plan", "with_plan", is_flag=True, help="Also show the operations and kernels that training will run.")
@click.option("--unfold", is_flag=True, help="Show every repeat of a block, with the layers' full names.")
@set_option
@threads_option
@device_option
@json_option
def command(
    config: str, with_plan: bool, unfold: bool, overrides: tuple[str, ...], threads: int | None, as_json: bool
) -> None:
    """Check CONFIG, and show each layer's output shape and parameters. Nothing is compiled or trained."""
    from trainctl.config import load_config

    loaded = load_config(config, overrides)

    from trainctl.reports.summary import summarize
    from trainctl.ui.console import print_json
    from trainctl.ui.status import StatusLine
    from trainctl.ui.summary import print_summary

    with StatusLine() as status:
        summary = summarize(loaded, status.downloading, with_plan, threads)
    if as_json:
        print_json(summary)
    else:
        print_summary(summary, unfold)
