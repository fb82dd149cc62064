"""An estimate of the memory that training one network takes, made before anything is allocated."""

from collections.abc import Collection
from typing import NamedTuple

from trainctl.backend.devices import lanes_for
from trainctl.backend.lanes import Lanes, Workload
from trainctl.ir.gradients import differentiate_loss
from trainctl.ir.graph import Value
from trainctl.ir.operations.losses import SumLoss
from trainctl.ir.rewrites.recompute import recompute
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


def micro_batch_bytes(
    network: Network, trained: Collection[str], workload: Workload, recomputes: bool
) -> tuple[int, Lanes]:
    """The bytes of a micro-batch's buffers, and how its work would be shared."""
    graph, values, _ = network.forward(True, network.tensors.keys() - trained)
    losses = [SumLoss(values[node.name]) for node in network.output_nodes.values()]
    graph.operations += losses
    forward = {operation.y for operation in graph.operations}
    differentiate_loss(graph, *losses)
    graph.trained, graph.recomputes = frozenset(trained), recomputes
    lanes = lanes_for(graph := graph.pruned(), workload)
    operations = recompute(graph, lanes.capacity.rows).operations
    read_later = {item for operation in operations if operation.y not in forward for item in operation.inputs}
    kept = [lanes.capacity.rows(own) * own.width for own in read_later if isinstance(own, Value) and own in forward]
    return 4 * lanes.total * (sum(kept) + max(kept, default=0)), lanes  # with a gradient on its way back


def footprint(
    network: Network,
    trained: Collection[str],
    optimizer: Optimizer,
    kvstore: KVStoreSettings,
    workload: Workload,
    ranks: int,
    in_bfloat16: Collection[str] = (),
    recomputes: bool = False,
) -> Footprint:
    """A frozen tensor has no gradient or state."""
    buffers, lanes = micro_batch_bytes(network, trained, workload, recomputes)
    halved = set(in_bfloat16).difference(trained)
    sizes = {name: (2 if name in halved else 4) * spec.size for name, spec in network.tensors.items()}
    learning = sum(sizes[name] for name in trained)
    statistics = sum(sizes[name] for name, spec in network.tensors.items() if spec.is_statistic)
    gradient = sum(sizes[name] for name in trained if not network.tensors[name].sparse_grad)
    state, largest = len(optimizer.stored_states) * learning, max((sizes[name] for name in trained), default=0)
    if ranks > 1 and kvstore.update_on_kvstore and state:  # its shard; and for a save, the whole and a gathered tensor
        state += state // ranks + largest
    if kvstore.compression:  # each context's residual; and for a save, all replicas' and a stacked tensor
        state += kvstore.contexts * (1 + ranks) * (gradient + largest)
    summing = (ranks > 1) * 2 * gradient  # a flat copy, and the others' parts
    update = gradient + state + summing
    return Footprint(sum(sizes.values()), learning + statistics, update, gradient * (lanes.total - 1), buffers)
