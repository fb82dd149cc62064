"""Where a PyTorch state dict has names that ours lacks: those of tied tensors, and batch norm's counter."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainctl.core.bfloat16 import widened
from trainctl.core.errors import UsageError
from trainctl.nn.arrays import as_numbers
from trainctl.nn.network import Network

BATCH_COUNTER = ".num_batches_tracked"  # PyTorch reads it only for a cumulative average, which ours never is


def aliases(network: Network) -> dict[str, str]:
    """For each layer that shares a tensor, the name that it would give it, with the owner's name."""
    used = {f"{node.name}.{local}": stored for node in network.nodes for local, stored in node.tensors.items()}
    return {name: stored for name, stored in used.items() if name not in network.tensors}


def by_own_names(tensors: Mapping[str, Any], network: Network, strict: bool) -> dict[str, Any]:
    """A tied tensor may come under any of its names. If they disagree the owner's counts, or with `strict` none."""
    owners = aliases(network)
    counters = {node.name + BATCH_COUNTER for node in network.nodes if node.layer.uses_batch_statistics}
    own = {name: values for name, values in tensors.items() if name not in owners and name not in counters}
    for alias, owner in owners.items():
        if alias not in tensors:
            continue
        kept = own.setdefault(owner, tensors[alias])
        if strict and not np.array_equal(
            as_numbers(owner, widened(kept)), as_numbers(alias, widened(tensors[alias])), equal_nan=True
        ):
            raise UsageError(
                f"{alias} differs from {owner}, but the network ties them into one tensor. "
                "Leave one of them out, or remove the layer's `share`."
            )
    return own
