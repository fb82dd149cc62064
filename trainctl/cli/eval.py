"""`trainctl eval`"""

import click

from trainctl.cli.options import data_option, device_option, json_option, split_option, threads_option, weights_option


@click.command("eval")
@click.argument("run", required=False, type=click.Path())
@split_option
@click.option("--data", type=click.Path(), metavar="FILE", help="A labelled file to score instead of a split.")
@weights_option
@data_option
@threads_option
@device_option
@json_option
def command(
    run: str | None,
    split: str | None,
    data: str | None,
    weights: str,
    overrides: tuple[str, ...],
    threads: int | None,
    as_json: bool,
) -> None:
    """Score a trained model: overall metrics, per-class metrics and the confusion matrix.

    RUN is a run's folder or a model file. Default: the newest run under ./runs.
    """
    from trainctl.runs.evaluate import evaluate_run
    from trainctl.ui.console import print_json
    from trainctl.ui.evaluation import evaluation_json, show_evaluation
    from trainctl.ui.status import StatusLine

    with StatusLine() as status:
        evaluation = evaluate_run(run, split, data, weights, threads, status.downloading, overrides)
    if as_json:
        print_json(evaluation_json(evaluation))
    else:
        show_evaluation(evaluation, data)
