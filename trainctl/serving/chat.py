"""A chat model behind OpenAI's interface for chat completions. It answers one request at a time."""

import asyncio
import json
import secrets
import threading
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from trainctl.core.errors import TrainctlError, UsageError
from trainctl.core.settings.paths import readable
from trainctl.data.sources.chat import messages_in
from trainctl.inference.conversation import Assistant
from trainctl.inference.sampling import Sampling
from trainctl.serving.messages import as_json, error_object, read_body, read_json

_Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
_Stop = Annotated[str, msgspec.Meta(min_length=1, max_length=1000)]
# They would change the answer, so any other value is refused and not ignored.
_UNSUPPORTED: dict[str, Any] = {"n": 1, "response_format": {"type": "text"}, "modalities": ["text"]}
_UNSUPPORTED |= dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs"), 0) | {"logit_bias": {}}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChatRequest(msgspec.Struct):
    """A setting that is left out is the model's own."""

    messages: list[dict[str, Any]]
    max_completion_tokens: _Count | None = None
    max_tokens: _Count | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1000)] | None = None
    top_k: _Count | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], msgspec.Meta(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class _Completion:
    """One request's answer. Its prompt is checked at once."""

    def __init__(self, assistant: Assistant, body: Any) -> None:
        try:
            self.asked = asked = msgspec.convert(body, ChatRequest)
        except msgspec.ValidationError as problem:
            raise UsageError(f"The request is not one for a chat completion: {problem}.") from None
        if refused := [key for key, neutral in _UNSUPPORTED.items() if body.get(key) not in (None, neutral)]:
            raise UsageError(f"{refused[0]} is not supported. Leave it out.")
        messages = [
            own | {"role": own["role"].replace("developer", "system"), "content": readable(own["content"])}
            for own in messages_in(body, "The request", asks=True)
        ]
        self._assistant, self._prompt = assistant, assistant.prompt(messages)
        self._length = assistant.room_after(self._prompt, asked.max_completion_tokens or asked.max_tokens)
        self._drawn, self._has_stopped = list[int](), False

    def pieces(self) -> Iterator[str]:
        """Text that may be the start of a `stop` waits until that is known."""
        asked, held = self.asked, ""
        stops = [asked.stop] if isinstance(asked.stop, str) else asked.stop or []
        sampling = Sampling.of(
            self._assistant.tokenizer, asked.temperature, asked.top_k, asked.top_p, None, answers=True
        )
        random = np.random.default_rng(None if asked.seed is None else asked.seed % 2**64)
        for piece in self._assistant.answer(self._prompt, self._length, sampling, random, self._drawn):
            held += piece
            if found := [held.index(stop) for stop in stops if stop in held]:
                held, self._has_stopped = held[: min(found)], True
                break
            sure = next(at for at in range(len(held) + 1) if at == len(held) or _starts_any(held[at:], stops))
            yield held[:sure]
            held = held[sure:]
        yield held

    @property
    def finish_reason(self) -> str:
        return "length" if len(self._drawn) == self._length and not self._has_stopped else "stop"

    @property
    def usage(self) -> dict[str, int]:
        read, drawn = len(self._prompt), len(self._drawn)
        return {"prompt_tokens": read, "completion_tokens": drawn, "total_tokens": read + drawn}


def _starts_any(text: str, stops: Iterable[str]) -> bool:
    return any(stop.startswith(text) for stop in stops)


class ChatEndpoints:
    def __init__(self, assistant: Assistant, name: str, most_bytes: int) -> None:
        self._assistant, self._name, self._started = assistant, name, int(time.time())
        self._drawer, self._most_bytes = ThreadPoolExecutor(1), most_bytes

    async def models(self, request: Request) -> Response:
        model = {"id": self._name, "object": "model", "created": self._started, "owned_by": "trainctl"}
        return as_json({"object": "list", "data": [model]})

    async def completions(self, request: Request) -> Response:
        body = read_json(await read_body(request, self._most_bytes))
        completion = await asyncio.to_thread(_Completion, self._assistant, body)
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": self._name}
        if completion.asked.stream:
            events = self._events(completion, head | {"object": "chat.completion.chunk"})
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        text = ""
        async for piece in self._pieces(completion):
            text += piece
            if await request.is_disconnected():
                break
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": completion.finish_reason}
        return as_json(head | {"object": "chat.completion", "choices": [choice], "usage": completion.usage})

    async def _events(self, completion: _Completion, head: dict[str, Any]) -> AsyncIterator[str]:
        def event(content: dict[str, Any]) -> str:
            return f"data: {json.dumps(content)}\n\n"

        def change(delta: dict[str, str], reason: str | None = None) -> str:
            return event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]})

        yield change({"role": "assistant", "content": ""})
        try:
            async for piece in self._pieces(completion):
                if piece:
                    yield change({"content": piece})
        except (TrainctlError, MemoryError) as problem:
            yield event(error_object(problem))
            return
        yield change({}, completion.finish_reason)
        if (options := completion.asked.stream_options) and options.include_usage:
            yield event(head | {"choices": [], "usage": completion.usage})
        yield "data: [DONE]\n\n"

    async def _pieces(self, completion: _Completion) -> AsyncIterator[str]:
        """A slow client does not hold up the drawing, and one that has gone ends it."""
        loop, pieces, has_gone = asyncio.get_running_loop(), asyncio.Queue[str | None](), threading.Event()

        def draw() -> None:
            drawn = completion.pieces()
            while not has_gone.is_set() and (piece := next(drawn, None)) is not None:
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        drawing = loop.run_in_executor(self._drawer, draw)
        drawing.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            await drawing
        finally:
            has_gone.set()
