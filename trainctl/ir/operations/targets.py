"""A block of the steps that are targets, as a sequence of its own, and the way back for its gradient."""

from trainctl.ir.graph import Operation, Saved, Value


class TargetLabels(Operation):
    """A micro-batch's targets are cut evenly into as few blocks as `y` allows. These are one's, which may be empty."""

    labels: Value
    block: int


class TargetRows(Operation):
    """Those of x that `chosen` has."""

    x: Value
    chosen: Saved


class PlaceTargets(Operation):
    """`y` has the rows of each part where they were chosen from, and zeros elsewhere."""

    parts: tuple[Value, ...]
    chosen: tuple[Saved, ...]
