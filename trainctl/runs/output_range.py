"""Refuses a network whose last activation keeps it from giving the outputs that its loss needs."""

from collections.abc import Iterator

from trainctl.core.errors import ConfigError
from trainctl.nn.layers.base import Node
from trainctl.nn.losses import Loss
from trainctl.nn.network import Network

_BOUNDED = ("softmax", "sigmoid", "tanh")
_NEVER_NEGATIVE = ("relu", "softplus")
# Layers whose outputs stay within the range of their inputs.
_PASSING = (
    "dropout", "flatten", "reshape", "transpose", "slice", "upsample", "concat", "average", "first_step", "last_step",
    "global_max_pool", "global_avg_pool", "max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d",
)  # fmt: skip


def check_output_range(network: Network, loss: Loss, is_standardised: bool) -> None:
    """`is_standardised`: numeric labels have a mean of 0, so about half are negative."""
    for node, key, function in _last_activations(network):
        # A softmax takes only the differences between scores, so they need not be negative.
        if function not in _BOUNDED and (function not in _NEVER_NEGATIVE or loss.one_class):
            continue
        if loss.targets == "classes":
            problem = f"{loss.type_name} takes raw scores (logits) and computes the probabilities itself"
            raise ConfigError(
                f"{node.name} ends in {function}, but {problem}. Remove that activation.", (*node.key, key)
            )
        if is_standardised:
            raise ConfigError(
                f"{node.name} ends in {function}, which cannot give the labels once they are standardised. Remove "
                "that activation, or set data.standardize_target (for arrays, data.standardize) to false.",
                (*node.key, key),
            )


def _last_activations(network: Network) -> Iterator[tuple[Node, str, str]]:
    """Each with its layer, and the key that chose it."""
    reaching_output = {network.nodes[-1].name}
    for node in reversed(network.nodes):
        if node.name not in reaching_output:
            continue
        kind = node.layer.type_name
        key = "function" if kind == "activation" else "activation"
        if kind in _PASSING:
            reaching_output.update(node.inputs)
        elif kind != "rnn" and (function := getattr(node.layer, key, None)):  # an rnn cannot go without
            yield node, key, function
