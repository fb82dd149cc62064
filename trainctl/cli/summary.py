"""`trainctl summary`."""

import click

from trainctl.cli.options import json_option, set_option


@click.command("summary")
@click.argument("config", type=click.Path())
@set_option
@json_option
def command(config: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Check CONFIG, and show each layer's output shape and parameters. Nothing is compiled or trained."""
    from trainctl.config import load_config

    loaded = load_config(config, overrides)

    from trainctl.reports.summary import summarize
    from trainctl.ui.console import print_json
    from trainctl.ui.status import StatusLine
    from trainctl.ui.summary import print_summary

    with StatusLine() as status:
        summary = summarize(loaded, status.downloading)
    if as_json:
        print_json(summary)
    else:
        print_summary(summary)
