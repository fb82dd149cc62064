"""A compiled graph, as the layers above see it: point it at arrays, and run it."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from trainctl.backend import switches
from trainctl.backend.cpu.jit.loader import Kernel
from trainctl.backend.cpu.lowering.lane import Job
from trainctl.backend.cpu.placement import Placement
from trainctl.backend.cpu.runtime import memory
from trainctl.backend.cpu.runtime.program import Program
from trainctl.backend.cpu.runtime.steps import Step
from trainctl.backend.workspace import SMALLER_BATCH, SMALLER_EXAMPLES
from trainctl.core.arrays import Array
from trainctl.core.examples import Column
from trainctl.core.machine import require_memory
from trainctl.ir.graph import Operation


class Lowered(NamedTuple):
    operation: Operation
    steps: list[Step]  # the first thread's


class Executable:
    def __init__(self, job: Job, lowered: list[Lowered], placement: Placement, threads: int) -> None:
        self.job, self.lowered, self.placement = job, lowered, placement
        self.program = Program(job.threads, threads, placement.sizes)
        self.rewrites: list[str] = []  # those that changed the graph
        self.later: Sequence[Operation] = []  # what follows its Pause
        self.other_kernels: Callable[[], Iterable[Kernel]] = tuple  # that the graph would need at other sizes
        self._is_linked = False

    def link(self) -> None:
        """Takes its memory, and compiles what the cache lacks. Once is enough, and `run` does it too."""
        if self._is_linked:
            return
        sizes = self.placement.sizes
        growth = sum(size for arena, size in sizes.items() if size > len(arena.memory))
        require_memory(
            growth, "One micro-batch", SMALLER_BATCH if self.job.lanes.capacity.examples > 1 else SMALLER_EXAMPLES
        )
        for arena, size in sizes.items():
            arena.grow(size, self.placement.kept[arena], switches.current().poison or memory.GUARDED)
        self.program.link(self.other_kernels)
        self._is_linked = True

    def read_from(self, name: Hashable, column: Column) -> None:
        """For the Input of that name. The column is checked, and has the shape and type that were compiled for."""
        self.job.ports.feeds[name].point_at(column)

    def write_to(self, name: str, array: Array, starts: Array | None = None) -> None:
        """For the Output of that name: float32 rows. `starts` has each example's first, unless all have one size."""
        for cell, target in zip(self.job.ports.outputs[name], (array, starts), strict=True):
            cell.point_at(target)

    def carry_state(self, name: tuple[str, int], initial: Sequence[Array], final: Sequence[Array]) -> None:
        """For a Recurrence: h and perhaps c, each (examples, hidden) in float32. No `initial` state is one of zeros."""
        arrays = [*(*initial, None, None)[:2], *(*final, None)[:2]]
        for cell, array in zip(self.job.ports.states[name], arrays, strict=True):
            cell.point_at(array)

    def carry_caches(self, caches: Mapping[str, Array], past: int) -> None:
        """For each Attention, by its place: `cached_steps` rows of keys and values, of which `past` are filled."""
        self.job.ports.past.set(past)
        for place, cache in caches.items():
            self.job.ports.caches[place].point_at(cache)

    def start(self, order: Array, window: int, batch: int, position: int = 0, seed: int = 0, epoch: int = 0) -> None:
        """The next run takes the examples in `order`, from `position` on. `seed` and `epoch` fix dropout's masks."""
        ports = self.job.ports
        ports.order.point_at(order)
        cells = ports.total, ports.window, ports.batch, ports.seed, ports.epoch
        for cell, value in zip(cells, (len(order), window, batch, seed, epoch), strict=True):
            cell.set(value)
        for cell in ports.positions.values():
            cell.set(position)
        self.job.gradients.micro_batches = -(-window // batch)

    def run(self) -> None:
        """One with an update is run through that, once it is linked."""
        self.link()
        self.job.gradients.reserve()
        self.program.run()
