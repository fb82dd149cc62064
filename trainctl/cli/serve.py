"""`trainctl serve`"""

import ipaddress
import logging
from pathlib import Path

import click

from trainctl.cli.options import device_option, run_argument, threads_option, weights_option


@click.command("serve")
@run_argument
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Default: 127.0.0.1, for this machine alone.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="N", help="Default: 8000; 0 finds one.")
@click.option(
    "--max-body",
    type=click.IntRange(1),
    default=10,
    metavar="MB",
    help="The largest request, in megabytes. Default: 10.",
)
@weights_option
@threads_option
@device_option
def command(run: Path | None, host: str, port: int, max_body: int, weights: str, threads: int | None) -> None:
    """Answer POST /predict with a trained model, and POST /v1/chat/completions with a chat model.

    RUN is a run's folder or a model file. Default: the newest run under ./runs.
    """
    from trainctl.core.extras import require
    from trainctl.store.model_file import load_model
    from trainctl.ui.console import err, plain

    for library in ("starlette", "uvicorn"):
        require(library, "serve")
    from trainctl.serving.server import application, listener, serve

    stored = load_model(run, weights)
    with listener(host, port) as listening:
        app, (address, port, *_) = application(stored, threads, max_body * 10**6), listening.getsockname()
        if not ipaddress.ip_address(address).is_loopback:
            logging.getLogger("trainctl").warning("The server has no password: anyone who can reach it can use it.")
        site = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        err.print(plain(f"Serving {stored.path} at POST {site}{app.state.main_path}"), soft_wrap=True)
        err.print(plain(f"{site}/openapi.json describes the requests. Ctrl-C stops.", "dim"), soft_wrap=True)
        serve(app, listening)
