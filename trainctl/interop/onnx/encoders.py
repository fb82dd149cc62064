"""Each encoder's `transform` as ONNX operators. It declares an input that is named after its column."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from trainctl.core.errors import UsageError
from trainctl.core.shapes import Shape
from trainctl.core.wording import quoted
from trainctl.data.dates import DAY
from trainctl.data.encoders.array import ArrayEncoder
from trainctl.data.encoders.base import Encoder
from trainctl.data.encoders.category import CategoryEncoder, IdEncoder
from trainctl.data.encoders.number import Cycle, DateEncoder, NumberEncoder, waves
from trainctl.data.encoders.scale import Scale
from trainctl.data.pipeline import Pipeline
from trainctl.data.spelling import Missing
from trainctl.interop.onnx.builder import Builder, Padded
from trainctl.interop.onnx.model import LENGTHS, dims_of
from trainctl.interop.onnx.names import places

_YEAR_2001 = 11_323  # in days since 1970. Each span of 400, 100 or 4 years from then has any odd day at its end


def vector(graph: Builder, pipeline: Pipeline) -> Padded:
    """A table's `data`. Neighbouring numbers share their operators, since one row's time goes by their count."""
    parts = []
    for are_numbers, run in itertools.groupby(pipeline.features, lambda found: isinstance(found, NumberEncoder)):
        if are_numbers:
            numbers = [found for found in run if isinstance(found, NumberEncoder)]
            parts.append(_standardized(graph, _numbers(graph, numbers, pipeline), numbers))
        else:
            parts += (to_onnx(found, graph, pipeline, Shape("vector", (found.width,))).name for found in run)
    return Padded(graph.op("Concat", *parts, axis=1))


@functools.singledispatch
def to_onnx(encoder: Encoder, graph: Builder, pipeline: Pipeline, shape: Shape) -> Padded:
    """An input of the network, or a part of its vector, in that shape."""
    raise UsageError(f"The column {quoted(encoder.column)} has no ONNX form. Export without --with-preprocessing.")


def _numbers(graph: Builder, encoders: Sequence[Encoder], pipeline: Pipeline) -> str:
    """Float64 (N, columns), with NaN for such `missing_values` as -999."""
    graph.scope = encoders[0].column
    columns = [graph.column(graph.input(found.column, np.float64, ["batch"])) for found in encoders]
    values = graph.op("Concat", *columns, axis=1) if len(columns) > 1 else columns[0]
    for mark in sorted(Missing(pipeline.reading.missing_values).numbers):
        values = graph.op("Where", graph.op("Equal", values, graph.doubles(mark)), graph.doubles(math.nan), values)
    return values


def _standardized(graph: Builder, values: str, encoders: Sequence[NumberEncoder | DateEncoder]) -> str:
    scales = [found.scale or Scale() for found in encoders]
    z = _scaled(graph, values, scales)
    gaps = np.array([math.nan if found.keep_missing else 0 for found in encoders], np.float32)
    return graph.op("Where", graph.op("IsNaN", z), graph.constant(f"{graph.scope}/gaps", gaps), z)


def _scaled(graph: Builder, values: str, scales: Sequence[Scale], along: Sequence[int] = (-1,)) -> str:
    """From float64 to float32."""
    mean, std = (
        graph.doubles(np.reshape(part, along)) for part in zip(*((s.mean, s.std) for s in scales), strict=True)
    )
    return graph.cast(graph.op("Div", graph.op("Sub", values, mean), std), np.float32)


@to_onnx.register
def _date(encoder: DateEncoder, graph: Builder, pipeline: Pipeline, shape: Shape) -> Padded:
    seconds = graph.op("Add", _numbers(graph, [encoder], pipeline), graph.doubles(encoder.style.clock or 0))
    trend = _standardized(graph, seconds, [encoder])
    if not encoder.cycles:
        return Padded(trend)
    gaps = graph.op("IsNaN", seconds)
    seconds = graph.op("Where", gaps, graph.doubles(0), seconds)
    days = graph.op("Floor", graph.op("Div", seconds, graph.doubles(DAY)))
    parts = [_of_clock(graph, seconds, days) if own == "day" else _of_day(graph, own, days) for own in encoder.cycles]
    cycles = graph.op("Where", gaps, graph.number(0.0), graph.op("Concat", *parts, axis=1))
    return Padded(graph.op("Concat", trend, cycles, axis=1))


def _of_day(graph: Builder, cycle: Cycle, days: str) -> str:
    """(N, 3), for its place in the week or the year."""
    start, span, period = (-3, 7, 7) if cycle == "week" else (_YEAR_2001, 146_097, 366)  # 1970 began on a Thursday
    day = graph.op("Mod", graph.op("Sub", graph.cast(days, np.int64), graph.integers(start)), graph.integers(span))
    for length, most in ((36_524, 3), (1461, 24), (365, 3)) if cycle == "year" else ():
        passed = graph.op("Min", graph.op("Div", day, graph.integers(length)), graph.integers(most))
        day = graph.op("Sub", day, graph.op("Mul", passed, graph.integers(length)))
    return _stored_waves(graph, day, period)


def _of_clock(graph: Builder, seconds: str, days: str) -> str:
    """(N, 3). At a quarter turn a wave is 0 but for its rounding, which a bin may depend on, so those are stored."""
    place = graph.op("Div", graph.op("Sub", seconds, graph.op("Mul", days, graph.doubles(DAY))), graph.doubles(DAY))
    line = graph.op("Mul", graph.op("Sub", place, graph.doubles(0.5)), graph.doubles(math.sqrt(12)))
    # A cosine is a sine, a quarter turn on. Older runtimes have only that in float64.
    angles = graph.op("Mul", graph.op("Add", place, graph.doubles([0, 0.25])), graph.doubles(2 * math.pi))
    sines = graph.op("Mul", graph.op("Sin", angles), graph.doubles(math.sqrt(2)))
    computed = graph.cast(graph.op("Concat", line, sines, axis=1), np.float32)
    quarters = graph.op("Mul", place, graph.doubles(4))
    stored = _stored_waves(graph, graph.op("Mod", graph.cast(quarters, np.int64), graph.integers(4)), 4)
    return graph.op("Where", graph.op("Equal", graph.op("Floor", quarters), quarters), stored, computed)


def _stored_waves(graph: Builder, steps: str, period: int) -> str:
    return graph.op("GatherND", graph.constant(f"waves/{period}", waves(np.arange(period) / period).T), steps)


@to_onnx.register
def _category(encoder: CategoryEncoder, graph: Builder, pipeline: Pipeline, shape: Shape) -> Padded:
    place = graph.column(places(graph, encoder, pipeline.reading))
    every = graph.constant(f"range/{encoder.width}", np.arange(encoder.width, dtype=np.int64))
    return Padded(graph.cast(graph.op("Equal", place, every), np.float32))


@to_onnx.register
def _id(encoder: IdEncoder, graph: Builder, pipeline: Pipeline, shape: Shape) -> Padded:
    return Padded(places(graph, encoder, pipeline.reading))


@to_onnx.register
def _array(encoder: ArrayEncoder, graph: Builder, pipeline: Pipeline, shape: Shape) -> Padded:
    """In the network's shape, with the values that the training file had."""
    graph.scope, lengths = encoder.column, LENGTHS if encoder.shape.ragged else None
    dtype = np.int64 if shape.holds_ids else np.uint8 if encoder.pixel_bytes else np.float64
    values = graph.input(encoder.column, dtype, dims_of(shape, f"{encoder.column}_time"))
    if lengths and all(declared.name != lengths for declared in graph.inputs):
        graph.input(lengths, np.int64, ["batch"])
    if not shape.holds_ids:
        values = graph.op("Mul", graph.cast(values, np.float64), graph.doubles(encoder.factor))
        values = _scaled(graph, values, encoder.scales or [Scale()], (-1, 1, 1) if shape.kind == "image" else (-1,))
    return Padded(values, lengths)
