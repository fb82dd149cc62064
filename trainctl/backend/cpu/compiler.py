"""From a pruned graph to a program for the CPU. `backend.devices` describes the arguments.

The stages: choose lanes → rewrite → lower → place buffers → link
"""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence

from trainctl.backend import switches
from trainctl.backend.cpu.executable import Executable, Lowered
from trainctl.backend.cpu.lowering.lane import Job
from trainctl.backend.cpu.lowering.rules import lower
from trainctl.backend.cpu.placement import Placement, lifetimes, place, poison_when_released
from trainctl.backend.cpu.ports import Ports
from trainctl.backend.cpu.precision import arithmetic_for
from trainctl.backend.cpu.rewrites import PREEMPTING, rewrite
from trainctl.backend.cpu.rewrites.context import RewriteContext
from trainctl.backend.cpu.runtime.buffers import Allocation
from trainctl.backend.cpu.runtime.steps import Call
from trainctl.backend.cpu.sharing import choose_lanes
from trainctl.backend.cpu.update.update import Update
from trainctl.backend.interface import OptimizerState, Rule, UpdateSettings
from trainctl.backend.jit.loader import Kernel
from trainctl.backend.lanes import Capacity, Lanes, Ranks, Workload
from trainctl.backend.scores import Scores
from trainctl.backend.tensor import Tensor, require_dense_gradients
from trainctl.backend.workspace import Workspace
from trainctl.core.examples import Column
from trainctl.ir.graph import Graph, Operation, Value
from trainctl.ir.operations.data import Pause, with_outputs


def compile_graph(
    graph: Graph,
    tensors: Mapping[str, Tensor],
    columns: Mapping[Hashable, Column],
    workload: Workload,
    workspace: Workspace,
    scores: Scores | None,
    update: Update | None,
    watched: Mapping[str, Value] | None,
) -> Executable:
    if arithmetic_for(graph.precision) == "float32":
        graph.precision = "float32"
    lanes = choose_lanes(graph, workload)
    rewritten, applied = rewrite(graph, RewriteContext(lanes, tensors), switches.current().rewrites_off)
    job = Job(with_outputs(rewritten, watched or {}), lanes, tensors, workspace, Ports(columns), scores)
    lowered, later = _lower(job)
    if later is None:
        for lane in job.all_lanes:
            lane.repeat_if(lane.more)
    if update is not None:
        update.lower(job.threads, job.gradients, scores)
    elif watched:
        job.gradients.sum_spares(job.threads)
    executable = Executable(job, lowered, _place(job), workload.threads)
    executable.rewrites, executable.later = applied, later or []
    executable.other_kernels = functools.partial(_kernels_for_other_sizes, graph, tensors, columns, scores)
    if update is not None:
        update.program = executable.program
    return executable


def compile_continuation(
    earlier: Executable, graph: Graph, columns: Mapping[Hashable, Column], scores: Scores | None
) -> Executable:
    first = earlier.job
    job = Job(graph, first.lanes, first.tensors, first.workspace, first.ports.with_feeds(columns), scores, first)
    lowered, _ = _lower(job)
    job.gradients.sum_spares(job.threads)
    return Executable(job, lowered, _place(job, earlier.placement.permanent), earlier.program.threads)


def new_update(
    device: str,
    settings: UpdateSettings,
    states: Sequence[OptimizerState],
    cluster: Ranks,
    shards: Ranks,
    rule: Rule | None,
) -> Update:
    if rule is None:
        return Update(settings, states, cluster, shards)
    from trainctl.backend.cpu.update.python_update import PythonUpdate  # late: most runs do without

    return PythonUpdate(settings, states, cluster, shards, rule)


def _lower(job: Job) -> tuple[list[Lowered], Sequence[Operation] | None]:
    """Operation by operation on all lanes, so that a rule can read what other lanes made before.

    Also returns the operations after the Pause, if there is one.
    """
    lowered, operations, first_thread = list[Lowered](), job.graph.operations, job.threads[0].items
    for index, operation in enumerate(operations):
        if isinstance(operation, Pause):
            for item in {item for reader in operations[index:] for item in reader.inputs}:
                for lane in job.all_lanes:
                    lane.keep(item)
            return lowered, operations[index + 1 :]
        require_dense_gradients(operation, job.graph, job.tensors)
        before = len(first_thread)
        for lane in job.all_lanes:
            lower(lane, operation)
        lowered.append(Lowered(operation, first_thread[before:]))
    return lowered, None


def _place(job: Job, earlier: Sequence[Allocation] = ()) -> Placement:
    lives = lifetimes(job.threads)
    if switches.current().poison:
        poison_when_released(job.threads, lives)
    return place(lives, job.workspace.arenas, earlier)


def _kernels_for_other_sizes(
    graph: Graph, tensors: Mapping[str, Tensor], columns: Mapping[Hashable, Column], scores: Scores | None
) -> Iterator[Kernel]:
    """Those of each way to share work, with every choice by size made one way and then the other."""
    scores = scores and Scores(scores.outputs)
    two, one = (Capacity(size, tuple((name, size) for name in columns if isinstance(name, str))) for size in (2, 1))
    by_examples, by_operations = Lanes(1, 2, 1, two), Lanes(1, 1, 2, one)
    for lanes, verdict, off in ((by_examples, True, ()), (by_examples, True, PREEMPTING), (by_operations, False, ())):
        rewritten, _ = rewrite(graph, RewriteContext(lanes, tensors, verdict), off)
        job = Job(rewritten, lanes, tensors, Workspace(), Ports(columns), scores)
        _lower(job)
        yield from (kernel for step in job.threads[0].items if isinstance(step, Call) for kernel in step.kernels)
