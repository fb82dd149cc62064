"""A ReLU joins the product or convolution before it, which applies it before the result is stored."""

from msgspec.structs import replace

from trainctl.ir.graph import Graph, Operation
from trainctl.ir.operations.convolution import Convolution
from trainctl.ir.operations.elementwise import function_of
from trainctl.ir.operations.product import Product


def fuse_relu(graph: Graph) -> Graph:
    changes: dict[Operation, list[Operation]] = {}
    for operation in graph.operations:
        if isinstance(operation, Product | Convolution):
            reader = graph.only_reader(operation.y)
            if reader and function_of(reader) == "relu":
                changes |= {operation: [replace(operation, relu=True, y=reader.y)], reader: []}
    return graph.replaced(changes)
