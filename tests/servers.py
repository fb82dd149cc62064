"""`trainctl serve` in a thread of this process, on a free port of loopback."""

import contextlib
import http.client
import json
import threading

import uvicorn

from trainctl.serving.server import application, listener
from trainctl.store.model_file import load_model


class Client:
    def __init__(self, port):
        self.port = port

    def connection(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def ask(self, path, body=None, status=200):
        """A list or a dict is sent as JSON. Returns the answer; an error's message; or for a stream, its text."""
        with self.connection() as connection:
            sent = json.dumps(body) if isinstance(body, list | dict) else body
            connection.request("GET" if body is None else "POST", path, sent)
            answer = connection.getresponse()
            text = answer.read().decode()
        assert answer.status == status, text
        if answer.getheader("content-type") != "application/json":
            return text
        return json.loads(text) if status == 200 else json.loads(text)["error"]["message"]


@contextlib.contextmanager
def served(run, most_bytes=10**6):
    server = uvicorn.Server(
        uvicorn.Config(application(load_model(run), 1, most_bytes), log_config=None, lifespan="off")
    )
    with listener("127.0.0.1", 0) as listening:
        (thread := threading.Thread(target=server.run, args=([listening],))).start()
        try:
            yield Client(listening.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()
