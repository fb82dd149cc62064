"""`trainctl import`"""

import re
from pathlib import Path

import click

from trainctl.cli.options import PATH
from trainctl.core.system import shell_words

LOSSES = ("softmax_cross_entropy", "sigmoid_cross_entropy", "mse", "mae", "huber")


def _sizes(context: click.Context, parameter: click.Parameter, text: str) -> tuple[int, ...]:
    parts = re.split(r"[\s,x×]+", text.strip("()[], "))
    if not all(part.isdecimal() and len(part) < 20 for part in parts):
        raise click.BadParameter("give one example's sizes, as in 3,224,224 or 784.")
    return tuple(map(int, parts))


@click.command("import")
@click.argument("symbol", type=PATH, metavar="SYMBOL.json")
@click.argument("params", type=PATH)
@click.option(
    "--input-shape",
    "dims",
    required=True,
    callback=_sizes,
    metavar="C,H,W",
    help="The shape of one example: C,H,W for an image, F for a vector, T for ids, T,F for a sequence.",
)
@click.option("--out", "folder", required=True, type=PATH, metavar="RUN", help="The run folder to write.")
@click.option("--output", metavar="NAME", help="The node to use as the output: one of several heads, or an inner node.")
@click.option("--loss", type=click.Choice(LOSSES), metavar="LOSS", help="For eval and fine-tuning. Default: inferred.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out. Other files there are kept.")
@click.option("--ignore-extra", is_flag=True, help="Accept arrays in PARAMS that the symbol does not use.")
def command(
    symbol: Path,
    params: Path,
    dims: tuple[int, ...],
    folder: Path,
    output: str | None,
    loss: str | None,
    overwrite: bool,
    ignore_extra: bool,
) -> None:
    """Turn an MXNet model into a run folder. MXNet need not be installed.

    The two files are those of a Module's checkpoint or of Gluon's `export`: PREFIX-symbol.json and
    PREFIX-0000.params. A final softmax is dropped. The model reads arrays without preprocessing, batch first.
    """
    from trainctl.core.wording import counted
    from trainctl.interop.mxnet.run import import_model
    from trainctl.store.folder import CONFIG
    from trainctl.ui.console import out, plain

    task = import_model(symbol, params, dims, folder, output, loss, overwrite, ignore_extra).task
    network, run = task.network, shell_words(folder)
    size = network.parameter_count
    out.print(
        plain(f"Wrote {folder}: {counted(len(network.nodes), 'layer')}, {counted(size, 'parameter')}."), soft_wrap=True
    )
    rows = {
        "takes": next(iter(network.inputs.values())),
        "gives": f"{network.output}, for the loss {task.loss.type_name}",
        "predict": f"trainctl predict {run} --data FILE.npz",
        "fine-tune": f"trainctl train {shell_words(folder / CONFIG)} --set data.train=FILE.npz",
    }
    for label, text in rows.items():
        out.print(plain(f"  {label:<9}", "dim"), plain(text), sep="  ", soft_wrap=True)
