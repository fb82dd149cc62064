"""`trainctl serve` beside FastAPI around ONNX Runtime, under many clients that each send a row at a time."""

import contextlib
import json
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from measure import HERE, TRAINCTL, Bench, print_table, run

SECONDS = 60


def _write_flats(path: Path, count: int, labelled: bool) -> None:
    """Ten numbers, one of them with gaps, and two categories."""
    draw = random.Random(count)
    with path.open("w") as file:
        for _ in range(count):
            numbers = [round(draw.uniform(-2, 2), 3) for _ in range(10)]
            row: dict[str, object] = {f"x{at}": number for at, number in enumerate(numbers)}
            row |= {"town": f"town {draw.choice('abcdefghijkl')}", "heating": draw.choice(["gas", "oil", "sun"])}
            row |= {"x9": None} if draw.random() < 0.2 else {}
            is_dear = numbers[0] * numbers[1] + numbers[2] + (row["heating"] == "sun") > draw.gauss(0, 1)
            print(json.dumps(row | ({"band": "dear" if is_dear else "cheap"} if labelled else {})), file=file)


@contextlib.contextmanager
def _listening(words: Sequence[object]) -> Iterator[tuple[int, int]]:
    """The port, which is added to the words, and the process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*map(str, words), str(port)]) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield port, server.pid
        finally:
            server.terminate()


def requests(bench: Bench) -> None:
    known, rows, expected, config, folder, exported = (
        bench.scratch / name
        for name in ("known.jsonl", "new.jsonl", "found.jsonl", "flats.yaml", "flats", "flats.onnx")
    )
    _write_flats(known, 2000, labelled=True)
    _write_flats(rows, 5000, labelled=False)
    run(*TRAINCTL, "init", "--data", known, "--target", "band", "--out", config)
    run(*TRAINCTL, "train", config, "--out", folder)
    run(*TRAINCTL, "predict", folder, "--data", rows, "--out", expected)
    run(*TRAINCTL, "export", folder, "--with-preprocessing", "--out", exported)
    servers = {
        "trainctl": (*TRAINCTL, "serve", folder, "--port"),
        "FastAPI and ONNX Runtime": (sys.executable, HERE / "fastapi_server.py", exported),
    }

    def row(name: str) -> list[str]:
        with _listening(servers[name]) as (port, process):
            found = run(sys.executable, HERE / "http_clients.py", port, process, rows, expected, SECONDS).json
        latency, memory = "{:.1f}, {:.1f} ms".format(*found["latency"]), "{:.1f}, {:.1f}".format(*found["mebibytes"])
        return [name, f"{found['answers']:,}", f"{found['answers'] / SECONDS:,.0f}", latency, memory]

    headers = "server", "answers, all right", "a second", "median, 99th percentile", "MiB after 10%, at the end"
    print_table(headers, map(row, servers))
