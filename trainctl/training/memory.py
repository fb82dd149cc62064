"""An estimate of a run's memory, made before anything is allocated. Planning later checks the exact figure."""

from trainctl.core.machine import require_memory
from trainctl.nn.executor import SMALLER_BATCH
from trainctl.nn.network import Network
from trainctl.training.optimizers import Optimizer
from trainctl.training.state import state_names


def check_memory(network: Network, optimizer: Optimizer, batch_size: int, threads: int, contexts: int) -> None:
    """Each thread or context has a copy of each dense gradient. `batch_size` is this process's share."""
    states, copies = len(state_names(optimizer)), max(min(threads, batch_size), contexts)
    tensors = sum(4 * spec.size * (1 + states + copies * (not spec.sparse_grad)) for spec in network.tensors.values())
    advice = "Make its largest layers smaller, set sparse_grad on large embeddings, or use fewer threads or contexts."
    require_memory(tensors, "The network, with its gradients and optimizer state,", advice)
    # A ragged value's size is that of the longest example, which says little about a batch.
    values = sum(4 * node.shape.size for node in network.live_nodes if not node.shape.ragged)
    require_memory(tensors + values * batch_size, f"Training on micro-batches of {batch_size:,}", SMALLER_BATCH)
