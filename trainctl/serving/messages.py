"""The JSON of requests, answers and errors."""

import json
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from trainctl.core.errors import DataError
from trainctl.core.failures import explain_failure
from trainctl.data.sources.records import parsed

_encode = json.JSONEncoder(default=str).encode  # for a forecast's dates


async def read_body(request: Request, most_bytes: int) -> bytes:
    """One that is too large is refused by its stated length, or else as soon as that shows."""
    parts, size, stated = list[bytes](), 0, int(request.headers.get("content-length", 0))
    if stated <= most_bytes:
        async for part in request.stream():
            parts.append(part)
            if (size := size + len(part)) > most_bytes:
                break
    if max(size, stated) > most_bytes:
        raise HTTPException(413, f"The request is larger than the server's --max-body, {most_bytes:,} bytes")
    return b"".join(parts)


def read_json(body: bytes) -> Any:
    """As a file's: the slower parser takes NaN too, and says where a fault is."""
    try:
        return msgspec.json.decode(body)
    except (ValueError, RecursionError):
        pass
    try:
        return parsed("The request", 1, body.decode(json.detect_encoding(body)), "Its body must be JSON.")
    except UnicodeDecodeError:
        raise DataError("The request is not in UTF-8.") from None


def as_json(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(_encode(content), status, headers, "application/json")


def error_object(problem: BaseException | str) -> dict[str, Any]:
    """In the form that OpenAI's clients show."""
    return {"error": {"message": problem if isinstance(problem, str) else explain_failure(problem)[0]}}
