"""What a program will do, as plain data, for `trainctl summary --plan` and for naming kernels."""

from collections.abc import Collection, Iterable
from typing import TypedDict

from trainctl.backend.cpu.runtime.steps import Barrier, Call, Step
from trainctl.backend.executable import Executable
from trainctl.backend.switches import Sharing
from trainctl.ir.graph import Label, Operation
from trainctl.ir.operations.elementwise import Map

_LOCATE = "sharing.locate"  # comes before each call that threads divide


class PlannedOperation(TypedDict):
    layer: str
    phase: str
    operation: str
    result: str  # a shape, or the parameters to whose gradients it adds
    steps: list[str]  # the first thread's kernels and barriers


class ProgramPlan(TypedDict):
    sharing: Sharing
    threads: int
    examples_per_lane: int
    rewrites: list[str]
    operations: list[PlannedOperation]
    buffer_bytes: int
    unshared_buffer_bytes: int  # if none reused another's memory
    gradient_bytes: int  # of the dense ones, with all their copies


def describe(executable: Executable) -> ProgramPlan:
    job, operations = executable.job, []
    for operation, steps in executable.lowered:
        results = [str(operation.y.shape)] if job.graph.readers(operation.y) else []
        results += [f"∂{weight.name}" for weight in operation.adds_to if weight.name in job.graph.trained]
        operations.append(
            PlannedOperation(
                layer=operation.label[0],
                phase=operation.label[1],
                operation=title_of(operation) + " + ReLU" * getattr(operation, "relu", False),
                result=", ".join(results),
                steps=[name for name in map(_name, steps) if name != _LOCATE],
            )
        )
    for phase in ("summing", "update"):
        if kernels := kernels_under(executable, ("optimizer", phase)):
            operations.append(PlannedOperation(layer="optimizer", phase=phase, operation="", result="", steps=kernels))
    return ProgramPlan(
        sharing="operations" if job.lanes.threads_each > 1 else "examples",
        threads=executable.program.threads,
        examples_per_lane=job.lanes.capacity.examples,
        rewrites=executable.rewrites,
        operations=operations,
        buffer_bytes=sum(executable.placement.sizes.values()),
        unshared_buffer_bytes=executable.placement.unshared,
        gradient_bytes=job.gradients.dense_bytes,
    )


def kernels_under(executable: Executable, label: Label) -> list[str]:
    return _kernels(step for step in executable.job.threads[0].items if isinstance(step, Call) and step.label == label)


def kernels_of(executable: Executable, operations: Collection[Operation]) -> list[str]:
    return _kernels(step for operation, steps in executable.lowered if operation in operations for step in steps)


def layers_that_round(executable: Executable) -> set[str]:
    """The operands of their products, to bfloat16."""
    calls = (step for step in executable.job.threads[0].items if isinstance(step, Call))
    return {call.label[0] for call in calls if call.kernel.name.startswith("bfloat16.")}


def _kernels(steps: Iterable[Step]) -> list[str]:
    names = (step.kernel.name for step in steps if isinstance(step, Call))
    return list(dict.fromkeys(name for name in names if name != _LOCATE))


def title_of(operation: Operation) -> str:
    function = f" {operation.function}".rstrip() if isinstance(operation, Map) else ""
    return type(operation).__name__ + function


def _name(step: Step) -> str:
    return step.kernel.name if isinstance(step, Call) else "barrier" if isinstance(step, Barrier) else "exchange"
