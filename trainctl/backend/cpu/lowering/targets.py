"""Choosing a block of targets, copying its rows out, and putting their gradients back."""

import numpy as np

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import COUNT, Along
from trainctl.ir.operations.targets import PlaceTargets, TargetLabels, TargetRows


@lowers(TargetLabels)
def _labels(lane: Lane, operation: TargetLabels) -> None:
    labels, rows = lane[operation.labels], lane.chosen_rows(operation.y)
    places = lane.saved[operation.saved] = lane.buffer(rows.most, np.int64)
    found = lane.result(operation), places, rows.starts, rows.count.array
    lane.call("targets.choose", *found, labels, labels.rows.starts, lane.count, operation.block, rows.most)


@lowers(TargetRows, divided=1)
def _rows(lane: Lane, operation: TargetRows) -> None:
    y = lane.result(operation)
    lane.divide(
        y.rows, "rows.look_up", y, lane[operation.x].buffer, Along(lane.saved[operation.chosen]), COUNT, y.width
    )


@lowers(PlaceTargets)
def _place(lane: Lane, operation: PlaceTargets) -> None:
    y = lane.result(operation)
    lane.divide(y.rows, "targets.clear", y, COUNT, y.width)
    for value, chosen in zip(operation.parts, operation.chosen, strict=True):
        part = lane[value]
        lane.divide(part.rows, "rows.add_to_table", y.buffer, part, Along(lane.saved[chosen]), COUNT, y.width)
