"""Options that several commands share."""

from functools import partial

import click

set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a setting, such as train.epochs=3 or network.fc1.units=256. May be repeated.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
threads_option_with = partial(click.option, "--threads", type=click.IntRange(1, 1024), metavar="N")
threads_option = threads_option_with(help="Threads to use. Default: the available CPUs.")
