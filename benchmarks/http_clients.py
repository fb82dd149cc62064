"""Clients of a server on loopback: http_clients.py PORT PROCESS ROWS.jsonl EXPECTED.jsonl SECONDS. Prints JSON.

Each sends one row, checks the answer, and sends the next. They write HTTP by hand, as a library would be slower than
the servers.
"""

import asyncio
import itertools
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import uvloop

CLIENTS = 64
TOLERANCE = 1e-4  # of a probability
HEAD = b"POST /predict HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"


def is_right(found: dict[str, Any], expected: dict[str, Any]) -> bool:
    chances = expected["probabilities"]
    return chances[found["prediction"]] >= max(chances.values()) - 2 * TOLERANCE and all(
        abs(found["probabilities"][name] - chance) <= TOLERANCE for name, chance in chances.items()
    )


async def measure(port: int, server: psutil.Process, cases: list[tuple[bytes, Any]], seconds: float) -> dict[str, Any]:
    coming, waits = itertools.cycle(cases), list[float]()

    async def client(end: float) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (started := time.perf_counter()) < end:
            body, expected = next(coming)
            writer.write(HEAD % len(body) + body)
            head = await reader.readuntil(b"\r\n\r\n")
            answer = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            waits.append(time.perf_counter() - started)
            if not head.startswith(b"HTTP/1.1 200") or not is_right(*json.loads(answer), expected):
                sys.exit(f"{body!r} was answered with {answer!r}, not {expected}.")
        writer.close()

    async def mebibytes_after(duration: float) -> float:
        await asyncio.gather(*(client(time.perf_counter() + duration) for _ in range(CLIENTS)))
        return server.memory_info().rss / 2**20

    await mebibytes_after(1)
    await mebibytes_after(1)  # the first may have waited for the server to load its model
    waits.clear()
    memory = [await mebibytes_after(share * seconds) for share in (0.1, 0.9)]
    return {"answers": len(waits), "latency": (1000 * np.quantile(waits, [0.5, 0.99])).tolist(), "mebibytes": memory}


if __name__ == "__main__":
    rows, answers = (Path(name).read_bytes().splitlines() for name in sys.argv[3:5])
    pairs = [(b"[%s]" % row, json.loads(answer)) for row, answer in zip(rows, answers, strict=True)]
    print(
        json.dumps(uvloop.run(measure(int(sys.argv[1]), psutil.Process(int(sys.argv[2])), pairs, float(sys.argv[5]))))
    )
