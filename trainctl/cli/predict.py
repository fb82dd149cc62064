"""`trainctl predict`"""

import sys
from pathlib import Path

import click

from trainctl.cli.options import (
    PATH,
    data_option,
    device_option,
    overwrite_option,
    run_argument,
    split_option_with,
    threads_option,
    weights_option,
)


@click.command("predict")
@run_argument
@click.option(
    "--data",
    type=PATH,
    metavar="FILE",
    help="New data like the training data, or - for standard input. Needs no labels.",
)
@split_option_with(help="One of the run's splits instead. With folds, validation gives the out-of-fold predictions.")
@click.option(
    "--out", "path", type=PATH, metavar="FILE", help="A .csv, .jsonl, .parquet or .npz. Default: standard output."
)
@click.option(
    "--format", "form", type=click.Choice(["csv", "jsonl"]), help="The format of standard output. Default: csv."
)
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy a column, such as an id. May be repeated.")
@click.option("--future", is_flag=True, help="For a forecast: a dated row for each step after each series' last value.")
@click.option("--layer", metavar="NAME", help="Write this layer's output instead of predictions.")
@data_option
@overwrite_option
@weights_option
@threads_option
@device_option
def command(
    run: Path | None,
    data: Path | None,
    split: str | None,
    path: Path | None,
    form: str | None,
    keep: tuple[str, ...],
    future: bool,
    layer: str | None,
    overrides: tuple[str, ...],
    overwrite: bool,
    weights: str,
    threads: int | None,
) -> None:
    """Run a trained model on new data: one row out for each row in, in the same order.

    RUN is a run's folder or a model file. Default: the newest run under ./runs.
    """
    from trainctl.cli.destinations import check_destination
    from trainctl.inference.array_files import array_file
    from trainctl.inference.forecasts import check_forecasts, dated
    from trainctl.inference.layer_output import up_to_layer
    from trainctl.inference.model import Model, stream_outputs, stream_predictions
    from trainctl.inference.prediction_files import FORMATS, as_text, with_kept_columns, write_results
    from trainctl.inference.splits import split_predictor
    from trainctl.runs.evaluate import open_split
    from trainctl.runs.stored_data import read_new_file
    from trainctl.store.model_file import load_model
    from trainctl.ui.counter import ExampleCounter
    from trainctl.ui.text_stream import print_pieces

    if (data is None) == (split is None):
        raise click.UsageError("Give either --data FILE, or --split for the run's own data.")
    if path is not None:
        by_name = FORMATS[check_destination(path, list(FORMATS), run, overwrite, [data], keep)]
        if form not in (None, by_name):
            raise click.UsageError(f"--format {form} conflicts with the extension of --out {path}. Remove --format.")
        form = by_name
    stored, kept = load_model(run, weights), list(dict.fromkeys(keep))
    if future:
        if split or keep or layer or form == "npz":
            raise click.UsageError("--future cannot be used with --split, --keep, --layer or an .npz file.")
        check_forecasts(stored)
    if data is not None:
        shown, pipeline = stored if layer is None else up_to_layer(stored, layer), stored.preprocessing
        source = _standard_input() if str(data) == "-" else data
        pipeline = pipeline.with_inputs(shown.network.live_inputs)
        chunks = read_new_file(source, pipeline, False, overrides, kept, is_future=future)
        model = Model(shown, threads)
    else:
        stored, own = open_split(stored, split, None, overrides)
        model, chunks = split_predictor(stored, own, kept, layer, threads)
    predictions = dated(stored, stream_predictions(model, chunks)) if future else stream_predictions(model, chunks)
    if path is None:
        print_pieces(as_text(predictions, form))
        return
    with ExampleCounter("Predicting") as counter:
        if form == "npz":
            with array_file(path, overwrite) as arrays:
                for batch, found, dims in counter.counting(stream_outputs(model, chunks), lambda r: len(r[0].examples)):
                    arrays.append(with_kept_columns(batch, found), dims)
        else:
            results = counter.counting(predictions, lambda result: len(result[0].examples))
            write_results(results, str(form), path, overwrite)
    counter.announce("prediction", path)


def _standard_input() -> str:
    from trainctl.data.files import spooled

    if sys.stdin is None or sys.stdin.isatty():
        raise click.UsageError(
            "--data - reads standard input, but nothing is piped to it. Add < FILE, or name the file."
        )
    return click.get_current_context().with_resource(spooled(sys.stdin.buffer, "standard input"))
