"""Options that several commands share."""

from functools import partial
from pathlib import Path

import click

from trainctl.core.device import chosen_device, using_device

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
split_option_with = partial(click.option, "--split", type=click.Choice(["train", "validation", "test"]))
split_option = split_option_with(help="Default: test, else validation, else train.")
set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a setting, such as train.epochs=3 or network.fc1.units=256. May be repeated.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
threads_option_with = partial(click.option, "--threads", type=click.IntRange(1, 1024), metavar="N")
threads_option = threads_option_with(help="Threads to use. Default: the available CPUs, or fewer for little work.")


def _use_device(context: click.Context, option: click.Parameter, device: str | None) -> str | None:
    """A command that takes the value sets `train.device` to it. Any other computes on that device."""
    if device is not None:
        chosen = chosen_device(device)
        if not option.expose_value:
            context.with_resource(using_device(chosen))
    return device


device_option_with = partial(
    click.option, "--device", callback=_use_device, metavar="DEVICE", help="auto, cpu, cuda or cuda:N. auto is the CPU."
)
device_option = device_option_with(expose_value=False)
