"""A network's forward pass planned on every lane, and the gradients that its backward passes fill."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from trainctl.core.errors import UsageError
from trainctl.core.examples import Array, Examples
from trainctl.core.machine import require_memory
from trainctl.kernels import memory
from trainctl.kernels.memory import Allocator, Block, Buffer, Cell
from trainctl.kernels.program import Barrier, HostCall, Step, Steps
from trainctl.nn.feed import Feed
from trainctl.nn.layers.base import Node
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.embedding import Embedding
from trainctl.nn.layers.plan import Backward, Columns, Plan, Value
from trainctl.nn.layers.tensors import Tensor
from trainctl.nn.network import Network
from trainctl.nn.parameter import Gradient, Parameter

SMALLER_BATCH = (
    "Lower batch_size and raise accumulation_steps to match: the updates stay the same, and memory follows batch_size."
)
READING = ("data", "reading")
_SLICE = 16  # floats: a cache line, so that no two lanes write the same one


class Ranks(Protocol):
    """The processes that share each micro-batch."""

    rank: int
    size: int

    def sum(self, array: Array) -> None: ...


@dataclass(frozen=True)
class Lanes:
    """A micro-batch is cut among the replicas (each rank's contexts), and each replica's share among its lanes."""

    contexts: int
    per_context: int
    threads: int
    ranks: Ranks | None = None

    @classmethod
    def for_batch(cls, batch: int, contexts: int, threads: int, ranks: Ranks | None = None) -> "Lanes":
        share = -(-batch // (contexts * (ranks.size if ranks else 1)))
        return cls(contexts, max(1, min(threads // contexts, share)), threads, ranks)

    @property
    def count(self) -> int:
        return self.contexts * self.per_context

    @property
    def replicas(self) -> int:
        return self.contexts * (self.ranks.size if self.ranks else 1)

    def max_examples(self, batch: int) -> int:
        return -(-batch // (self.replicas * self.per_context))

    def place(self, lane: int) -> tuple[int, int, int, int]:
        """Its replica and their number, then its number within the replica and how many are there."""
        context, within = divmod(lane, self.per_context)
        return (self.ranks.rank if self.ranks else 0) * self.contexts + context, self.replicas, within, self.per_context


def even_slice(start: int, stop: int, part: int, parts: int) -> slice:
    """One of `parts` stretches that cover [start, stop), cut at multiples of a cache line from `start`."""
    lines = -(-(stop - start) // _SLICE)
    first, last = (min(start + lines * edge // parts * _SLICE, stop) for edge in (part, part + 1))
    return slice(first, last)


class Workspace:
    """A block for each lane, and the lanes' spare gradients. Plans that share a workspace overwrite each other."""

    def __init__(self) -> None:
        self.blocks: defaultdict[int, Block] = defaultdict(Block)
        self._spares: dict[tuple[Parameter, int], tuple[int, Gradient]] = {}

    def gradient(self, parameter: Parameter, lanes: Lanes, lane: int) -> Gradient:
        """A context's first lane fills the context's gradient. Its others fill spares, which summing leaves zero."""
        context, within = divmod(lane, lanes.per_context)
        if within == 0:
            return parameter.gradients[context]
        if self._spares.get((parameter, lane), (None,))[0] != parameter.version:
            self._spares[parameter, lane] = parameter.version, parameter.new_gradient()
        return self._spares[parameter, lane][1]

    def check_memory(self) -> None:
        require_memory(sum(block.shortfall for block in self.blocks.values()), "One micro-batch", SMALLER_BATCH)


def most_rows(examples: Examples, count: int) -> dict[str, int]:
    """For each input with steps, those of its `count` longest examples together."""
    steps = {
        name: column.lengths[examples.indices] for name, column in examples.inputs.items() if column.lengths is not None
    }
    return {name: int(np.sort(lengths)[-count:].sum()) for name, lengths in steps.items()}


class Executor:
    """Each run of `plans` takes the next micro-batch of the order. `more` says whether the window has another."""

    def __init__(
        self,
        network: Network,
        tensors: Mapping[str, Tensor],
        examples: Examples,
        lanes: Lanes,
        capacity: tuple[int, Mapping[str, int]],
        train_mode: bool,
        workspace: Workspace,
    ) -> None:
        """`examples` are checked ones. `capacity` is a lane's most examples, and its most rows of each ragged input."""
        self.network, self.lanes, self.workspace, self.train_mode = network, lanes, workspace, train_mode
        self.seed, self.epoch = Cell(), Cell()
        self.feeds = {name: Feed(column) for name, column in examples.inputs.items()}
        self.states: dict[tuple[str, int], list[Cell]] = {}
        self.more = [Cell() for _ in range(lanes.count)]
        self.plans: list[Plan] = []
        self.values: list[dict[str, Value]] = []
        self._positions = [Cell() for _ in range(lanes.count)]
        self._order, self._total, self._window, self._batch = Cell(), Cell(), Cell(), Cell()
        self._shared_sums: dict[object, tuple[list[Array], Array]] = {}
        self._shared: dict[object, Array] = {}
        self._replaceable: dict[Buffer, tuple[Feed, list[Step]]] = {}  # the steps that read an input
        self._split: set[str] = set()
        for lane in range(lanes.count):
            self._plan_lane(lane, tensors, *capacity)
        self.outputs = [values[network.nodes[-1].name] for values in self.values]

    def _plan_lane(
        self, lane: int, tensors: Mapping[str, Tensor], max_examples: int, max_rows: Mapping[str, int]
    ) -> None:
        plan, values = Plan(self, lane, max_examples, Allocator(self.workspace.blocks[lane])), {}
        plan.label = READING
        progress = plan.count.array, plan.share, self._positions[lane].array, self.more[lane].array
        order = self._order, self._total, self._window, self._batch
        plan.call("batches.next_batch", plan.examples, plan.places, *progress, *order, *self.lanes.place(lane))
        for name, feed in self.feeds.items():
            value = values[name] = plan.new_value(feed.shape, feed.lay_out(plan, max_rows.get(name, 0)))
            before = len(plan.items)
            feed.read(plan, plan, value.buffer, value.layout, plan.examples)
            readers = [node for node in self.network.live_nodes if name in node.inputs]
            if not feed.shape.has_steps and len(readers) == 1 and isinstance(readers[0].layer, Dense):
                self._replaceable[value.buffer] = feed, plan.items[before:]
                plan.compile_ahead(feed.columns_kernel)
            plan.release_temporaries()
        for node in self.network.live_nodes:
            plan.label = (node.name, "forward")
            own = {local: tensors[stored] for local, stored in node.tensors.items()}
            values[node.name] = node.layer.plan(plan, node, [values[name] for name in node.inputs], own)
        self.plans.append(plan)
        self.values.append(values)

    def start(self, order: Array, window: int, batch: int, position: int = 0) -> None:
        self._order.point_at(order)
        for cell, value in ((self._total, len(order)), (self._window, window), (self._batch, batch)):
            cell.set(value)
        for cell in self._positions:
            cell.set(position)

    def gradients(self, parameter: Parameter) -> list[list[Gradient]]:
        """For each context, the gradients that its lanes add to."""
        lanes = self.lanes
        used = 1 if parameter.name in self._split else lanes.per_context
        firsts = range(0, lanes.count, lanes.per_context)
        return [[self.workspace.gradient(parameter, lanes, first + lane) for lane in range(used)] for first in firsts]

    def backward(self, lane: int, parameters: Iterable[Parameter], inputs: Iterable[str] = ()) -> Backward:
        """An empty backward pass that, once differentiated, adds to these parameters' gradients."""
        context, within = divmod(lane, self.lanes.per_context)
        sinks = {p.name: self.gradients(p)[context][0 if p.name in self._split else within] for p in parameters}
        return Backward(self.plans[lane], sinks, [self.values[lane][name] for name in inputs])

    def touched_rows(self, parameter: Parameter) -> int:
        """The most rows of a sparse table that one lane's share of a micro-batch can touch."""
        readers = self._readers(parameter.name)
        for node in readers:
            if not isinstance(node.layer, Embedding):
                raise UsageError(
                    f"Layer {node.name} reads all of {parameter.name}, whose grad_stype must be 'default'."
                )
        return sum(self.values[0][node.name].layout.max_rows for node in readers)

    def sum_over_lanes(self, steps: Steps, lane: int, key: object, size: int) -> tuple[Array, Callable[[], Array]]:
        if key not in self._shared_sums:
            parts = [memory.zeros(size, np.float64) for _ in range(self.lanes.count)]
            self._shared_sums[key] = parts, memory.zeros(size, np.float64)
        parts, everyones = self._shared_sums[key]
        ranks = self.lanes.ranks

        def across_ranks() -> None:
            assert ranks is not None
            everyones[:] = sum(parts)
            ranks.sum(everyones)

        def summed() -> Array:
            if ranks and ranks.size > 1:
                steps.add(HostCall(across_ranks))
                return everyones
            total = memory.zeros(size, np.float64)
            steps.add(Barrier())
            steps.call("sums.add_lanes", total, memory.addresses(parts), len(parts), size, 0)
            steps.add(Barrier())
            return total

        return parts[lane], summed

    def place_in_context(self, lane: int) -> tuple[int, int]:
        return self.lanes.place(lane)[2:]

    def shared(self, lane: int, key: object, size: int, dtype: DTypeLike) -> Array:
        key = lane // self.lanes.per_context, key
        if key not in self._shared:
            self._shared[key] = memory.zeros(size, dtype)
        return self._shared[key]

    def claim_for_splitting(self, tensor: Tensor) -> bool:
        """Only weights that change move between caches. A second reader would add to all of the gradient."""
        if self.train_mode and not tensor.is_frozen and len(self._readers(tensor.name)) == 1:
            self._split.add(tensor.name)
        return tensor.name in self._split

    def read_from_data(self, plan: Plan, x: Value, wanted: Columns) -> bool:
        if x.buffer not in self._replaceable:
            return False
        feed, replaced = self._replaceable.pop(x.buffer)
        plan.items = [step for step in plan.items if not any(step is other for other in replaced)]
        label, plan.label = plan.label, READING
        feed.read_columns(plan, wanted, self._order)
        plan.label = label
        return True

    def _readers(self, tensor: str) -> list[Node]:
        return [node for node in self.network.live_nodes if tensor in node.tensors.values()]

    def state_cells(self, layer: str, slot: int) -> Sequence[Cell]:
        return self.states.setdefault((layer, slot), [Cell() for _ in range(4)])
