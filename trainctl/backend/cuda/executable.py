"""A graph that is compiled for a GPU. `backend.interface` describes the methods."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np

from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.ports import BATCH, EPOCH, FIRST_POSITION, PAST, POSITION, SEED, TOTAL, WINDOW
from trainctl.backend.cuda.program import MICRO_BATCH, UPDATE
from trainctl.backend.interface import Layout, Listing
from trainctl.backend.workspace import SMALLER_BATCH, SMALLER_EXAMPLES
from trainctl.core.arrays import Array
from trainctl.core.examples import Column
from trainctl.ir.graph import Label, Operation
from trainctl.ir.operations.data import Input


class Executable:
    def __init__(self, lanes: list[Lane], earlier: "Executable | None") -> None:
        self.lanes, self.job = lanes, lanes[0].job
        self._program, self._ports, self.device = self.job.program, self.job.ports, self.job.program.gpu.name
        self.steps: dict[Operation, list[str]] = {}
        self.rewrites: list[str] = []  # those that changed the graph
        self.later: Sequence[Operation] = []
        self._earlier, self._order = earlier, np.zeros(0, np.int64)

    def link(self) -> None:
        self._program.link(SMALLER_BATCH if self.job.lanes.capacity.examples > 1 else SMALLER_EXAMPLES)

    def read_from(self, name: Hashable, column: Column) -> None:
        self._ports.feeds[name].point_at(column)

    def write_to(self, name: str, array: Array, starts: Array | None = None) -> None:
        for port, target in zip(self._ports.outputs[name], (array, starts), strict=True):
            port.point_at(target)

    def carry_state(self, name: tuple[str, int], initial: Sequence[Array], final: Sequence[Array]) -> None:
        arrays = [*(*initial, None, None)[:2], *(*final, None)[:2]]
        for port, array in zip(self._ports.states[name], arrays, strict=True):
            port.point_at(array)

    def carry_caches(self, caches: Mapping[str, Array], past: int) -> None:
        self._ports.numbers[PAST] = past
        for place, cache in caches.items():
            self._ports.caches[place].point_at(cache)

    def start(self, order: Array, window: int, batch: int, position: int = 0, seed: int = 0, epoch: int = 0) -> None:
        self._order, fields = order, [TOTAL, WINDOW, BATCH, POSITION, SEED, EPOCH]
        self._ports.numbers[fields] = len(order), window, batch, position, seed, epoch

    def run(self) -> None:
        self.run_windows(1)

    def run_windows(
        self, windows: int, is_stopped: Callable[[], bool] = bool, timed: bool = False, prefetches: bool = False
    ) -> None:
        """It `prefetches` managed memory if the host may have touched much of it. Several windows repay that anyway."""
        self.link()
        numbers = self._ports.numbers
        if not self._earlier:  # a continuation stays with that one's micro-batch
            numbers[FIRST_POSITION] = numbers[POSITION]
        total, window, batch, position = numbers[[TOTAL, WINDOW, BATCH, FIRST_POSITION]].tolist()
        order, end = (self._earlier or self)._order, min((position // window + windows) * window, total)
        self._ports.order.point_at(order[position:end])
        for read in (operation for operation in self.steps if isinstance(operation, Input)):
            feed = self._ports.feeds[read.name]
            if read.by_place:
                feed.copy(position, end)
            elif not feed.holds(order[position:end]):
                feed.copy(int(order.min()), int(order.max()) + 1)

        def phases() -> Iterator[int]:
            for first in range(position - position % window, max(end, 1), window):
                size = min(first + window, total) - max(first, position)
                yield from [MICRO_BATCH] * -(-size // batch)
                yield UPDATE
                if is_stopped():
                    return

        self._program.run(phases(), prefetches=prefetches or windows > 1, timed=timed)
        numbers[POSITION] = end

    def seconds(self) -> dict[Label, float]:
        return dict(self._program.seconds)

    def host_bytes(self) -> Mapping[Hashable, int]:
        return {}

    def listing(self) -> Listing:
        job, program = self.job, self._program
        layout = Layout(
            device=self.device,
            sharing="operations",
            threads=1,
            examples_per_lane=job.lanes.capacity.examples,
            rewrites=self.rewrites,
            buffer_bytes=program.size,
            unshared_buffer_bytes=sum(item.size for item in program.temporaries),
            gradient_bytes=sum(4 * job.lanes.contexts * job.tensors[name].size for name in job.graph.trained),
        )
        calls = [(launch.label, launch.kernel.name) for launch in program.launches]
        return Listing(job.graph, self.steps, calls, program.rounding, layout)
