"""An estimate of the memory that training one network takes, made before anything is allocated."""

from collections.abc import Collection
from typing import NamedTuple

from trainctl.backend.devices import lanes_for
from trainctl.backend.lanes import Workload
from trainctl.ir.gradients import differentiate_loss
from trainctl.ir.graph import Value
from trainctl.ir.operations.losses import SumLoss
from trainctl.nn.network import Network
from trainctl.training.optimizers import Optimizer
from trainctl.training.settings import KVStoreSettings


class Footprint(NamedTuple):
    """Bytes, in one process."""

    weights: int
    changing: int  # the weights that are trained, and the running statistics
    update: int  # a gradient, the optimizer's state, and what ranks need to sum and to save them
    spare_gradients: int  # of the other threads and contexts
    buffers: int  # of a micro-batch. The compiled program has the exact size


def footprint(
    network: Network,
    trained: Collection[str],
    optimizer: Optimizer,
    kvstore: KVStoreSettings,
    workload: Workload,
    ranks: int,
) -> Footprint:
    """A frozen tensor has no gradient or state."""
    graph, values, _ = network.forward(True, network.tensors.keys() - trained)
    losses = [SumLoss(values[node.name]) for node in network.output_nodes.values()]
    graph.operations += losses
    forward = {operation.y for operation in graph.operations}
    differentiate_loss(graph, *losses)
    graph.trained = frozenset(trained)
    graph = graph.pruned()
    lanes = lanes_for(graph, workload)

    sizes = {name: 4 * spec.size for name, spec in network.tensors.items()}
    learning = sum(sizes[name] for name in trained)
    statistics = sum(sizes[name] for name, spec in network.tensors.items() if spec.is_statistic)
    gradient = sum(sizes[name] for name in trained if not network.tensors[name].sparse_grad)
    state, largest = len(optimizer.stored_states) * learning, max((sizes[name] for name in trained), default=0)
    if ranks > 1 and kvstore.update_on_kvstore and state:  # its shard; and for a save, the whole and a gathered tensor
        state += state // ranks + largest
    if kvstore.compression:  # each context's residual; and for a save, all replicas' and a stacked tensor
        state += kvstore.contexts * (1 + ranks) * (gradient + largest)
    summing = (ranks > 1) * 2 * gradient  # a flat copy, and the others' parts

    def value_bytes(value: Value) -> int:
        return 4 * lanes.total * lanes.capacity.rows(value) * value.width

    read_later = {item for operation in graph.operations if operation.y not in forward for item in operation.inputs}
    kept = [value_bytes(value) for value in read_later if isinstance(value, Value) and value in forward]
    buffers = sum(kept) + max(kept, default=0)  # and a gradient on its way back
    update = gradient + state + summing
    return Footprint(sum(sizes.values()), learning + statistics, update, gradient * (lanes.total - 1), buffers)
