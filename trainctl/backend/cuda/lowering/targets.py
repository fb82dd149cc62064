"""Choosing a block of targets, copying its rows out, and putting their gradients back."""

import numpy as np

from trainctl.backend.cuda.arguments import WARP
from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.lowering.rules import lowers
from trainctl.ir.operations.targets import PlaceTargets, TargetLabels, TargetRows


@lowers(TargetLabels, fields="labels block")
def _labels(lane: Lane, operation: TargetLabels) -> None:
    labels, rows = lane[operation.labels], lane.chosen_rows(operation.y)
    places = lane.saved[operation.saved] = lane.buffer(rows.most, np.int64)
    found = lane.result(operation).buffer, places, rows.starts, rows.total
    lane.launch("targets.choose", WARP, *found, labels.buffer, labels.rows, operation.block, rows.most)


@lowers(TargetRows, fields="x chosen")
def _rows(lane: Lane, operation: TargetRows) -> None:
    y = lane.result(operation)
    lane.launch("tables.look_up", y.most, y, lane[operation.x].buffer, lane.saved[operation.chosen])


@lowers(PlaceTargets, fields="parts chosen")
def _place(lane: Lane, operation: PlaceTargets) -> None:
    y = lane.result(operation)
    lane.launch("targets.clear", y.most, y)
    for part, chosen in zip(operation.parts, operation.chosen, strict=True):
        lane.launch("targets.place", lane[part].most, y.buffer, lane[part], lane.saved[chosen])
