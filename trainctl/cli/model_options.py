"""What the commands that use a trained model share."""

from pathlib import Path

import click

PATH = click.Path(path_type=Path, readable=False)

run_argument = click.argument("run", required=False, type=PATH)
data_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="data.KEY=VALUE",
    help="Change how the data is read, such as data.encoding=cp1251 or data.label_map={old: new}. May be repeated.",
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace --out even if trainctl did not write it.")
weights_option = click.option(
    "--weights",
    type=click.Choice(["final", "best"]),
    default="final",
    help="Which of the run's models. Default: final.",
)
