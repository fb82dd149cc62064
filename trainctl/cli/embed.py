"""`trainctl embed`"""

from pathlib import Path

import click

from trainctl.cli.options import PATH, data_option, device_option, overwrite_option, threads_option, weights_option


@click.command("embed")
@click.argument("model")
@click.option("--data", type=PATH, required=True, metavar="FILE", help="A table, lines of text, or a folder of images.")
@click.option("--column", metavar="NAME", help="The table's column of text, or of paths of images.")
@click.option("--out", "path", type=PATH, required=True, metavar="FILE", help="An .npz, .parquet, .jsonl or .csv.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy a column, such as an id. May be repeated.")
@click.option("--layer", metavar="NAME", help="Of a run. Default: the last vector before its output layer.")
@click.option(
    "--ignore-field", "ignored", multiple=True, metavar="NAME", help="Of a published model's files. May be repeated."
)
@data_option
@overwrite_option
@weights_option
@threads_option
@device_option
def command(
    model: str,
    data: Path,
    column: str | None,
    path: Path,
    keep: tuple[str, ...],
    layer: str | None,
    ignored: tuple[str, ...],
    overrides: tuple[str, ...],
    overwrite: bool,
    weights: str,
    threads: int | None,
) -> None:
    """Write one vector for each text, image or row, in the same order.

    MODEL is a run, a model file, or a published model: a folder, or a name on the Hugging Face hub.
    """
    import numpy as np

    from trainctl.cli.destinations import check_destination
    from trainctl.core.errors import ConfigError
    from trainctl.data.files import check_exists
    from trainctl.inference.array_files import array_file
    from trainctl.inference.embedding import is_published, published_embedder, run_embedder
    from trainctl.inference.model import Model, stream_outputs
    from trainctl.inference.prediction import Vectors
    from trainctl.inference.prediction_files import FORMATS, with_kept_columns, write_results
    from trainctl.runs.stored_data import read_new_file
    from trainctl.store.model_file import load_model
    from trainctl.ui.counter import ExampleCounter

    form = FORMATS[check_destination(path, list(FORMATS), Path(model), overwrite, [data], [*keep, "file"])]
    check_exists(str(data))
    if not is_published(model):
        if ignored:
            raise click.UsageError(f"--ignore-field is for a published model, but {model} is a run.")
        stored = run_embedder(load_model(model, weights), column, layer)
    elif layer is not None or weights != "final":
        raise click.UsageError(f"--layer and --weights are for a run, but {model} is a published model.")
    else:
        try:
            stored = published_embedder(model, data, column, ignored)
        except ConfigError as error:
            if "ignore_fields" in str(error):
                error.add_note("For embed, that is --ignore-field NAME.")
            raise
    results = stream_outputs(
        Model(stored, threads), read_new_file(data, stored.preprocessing, False, overrides, list(dict.fromkeys(keep)))
    )
    with ExampleCounter("Embedding") as counter:
        results = counter.counting(results, lambda result: len(result[0].examples))
        if form == "npz":
            with array_file(path, overwrite) as arrays:
                for batch, found, _ in results:
                    files = {"file": np.array(batch.names)} if batch.names else {}
                    arrays.append(with_kept_columns(batch, found | files))
        else:
            vectors = ((batch, Vectors(found["outputs"], batch.names)) for batch, found, _ in results)
            write_results(vectors, form, path, overwrite)
    counter.announce("vector", path)
