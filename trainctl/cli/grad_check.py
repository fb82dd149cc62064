"""`trainctl grad-check`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from trainctl.cli.options import json_option, set_option
from trainctl.core.errors import TrainctlError, UsageError, naming_examples

if TYPE_CHECKING:
    from trainctl.core.checksums import Progress
    from trainctl.gradcheck.case import Case
    from trainctl.gradcheck.report import ModeName

_MODES: dict[str, tuple[ModeName, ...]] = {"train": ("train",), "eval": ("eval",), "both": ("train", "eval")}


@click.command("grad-check")
@click.argument("target", required=False, type=click.Path(), metavar="[CONFIG or RUN]")
@click.option("--mode", type=click.Choice(list(_MODES)), default="both", help="Default: both.")
@click.option("--only", multiple=True, metavar="TYPE", help="Check one built-in layer type or loss. May be repeated.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Seed for the random weights and inputs.")
@click.option(
    "--jobs",
    type=click.IntRange(1, 64),
    metavar="N",
    help="Processes to use. Default: 1 for a config or run, else up to 8.",
)
@set_option
@json_option
def command(
    target: str | None,
    mode: str,
    only: tuple[str, ...],
    seed: int,
    jobs: int | None,
    overrides: tuple[str, ...],
    as_json: bool,
) -> None:
    """Check gradients against float64 finite differences, for each grad_req. Exits with 1 if one is wrong.

    A config's network is checked at random weights, and a run's at its trained ones, down to one real micro-batch.
    With no argument, every layer type and loss is checked.
    """
    from trainctl.core.machine import available_cpus
    from trainctl.ui.console import print_json
    from trainctl.ui.status import StatusLine

    with StatusLine() as status:
        cases, notes = _cases(target, only, overrides, status.downloading)

        from trainctl.gradcheck.report import check_cases
        from trainctl.ui.grad_check import print_report

        jobs = jobs or (1 if target or only else min(available_cpus(), 8))
        report = check_cases(cases, _MODES[mode], seed, lambda name, done: status.show("Checking", done, [name]), jobs)
    report["notes"][:0] = notes
    if as_json:
        print_json(report)
    else:
        print_report(report, by_operator=target is None and not only)
    if not report["passed"]:
        raise click.exceptions.Exit(1)


def _cases(
    target: str | None, only: tuple[str, ...], overrides: tuple[str, ...], progress: Progress
) -> tuple[list[Case], list[str]]:
    is_run = target is not None and (Path(target).is_dir() or Path(target).suffix == ".safetensors")
    if overrides and (target is None or is_run):
        raise UsageError("--set changes a config. Name one, as in `trainctl grad-check config.yaml --set …`.")
    if target is None:
        from trainctl.gradcheck.library import library_cases

        return library_cases(only), []
    if only:
        raise UsageError("--only selects a built-in layer type or loss, so it cannot be used with a config or run.")

    return _run_cases(target, progress) if is_run else _config_cases(target, overrides, progress)


def _config_cases(path: str, overrides: tuple[str, ...], progress: Progress) -> tuple[list[Case], list[str]]:
    from trainctl.config import load_config
    from trainctl.gradcheck.user_network import Training, user_cases
    from trainctl.runs.setup import build_task, prepare

    loaded = load_config(path, overrides)
    dataset, network = prepare(loaded, progress)
    with loaded.locating(), naming_examples(dataset.origins["train"].__getitem__):
        training = Training.of(loaded.config).on(dataset.splits["train"], network)
        return user_cases(build_task(loaded.config, dataset, network), {}, training)


def _run_cases(path: str, progress: Progress) -> tuple[list[Case], list[str]]:
    """A model can be checked without its data, and even without its config."""
    from trainctl.gradcheck.user_network import Training, user_cases
    from trainctl.runs.stored_data import load_split
    from trainctl.store.folder import RunFolder
    from trainctl.store.model_file import load_model

    model, training, missing = load_model(path), Training(), []
    try:
        training = Training.of(RunFolder(model.path.parent).config())
        training = training.on(load_split(model, "train", progress).dataset.splits["train"], model.network)
    except TrainctlError as problem:
        missing = [f"The micro-batch is random, since the run's own data cannot be read. {problem}"]
    cases, notes = user_cases(model, model.tensors, training)
    return cases, missing + notes
