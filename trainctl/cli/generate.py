"""`trainctl generate`"""

import contextlib
import logging
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from trainctl.cli.options import device_option, run_argument, threads_option_with, weights_option

if TYPE_CHECKING:
    from trainctl.inference.conversation import Conversation


@click.command("generate")
@run_argument
@click.option("--prompt", default="", help="Text for the model to continue; with --chat, to answer.")
@click.option("--chat", is_flag=True, help="Print only the answer. With no --prompt, hold a conversation.")
@click.option("--system", metavar="TEXT", help="With --chat: the system message.")
@click.option("--length", type=click.IntRange(0), metavar="N", help="Tokens to add. Default: 200; with --chat, 1000.")
@click.option(
    "--temperature",
    type=click.FloatRange(0),
    metavar="T",
    help="Higher is more random; 0 always takes the most likely token. Default: 1; with --chat, 0.",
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
    chat: bool,
    system: str | None,
    length: int | None,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    weights: str,
    threads: int | None,
) -> None:
    """Sample text from a model that was trained with `source: text` or `source: chat`.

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
    if system is not None and not chat:
        raise click.UsageError("--system needs --chat.")
    model, prompt = load_model(run, weights), readable(prompt)
    if chat:
        from trainctl.inference.conversation import Conversation

        conversation = Conversation(
            model, system and readable(system), length, temperature, top_k, top_p, seed, threads
        )
        if not prompt and sys.stdin.isatty():
            _converse(conversation)
        elif prompt := prompt or sys.stdin.buffer.read().decode("utf-8-sig", "replace").strip():
            _print_answer(conversation, prompt)
        else:
            raise click.UsageError("--chat needs a message: give --prompt, or write it to standard input.")
    else:
        print_pieces(generate(model, prompt, length, temperature, top_k, seed, threads, top_p))
        print_pieces(["\n"])


def _print_answer(conversation: "Conversation", message: str) -> None:
    from trainctl.ui.text_stream import print_pieces

    print_pieces(conversation.answer(message))
    print_pieces(["\n"])
    if conversation.cut_at:
        logging.getLogger("trainctl").warning(
            "The answer is unfinished: it was stopped at %s tokens. See --length.", f"{conversation.cut_at:,}"
        )


def _converse(conversation: "Conversation") -> None:
    from trainctl.core.settings.paths import readable
    from trainctl.pretrained.chat import ConversationError
    from trainctl.ui.console import err, plain, print_error

    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing, and lines of any length)
    err.print(plain("Write a message. An empty line ends the conversation.", "dim"))
    with contextlib.suppress(EOFError):
        while message := readable(input("> ")).strip():
            try:
                _print_answer(conversation, message)
            except ConversationError as problem:
                print_error(str(problem))
