"""The choice between the two ways to share work. It is made from sizes alone, so a run can be repeated bit for bit."""

import math

from trainctl.backend import switches
from trainctl.backend.cpu.lowering.rules import divided_share
from trainctl.backend.cpu.thresholds import LARGE_GRADIENT, LEAST_DIVIDED_WORK
from trainctl.backend.lanes import Lanes, Workload
from trainctl.ir.graph import Graph
from trainctl.ir.operations.data import Pause
from trainctl.ir.operations.lookup import LookupGradient

_EFFICIENCY = 0.8  # that divided operations reach at the least, with their values travelling between cores
_WORTH_THE_MEMORY = 0.9  # of the speed: what must remain, for the sake of a single copy of a large gradient


def choose_lanes(graph: Graph, workload: Workload) -> Lanes:
    """For a pruned graph. Threads that never meet are quickest, unless some would idle or the gradient is large."""
    by_examples, by_operations = workload.by_examples, workload.by_operations
    threads, whole = by_operations.threads_each, by_operations.capacity
    if threads == 1 or switches.current().sharing:
        return by_operations if switches.current().sharing == "operations" else by_examples

    total, divided = 0, 0.0
    operations = [operation for operation in graph.operations if not isinstance(operation, Pause)]
    for operation in operations:
        work = operation.work * whole.rows(operation.y) // operation.y.rows_per_example
        total, divided = total + work, divided + work * divided_share(operation)
    if divided < LEAST_DIVIDED_WORK * threads * len(operations):
        return by_examples
    speed_by_operations = total / (total - divided + divided / threads)
    speed_by_examples = whole.examples / by_examples.capacity.examples
    if _EFFICIENCY * speed_by_operations > speed_by_examples:
        return by_operations
    is_large = _gradient_size(graph) >= LARGE_GRADIENT
    return by_operations if is_large and speed_by_operations >= _WORTH_THE_MEMORY * speed_by_examples else by_examples


def _gradient_size(graph: Graph) -> int:
    """Tables that are only looked up do not count: a thread writes few of their rows."""
    operations = (operation for operation in graph.operations if not isinstance(operation, LookupGradient))
    weights = {weight for operation in operations for weight in operation.adds_to if weight.name in graph.trained}
    return sum(math.prod(weight.shape) for weight in weights)
