"""Matrix products, and a dense layer's three."""

import math

from trainctl.backend.cuda.arguments import NO_MATRIX, THREADS, TILE, TILE_DEPTH, Matrix, Patches, Result, Rows, Tiling
from trainctl.backend.cuda.loader import Kernel
from trainctl.backend.cuda.lowering.elementwise import add_to_gradient, fixed_rows
from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.lowering.rules import lowers
from trainctl.backend.cuda.memory import Buffer
from trainctl.ir.graph import Weight
from trainctl.ir.operations.product import BiasGradient, Product, ProductInputGradient, ProductWeightGradient

_BLOCKS = 256  # a product with fewer tiles is also divided by depth, to fill a large GPU
_LEAST_DEPTH = 128  # of such a part


def multiply(
    lane: Lane,
    sizes: tuple[Rows | int, int, Rows | int],
    a: Matrix | Patches,
    b: Matrix,
    c: Matrix,
    initial: Matrix = NO_MATRIX,
    relu: bool = False,
    groups: tuple[int, int, int, int] = (1, 0, 0, 0),
    may_round: bool = True,
) -> None:
    """c = a·b + initial, where `sizes` are c's rows, its columns, and the depth.

    `groups` are the number of such products, and how far the a, b and c of each lie from those before.
    """
    (rows, depth), columns = (fixed_rows(size) if isinstance(size, int) else size for size in sizes[::2]), sizes[1]
    down, across = -(-rows.most // TILE), -(-columns // TILE)
    tiles = down * across * groups[0]
    parts = max(1, min(_BLOCKS // max(tiles, 1), depth.most // _LEAST_DEPTH))
    tiling = Tiling(down, across, groups[0], parts, -(-depth.most // (parts * TILE_DEPTH)) * TILE_DEPTH, *groups[1:])
    if rounds := lane.job.graph.precision == "bfloat16" and may_round:
        lane.job.program.rounding.add(lane.job.program.label[0])
    elements = groups[0] * rows.most * columns
    partial = lane.buffer(parts * elements) if parts > 1 else None
    result = Result(c, initial, 0.0 if relu else -math.inf, rows.total, columns, tiling, partial)
    kernel = Kernel("product.multiply", (type(a).__name__,))
    lane.launch(kernel, tiles * parts * THREADS, result, a, b.transposed, depth.total, int(rounds))
    if partial:
        lane.launch("product.add_parts", elements, result)


def by_input(lane: Lane, weight: Weight, values: Buffer) -> Matrix:
    """A dense layer's weights or their gradient, as (inputs, units). Those shared with an embedding lie by unit."""
    units, inputs = weight.shape
    return Matrix(values, units) if lane.job.tensors[weight.name].axes == (1, 0) else Matrix(values, 1, inputs)


@lowers(Product, fields="x weight bias relu")
def _product(lane: Lane, operation: Product) -> None:
    x, y = lane[operation.x], lane.result(operation)
    weights, bias = by_input(lane, operation.weight, lane.storage(operation.weight)), lane.features(operation.bias)
    multiply(lane, (y.rows, y.width, x.width), x.matrix, weights, y.matrix, bias, operation.relu)


@lowers(ProductWeightGradient, fields="dy x weight forward")
def _weight_gradient(lane: Lane, operation: ProductWeightGradient) -> None:
    x, dy = lane[operation.x], lane[operation.dy]
    total = by_input(lane, operation.weight, lane.gradient_of(operation.weight)[0])
    multiply(lane, (x.width, dy.width, dy.rows), x.matrix.transposed, dy.matrix, total, total)


@lowers(ProductInputGradient, fields="dy weight forward")
def _input_gradient(lane: Lane, operation: ProductInputGradient) -> None:
    dy, dx = lane[operation.dy], lane.result(operation)
    weights = by_input(lane, operation.weight, lane.storage(operation.weight)).transposed
    multiply(lane, (dy.rows, dx.width, dy.width), dy.matrix, weights, dx.matrix)


@lowers(BiasGradient, fields="dy bias")
def _bias_gradient(lane: Lane, operation: BiasGradient) -> None:
    dy = lane[operation.dy]
    add_to_gradient(lane, operation.bias, dy.matrix, dy.rows, dy.width)
