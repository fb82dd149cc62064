"""No copy that changes nothing: dropout at a rate of 0, padding by 0, or a rearrangement that moves no value."""

from msgspec.structs import replace

from trainctl.ir.graph import Graph, Operation
from trainctl.ir.operations.convolution import Convolution
from trainctl.ir.operations.elementwise import Dropout
from trainctl.ir.operations.shapes import Rearrangement, View


def skip_copies(graph: Graph) -> Graph:
    return graph.replaced({old: [new] for old in graph.operations if (new := _without_copy(old))})


def _without_copy(operation: Operation) -> Operation | None:
    match operation:
        case Dropout(rate=0):
            return View(operation.x, y=operation.y, label=operation.label)
        case Rearrangement() if not any(step.moves_values for step in operation.permutations):
            return View(operation.x, y=operation.y, label=operation.label)
        case Convolution() if not any(operation.window.before + operation.window.after):
            return replace(operation, pads=False)
    return None
