"""`trainctl export`"""

from pathlib import Path

import click

from trainctl.cli.model_options import PATH, overwrite_option, run_argument, weights_option


@click.command("export")
@run_argument
@click.option("--out", "path", required=True, type=PATH, metavar="FILE.onnx", help="The file to write.")
@overwrite_option
@weights_option
def command(run: Path | None, path: Path, overwrite: bool, weights: str) -> None:
    """Write a trained network as ONNX, with its preprocessing in the file's metadata.

    RUN is a run's folder or a model file. Left out, it is the newest run under ./runs.
    """
    from rich.table import Column, Table

    from trainctl.core.files import replace_file
    from trainctl.inference.destinations import check_destination
    from trainctl.interop.onnx.model import OUTPUT, export_model, signature
    from trainctl.runs.model_file import load_model
    from trainctl.ui.console import out, plain

    check_destination(path, [".onnx"], run, overwrite)
    model = export_model(load_model(run, weights))
    replace_file(path, model.SerializeToString())
    table = Table.grid(*(Column(overflow="fold") for _ in range(4)), padding=(0, 2))
    for name, kind, dims in signature(model):
        table.add_row(plain("  gives" if name == OUTPUT else "  takes", "dim"), plain(name, "bold"), kind, dims)
    out.print(f"Wrote {path}.", soft_wrap=True)
    out.print(table)
