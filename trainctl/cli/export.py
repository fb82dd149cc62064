"""`trainctl export`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from trainctl.cli.model_options import PATH, overwrite_option, run_argument, weights_option

if TYPE_CHECKING:
    from trainctl.store.model_file import StoredModel


@click.command("export")
@run_argument
@click.option("--out", "path", required=True, type=PATH, help="FILE.onnx; or, for the other formats, a folder.")
@click.option(
    "--format", "form", type=click.Choice(["onnx", "transformers", "peft"]), default="onnx", help="Default: onnx."
)
@click.option("--layer", metavar="NAME", help="For transformers or peft: export this pretrained layer alone.")
@overwrite_option
@weights_option
def command(run: Path | None, path: Path, form: str, layer: str | None, overwrite: bool, weights: str) -> None:
    """Write a trained network as ONNX, with its preprocessing in the file's metadata.

    With --format transformers, write a fine-tuned model, with its head and tokenizer, for `transformers` to load.
    With --format peft, write only its LoRA adapters.

    RUN is a run's folder or a model file. Default: the newest run under ./runs.
    """
    if form != "onnx":
        _export_folder(run, path, form, layer, overwrite, weights)
    elif layer is not None:
        raise click.UsageError("--layer needs --format transformers or peft.")
    else:
        _export_onnx(run, path, overwrite, weights)


def _export_folder(run: Path | None, path: Path, form: str, layer: str | None, overwrite: bool, weights: str) -> None:
    from trainctl.cli.destinations import sources_of
    from trainctl.core.wording import listed
    from trainctl.interop.huggingface.adapters import export_adapters
    from trainctl.interop.huggingface.export import export_model
    from trainctl.interop.huggingface.folder import write_folder
    from trainctl.store.model_file import load_model
    from trainctl.ui.console import out, plain

    stored, sources = load_model(run, weights), sources_of(run)
    export = export_adapters(stored, layer, sources) if form == "peft" else export_model(stored, layer)
    write_folder(export, path, overwrite, sources)
    out.print(plain(f"Wrote {path}, for {'PEFT on ' * (form == 'peft')}{export.task_class}."), soft_wrap=True)
    if export.left_out:
        out.print(
            plain(f"Layers not exported: {listed(export.left_out)}. ONNX export keeps every layer."), soft_wrap=True
        )
    else:
        _tell_threshold(stored)


def _export_onnx(run: Path | None, path: Path, overwrite: bool, weights: str) -> None:
    from rich.table import Column, Table

    from trainctl.cli.destinations import check_destination
    from trainctl.core.files import replace_file
    from trainctl.interop.onnx.model import export_model, signature
    from trainctl.store.model_file import load_model
    from trainctl.ui.console import out, plain

    check_destination(path, [".onnx"], run, overwrite)
    model = export_model(stored := load_model(run, weights))
    replace_file(path, model.SerializeToString())
    table = Table.grid(*(Column(overflow="fold") for _ in range(4)), padding=(0, 2))
    given = {output.name for output in model.graph.output}
    for name, kind, dims in signature(model):
        table.add_row(plain("  gives" if name in given else "  takes", "dim"), plain(name, "bold"), kind, dims)
    out.print(f"Wrote {path}.", soft_wrap=True)
    out.print(table)
    _tell_threshold(stored)


def _tell_threshold(model: "StoredModel") -> None:
    from trainctl.inference.targets import Targets
    from trainctl.ui.console import out, plain

    rules = {name: rule for name, own in model.each_output().items() if (rule := Targets(own).threshold_text)}
    for name, rule in rules.items():
        rule = f"{name}: {rule}" if len(model.outputs) > 1 else rule
        out.print(plain(f"{rule} The export gives raw outputs, so apply that threshold yourself."), soft_wrap=True)
