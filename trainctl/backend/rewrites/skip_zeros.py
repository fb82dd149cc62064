"""A product whose input may be mostly zeros, as MNIST's pixels or a ReLU's outputs are, gets kernels that skip them.

Each micro-batch's own zeros then decide whether those run, or the dense ones: the others are given no rows.
"""

from typing import NamedTuple

import numpy as np

from trainctl.backend.kernels.constants import MARKS_PER_WORD
from trainctl.backend.lowering.lane import Lane
from trainctl.backend.lowering.matmul import floor_for
from trainctl.backend.lowering.product import lies_by_input, product, weight_gradient, weight_gradient_buffer
from trainctl.backend.lowering.rules import lowers
from trainctl.backend.lowering.team import LaneArgument, Rows
from trainctl.backend.rewrites.context import Context
from trainctl.backend.runtime.memory import Cell
from trainctl.backend.thresholds import CACHED_WEIGHTS, FEWEST_UNITS_SKIPPING
from trainctl.ir.graph import Graph, Operation
from trainctl.ir.operations.product import Product, ProductWeightGradient

# Skipping wins if no more than these shares of steps remain: for weights that fit the L2 cache, and for larger ones.
_DENSITY_CACHED, _DENSITY_UNCACHED = 0.7, 0.25


class SkippingProduct(Product):
    pass


class SkippingWeightGradient(ProductWeightGradient):
    pass


class _Marked(NamedTuple):
    dense_rows: Rows
    nonzeros: tuple[LaneArgument, ...]  # their marks, the rows for the skipping kernels, the width and the units


def skip_zeros(graph: Graph, context: Context) -> Graph:
    changes: dict[Operation, list[Operation]] = {}
    for operation in graph.operations if context.lanes.threads_each == 1 else ():
        if not isinstance(operation, Product) or not lies_by_input(context.tensors[operation.weight.name]):
            continue
        if context.repays(operation.y.width >= FEWEST_UNITS_SKIPPING):
            changes[operation] = [operation.recast(SkippingProduct)]
            for gradient in graph.readers(operation.saved):
                if isinstance(gradient, ProductWeightGradient):
                    changes[gradient] = [gradient.recast(SkippingWeightGradient)]
    return graph.replaced(changes)


@lowers(SkippingProduct)
def _product(lane: Lane, operation: SkippingProduct) -> None:
    x, units, sparse_rows, dense_rows = lane[operation.x], operation.y.width, Cell(), Cell()
    marks = lane.buffer(x.rows.most * -(-x.width // MARKS_PER_WORD), np.int64)
    density = _DENSITY_CACHED if x.width * units <= CACHED_WEIGHTS else _DENSITY_UNCACHED
    choice = sparse_rows.array, dense_rows.array, density
    lane.call("sparse_matmul.mark_nonzeros", marks, x, x.rows.count, x.width, *choice)
    marked = lane.saved[operation.saved] = _Marked(Rows(dense_rows, x.rows.most), (marks, sparse_rows, x.width, units))
    product(lane, operation, marked.dense_rows)
    weights, steps = lane.storage(operation.weight)[x.first_column * units :], lane.buffer(x.width, np.int64)
    rest = steps, lane.optional(operation.bias), floor_for(operation.relu)
    lane.call("sparse_matmul.forward", lane[operation.y], weights, x, *marked.nonzeros, *rest)


@lowers(SkippingWeightGradient)
def _weight_gradient(lane: Lane, operation: SkippingWeightGradient) -> None:
    marked, x, dy = lane.saved[operation.forward], lane[operation.x], lane[operation.dy]
    weight_gradient(lane, operation, marked.dense_rows)
    total = weight_gradient_buffer(lane, operation.weight, x)[x.first_column * dy.width :]
    lane.call("sparse_matmul.add_weight_gradient", total, dy, x, *marked.nonzeros, lane.buffer(x.rows.most, np.int64))
