"""A layer that is split by inputs, and alone reads the data, takes its columns from there, with no barrier."""

from collections.abc import Hashable

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.rewrites.context import RewriteContext
from trainctl.backend.cpu.rewrites.split_by_inputs import TakeColumns, new_columns
from trainctl.backend.jit.loader import Kernel
from trainctl.ir.graph import Graph, Operation
from trainctl.ir.operations.data import Input
from trainctl.ir.operations.shapes import Reshape, View


class ReadColumns(Operation):
    name: Hashable


def read_columns(graph: Graph, context: RewriteContext) -> Graph:
    changes: dict[Operation, list[Operation]] = {}
    for source in graph.operations:
        if not isinstance(source, Input) or source.by_place or source.y.shape.has_steps:
            continue
        # The data holds an image in the order into which it is flattened.
        reader = graph.only_reader(source.y)
        flatten = [reader] if isinstance(reader, Reshape | View) and reader.y.shape.kind == "vector" else []
        columns = graph.only_reader(flatten[0].y) if flatten else reader
        if isinstance(columns, TakeColumns):
            changes |= {removed: [] for removed in (source, *flatten)}
            changes[columns] = [ReadColumns(source.name, y=columns.y, saved=columns.saved, label=source.label)]
    return graph.replaced(changes)


@lowers(ReadColumns)
def _lower(lane: Lane, operation: ReadColumns) -> None:
    ports, (y, (rows, first)) = lane.job.ports, new_columns(lane, operation)
    feed = ports.feeds[operation.name]
    source = feed.values, ports.order, lane.share, operation.y.width, y.first_column, y.width, feed.scale
    lane.call(Kernel("batches.gather_columns", (feed.dtype.name,)), y, rows.count.array, first.array, *source)
