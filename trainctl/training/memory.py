"""An estimate of a run's memory, made before anything is allocated. Linking later checks the buffers' exact size."""

from collections.abc import Collection

from trainctl.backend.lanes import Workload
from trainctl.backend.sharing import choose_lanes
from trainctl.backend.workspace import SMALLER_BATCH
from trainctl.core.examples import Examples
from trainctl.core.machine import require_memory
from trainctl.ir.gradients import differentiate_loss
from trainctl.ir.graph import Value
from trainctl.ir.operations.losses import SumLoss
from trainctl.nn.network import Network
from trainctl.training.optimizers import Optimizer

_SMALLER_NETWORK = "That is for its weights alone: choose a smaller model, or make its largest layers smaller."
_TRAIN_FEWER = (
    "Frozen weights need no gradient or state, so train fewer weights: a `params` rule can freeze them with "
    "grad_req: null, or adapt them with lora: {rank: 8}."
)
_SHORTER_EXAMPLES = "Make the examples smaller, with data.max_length, data.sequence_length or data.shape."


def check_memory(
    network: Network,
    trained: Collection[str],
    optimizer: Optimizer,
    examples: Examples,
    batch_size: int,
    threads: int,
    contexts: int,
    members: int = 1,
) -> None:
    """`batch_size` is this process's share. A frozen tensor has no gradient or state."""
    graph, _, output = network.forward(True, network.tensors.keys() - trained)
    graph.add(loss := SumLoss(output))
    forward = {operation.y for operation in graph.operations}
    differentiate_loss(graph, loss)
    graph.trained = frozenset(trained)
    graph = graph.pruned()
    lanes = choose_lanes(graph, Workload.of(examples, batch_size, contexts, threads))

    states = len(optimizer.stored_states)
    copies = {name: states + lanes.total * (not network.tensors[name].sparse_grad) for name in trained}
    tensors = members * sum(4 * spec.size * (1 + copies.get(name, 0)) for name, spec in network.tensors.items())
    advice = "Make its largest layers smaller, set sparse_grad on large embeddings, or use fewer threads or contexts."
    advice += " Every fold has a network of its own." * (members > 1)
    require_memory(sum(4 * spec.size for spec in network.tensors.values()), "The network", _SMALLER_NETWORK)
    require_memory(tensors, "The network, with its gradients and optimizer state,", f"{advice} {_TRAIN_FEWER}")
    read_later = {item for operation in graph.operations if operation.y not in forward for item in operation.inputs}
    kept = [value for value in read_later if isinstance(value, Value) and value in forward]
    values = members * sum(4 * lanes.total * lanes.capacity.rows(value) * value.width for value in kept)
    advice = SMALLER_BATCH if batch_size > 1 else f"{_SHORTER_EXAMPLES} {_TRAIN_FEWER}"
    require_memory(tensors + values, f"Training on micro-batches of {batch_size:,}", advice)
