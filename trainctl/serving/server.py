"""The endpoints, and the process that serves them."""

import functools
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from trainctl.backend.ahead import for_every_size
from trainctl.core.errors import DataError, TrainctlError, UsageError
from trainctl.inference.conversation import Assistant
from trainctl.inference.rehearsal import rehearse_predicting
from trainctl.serving.batching import Batcher
from trainctl.serving.chat import ChatEndpoints
from trainctl.serving.forecasts import Forecaster
from trainctl.serving.messages import as_json, error_object, read_body, read_json
from trainctl.serving.openapi import description
from trainctl.serving.rows import most_rows
from trainctl.store.folder import MODELS
from trainctl.store.model_file import StoredModel

_MOST_CONNECTIONS = 1000
_SECONDS_TO_FINISH = 60
_WARNINGS_PER_MINUTE = 10


def application(stored: StoredModel, threads: int | None, most_bytes: int) -> Starlette:
    """Its kernels are compiled by the time that it is made."""
    path = stored.path.absolute()
    name = path.parent.name if path.name in MODELS.values() else path.stem
    predictor = Forecaster(stored, threads) if stored.preprocessing.forecast else Batcher(stored, threads)
    limits = most_rows(stored), most_bytes
    routes = [_taking_rows("/predict", predictor.answer, *limits)]
    if isinstance(predictor, Forecaster):
        routes.insert(0, _taking_rows("/forecast", functools.partial(predictor.answer, is_future=True), *limits))
    with for_every_size():
        if assistant := _assistant(stored, threads):
            assistant.warm_up()
        else:  # a chat model's /predict is seldom asked, and would hold the weights a second time
            rehearse_predicting(predictor.model)
    if assistant:
        chat = ChatEndpoints(assistant, name, most_bytes)
        routes[:0] = Route("/v1/chat/completions", chat.completions, methods=["POST"]), Route("/v1/models", chat.models)
    described = description(stored, name, is_chat=assistant is not None)
    routes += [Route("/health", _always({"status": "ok"})), Route("/openapi.json", _always(described))]
    offered = ", ".join(f"{min(route.methods or ())} {route.path}" for route in routes)

    async def refuse(request: Request, problem: Any) -> Response:
        if isinstance(problem, HTTPException):
            advice = f" There are {offered}." * (problem.status_code != 413)
            return as_json(error_object(f"{problem.detail}.{advice}"), problem.status_code, problem.headers)
        if isinstance(problem, RecursionError):
            problem = DataError("The request is nested too deeply.")
        is_the_clients = isinstance(problem, UsageError | ClientDisconnect)
        return as_json(error_object(problem), 400 if is_the_clients else 500)

    refused = HTTPException, TrainctlError, MemoryError, RecursionError, ClientDisconnect
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(refused, refuse))
    app.state.main_path = routes[0].path
    return app


def _assistant(stored: StoredModel, threads: int | None) -> Assistant | None:
    """A language model that was trained on plain text may have a chat template all the same."""
    try:
        return Assistant(stored, threads) if stored.preprocessing.next_token else None
    except UsageError:
        if stored.preprocessing.format == "chat":
            raise
        return None


def _taking_rows(
    path: str, answer: Callable[[list[Any], int], Awaitable[list[Any]]], limit: int, most_bytes: int
) -> Route:
    async def endpoint(request: Request) -> Response:
        if type(rows := read_json(body := await read_body(request, most_bytes))) is not list:
            raise DataError("The request must be a list of rows. Put even a single one in [ and ].")
        if len(rows) > limit:
            raise DataError(f"The request has {len(rows):,} rows, and the limit is {limit:,}. Send several.")
        return as_json(await answer(rows, len(body)) if rows else [])

    return Route(path, endpoint, methods=["POST"])


def _always(content: Any) -> Callable[[Request], Any]:
    async def endpoint(request: Request) -> Response:
        return as_json(content)

    return endpoint


def listener(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4, if there is one
        listening = socket.create_server(address[:2], family=family, backlog=2 * _MOST_CONNECTIONS)
    except (OSError, UnicodeError) as problem:
        cause = str(getattr(problem, "strerror", None) or problem).partition(" (while")[0]
        raise UsageError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port.") from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


def serve(app: Starlette, listening: socket.socket) -> None:
    """Until a signal comes, and the requests that have begun are answered."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again, once it has finished
    logging.getLogger("trainctl").addFilter(_Rationed())
    gc.freeze()
    gc.set_threshold(2000)  # commands collect rarely, but a refused request's traceback holds its whole body
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        limit_concurrency=_MOST_CONNECTIONS,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    uvicorn.Server(config).run([listening])


class _Rationed(logging.Filter):
    """Every request could bring a warning, such as of a category that training lacked."""

    _minute, _count = 0.0, 0

    def filter(self, record: logging.LogRecord) -> bool:
        minute = time.monotonic() // 60
        self._minute, self._count = minute, self._count * (minute == self._minute) + 1
        return self._count <= _WARNINGS_PER_MINUTE
