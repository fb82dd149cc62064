"""Options that several commands share."""

from functools import partial

import click

from trainctl.core.device import chosen_device, using_device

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
