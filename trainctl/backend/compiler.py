"""From a graph to a program, for training, evaluation, grad-check and the Python API alike.

prune → choose lanes → rewrite → lower → place buffers → link
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from trainctl.backend import switches
from trainctl.backend.executable import Executable, Lowered
from trainctl.backend.gradient_buffers import GradientBuffers
from trainctl.backend.jit.loader import Kernel
from trainctl.backend.lanes import Capacity, Lanes, Workload
from trainctl.backend.lowering.lane import Job
from trainctl.backend.lowering.rules import lower
from trainctl.backend.placement import lifetimes, place, poison_when_released
from trainctl.backend.ports import Ports
from trainctl.backend.rewrites import rewrite
from trainctl.backend.rewrites.context import Context
from trainctl.backend.runtime.steps import Call, Steps
from trainctl.backend.scores import Scores
from trainctl.backend.sharing import choose_lanes
from trainctl.backend.tensor import Tensor
from trainctl.backend.update.update import Update
from trainctl.backend.workspace import Workspace
from trainctl.core.errors import UsageError
from trainctl.core.examples import Column
from trainctl.ir.graph import Graph, Operation
from trainctl.ir.operations.data import Pause
from trainctl.ir.operations.lookup import LookupGradient


def compile_graph(
    graph: Graph,
    tensors: Mapping[str, Tensor],
    columns: Mapping[Hashable, Column],
    workload: Workload,
    workspace: Workspace,
    scores: Scores | None = None,
    update: Update | None = None,
) -> Executable:
    """A program that runs the graph on each micro-batch of a window, then any `update`, and so on.

    If the graph has a Pause, it runs one micro-batch up to there. Nothing is allocated or compiled until it is linked.
    """
    graph = graph.pruned()
    lanes = choose_lanes(graph, workload)
    rewritten, applied = rewrite(graph, Context(lanes, tensors), switches.current().rewrites_off)
    job = Job(rewritten, lanes, tensors, _gradient_buffers(graph, tensors, workspace), Ports(columns), scores)
    lowered, later = _lower(job)
    threads = _threads(job)
    if later is None:
        for lane in job.members:
            lane.repeat_if(lane.more)
    if update is not None:
        update.lower(threads, job.gradients, scores)
    others = functools.partial(_kernels_for_other_sizes, graph, tensors, columns, scores)
    executable = _finish(job, lowered, workspace, workload.threads, others)
    executable.rewrites, executable.later = applied, later or []
    if update is not None:
        update.program = executable.program
    return executable


def compile_continuation(
    earlier: Executable, graph: Graph, columns: Mapping[Hashable, Column], scores: Scores | None = None
) -> Executable:
    """A program that goes on from the Pause of an `earlier` one, as often as it is run.

    The graph has operations from `earlier.later`, which are already rewritten, and others that read only what was kept.
    """
    graph, first, workspace = graph.pruned(), earlier.job, earlier.workspace
    gradients = _gradient_buffers(graph, first.tensors, workspace)
    job = Job(graph, first.lanes, first.tensors, gradients, first.ports.with_feeds(columns), scores, first)
    lowered, _ = _lower(job)
    gradients.sum_spares(_threads(job))
    return _finish(job, lowered, workspace, earlier.program.threads, lambda: iter(()), earlier)


def _gradient_buffers(graph: Graph, tensors: Mapping[str, Any], workspace: Workspace) -> GradientBuffers:
    return GradientBuffers({name: tensor for name, tensor in tensors.items() if name in graph.trained}, workspace)


def _threads(job: Job) -> list[Steps]:
    return [steps for lane in job.members for steps in lane.threads]


def _lower(job: Job) -> tuple[list[Lowered], Sequence[Operation] | None]:
    """Operation by operation on all lanes, so that a rule can read what other lanes made before.

    Also returns the operations after the Pause, if there is one.
    """
    lowered, operations, first_thread = list[Lowered](), job.graph.operations, job.members[0].threads[0].items
    for index, operation in enumerate(operations):
        if isinstance(operation, Pause):
            for item in {item for reader in operations[index:] for item in reader.inputs}:
                for lane in job.members:
                    lane.keep(item)
            return lowered, operations[index + 1 :]
        _require_dense_gradients(job, operation)
        before = len(first_thread)
        for lane in job.members:
            lower(lane, operation)
        lowered.append(Lowered(operation, first_thread[before:]))
    return lowered, None


def _require_dense_gradients(job: Job, operation: Operation) -> None:
    for weight in () if isinstance(operation, LookupGradient) else operation.adds_to:
        if weight.name in job.graph.trained and job.gradients.parameters[weight.name].is_sparse:
            raise UsageError(
                f"Layer {operation.label[0]} reads all of {weight.name}, whose grad_stype must be 'default'."
            )


def _finish(
    job: Job,
    lowered: list[Lowered],
    workspace: Workspace,
    threads: int,
    other_kernels: Callable[[], Iterator[Kernel]],
    earlier: Executable | None = None,
) -> Executable:
    lists, poison = _threads(job), switches.current().poison
    lives = lifetimes(lists)
    placement = place(lives, workspace.arenas, earlier.placement.permanent if earlier else ())
    if poison:
        poison_when_released(lists, lives)
    return Executable(job, lowered, lists, threads, placement, workspace, poison, other_kernels, earlier)


def _kernels_for_other_sizes(
    graph: Graph, tensors: Mapping[str, Tensor], columns: Mapping[Hashable, Column], scores: Scores | None
) -> Iterator[Kernel]:
    """Those of each way to share work, with every choice by size made one way and then the other."""
    capacity = Capacity(1, tuple((name, 1) for name in columns if isinstance(name, str)))
    scores = scores and Scores(scores.classes, scores.columns, scores.max_rank)
    for per_context, threads_each, verdict in ((2, 1, True), (1, 2, False)):
        lanes = Lanes(1, per_context, threads_each, capacity)
        rewritten, _ = rewrite(graph, Context(lanes, tensors, verdict))
        job = Job(rewritten, lanes, tensors, _gradient_buffers(graph, tensors, Workspace()), Ports(columns), scores)
        _lower(job)
        yield from (step.kernel for step in _threads(job)[0].items if isinstance(step, Call))
