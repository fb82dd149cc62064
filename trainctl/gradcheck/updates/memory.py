"""The memory that checking the updates takes, beside the training's own."""

from trainctl.config import Config
from trainctl.core.machine import require_memory
from trainctl.gradcheck.updates.micro_batch import VALUES_AT_ONCE
from trainctl.nn.network import Network
from trainctl.runs.rules import Rules

_BYTES_PER_TRACED = 100  # for each value that a layer reads or gives: the temporaries of its reference
_BYTES_PER_WATCHED = 24  # an output and its gradient: in the twin's buffers, as it shows them, or in float64
_BYTES_PER_WEIGHT = 32  # of the largest tensor: in float64, with its gradient and their temporaries


def check_room(config: Config, network: Network, examples: int, training: int) -> None:
    trained, batch = Rules(config, network).ever_trained(), min(config.train.batch_size, examples)
    states, sizes = len(config.optimizer.stored_states), {name: spec.size for name, spec in network.tensors.items()}
    dense = [sizes[name] for name in trained if not network.tensors[name].sparse_grad]
    # The twin's weights; the first weights, and the state before an update; the twin's gradients, and their sums.
    copies = sum(sizes.values()) + (1 + states) * sum(sizes[name] for name in trained) + 4 * sum(dense)
    widened = (sizes[name] for node in network.live_nodes if not node.layer.reads_ids for name in node.tensors.values())
    tensors = training + 4 * copies + _BYTES_PER_WEIGHT * max([*dense, *widened], default=0)
    require_memory(tensors, "Checking this network's updates", "Check a narrower one with --set, or use --mode eval.")

    at_once = (
        (batch if node.layer.uses_batch_statistics else 1) * sum(s.size for s in (node.shape, *node.input_shapes))
        for node in network.live_nodes
    )
    values = _BYTES_PER_WATCHED * batch * sum(node.shape.size for node in network.live_nodes)
    values += _BYTES_PER_TRACED * max(VALUES_AT_ONCE, *at_once)
    advice = "Check it with a smaller train.batch_size or shorter examples, with --set; or use --mode eval."
    require_memory(tensors + values, f"Checking micro-batches of {batch:,}", advice)
