"""`trainctl profile`."""

import click

from trainctl.cli.options import device_option, json_option, set_option, threads_option


@click.command("profile")
@click.argument("config", type=click.Path())
@click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=2.0, show_default=True, help="How long to train for."
)
@set_option
@threads_option
@device_option
@json_option
def command(config: str, seconds: float, overrides: tuple[str, ...], threads: int | None, as_json: bool) -> None:
    """Train CONFIG for a moment, and show each layer's time, share and GFLOP/s. Nothing is saved."""
    from trainctl.config import load_config

    loaded = load_config(config, overrides)

    from trainctl.reports.profile import profile
    from trainctl.ui.console import print_json
    from trainctl.ui.profile import print_profile
    from trainctl.ui.status import StatusLine

    with StatusLine() as status:
        measured = profile(loaded, seconds, threads, status.downloading)
    if as_json:
        print_json(measured)
    else:
        print_profile(measured)
