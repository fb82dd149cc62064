"""With few rows, a large product waits on memory. Its kernel packs nothing, and fetches weights as it goes."""

from trainctl.backend.cpu.kernels.constants import TILE_ROWS, WIDEST_PANEL
from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.matmul import floor_for
from trainctl.backend.cpu.lowering.product import lies_by_input
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import COUNT, Along
from trainctl.backend.cpu.rewrites.context import RewriteContext
from trainctl.backend.cpu.thresholds import CACHED_WEIGHTS, MOST_ROWS_BY_BANDS
from trainctl.ir.graph import Graph, Operation
from trainctl.ir.operations.product import Product


class FewRowsProduct(Product):
    pass


def few_rows(graph: Graph, context: RewriteContext) -> Graph:
    def suits(operation: Product) -> bool:
        x, units = operation.x, operation.y.width
        is_large = x.width * units > CACHED_WEIGHTS and 1 < context.lanes.capacity.rows(x) <= MOST_ROWS_BY_BANDS
        weight = context.tensors[operation.weight.name]
        return (
            lies_by_input(weight) and not weight.is_bfloat16 and units % WIDEST_PANEL == 0 and context.repays(is_large)
        )

    changes: dict[Operation, list[Operation]] = {
        operation: [operation.recast(FewRowsProduct)]
        for operation in graph.operations
        if type(operation) is Product and suits(operation)
    }
    return graph.replaced(changes)


@lowers(FewRowsProduct, divided=1)
def _product(lane: Lane, operation: FewRowsProduct) -> None:
    x = lane[operation.x]
    y = lane.result(operation, rows=x.rows)
    weights = Along(lane.storage(operation.weight)[x.first_column * y.width :]), y.width
    operands = x.rows.count, COUNT, x.width, Along(y.buffer), y.width, x.buffer, *weights
    ending = Along(lane.optional(operation.bias)), floor_for(operation.relu)
    room = lane.own_buffers((x.rows.most + TILE_ROWS) * y.width), lane.scratch[1]
    lane.divide(y.width, "few_rows.multiply", *operands, *ending, *room, multiple=WIDEST_PANEL)
