"""`trainctl explain`"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from trainctl.cli.options import (
    PATH,
    data_option,
    device_option,
    overwrite_option,
    run_argument,
    threads_option,
    weights_option,
)

if TYPE_CHECKING:
    from trainctl.inference.explain.cards import Explanation

# By --out's suffix: how many examples are drawn unless --limit says, and at most.
DRAWN = {"": (4, 1000), ".html": (24, 1000), ".png": (6, 48)}
RANKED_EXAMPLES = 200  # explained by default to rank a table's columns, though fewer are drawn


@click.command("explain")
@run_argument
@click.option("--data", type=PATH, metavar="FILE", help="Default: the run's test split, else validation, else train.")
@click.option(
    "--method",
    type=click.Choice(["integrated-gradients", "gradient"]),
    default="integrated-gradients",
    help="Default: integrated-gradients.",
)
@click.option("--output", metavar="LAYER", help="Which of the model's outputs, if it has several.")
@click.option("--target", metavar="K", help="The class or number to explain, by index or name. Default: the largest.")
@click.option(
    "--steps", type=click.IntRange(1, 2000), metavar="N", help="Integration steps. Default: 50, or more if needed."
)
@click.option(
    "--baseline", type=PATH, metavar="FILE", help="One baseline for all examples, or one each. Default: zeros."
)
@click.option(
    "--step",
    type=click.IntRange(-(2**31), 2**31),
    metavar="N",
    help="The time step to explain: 0 is the first, -1 the last. Default: their sum, or a text model's last.",
)
@click.option(
    "--limit", type=click.IntRange(1), metavar="N", help="The first N examples. Default: a few; all for .npz."
)
@click.option("--out", "path", type=PATH, metavar="FILE", help="A .html, .png or .npz. Default: the terminal.")
@data_option
@overwrite_option
@weights_option
@threads_option
@device_option
def command(
    run: Path | None,
    data: Path | None,
    method: Literal["integrated-gradients", "gradient"],
    output: str | None,
    target: str | None,
    steps: int | None,
    baseline: Path | None,
    step: int | None,
    limit: int | None,
    path: Path | None,
    overrides: tuple[str, ...],
    overwrite: bool,
    weights: str,
    threads: int | None,
) -> None:
    """Show which columns, words or pixels drove a model's output.

    RUN is a run's folder or a model file. Default: the newest run under ./runs.
    """
    from trainctl.cli.destinations import check_destination
    from trainctl.core.extras import require
    from trainctl.inference.array_files import array_file
    from trainctl.inference.batches import batches
    from trainctl.inference.explain.attribution import Explainer, Question, output_index
    from trainctl.inference.explain.cards import CardMaker, has_bars
    from trainctl.inference.explain.completeness import Completeness
    from trainctl.inference.explain.sources import Baselines, open_examples
    from trainctl.inference.targets import Targets
    from trainctl.store.model_file import load_model
    from trainctl.ui.console import err, out
    from trainctl.ui.counter import ExampleCounter

    suffix = check_destination(path, [".html", ".png", ".npz"], run, overwrite, [data, baseline]) if path else ""
    if suffix == ".png":
        require("matplotlib", "plots")
    model = (whole := load_model(run, weights)).chosen_output(output)
    index = None if target is None else output_index(Targets(model), target)
    question = Question(method, steps, index, -1 if step is None and model.preprocessing.next_token else step)
    baselines = None if baseline is None else Baselines(baseline, model)
    cards = None
    if suffix in DRAWN:
        usual, most = DRAWN[suffix]
        cards = CardMaker(model, question, min(limit or usual, most))
        limit = limit or (RANKED_EXAMPLES if has_bars(model) else usual)

    completeness = Completeness(question, Targets(model).scales if cards else None)
    with ExampleCounter("Explaining") as counter:
        source, chunks = open_examples(whole, data, counter.downloading, overrides)
        explainer = Explainer(model, question, threads)
        explained = (
            completeness.counted(explainer.explain(batch, baselines.take(batch) if baselines else {}))
            for batch in batches(explainer.network, chunks, explainer.capacity, limit)
        )
        results = counter.counting(explained, lambda found: len(found.target))
        if cards is not None:
            for found in results:
                cards.add(found)
        elif path is not None:
            with array_file(path, overwrite) as arrays:
                for found in results:
                    arrays.append(*found.arrays())
    if cards is not None:
        explanation = cards.explanation(source, completeness)
        _draw(explanation, path, suffix)
        if len(explanation.cards) == most < completeness.examples:
            logging.getLogger("trainctl").warning(
                "Only the first %d examples are drawn. Write an .npz file to get them all.", most
            )
    if path is not None:
        err.print(f"Wrote {path}.", soft_wrap=True)
    out.print(completeness.summary)
    if completeness.advice:
        logging.getLogger("trainctl").warning("%s", completeness.advice)


def _draw(explanation: "Explanation", path: Path | None, suffix: str) -> None:
    from trainctl.core.files import replace_file, write_atomically
    from trainctl.ui.console import out
    from trainctl.ui.explanations.figure import save_explanation
    from trainctl.ui.explanations.terminal import print_explanation
    from trainctl.ui.explanations.web import explanation_page

    if path is None:
        print_explanation(out, explanation)
        out.print()
    elif suffix == ".html":
        replace_file(path, explanation_page(explanation).encode())
    else:
        with write_atomically(path) as file:
            save_explanation(explanation, file)
