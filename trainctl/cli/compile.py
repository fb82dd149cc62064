"""`trainctl compile`"""

from pathlib import Path

import click

from trainctl.cli.options import PATH, weights_option
from trainctl.ui.console import err, out, plain


@click.command("compile")
@click.argument("run", required=False, type=PATH)
@click.option("--only-this-cpu", is_flag=True, help="Leave out the kernels for other CPUs of this architecture.")
@weights_option
def command(run: Path | None, only_this_cpu: bool, weights: str) -> None:
    """Compile the kernels with which RUN predicts, embeds or generates, so that no later process waits for them.

    RUN is a run or a model file. Without one, it compiles the kernels that train the common networks. They are kept
    in the installation or, if that is read-only, in the cache.
    """
    from trainctl.backend import ahead, tables
    from trainctl.core.device import CPU, using_device
    from trainctl.inference.common_networks import rehearse_common_networks
    from trainctl.inference.rehearsal import rehearse_model
    from trainctl.store.model_file import load_model

    model, folder = run and load_model(run, weights), ahead.destination()
    err.print(plain(f"Compiling the kernels of {run or 'the common networks'}.", "dim"), soft_wrap=True)
    with ahead.gathering() as kernels, using_device(CPU):
        if model:
            rehearse_model(model)
        else:
            rehearse_common_networks()
    kernels.update(tables.KERNELS.values())
    targets = ahead.store(kernels, folder, portable=not only_this_cpu)
    out.print(plain(f"{len(kernels)} kernels for {', '.join(targets)} CPUs are in {folder}."), soft_wrap=True)
