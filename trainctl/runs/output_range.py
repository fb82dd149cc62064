"""Refuses a network whose last activation keeps it from giving the outputs that its loss needs."""

from collections.abc import Iterator

import numpy as np

from trainctl.core.errors import ConfigError
from trainctl.data.dataset import Dataset
from trainctl.nn.checks import real_values
from trainctl.nn.layers.base import Node
from trainctl.nn.losses import ON_SHARES, Loss
from trainctl.nn.network import Network

_BOUNDED = ("softmax", "sigmoid", "tanh")
_NEVER_NEGATIVE = ("relu", "softplus")
# Layers whose outputs stay within the range of their inputs.
_PASSING = (
    "dropout", "flatten", "reshape", "transpose", "slice", "upsample", "concat", "average", "first_step", "last_step",
    "global_max_pool", "global_avg_pool", "max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d",
)  # fmt: skip


def check_output_range(network: Network, last: Node, loss: Loss, dataset: Dataset) -> None:
    """For the output that ends in the `last` layer, with its own `dataset`."""
    is_standardised = dataset.preprocessing.has_standardised_labels  # so about half are negative
    labels = dataset.splits["train"].labels
    if loss == ON_SHARES and dataset.preprocessing.reconstructs and labels and not labels.shape.holds_ids:
        extremes = [(rows.min(), rows.max()) for rows, _ in real_values(labels, dataset.splits["train"].indices)]
        if np.min(extremes) * labels.scale < 0 or np.max(extremes) * labels.scale > 1 + 1e-6:
            raise ConfigError("needs targets from 0 to 1, but this input has others. Use mse.", ("loss",))
    for node, key, function in _last_activations(network, last):
        # A softmax takes only the differences between scores, so they need not be negative.
        if function not in _BOUNDED and (function not in _NEVER_NEGATIVE or loss.one_class):
            continue
        if loss.targets == "classes" or loss == ON_SHARES:
            name = "sigmoid_cross_entropy" if loss == ON_SHARES else loss.type_name
            problem = f"{name} takes raw scores (logits) and computes the probabilities itself"
            raise ConfigError(
                f"{node.name} ends in {function}, but {problem}. Remove that activation.", (*node.key, key)
            )
        if is_standardised:
            raise ConfigError(
                f"{node.name} ends in {function}, which cannot give the labels once they are standardised. Remove "
                "that activation, or set data.standardize_target (for arrays, data.standardize) to false.",
                (*node.key, key),
            )


def _last_activations(network: Network, last: Node) -> Iterator[tuple[Node, str, str]]:
    """Each with its layer, and the key that chose it."""
    reaching_output = {last.name}
    for node in reversed(network.nodes):
        if node.name not in reaching_output:
            continue
        kind = node.layer.type_name
        key = "function" if kind == "activation" else "activation"
        if kind in _PASSING:
            reaching_output.update(node.inputs)
        elif kind != "rnn" and (function := getattr(node.layer, key, None)):  # an rnn cannot go without
            yield node, key, function
