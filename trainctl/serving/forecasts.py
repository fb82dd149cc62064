"""A forecast's rows depend on each other, so each request is a table of its own."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trainctl.data.new_data import forecast_chunks
from trainctl.inference.forecasts import dated
from trainctl.inference.model import Model, stream_predictions
from trainctl.inference.prediction_files import json_rows
from trainctl.store.model_file import StoredModel


class Forecaster:
    def __init__(self, stored: StoredModel, threads: int | None) -> None:
        self.model, self._stored, self._worker = Model(stored, threads), stored, ThreadPoolExecutor(1)

    async def answer(self, rows: list[Any], size: int, is_future: bool = False) -> list[Any]:
        return await asyncio.get_running_loop().run_in_executor(self._worker, self._forecast, rows, is_future)

    def _forecast(self, rows: list[Any], is_future: bool) -> list[Any]:
        results = stream_predictions(self.model, forecast_chunks(rows, self._stored.preprocessing, is_future))
        return [
            row for result in (dated(self._stored, results) if is_future else results) for row in json_rows(*result)
        ]
