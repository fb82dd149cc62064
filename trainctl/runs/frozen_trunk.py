"""A frozen trunk gives an example the same values in every epoch, so it runs once, and training starts from those."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple, replace

from trainctl.core.arrays import Array
from trainctl.core.examples import Column, Examples
from trainctl.core.spill import stacked
from trainctl.ir.graph import Graph, Operation
from trainctl.nn.batch_size import forward_batch
from trainctl.nn.checks import checked_inputs
from trainctl.nn.module import Module
from trainctl.nn.network import Network
from trainctl.training.cluster import Cluster
from trainctl.training.stepper import thread_count

_LEAST_WORK = 1_000_000  # multiply-adds of an example, for a layer's values to be worth keeping
_WORK_PER_VALUE = 1000  # multiply-adds, for each value that is kept
_FEW_VALUES = 2**14  # of an example. More are kept only if its inputs are as large


class _Kept(NamedTuple):
    inputs: dict[str, Column]
    precision: str
    tensors: list[Array]
    values: dict[str, Column]


class FrozenTrunk:
    """`ends` are the layers whose values are kept. Splits and folds share those, if they would get the same ones."""

    def __init__(
        self, network: Network, trained: Collection[str], cluster: Cluster, progress: Callable[[int, int], None]
    ) -> None:
        self._network, self._cluster, self._progress = network, cluster, progress
        self.ends = _ends(network, trained)
        self._kept: list[_Kept] = []

    def after(self, module: Module, examples: Examples, train_mode: bool) -> tuple[Module, Examples]:
        """The rest of the module, with the same tensors, and the examples for it. All ranks must call it."""
        if not self.ends:
            return module, examples
        values = self._values(module, examples, module.precision if train_mode else "float32")
        return _sharing(module, module.network.given(self.ends)), replace(examples, inputs=examples.inputs | values)

    def _values(self, module: Module, examples: Examples, precision: str) -> dict[str, Column]:
        network = self._network.with_outputs({name: name for name in self.ends})
        tensors = [module.tensors[name].read() for node in network.live_nodes for name in node.tensors.values()]
        for kept in self._kept:
            is_alike = kept.inputs is examples.inputs and kept.precision == precision
            if is_alike and all(map(np.array_equal, kept.tensors, tensors)):
                return kept.values
        checked_inputs(network, examples)  # here a fault is found with its example's own index
        count, shapes = len(examples.inputs[network.live_inputs[0]]), [n.shape for n in network.output_nodes.values()]
        edges = np.cumsum([shape.size for shape in shapes]).tolist()

        def keep(blocks: Iterable[Array], width: int) -> Array:
            return stacked(blocks, (count, width), np.float32, "The frozen layers' values", "Set `limit`.")

        joint = keep(self._blocks(_sharing(module, network), examples.inputs, count, precision), edges[-1])
        values = {}
        for name, shape, part in zip(self.ends, shapes, np.split(joint, edges[:-1], axis=1), strict=True):
            own = joint if len(shapes) == 1 else keep(part[:, None], shape.size)
            values[name] = Column.from_padded(own.reshape(count, *shape.dims), shape)
        self._kept.append(_Kept(examples.inputs, precision, tensors, values))
        return values

    def _blocks(self, trunk: Module, inputs: dict[str, Column], count: int, precision: str) -> Iterator[Array]:
        """(examples, all ends' values), for every row of the `inputs`, which the splits of one file share."""
        network, cluster = trunk.network, self._cluster
        trunk.threads = thread_count(trunk, cluster)
        batch, width = forward_batch(network, trunk.threads), sum(n.shape.size for n in network.output_nodes.values())
        for start in range(0, count, batch * cluster.size):
            block = np.zeros((min(batch * cluster.size, count - start), width), np.float32)
            if len(mine := block[cluster.rank * batch :][:batch]):
                rows = slice(first := start + cluster.rank * batch, first + len(mine))
                own = Examples(
                    {name: _part(inputs[name], rows) for name in network.live_inputs}, None, np.arange(len(mine))
                )
                found = trunk.forward(own, train_mode=precision != "float32")  # eval mode never rounds to bfloat16
                outputs = found.values() if isinstance(found, dict) else [found]
                mine[:] = np.hstack([output.reshape(len(mine), -1) for output in outputs])
            cluster.sum(block)
            self._progress(start + len(block), count)
            yield block


def _sharing(module: Module, network: Network) -> Module:
    part = Module(network, contexts=module.contexts, threads=module.threads, seed=module.seed, init=None, shared=module)
    part.precision = module.precision
    return part


def _part(column: Column, rows: slice) -> Column:
    if column.starts is None or column.lengths is None:
        return replace(column, values=column.values[rows])
    return replace(column, starts=column.starts[rows], lengths=column.lengths[rows])


def _ends(network: Network, trained: Collection[str]) -> list[str]:
    """The last of the layers that never change, where they repay it. That depends on sizes alone."""
    frozen = network.tensors.keys() - set(trained)
    if all(network.tensors[name].is_statistic for name in frozen):
        return []
    training, scoring = (_by_layer(network.forward(mode, frozen).graph) for mode in (True, False))
    outputs = {node.name for node in network.output_nodes.values()}
    fixed: dict[str, frozenset[str]] = dict.fromkeys(network.live_inputs, frozenset())  # each with all layers before it
    for node in network.live_nodes:
        is_steady = list(map(_settings, training[node.name])) == list(map(_settings, scoring[node.name]))
        is_frozen = frozen.issuperset(node.tensors.values()) and node.name not in outputs
        if is_steady and is_frozen and all(name in fixed for name in node.inputs):
            fixed[node.name] = frozenset([node.name]).union(*(fixed[name] for name in node.inputs))
    read = {name for node in network.live_nodes if node.name not in fixed for name in node.inputs}
    most, ends = max(sum(shape.size for shape in network.inputs.values()), _FEW_VALUES), []
    for node in network.live_nodes:
        if node.name in read and node.name in fixed and not node.shape.ragged and node.shape.size <= most:
            work = sum(operation.work for name in fixed[node.name] for operation in scoring[name])
            ends += [node.name] * (work >= max(_LEAST_WORK, _WORK_PER_VALUE * node.shape.size))
    return ends


def _by_layer(graph: Graph) -> defaultdict[str, list[Operation]]:
    found = defaultdict(list)
    for operation in graph.operations:
        found[operation.label[0]].append(operation)
    return found


def _settings(operation: Operation) -> tuple[object, ...]:
    """What shows dropout, augmentation or a batch's statistics, when it differs between train mode and eval mode."""
    return type(operation), *(field for field in astuple(operation) if isinstance(field, int | float))
