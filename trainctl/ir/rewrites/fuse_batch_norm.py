"""Batch norm takes in the residual sum and the ReLU that follow it, and its backward sums take in their gradients.

Each is a pass over a large value, which is then read and written once in place of three times.
"""

from collections import Counter

from msgspec.structs import replace

from trainctl.ir.graph import Graph, Operation
from trainctl.ir.operations.elementwise import Activation, ActivationGradient, Add
from trainctl.ir.operations.norms import BatchNorm, BatchNormSums


def fuse_batch_norm(graph: Graph) -> Graph:
    changes: dict[Operation, list[Operation]] = {}
    users = Counter(norm.running_mean.name for norm in graph.operations if isinstance(norm, BatchNorm))
    for operation in graph.operations:
        if isinstance(operation, BatchNorm) and users[operation.running_mean.name] > 1:
            continue  # it would move, and norms that share running statistics must update them in their order
        if isinstance(operation, BatchNorm | BatchNormSums):
            parts, fused = _forward(graph, operation) if isinstance(operation, BatchNorm) else _sums(graph, operation)
            if len(parts) > 1 and changes.keys().isdisjoint(parts):  # two norms may meet in one sum
                changes |= {part: [] for part in parts} | {parts[-1]: [fused]}
    return graph.replaced(changes)


def _is_even(add: Add) -> bool:
    return add.left is not add.right and add.left.lengths == add.right.lengths


def _forward(graph: Graph, norm: BatchNorm) -> tuple[list[Operation], Operation]:
    """The operations that give way, and the one that takes the place of the last."""
    parts: list[Operation] = [norm]
    if isinstance(add := graph.only_reader(norm.y), Add) and _is_even(add):
        parts.append(add)
        norm = replace(norm, addend=add.right if add.left is norm.y else add.left, y=add.y)
    if isinstance(relu := graph.only_reader(norm.y), Activation) and relu.function == "relu":
        parts.append(relu)
        norm = replace(norm, relu=True, y=relu.y)
    return parts, norm


def _sums(graph: Graph, sums: BatchNormSums) -> tuple[list[Operation], Operation]:
    slope = graph.producer(sums.dy)
    if not (isinstance(slope, ActivationGradient) and slope.function == "relu"):
        return [], sums
    fused = replace(sums, dy=slope.dy, relu_output=slope.at, y=slope.y)
    add = graph.producer(slope.dy)
    if isinstance(add, Add) and _is_even(add) and graph.only_reader(add.y):
        return [sums, add, slope], replace(fused, dy=add.left, addend=add.right)
    return [sums, slope], fused
