"""Reading examples from the data's arrays, and writing values out."""

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.shapes import permute
from trainctl.backend.cpu.lowering.team import COUNT, Along
from trainctl.backend.jit.loader import Kernel
from trainctl.ir.operations.data import Input, Output
from trainctl.ir.operations.shapes import CHANNELS_LAST, Permutation


@lowers(Input)
def _input(lane: Lane, operation: Input) -> None:
    feed, shape, y = lane.job.ports.feeds[operation.name], operation.y.shape, lane.result(operation)
    to_rows = Permutation(shape.dims, CHANNELS_LAST)
    permutes = shape.kind == "image" and to_rows.moves_values
    gathered = lane.buffer(y.buffer.size) if permutes else y.buffer
    kernel = Kernel("batches.gather", (feed.dtype.name, gathered.dtype.name))
    which = Along(lane.places if operation.by_place else lane.examples), COUNT, Along(y.rows.starts)
    lane.divide(lane.count, kernel, gathered, feed.values, feed.starts, *which, y.width, feed.scale)
    if permutes:
        permute(lane, y.buffer, gathered, to_rows)


@lowers(Output)
def _output(lane: Lane, operation: Output) -> None:
    x = lane[operation.x]
    which = Along(lane.places if operation.by_place else lane.examples), COUNT, Along(x.rows.starts)
    lane.divide(lane.count, "batches.scatter", *lane.job.ports.outputs[operation.name], x.buffer, *which, x.width)
