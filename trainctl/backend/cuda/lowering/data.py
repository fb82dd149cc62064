"""Reading examples from the data's arrays, and writing values out."""

import numpy as np

from trainctl.backend.cuda.arguments import Source
from trainctl.backend.cuda.loader import Kernel
from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.lowering.rules import lowers
from trainctl.backend.cuda.lowering.shapes import permuted
from trainctl.backend.cuda.memory import Buffer
from trainctl.ir.operations.data import Input, Output
from trainctl.ir.operations.shapes import CHANNELS_LAST, Permutation


@lowers(Input, fields="name by_place")
def _input(lane: Lane, operation: Input) -> None:
    feed, shape, y = lane.ports.feeds[operation.name], operation.y.shape, lane.result(operation)
    kernel = Kernel("batches.gather", (feed.values.dtype.name, y.buffer.dtype.name))
    source = feed.source(lane.examples, lane.places)
    lane.launch(kernel, y.most, y.buffer, y._replace(buffer=None), feed.values, source, feed.scale)
    if shape.kind == "image" and (to_rows := Permutation(shape.dims, CHANNELS_LAST)).moves_values:
        lane.bind(operation.y, permuted(lane, y.buffer, to_rows, lane.count, lane.capacity.examples))


@lowers(Output, fields="name x by_place")
def _output(lane: Lane, operation: Output) -> None:
    x, (values, starts) = lane[operation.x], lane.ports.outputs[operation.name]
    target = Source(Buffer(starts, np.int64), None, lane.examples, lane.places, int(operation.by_place), 0)
    lane.launch("batches.scatter", x.most, Buffer(values, np.float32), target, x)
