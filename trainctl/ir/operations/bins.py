"""Numbers as ramps, softly clipped copies, and flags for those that are missing."""

import msgspec

from trainctl.core.arrays import Array
from trainctl.ir.graph import Gradients, Graph, Operation, Value


class BinTable(msgspec.Struct, frozen=True, eq=False):
    """Each array has an entry for each output: the ramps, then the copies, then the flags.

    With z = (x − centre)·gain, a ramp is z with x clipped to [low, high], and a copy is z / √(1 + (z / SOFT_LIMIT)²).
    Both are 0 where x is NaN, and a flag is 1 there.
    """

    ramps: int
    copies: int
    sources: Array  # the feature that it reads
    lows: Array
    highs: Array
    centres: Array
    gains: Array


class Bins(Operation):
    x: Value
    table: BinTable

    def result(self) -> Value:
        return self.x.with_width(len(self.table.sources))

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.x, graph.add(BinsGradient(self.x, dy, self.table))


class BinsGradient(Operation):
    """An edge belongs to the bin below it."""

    x: Value
    dy: Value
    table: BinTable
