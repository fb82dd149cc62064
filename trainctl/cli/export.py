"""`trainctl export`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from trainctl.cli.options import PATH, overwrite_option, run_argument, weights_option

if TYPE_CHECKING:
    from trainctl.store.model_file import StoredModel


@click.command("export")
@run_argument
@click.option("--out", "path", required=True, type=PATH, help="FILE.onnx; or, for the other formats, a folder.")
@click.option(
    "--format", "form", type=click.Choice(["onnx", "transformers", "peft"]), default="onnx", help="Default: onnx."
)
@click.option("--layer", metavar="NAME", help="For transformers or peft: export this pretrained layer alone.")
@click.option("--with-preprocessing", is_flag=True, help="For ONNX: take raw columns, and give predictions.")
@click.option("--data", type=PATH, help="For ONNX: examples to check the file on. Default: the training data.")
@overwrite_option
@weights_option
def command(
    run: Path | None,
    path: Path,
    form: str,
    layer: str | None,
    with_preprocessing: bool,
    data: Path | None,
    overwrite: bool,
    weights: str,
) -> None:
    """Write a trained model as ONNX, and check it against predict if ONNX Runtime is installed.

    With --with-preprocessing, the file takes raw columns and gives predictions; without, it is the network alone.
    With --format transformers, write a fine-tuned model, with its head and tokenizer, for `transformers` to load.
    With --format peft, write only its LoRA adapters.

    RUN is a run's folder or a model file. Default: the newest run under ./runs.
    """
    if form == "onnx" and layer is not None:
        raise click.UsageError("--layer needs --format transformers or peft.")
    if form == "onnx":
        _export_onnx(run, path, with_preprocessing, data, overwrite, weights)
    elif with_preprocessing or data:
        raise click.UsageError(f"{'--data' if data else '--with-preprocessing'} is for ONNX, not --format {form}.")
    else:
        _export_folder(run, path, form, layer, overwrite, weights)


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


def _export_onnx(
    run: Path | None, path: Path, with_preprocessing: bool, data: Path | None, overwrite: bool, weights: str
) -> None:
    from trainctl.cli.destinations import check_destination
    from trainctl.core.errors import UsageError
    from trainctl.core.files import change_together, replace_file
    from trainctl.interop.onnx.builder import signature
    from trainctl.interop.onnx.check import check_export
    from trainctl.interop.onnx.model import export_model
    from trainctl.interop.onnx.pipeline import export_with_preprocessing
    from trainctl.store.model_file import load_model
    from trainctl.ui.console import out, plain
    from trainctl.ui.export import print_export

    check_destination(path, [".onnx"], run, overwrite, [data])
    stored = load_model(run, weights)
    if stored.preprocessing.summary:
        raise UsageError(
            "This forecast reads a summary of each series, which ONNX cannot compute. To export one, train it with a "
            "`history` in `forecast`, as `init --set data.forecast.history=30` does."
        )
    model, tokenizers = (
        export_with_preprocessing(stored, path.stem) if with_preprocessing else (export_model(stored), None)
    )
    beside = {path.with_name(own.name): own.content.encode() for own in tokenizers or ()}
    for other in beside:
        check_destination(other, [".json"], run, overwrite, [data])
    inputs, outputs, content = signature(model.graph.input), signature(model.graph.output), model.SerializeToString()
    del model  # a copy of the weights
    verdict = check_export(stored, content, tokenizers, data)
    if beside:
        with change_together(path.parent) as change:
            for file, held in (beside | {path: content}).items():
                replace_file(file, held, change.write)
    else:
        replace_file(path, content)
    print_export(path, inputs, outputs, {own.input: path.with_name(own.name) for own in tokenizers or ()})
    out.print(plain(verdict), soft_wrap=True)
    if not with_preprocessing:
        _tell_threshold(stored)


def _tell_threshold(model: "StoredModel") -> None:
    from trainctl.inference.targets import Targets
    from trainctl.ui.console import out, plain

    rules = {name: rule for name, own in model.each_output().items() if (rule := Targets(own).threshold_text)}
    for name, rule in rules.items():
        rule = f"{name}: {rule}" if len(model.outputs) > 1 else rule
        out.print(plain(f"{rule} The export gives raw outputs, so apply that threshold yourself."), soft_wrap=True)
