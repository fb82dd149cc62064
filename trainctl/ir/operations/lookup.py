"""Rows of a table, by id or by position."""

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.shapes import Shape
from trainctl.ir.graph import Gradients, Graph, Operation, Saved, Value, Weight


class Lookup(Operation):
    ids: Value
    table: Weight

    def result(self) -> Value:
        return self.ids.like(Shape.of_numbers((*self.ids.shape.dims, self.table.shape[1]), self.ids.shape.ragged))

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        graph.add(LookupGradient(dy, self.ids, self.table))
        return ()


class LookupGradient(Operation):
    """It alone can add to a sparse gradient."""

    dy: Value
    ids: Value
    table: Weight

    @property
    def adds_to(self) -> tuple[Weight, ...]:
        return (self.table,)


class StepNumbers(Operation):
    """As ids: each step's place in its example, counted from `first`."""

    x: Value
    first: int = 0

    def result(self) -> Value:
        return self.x.like(Shape("tokens", self.x.shape.dims[:1], self.x.shape.ragged))


class ResizedPositions(Operation):
    """A row for each step of `rows_of`: the table's first, and then its others, as an image that is resized."""

    rows_of: Value
    table: Weight  # (1 + height · width, features)
    sides: tuple[int, int]
    new_sides: tuple[int, int]

    @property
    def blend(self) -> tuple[Array, Array]:
        """Two of (steps, 16): the rows that each step sums, and their shares."""
        (down, by_height), (across, by_width) = map(_cubic_neighbours, self.sides, self.new_sides)
        rows = 1 + down[:, None, :, None] * self.sides[1] + across[None, :, None, :]
        shares = by_height[:, None, :, None] * by_width[None, :, None, :]
        first_rows, first_shares = np.zeros((1, 16), np.int64), np.eye(1, 16)
        return (
            np.concatenate([first_rows, rows.reshape(-1, 16)]),
            np.concatenate([first_shares, shares.reshape(-1, 16)], dtype=np.float32),
        )

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        graph.add(ResizedPositionsGradient(dy, self.table, self.saved))
        return ()


class ResizedPositionsGradient(Operation):
    dy: Value
    table: Weight
    forward: Saved

    @property
    def adds_to(self) -> tuple[Weight, ...]:
        return (self.table,)


def _cubic_neighbours(side: int, new_side: int) -> tuple[Array, Array]:
    """The four old places around each new one, and their shares, by cubic convolution with a = −¾."""
    whole, part = np.divmod((np.arange(new_side) + 0.5) * side / new_side - 0.5, 1)
    rest = 1 - part
    shares = [-0.75 * part * rest**2, 1 + part**2 * (1.25 * part - 2.25)]
    shares += [1 + rest**2 * (1.25 * rest - 2.25), -0.75 * rest * part**2]
    return np.clip(whole.astype(np.int64)[:, None] + np.arange(-1, 3), 0, side - 1), np.stack(shares, axis=1)
