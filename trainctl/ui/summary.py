"""The layer table of `trainctl summary`, and its plan."""

from typing import TYPE_CHECKING

from rich import box
from rich.filesize import decimal
from rich.table import Column, Table

from trainctl.core.device import CPU
from trainctl.core.wording import counted
from trainctl.reports.summary import Summary
from trainctl.ui.console import out, plain
from trainctl.ui.layer_rows import layer_rows

if TYPE_CHECKING:
    from trainctl.backend.plan import ProgramPlan


def print_summary(summary: Summary, unfold: bool = False) -> None:
    out.print("Examples: " + ", ".join(f"{count:,} {split}" for split, count in summary["examples"].items()))
    for note in summary["notes"]:
        out.print(plain(note, "dim"))

    headers = [Column(name, overflow="fold") for name in ("layer", "type", "output", "parameters", "")]
    headers[3].justify = "right"
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False)
    for name, shape in summary["inputs"].items():
        table.add_row(plain(name), "input", shape, style="dim")
    for row in layer_rows(summary, unfold):
        table.add_row(*map(plain, row))
    out.print(table)

    total, trainable = summary["parameters"], summary["trainable"]
    frozen = f", of which {trainable:,} train in epoch 1" if trainable < total else ""
    out.print(f"Parameters: {total:,} ({decimal(total * 4)}){frozen}")
    size, steps = summary["batch_size"], summary["accumulation_steps"]
    parts = f" ({steps:,} batches of {size:,})" if steps > 1 else ""
    out.print(f"Updates: {summary['updates_per_epoch']:,} per epoch, from up to {size * steps:,} examples each{parts}")
    if "folds" in summary:
        out.print(f"Folds: {summary['folds']}, each with its own copy of this network")
    if "plan" in summary:
        _print_plan(summary["plan"])


def _print_plan(plan: "ProgramPlan") -> None:
    headers = [Column(name, overflow="fold") for name in ("layer", "operation", "gives", "kernels")]
    table, phase = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False), ""
    for row in plan["operations"]:
        if row["phase"] != phase:
            table.add_row(phase := row["phase"], style="bold")
        table.add_row(plain(f"  {row['layer']}"), row["operation"], plain(row["result"]), ", ".join(row["steps"]))
    out.print(table)
    threads, examples = plan["threads"], f"up to {counted(plan['examples_per_lane'], 'example')}"
    if plan["device"] != CPU:
        out.print(f"Device: {plan['device']}, with {examples} at a time")
    elif plan["sharing"] == "operations":
        out.print(f"Threads: {threads}, which divide each operation on {examples} and share one gradient")
    else:
        out.print(f"Threads: {threads}, {'each ' * (threads > 1)}with {examples} at a time")
    out.print(f"Rewrites: {', '.join(plan['rewrites']) or 'none'}")
    buffers, unshared, gradients = (
        decimal(size) for size in (plan["buffer_bytes"], plan["unshared_buffer_bytes"], plan["gradient_bytes"])
    )
    out.print(f"Memory: {buffers} of buffers ({unshared} if none were reused), and {gradients} of dense gradients")
