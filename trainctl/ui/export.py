"""What an ONNX file takes and gives."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.table import Column, Table

from trainctl.ui.console import out, plain

Signature = Sequence[tuple[str, str, str]]


def print_export(path: Path, inputs: Signature, outputs: Signature, tokenizers: Mapping[str, Path]) -> None:
    """`tokenizers` are by input."""
    table = Table.grid(*(Column(overflow="fold") for _ in range(4)), padding=(0, 2))
    for verb, values in (("  takes", inputs), ("  gives", outputs)):
        for name, kind, dims in values:
            table.add_row(plain(verb, "dim"), plain(name, "bold"), kind, plain(dims))
    out.print(plain(f"Wrote {path}."), soft_wrap=True)
    out.print(table)
    if tokenizers:
        advice = "ONNX cannot split text as this model does, so ship these files too, for the `tokenizers` library:"
        out.print(plain(advice), soft_wrap=True)
    for name, file in tokenizers.items():
        out.print(plain(f"  {file} gives the ids for {name}"), soft_wrap=True)
