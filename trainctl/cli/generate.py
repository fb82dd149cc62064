"""`trainctl generate`"""

import math
from pathlib import Path

import click

from trainctl.cli.model_options import run_argument, weights_option
from trainctl.cli.options import device_option, threads_option_with


@click.command("generate")
@run_argument
@click.option("--prompt", default="", help="Text for the model to continue.")
@click.option("--length", type=click.IntRange(0), metavar="N", help="Tokens to add. Default: 200.")
@click.option(
    "--temperature",
    type=click.FloatRange(0),
    metavar="T",
    help="Higher is more random; 0 always takes the most likely token. Default: 1.",
)
@click.option("--top-k", type=click.IntRange(1), metavar="K", help="Sample from the K most likely tokens only.")
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="P",
    help="Sample from the smallest set of most likely tokens whose probabilities add up to P.",
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Makes the text repeatable. Default: new each time.")
@weights_option
@threads_option_with(help="Threads to use. Default: the available CPUs, or fewer for a small model.")
@device_option
def command(
    run: Path | None,
    prompt: str,
    length: int | None,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    weights: str,
    threads: int | None,
) -> None:
    """Sample text from a model that was trained with `source: text`.

    A pretrained model's generation_config.json takes the place of the defaults.

    RUN is a run's folder or a model file. Default: the newest run under ./runs.
    """
    from trainctl.core.settings.paths import readable
    from trainctl.inference.generate import generate
    from trainctl.store.model_file import load_model
    from trainctl.ui.text_stream import print_pieces

    for option, value in (("--temperature", temperature or 0), ("--top-p", top_p or 0)):
        if not math.isfinite(value):
            raise click.BadParameter("it must be a finite number.", param_hint=option)
    print_pieces(generate(load_model(run, weights), readable(prompt), length, temperature, top_k, seed, threads, top_p))
    print_pieces(["\n"])
