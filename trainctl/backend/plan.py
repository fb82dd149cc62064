"""What a program will do, as plain data, for `trainctl summary --plan` and for naming kernels."""

from typing import TypedDict

from trainctl.backend.interface import Executable, Layout
from trainctl.ir.graph import Operation
from trainctl.ir.operations.elementwise import Map


class PlannedOperation(TypedDict):
    layer: str
    phase: str
    operation: str
    result: str  # a shape, or the parameters to whose gradients it adds
    steps: list[str]


class ProgramPlan(Layout):
    operations: list[PlannedOperation]


def describe(executable: Executable) -> ProgramPlan:
    listing = executable.listing()
    graph, operations = listing.graph, []
    for operation, steps in listing.steps.items():
        results = [str(operation.y.shape)] if graph.readers(operation.y) else []
        results += [f"∂{weight.name}" for weight in operation.adds_to if weight.name in graph.trained]
        operations.append(
            PlannedOperation(
                layer=operation.label[0],
                phase=operation.label[1],
                operation=title_of(operation) + " + ReLU" * getattr(operation, "relu", False),
                result=", ".join(results),
                steps=steps,
            )
        )
    for phase in ("summing", "update"):
        if kernels := listing.kernels_under(("optimizer", phase)):
            operations.append(PlannedOperation(layer="optimizer", phase=phase, operation="", result="", steps=kernels))
    return ProgramPlan(**listing.layout, operations=operations)


def title_of(operation: Operation) -> str:
    function = f" {operation.function}".rstrip() if isinstance(operation, Map) else ""
    return type(operation).__name__ + function
