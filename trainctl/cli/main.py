"""The `trainctl` command: finds the subcommand, and turns whatever stops it into a message and an exit status."""

import atexit
import gc
import importlib
import io
import logging
import os
import sys
from typing import Any, NoReturn

import click

from trainctl.core.errors import TrainctlError
from trainctl.core.failures import PeerError, explain_failure
from trainctl.core.system import with_broken_pipe_error

# Listed here so that help and completion import none of them. NAME is `command` in cli/NAME.py.
COMMANDS = {
    "init": "Write a starter config, from a template or for your data.",
    "train": "Train a config, or resume a run.",
    "sweep": "Search for the settings with the best validation score.",
    "eval": "Score a trained model.",
    "predict": "Run a trained model on new data.",
    "embed": "Turn texts or images into vectors.",
    "explain": "Show which inputs drove a prediction.",
    "generate": "Sample text from a language model.",
    "serve": "Answer requests over HTTP.",
    "export": "Write a trained model as ONNX, or for transformers or PEFT.",
    "compile": "Compile a model's kernels ahead, as for a container image.",
    "import": "Turn an MXNet model into a run.",
    "compare": "Show runs side by side.",
    "report": "Write a run's HTML report.",
    "summary": "Show a config's layers, shapes and parameters.",
    "grad-check": "Check a config's gradients and updates against float64.",
    "profile": "Time each layer of a config.",
    "schema": "Print the configs' JSON Schema, for editors.",
}
EPILOG = """\b
To start:
  trainctl init && trainctl train config.yaml && trainctl eval

\b
Shell completion (likewise for zsh and fish):
  eval "$(_TRAINCTL_COMPLETE=bash_source trainctl)"
"""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"trainctl.cli.{cmd_name.replace('-', '_')}").command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in COMMANDS:
            return args[0], self.get_command(ctx, args[0]), args[1:]
        if not ctx.resilient_parsing:
            from trainctl.core.settings.suggestions import suggest

            is_config = args[0].endswith((".yaml", ".yml"))
            advice = f"Did you mean 'train {args[0]}'?" if is_config else suggest(args[0], COMMANDS)
            ctx.fail(f"No such command {args[0]!r}. {advice}")
        return None, None, args[1:]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        from click.shell_completion import CompletionItem

        names = [CompletionItem(name, help=text) for name, text in COMMANDS.items() if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        from trainctl.ui.console import NoticeHandler, print_error
        from trainctl.ui.status import CompilingHandler

        handlers = {"trainctl": NoticeHandler(logging.INFO), "trainctl.compiling": CompilingHandler(logging.DEBUG)}
        for name, handler in handlers.items():
            logging.getLogger(name).setLevel(handler.level)
            logging.getLogger(name).addHandler(handler)
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            ctx.exit(0)  # the reader has all that it wanted, as `head` has
        except (TrainctlError, OSError, MemoryError, KeyboardInterrupt) as error:
            message, status = explain_failure(error)
            if not isinstance(error, PeerError):
                print_error(message, label="" if isinstance(error, KeyboardInterrupt) else "Error: ")
            ctx.exit(status)
        finally:
            for name, handler in handlers.items():
                logging.getLogger(name).removeHandler(handler)


@click.group(
    "trainctl",
    cls=_Commands,
    epilog=EPILOG,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="trainctl", message="%(prog)s %(version)s")
def main() -> None:
    """Train neural networks described in YAML, on a CPU."""


def run() -> NoReturn:
    """The program's entry point: `main`, in a process tuned to start and end quickly."""
    # Imports make a great many objects and no garbage. Collect rarely, rather than scan them over and over.
    gc.set_threshold(500_000, 10, 10)
    # Our kernels use no BLAS, whose idle threads would otherwise spin on the cores that they need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # the shell has closed it
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115 (open until the end)
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # for locales that lack a character
            setattr(sys, name, with_broken_pipe_error(stream))
    status = 0
    try:
        main(prog_name="trainctl", windows_expand_args=False)  # a prompt or a --set may hold * or %
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            raise
        status = ending.code or 0
    _exit_quickly(status)


def _exit_quickly(status: int) -> NoReturn:
    """Skip the interpreter's teardown, which is slow with LLVM loaded. Files are closed by now."""
    if sys.getprofile() or sys.gettrace() or {"cProfile", "mpi4py.MPI"} & sys.modules.keys():
        sys.exit(status)  # profilers report, and MPI finalises, during that teardown
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (BrokenPipeError, ValueError):  # unread or closed
            pass
        except OSError:
            status = status or 1
    os._exit(status)
