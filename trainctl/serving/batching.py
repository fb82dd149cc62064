"""Answers the requests that are waiting with one pass of the network. None waits for others to arrive."""

import asyncio
import itertools
from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any

from trainctl.data.new_data import Chunk
from trainctl.inference.model import Model, stream_predictions
from trainctl.inference.prediction_files import json_rows
from trainctl.serving.rows import RowReader, form_of, joined
from trainctl.store.model_file import StoredModel

_ROWS_TOGETHER = 256
# Less than this takes a few milliseconds, and is not worth handing to another thread.
_LIGHT_WORK, _LIGHT_BYTES = 2**27, 2**17  # multiply-adds, and the size of the requests
_ROWS_FOR_ONE_THREAD = 64  # if so many are light, waiting for other threads would take longer than their help saves

Rows = list[Any]
Answer = Rows | Exception


class Batcher:
    def __init__(self, stored: StoredModel, threads: int | None) -> None:
        is_simple = all(shape.kind in ("vector", "id") for shape in stored.network.inputs.values())
        self._light_rows = _LIGHT_WORK // (stored.network.work + 1) * is_simple
        self.model = Model(stored, threads or (1 if self._light_rows >= _ROWS_FOR_ONE_THREAD else None))
        self._reader = RowReader(stored)
        self._waiting = deque[tuple[Rows, int, asyncio.Future[Answer]]]()
        self._draining: asyncio.Task[None] | None = None

    async def answer(self, rows: Rows, size: int) -> Rows:
        """`size` is that of their JSON."""
        loop = asyncio.get_running_loop()
        self._waiting.append((rows, size, coming := loop.create_future()))
        self._draining = self._draining or loop.create_task(self._drain())
        if isinstance(answer := await coming, Exception):
            raise answer
        return answer

    async def _drain(self) -> None:
        while self._waiting:
            taken, count = [self._waiting.popleft()], 0
            while self._waiting and (count := count + len(taken[-1][0])) + len(self._waiting[0][0]) <= _ROWS_TOGETHER:
                taken.append(self._waiting.popleft())
            requests, sizes, futures = zip(*taken, strict=True)
            is_light = sum(map(len, requests)) <= self._light_rows and sum(sizes) <= _LIGHT_BYTES
            answers = self._answers(requests) if is_light else await asyncio.to_thread(self._answers, requests)
            for future, answer in zip(futures, answers, strict=True):
                if not future.cancelled():
                    future.set_result(answer)
            await asyncio.sleep(0)
        self._draining = None

    def _answers(self, requests: tuple[Rows, ...]) -> list[Answer]:
        answers, alike = dict[int, Answer](), defaultdict[Hashable, dict[int, Chunk]](dict)
        for place, rows in enumerate(requests):
            try:
                chunk = self._reader.chunk(rows)
                alike[form_of(chunk)][place] = chunk
            except Exception as problem:
                answers[place] = problem
        for chunks in alike.values():
            answers.update(zip(chunks, self._predicted(list(chunks.values())), strict=True))
        return [answers[place] for place in range(len(requests))]

    def _predicted(self, chunks: list[Chunk]) -> list[Answer]:
        """If they fail together, each half is tried alone, until the fault is one request's."""
        try:
            results = stream_predictions(self.model, iter([joined(chunks)]))
            rows = itertools.chain.from_iterable(itertools.starmap(json_rows, results))
            return [list(itertools.islice(rows, len(chunk.examples))) for chunk in chunks]
        except Exception as problem:
            half = len(chunks) // 2
            return [*self._predicted(chunks[:half]), *self._predicted(chunks[half:])] if half else [problem]
